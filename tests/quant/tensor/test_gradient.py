"""Gradients through quantized tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quant
import xops_grad
from quant import QParams
from quant._tensor.arguments import public
from quant._tensor.gradient import finish
from tests.helpers import assert_near, assert_same
from tests.table.quant_tensors import learned_step

PARAMS = QParams(0.25, 0)


@public("q", "out")
def square(q, out, *, low=None, high=None, twin=jnp.square):
    """An integer op in miniature."""
    steps = q.values.astype(jnp.int32) - q.zero_point
    codes = jnp.round(steps**2 * (q.scale**2 / out.scale)).astype(jnp.int32) + out.zero_point
    return finish(codes, out, twin, q, low=low, high=high)


def through_square(x, scale, **bounds):
    return square(quant.quantize(x, PARAMS), QParams(scale, 0), **bounds).dequantize()


@pytest.mark.parametrize(
    "f", [quant.fake_quantize, lambda *args: quant.quantize(*args).dequantize()]
)
def test_straight_through_and_learned_step_size(f):
    x = np.float32([0.3, -0.3, 31.8, 31.9, -40, np.inf, -np.inf, np.nan])
    dx, dscale = jax.jacrev(lambda x, s: f(x, QParams(s, 0)), (0, 1))(x, 0.25)
    assert_same(dx, np.diag(np.float32([1, 1, 1, 0, 0, 0, 0, 0])))
    np.testing.assert_allclose(dscale, [-0.2, 0.2, -0.2, 127, -128, 127, -128, 0], atol=1e-5)


def test_learned_step_size_is_pytorchs(rng):
    torch = pytest.importorskip("torch")
    x, weights = rng.normal(size=(2, 64)).astype(np.float32)
    leaves = [torch.tensor(v, requires_grad=True) for v in (x, np.float32([0.01]))]
    y = torch._fake_quantize_learnable_per_tensor_affine(*leaves, torch.tensor([5.0]), -128, 127)
    (y * torch.tensor(weights)).sum().backward()
    _, pull = jax.vjp(lambda x, s: quant.fake_quantize(x, QParams(s, 5)), x, np.float32([0.01]))
    for got, leaf in zip(pull(weights), leaves, strict=True):
        np.testing.assert_allclose(got, leaf.grad, rtol=1e-5)


def test_min_max_calibration_clips_nothing_and_passes_no_gradient():
    x = np.float32([[-127.5, 1, 127.5], [-3, 1, 3], [0, 1, 5]])
    gradient = jax.vmap(jax.grad(lambda x: quant.quantize(x).dequantize().sum()))(x)
    assert_same(gradient, np.ones_like(x))
    for scale in [
        lambda x: quant.calibrate(x).scale,
        lambda x: quant.quantize(x).scale,
        lambda x: quant.Observer().update(x).params().scale,
    ]:
        assert_same(jax.grad(scale)(x), np.zeros_like(x))


def test_an_integer_op_has_its_twins_derivatives_to_second_order(rng):
    def twin(x, scale):
        return learned_step(learned_step(x, 0.25, 0) ** 2, scale, 0)

    x, weights = np.float32([0.3, -1.1, 2.6, 5, 40]), rng.normal(size=5).astype(np.float32)

    def derivatives(f):
        def loss(x, scale):
            return (f(x, scale) ** 2 * weights).sum()

        return jax.jit(lambda *xs: [d(loss, (0, 1))(*xs) for d in (jax.grad, jax.hessian)])

    actual, expected = (derivatives(f)(x, np.float32(0.11)) for f in (through_square, twin))
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_an_activations_bound_stops_both_gradients():
    dx, dscale = jax.jacfwd(lambda *xs: through_square(*xs, high=12), (0, 1))(
        jnp.array([2.0, 3]), 0.5
    )
    assert_same((dx, dscale), (np.float32([[4, 0], [0, 0]]), np.float32([0, 0])))


def test_inference_never_traces_the_twin_and_training_drops_its_value():
    calls = []

    def twin(x):
        calls.append(x)
        return x * x + jnp.tanh(lax.stop_gradient(x))

    def f(x, scale):
        return through_square(x, scale, twin=twin).sum()

    x = jnp.ones(3)
    f(x, 0.5), jax.jit(jax.vmap(f, (0, None)))(x, 0.5), jax.export.export(jax.jit(f))(x, 0.5)
    assert calls == []
    for argnums, needs_value in [(0, False), ((0, 1), True)]:
        program = jax.jit(jax.value_and_grad(f, argnums)).lower(x, 0.5).compile().as_text()
        assert (" tanh(" in program) == needs_value


def test_only_what_may_be_differentiated_has_a_carrier():
    def is_stored(q):
        return len(jax.tree.leaves(q)) == 3

    x, q = jnp.ones(3), quant.quantize(jnp.ones(3))
    assert is_stored(q) and is_stored(square(q, PARAMS))
    assert is_stored(jax.eval_shape(lambda q: square(q, PARAMS), q))
    assert is_stored(jax.eval_shape(lambda x: quant.quantize(x).detach(), x))
    assert not is_stored(jax.eval_shape(quant.quantize, x))
    assert not is_stored(jax.eval_shape(lambda q: square(q, PARAMS), q.attach()))


def test_a_stored_array_is_frozen():
    gradient = jax.grad(lambda q: square(q, PARAMS).dequantize().sum() + jnp.sum(q), allow_int=True)
    assert gradient(quant.quantize([1.0, 2.0])).scale == 0
    detached = jax.grad(lambda x, s: jnp.sum(quant.quantize(x, QParams(s, 0)).detach()), (0, 1))
    assert detached(0.3, 0.25) == (0, 0)


@pytest.mark.parametrize(
    "join",
    [
        lambda q, x: quant.concatenate([q, quant.quantize(x[None], PARAMS)]),
        lambda q, x: quant.pad(q, 1, constant_values=x),
    ],
)
def test_a_stored_array_is_frozen_beside_a_trained_one_that_it_clips(join):
    gradient = jax.grad(lambda q, x: jnp.sum(join(q, x)), allow_int=True)
    assert jax.jit(gradient)(quant.quantize([1.0, 2.0]), jnp.float32(20)).scale == 0


@pytest.mark.parametrize("f", [lambda q: quant.concatenate([q, q]), lambda q: -q / 2 % q])
def test_stored_operands_give_the_stored_form_under_jit(f):
    q = quant.QArray([1, 2], PARAMS)
    assert [len(jax.tree.leaves(jax.eval_shape(f, x))) for x in (q, q.attach())] == [3, 4]


def test_a_divisor_that_rounds_to_zero_gets_no_gradient():
    def f(a, b):
        a, b = quant.quantize(a, PARAMS), quant.quantize(b, PARAMS)
        return jnp.sum(a / b) + jnp.sum(a % b)

    gradients = jax.jit(jax.grad(f, (0, 1)))(jnp.float32([0, 3, 3]), jnp.float32([0.01, 0.01, 2]))
    assert_near(gradients, (np.float32([0, 0, 1.5]), np.float32([0, 0, -1.75])))


def test_gradient_crosses_jit_scan_cond_and_remat():
    def step(carry, x):
        product = quant.apply(jnp.multiply, carry, x, out=PARAMS)
        return lax.cond(x > 0, lambda: product, lambda: start.attach()), None

    def f(xs):
        return lax.scan(jax.checkpoint(step), start.attach(), xs)[0].dequantize()

    start, xs = quant.quantize(1.0, PARAMS), jnp.array([-1.0, 2, 3])
    value, gradient = jax.value_and_grad(jax.jit(f))(xs)
    assert_near((value, gradient), (np.float32(6), np.float32([0, 3, 2])))
    assert_near(jax.jit(jax.hessian(f))(xs), np.float32([[0, 0, 0], [0, 0, 1], [0, 1, 0]]))


def test_apply_differentiates_what_its_function_closes_over():
    q = quant.quantize([1.0, 2.0], PARAMS)
    assert jax.grad(lambda w: jnp.sum(quant.apply(lambda x: w * x, q)))(2.0) == 3


@pytest.mark.parametrize("name", ["observer", "compare", "max_pool"])
@pytest.mark.slow
def test_check_op_accepts_the_gradients_that_are_stopped_on_purpose(name):
    x = np.float32([[0.3], [1.1]])
    seen, stored = quant.Observer().update(2 * x), quant.quantize(x, quant.QParams(0.5, 0))
    f, argument = {
        "observer": (lambda seen: (seen.update(x), seen.params()), seen),
        "compare": (lambda q: quant.compare(q, x).max_steps, stored),
        "max_pool": (lambda q: quant.max_pool(q, (2,)), stored),
    }[name]
    with pytest.warns(UserWarning, match="finite differences of chosen gradients"):
        xops_grad.check_op(f, argument)
