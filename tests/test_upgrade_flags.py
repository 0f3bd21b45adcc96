"""JAX's calls and control flow work alike with its upgrade flags off and on.

`make test-upgrade-flags` runs this file with all of them on, and sets `XOPS_UPGRADE_FLAGS` to their
names. The expected values use no checkpoint and no scan.
"""

import ast
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import quant
from tests.quant.autoquant.reference import draw, rounded
from xops import extend

ROOT = Path(__file__).parent.parent
POLICIES = jax.checkpoint_policies
PARAMS, X = draw(w=(2, 8, 8), other=(8, 8)), draw(x=(3, 8))["x"] / 4


def test_the_flags_that_were_asked_for_are_on():
    asked = set(os.environ.get("XOPS_UPGRADE_FLAGS", "").split())
    functions = {
        "jax_remat3": jax.checkpoint(jnp.sin),
        "jax_custom_jvp3": jax.nn.relu,
        "jax_custom_vjp3": lambda x: steep(x, x),
        "jax_scan3": lambda x: lax.map(jnp.sin, x),
    }
    quant.autoquant(lambda w, x: x @ w)(X.T, X)  # It must leave them on.
    traced = {flag: jax.make_jaxpr(f)(jnp.eye(2)).eqns[0] for flag, f in functions.items()}
    on = {flag for flag, eqn in traced.items() if eqn.primitive.name == "call_hi_primitive"}
    assert asked <= on == {flag for flag in functions if getattr(jax.config, flag, False)}


def test_the_attribute_that_jax_will_remove_is_read_in_one_place():
    def reads(node):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            return getattr(node.args[1], "value", None) == "jaxpr"
        return isinstance(node, ast.Attribute) and node.attr == "jaxpr"

    places = [
        path.relative_to(ROOT).as_posix()
        for package in ("xops", "xops_grad", "quant")
        for path in (ROOT / package).rglob("*.py")
        if "jaxpr" in (text := path.read_text(encoding="utf-8"))
        for _ in filter(reads, ast.walk(ast.parse(text)))
    ]
    assert places == ["xops/extend/_nested.py"]


@jax.custom_vjp
def steep(x, w):
    """A product whose gradient in `x` is three times the true one."""
    return x @ w


steep.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (3 * g @ xw[1].T, xw[0].T @ g))


@jax.custom_jvp
def steep_forward(x, w):
    return x @ w


steep_forward.defjvps(lambda t, y, x, w: 3 * t @ w, lambda t, y, x, w: x @ t)


def steep_by_hand(w, x):
    return (3 * x - 2 * lax.stop_gradient(x)) @ w[0]


def layer(x, w):
    return jnp.tanh(x @ w)


def activations(w, x):
    return jax.nn.gelu(jax.nn.softplus(jax.nn.relu(x @ w[0])) @ w[1])


def named(w, x):
    return layer(checkpoint_name(layer(x, w[0]), "hidden"), checkpoint_name(w[1], "weight"))


def stacked(w, x, **options):
    return lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, w, **options)[0]


def two_layers(w, x):
    return layer(layer(x, w[0]), w[1])


def recurrent(w, x):
    def step(h, row):
        return (h := jnp.tanh(row @ w[0] + h @ w[1])), h

    return lax.scan(step, jnp.zeros((len(x), 8)), jnp.stack([x, -x]))[1][1]


# A function, and the same by hand.
CASES = {
    "activations": (jax.checkpoint(activations), activations),
    "custom_vjp": (lambda w, x: steep(x, w[0]), steep_by_hand),
    "custom_jvp": (lambda w, x: steep_forward(x, w[0]), steep_by_hand),
    "closure": (lambda w, x: jax.checkpoint(lambda x: steep(x, w[0]))(x), steep_by_hand),
    "saved dots": (jax.checkpoint(two_layers, policy=POLICIES.dots_saveable), two_layers),
    "saved names": (
        jax.checkpoint(named, policy=POLICIES.save_only_these_names("hidden")),
        two_layers,
    ),
    "scan": (stacked, two_layers),
    "reverse": (lambda w, x: stacked(w, x, reverse=True), lambda w, x: two_layers(w[::-1], x)),
    "nested": (
        lambda w, x: lax.fori_loop(0, 2, lambda _, x: stacked(w, x), x),
        lambda w, x: two_layers(w, two_layers(w, x)),
    ),
    "recurrent": (recurrent, lambda w, x: jnp.tanh(-x @ w[0] + layer(x, w[0]) @ w[1])),
}


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("name", CASES)
def test_autoquant_finds_the_weight_and_keeps_the_derivative(name):
    f, by_hand = CASES[name]

    def net(p, x):
        return f(p["w"], x) @ p["other"]

    def expected(p, x):
        return by_hand(rounded(p["w"], 1), x) @ rounded(p["other"], 0)

    def transformed(g):
        loss = jax.value_and_grad(lambda p, x: jnp.sin(g(p, x)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(jax.vmap(loss, (None, 0)))(PARAMS, jnp.stack([X, -X])))

    for got, want in zip(transformed(quant.autoquant(net)), transformed(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4 * abs(want).max())
    assert isinstance(quant.quantize_weights(net, quant.Scheme(), PARAMS, X)["w"], quant.QArray)
    assert 20 < quant.sensitivity(net, quant.Scheme(), PARAMS, X)["['w']"].sqnr_db < 60


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["activations", "closure", "saved names", "reverse", "recurrent"])
def test_convert_reads_the_function(name):
    (f, by_hand), w = CASES[name], PARAMS["w"] / 3
    x = draw(x=(16, 8))["x"]
    assert quant.compare(quant.convert(lambda x: f(w, x), [x])(x), by_hand(w, x)).sqnr_db > 25


@pytest.mark.slow
def test_convert_reads_a_derivative_through_a_checkpoint():
    w, x = PARAMS["other"] / 3, draw(x=(16, 8))["x"]
    slope = jax.grad(lambda x: jax.checkpoint(lambda x: steep(steep(x, w), w) ** 2)(x).sum())
    model = quant.convert(slope, [x], precision="float32")
    np.testing.assert_allclose(model(x), 18 * x @ w @ w @ w.T @ w.T, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("f", [jax.nn.relu, jax.checkpoint(lambda x: jax.nn.softplus(x.T).T)])
def test_apply_keeps_a_scale_for_each_row(f):
    q = quant.quantize(X * jnp.array([[1.0], [100.0], [1e4]]), axis=0)
    result = quant.apply(f, q)
    assert result.params.scale.shape == (3, 1)
    assert quant.compare(result[0], f(q.dequantize())[0]).sqnr_db > 35


def through_a_callback(w, x):
    return jax.pure_callback(np.matmul, x, x, w)


def through_a_solver(w, x):
    return lax.custom_linear_solve(lambda x: x @ w, x, lambda _, x: x @ w.T)


@pytest.mark.parametrize("f", [through_a_callback, through_a_solver])
def test_a_weight_in_an_unknown_function_is_named(f):
    params = {"seen": PARAMS["other"], "hidden": jnp.eye(8)}

    def net(p, x):
        return f(p["hidden"], x @ p["seen"])

    for run in (
        lambda: jax.eval_shape(lambda p: quant.quantize_weights(net, quant.Scheme(), p, X), params),
        lambda: jax.eval_shape(quant.autoquant(net), params, X),
    ):
        with pytest.warns(UserWarning, match=r"stay in float.*params\['hidden'\] in `"):
            run()


@pytest.mark.slow
@pytest.mark.unoptimized
def test_an_op_may_scan():
    @extend.op("sums_from_the_end")
    def sums(x, *, reverse):
        return lax.scan(lambda a, b: (a + b, a + b), jnp.zeros_like(x[0]), x, reverse=reverse)[1]

    sums.def_transpose(0)(lambda cotangent, x, *, reverse: sums(cotangent, reverse=not reverse))
    total = jax.value_and_grad(lambda x: sums(x, reverse=True).sum())
    value, gradient = jax.jit(jax.vmap(total))(jnp.array([[1.0, 10.0, 100.0]]))
    assert (value.tolist(), gradient.tolist()) == ([321], [[1, 2, 3]])
