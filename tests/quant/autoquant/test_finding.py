"""Weights are found through layouts and control flow, and rounded along the right axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quant
import xops
from tests import helpers
from tests.quant.autoquant.reference import draw, rounded

X = draw(x=(3, 8))["x"]
IDS = np.array([2, 0, 2])


def layers(w, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), x.sum()), x, w, reverse=True)


def repeated(w, x):
    return lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ w[i]), x)


def carried_by_scan(w, x):
    step = jax.checkpoint(lambda carry, _: ((carry[0], jnp.tanh(carry[1] @ carry[0])), None))
    w, x = lax.scan(step, (w, x), length=2)[0]
    return x @ w


def carried_by_while(w, x):
    step = jax.jit(lambda carry: (carry[0], carry[1] @ carry[0], carry[2] + 1))
    return lax.while_loop(lambda carry: carry[2] < 2, step, (w, x, 0))[1]


def routed(w, x):
    return jax.vmap(lambda row: lax.cond(row[1] > 0, lambda: row @ w[0], lambda: row @ w[1]))(x)


def until_small(w, x):
    def one(row):
        return lax.while_loop(lambda y: abs(y @ w).max() > 0.5, lambda y: y @ w / 9, row)

    return jax.vmap(one)(lax.stop_gradient(x) * jnp.array([[0.01], [1.0], [50.0]]))


@jax.custom_vjp
def backward_doubled(w, x):
    return x @ w


backward_doubled.defvjp(
    lambda w, x: (x @ w, (w, x)), lambda kept, g: (2 * kept[1].T @ g, 2 * g @ kept[0].T)
)


@jax.custom_jvp
def forward_tripled(w, x):
    return x @ w


forward_tripled.defjvps(lambda t, _, w, x: 3 * x @ t, lambda t, _, w, x: 3 * t @ w)


def convolve(w, x):
    return lax.conv_general_dilated(x.reshape(1, 2, 3, 4), w, (1, 1), "SAME")


# The function, the shape of its weight, and the axes that must share a scale.
CASES = {
    "matmul": (lambda w, x: x @ w, (8, 5), 0),
    "on the left": (lambda w, x: jax.vmap(lambda row: w @ row)(x), (5, 8), 1),
    "transposed and cast": (lambda w, x: x @ w.T.astype(jnp.float32), (5, 8), 1),
    "heads": (lambda w, x: jnp.einsum("ti,ihd->thd", x, w.reshape(8, 2, 3)), (8, 6), 0),
    "merged heads": (lambda w, x: x @ w.reshape(8, 5), (2, 4, 5), (0, 1)),
    "split": (lambda w, x: [x @ part for part in jnp.split(w, 2, 1)], (8, 6), 0),
    "sliced": (lambda w, x: x[:, :4] @ w[1, ::2, ::-1], (2, 8, 5), 1),
    "unstacked": (lambda w, x: x @ jnp.stack(jnp.unstack(w)[::-1]), (2, 8, 5), 1),
    "concatenated": (lambda w, x: x @ jnp.concatenate([w, w[:, :2]], 1), (8, 5), 0),
    "ensemble": (lambda w, x: jax.vmap(jnp.matmul, (None, 0))(x, w), (2, 8, 5), 1),
    "experts": (lambda w, x: jnp.einsum("ti,tio->to", x, w[IDS]), (4, 8, 5), 1),
    "lookup": (lambda w, x: w[IDS] * x, (4, 8), 1),
    "mapped lookup": (lambda w, x: jax.vmap(lambda i: w[i])(jnp.asarray(IDS)) * x, (4, 8), 1),
    "lookup out of range": (lambda w, x: jnp.take(w, IDS * 2, 0, fill_value=-2.5) * x, (4, 8), 1),
    "tied head": (lambda w, x: (w[IDS] + x) @ w.T, (4, 8), 1),
    "tied both ways": (lambda w, x: x @ w @ w.T, (8, 5), (0, 1)),
    "also added": (lambda w, x: x @ w + w[:3], (8, 5), 0),
    "jit and remat": (jax.jit(jax.checkpoint(lambda w, x: jnp.sin(x @ w))), (8, 5), 0),
    "scan": (layers, (2, 8, 8), 1),
    "fori_loop": (repeated, (2, 8, 8), 1),
    "while under vmap": (until_small, (8, 8), 0),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w), (8, 5), 0),
    "cond under vmap": (routed, (2, 8, 5), 1),
    "carried by scan": (carried_by_scan, (8, 8), 0),
    "carried by while": (carried_by_while, (8, 8), 0),
    "out of remat": (lambda w, x: x @ jax.checkpoint(jnp.transpose)(w), (5, 8), 1),
    "tiled": (lambda w, x: x @ jnp.tile(w, (2, 2)), (4, 3), 0),
    "barrier": (lambda w, x: jnp.matmul(*lax.optimization_barrier((x, w))), (8, 5), 0),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 2])), (2, 8, 5), 1),
    "counts": (lambda w, x: (x > 0).astype(int) @ w + x[:, :5], (8, 5), 0),
    "custom_vjp": (backward_doubled, (8, 5), 0),
    "custom_jvp": (forward_tripled, (8, 5), 0),
    "convolution": (convolve, (5, 2, 3, 3), (1, 2, 3)),
    "scaled": (lambda w, x: x @ (w / 8), (8, 5), 0),
    "scaled by channel": (lambda w, x: x @ (-w * np.logspace(-3, 0, 5)), (8, 5), 0),
    "adapted by inputs": (lambda w, x: x @ (w - 0.5 * (x.T @ x[:, :5])).T.T, (8, 5), 0),
    "normalized": (lambda w, x: (w / jnp.linalg.norm(w, axis=1, keepdims=True)) @ x.T, (5, 8), 1),
    "padded": (lambda w, x: x @ jnp.pad(w, [(1, 1), (0, 2)]), (6, 5), 0),
    "scaled table": (lambda w, x: (w * 3)[IDS] * x, (4, 8), 1),
    "depthwise": (lambda w, x: xops.depthwise_conv(x, w), (2, 8, 1), 0),
}


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_values_and_gradients_are_those_of_the_rounded_weight(name):
    f, shape, summed = CASES[name]
    w, ours = draw(w=shape)["w"], quant.autoquant(f)
    stored = quant.quantize_weights(f, quant.Scheme(), w, X)
    assert stored.values.dtype == np.int8 and len(jax.tree.leaves(stored)) == 3

    def by_hand(w, x):
        return f(rounded(w, summed), x)

    def gradients(f):
        return jax.grad(lambda *xs: sum(jnp.sin(y).sum() for y in jax.tree.leaves(f(*xs))), (0, 1))

    @jax.jit
    def both(w, stored, x):
        actual, expected = [ours(w, x), ours(stored, x)], [by_hand(w, x)] * 2
        if "while" not in name:
            actual, expected = [actual, gradients(ours)(w, x)], [expected, gradients(by_hand)(w, x)]
        return actual, expected

    for got, want in zip(*map(jax.tree.leaves, both(w, stored, X)), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_blocks_follow_the_weight_there_too(name):
    f, shape, _ = CASES[name]
    scheme = quant.Scheme(jnp.int4, jnp.int16, block=2)
    stored = quant.quantize_weights(f, scheme, draw(w=shape)["w"], X)
    results = jax.jit(lambda q, x: (quant.autoquant(f, scheme)(q, x), f(q.dequantize(), x)))(
        stored, X
    )
    for got, want in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3 * abs(want).max())  # int16 rows.


def test_only_what_is_multiplied_by_is_a_weight():
    def f(p, x):
        scaled = jnp.einsum("ti,i->ti", x + p["place"][:3], p["gain"]) + p["table"][IDS, None]
        return scaled @ p["w"] + scaled @ jnp.tanh(p["computed"]) + p["bias"]

    params = draw(w=(8, 5), computed=(8, 5), bias=(5,), gain=(8,), place=(9, 8), table=(4,))
    stored = quant.quantize_weights(f, quant.Scheme(), params | {"count": 3}, X)
    assert [name for name, x in stored.items() if isinstance(x, quant.QArray)] == ["w"]
    assert stored["bias"] is params["bias"] and stored["count"] == 3


def test_of_a_computed_weight_only_the_matrices_are_weights():
    def f(p, x):
        x = (x + p["place"]) @ (p["w"] * p["gain"] + p["a"] @ p["b"]) + p["shift"]
        scales = jnp.repeat(p["scales"], 4, 0)
        x = x @ (p["v"] * scales / p["divisor"]) @ (p["new"] - p["old"])
        return (x + p["shift"]) @ x.T

    square = dict.fromkeys(["w", "v", "divisor", "new", "old"], (8, 8))
    params = draw(
        place=(3, 8), shift=(3, 8), gain=(8,), a=(8, 2), b=(2, 8), scales=(2, 8), **square
    )
    stored = quant.quantize_weights(f, quant.Scheme(), params, X)
    assert {name for name, x in stored.items() if isinstance(x, quant.QArray)} == set("abw")


@pytest.mark.parametrize(
    "computed",
    [
        lambda w: w - np.eye(8),
        lambda w: w * (1 - np.eye(8)),
        lambda w: jnp.where(np.eye(8), 0, w),
        lambda w: jnp.pad(w * np.logspace(-3, 0, 8)[:, None], 0),
    ],
)
def test_a_matrix_whose_large_entries_may_vanish_stays_in_float(computed):
    params = draw(w=(8, 8), other=(8, 8))
    params["w"] = np.eye(8, dtype=np.float32) + params["w"] / 500
    ours = quant.autoquant(lambda p, x: (x @ computed(p["w"]), x @ p["other"]))
    np.testing.assert_allclose(ours(params, X)[0], X @ computed(params["w"]), atol=1e-6)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9])
def test_a_mask_that_is_looked_up_is_no_table(hidden):
    def f(p, ids):
        x = p["table"][ids] * 2
        return jax.nn.softmax(x @ x.T / 32 + p["mask"][ids][None] * 0.5)

    params = draw(table=(3, 8), mask=(3, 3))
    params["mask"] = jnp.where(np.tri(3), params["mask"], hidden)
    expected = f(params | {"table": rounded(params["table"], 1)}, np.arange(3))
    np.testing.assert_allclose(quant.autoquant(f)(params, jnp.arange(3)), expected, atol=1e-6)


def test_state_in_a_plain_tree_is_no_weight_and_weights_come_back_as_they_were():
    def step(p, x):
        h = jnp.tanh(x + p["h"] @ p["w"])
        return p | {"h": h}, h

    params, xs = draw(w=(8, 8), h=(3, 8)), jnp.stack([X, -X])
    expected = lax.scan(step, params | {"w": rounded(params["w"], 0)}, xs)[1]
    for given in params, quant.quantize_weights(step, quant.Scheme(), params, X):
        last, states = lax.scan(quant.autoquant(step), given, xs)
        np.testing.assert_allclose(states, expected, atol=1e-5)
        helpers.assert_same(last["w"], given["w"])


def test_what_a_loop_changes_or_swaps_is_no_weight():
    def f(p, x):
        step = jax.checkpoint(lambda c, _: ((c[1], c[0], c[2] / 2), x @ c[0] @ c[2]))
        return lax.scan(step, (p["a"], p["b"], p["c"]), length=2)[1] @ p["w"]

    params = draw(a=(8, 8), b=(8, 8), c=(8, 8), w=(8, 5))
    stored = quant.quantize_weights(f, quant.Scheme(), params, X)
    assert [name for name, x in stored.items() if isinstance(x, quant.QArray)] == ["w"]


def test_an_id_out_of_range_still_gives_nan():
    f = quant.autoquant(lambda w, ids: jnp.take(w, ids, 0))
    helpers.assert_same(
        np.isnan(f(draw(w=(4, 8))["w"], jnp.array([3, 4]))).all(1), np.array([False, True])
    )
