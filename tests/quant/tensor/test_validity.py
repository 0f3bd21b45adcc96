"""Scales that no constructor checked give NaN, and never plausible numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant import QArray, QParams
from tests import helpers

pytestmark = pytest.mark.slow

SCALES = np.float32([0.5, 0, -0.5, np.nan, np.inf, 1e-40])
BAD = [False] + [True] * 5
GOOD = QParams(0.5, 0)
EACH = QParams(np.full(6, 0.5), 0)


def unchecked(scale):
    """Parameters as an optimizer makes them."""
    return jax.tree.unflatten(jax.tree.structure(GOOD), [scale, np.zeros(scale.shape, np.int32)])


def ones(*shape, params=GOOD):
    return quant.quantize(np.ones(shape, np.float32), params)


def nan_channels(x):
    """Which channels are all NaN. The others must have none."""
    nans = np.isnan(x).reshape(-1, 6)
    assert (nans.all(0) == nans.any(0)).all()
    return nans.all(0).tolist()


@pytest.mark.parametrize("f", [quant.fake_quantize, lambda *xs: quant.quantize(*xs).dequantize()])
def test_values_and_gradients_are_nan_in_just_the_bad_channels(f):
    def g(x, scale):
        return f(x, unchecked(scale))

    x = np.float32([[1.0] * 6, [-1000] * 6])
    gradients = jax.jit(jax.grad(lambda *xs: g(*xs).sum(), (0, 1)))(x, SCALES)
    tangent = jax.jvp(lambda x: g(x, SCALES), [x], [x])[1]
    constant = jax.jit(lambda x: g(x, SCALES))(x)
    for result in g(x, SCALES), constant, jax.jit(g)(x, SCALES), *gradients, tangent:
        assert nan_channels(result) == BAD


BY_CHANNEL = {
    "add": lambda q, out: quant.add(ones(6), q, out=out),
    "sub": lambda q, out: quant.sub(q, ones(6), out=out),
    "mul": lambda q, out: quant.mul(q, ones(6), activation="relu6", out=out),
    "requantize": quant.requantize,
    "quantize": quant.quantize,
    "matmul": lambda q, out: quant.matmul(ones(2), q, np.ones(6), out=out),
    "conv": lambda q, out: quant.conv(ones(3, 2), q[None], out=out),
    "depthwise_conv": lambda q, out: quant.depthwise_conv(ones(3, 3), q.reshape(2, 3, 2), out=out),
    "mean": lambda q, out: quant.mean(q, 0, out=out),
}
WITHOUT_OUT = {
    "dequantize": lambda q: q,
    "fake_quantize": lambda q: quant.fake_quantize(q, GOOD),
    "pad": lambda q: quant.pad(q, ((1, 1), (0, 0))),
    "max_pool": lambda q: quant.max_pool(q, (2,)),
    "avg_pool": lambda q: quant.avg_pool(q, (2,)),
    "resize": lambda q: quant.resize(q, (3,)),
    "+": lambda q: q + q,
    "-": lambda q: -q,
    "*": lambda q: q * 0.0,
    "@": lambda q: ones(2) @ q,
    "apply": lambda q: quant.apply(jnp.tanh, q),
    "set": lambda q: q.at[0].set(1.0),
    "stack": lambda q: quant.stack([q, q])[1],
    "concatenate": lambda q: quant.concatenate([ones(1, 6, params=EACH), q])[1:],
}


def stored(scale):
    return jax.tree.unflatten(
        jax.tree.structure(ones(1)),
        [jnp.ones((2, 6), jnp.int8), *jax.tree.leaves(unchecked(scale[None]))],
    )


@pytest.mark.parametrize("name", BY_CHANNEL)
def test_an_op_passes_on_a_bad_scale_of_an_operand_or_of_its_result(name):
    def real(x, scale, out_scale):
        q = quant.quantize(x, unchecked(scale))
        return BY_CHANNEL[name](q, unchecked(out_scale)).dequantize()

    @jax.jit
    def run(*args):
        y, pull = jax.vjp(real, *args)
        return y, *pull(jnp.ones_like(y))

    x = np.ones((2, 6), np.float32)
    for scales in (SCALES, EACH.scale), (EACH.scale, SCALES):
        y, dx, _, dout = run(x, *scales)
        assert nan_channels(y) == nan_channels(dout) == BAD
        assert np.isnan(dx[:, 1:]).all()


@pytest.mark.parametrize("name", WITHOUT_OUT)
def test_an_op_on_stored_codes_passes_on_a_bad_scale(name):
    assert nan_channels(jax.jit(lambda s: jnp.asarray(WITHOUT_OUT[name](stored(s))))(SCALES)) == BAD


def test_one_bad_channel_spoils_a_scale_that_covers_them_all():
    @jax.jit
    def results(q):
        whole = quant.add(q, q, out=GOOD), quant.softmax(q, 0), quant.matmul(ones(2), q, out=GOOD)
        return [y.dequantize() for y in whole]

    assert all(np.isnan(y).all() for y in results(stored(SCALES)))
    assert not any(np.isnan(y).any() for y in results(stored(EACH.scale)))


def test_known_scales_stay_known_and_are_not_checked_at_run_time():
    kernel = QArray(np.ones((2, 6, 6), np.int8), EACH)

    def f(x):
        y = quant.max_pool(quant.pad(quant.quantize(x, GOOD), 0), (2,))
        y = quant.mean(quant.conv(quant.concatenate([y, y]), kernel, out=GOOD), 0, out=GOOD)
        assert isinstance(y.scale, np.ndarray)
        return y.dequantize()

    program = jax.jit(f).lower(np.ones((4, 6), np.float32)).compile().as_text()
    assert "constant(inf)" not in program and "constant(3.40282347e+38)" not in program


def test_scales_calibrated_in_the_trace_need_no_check_and_no_collective():
    def f(x):
        rows = quant.quantize(x, quant.calibrate(x, axis=0))
        y = quant.matmul(rows, quant.quantize(np.ones((6, 2), np.float32), axis=1), out=GOOD)
        assert isinstance(y.scale, np.ndarray)
        return y.dequantize()

    split = jax.device_put(jnp.ones((4, 6)), jax.NamedSharding(helpers.mesh(rows=2), jax.P("rows")))
    assert helpers.collectives(jax.jit(f).lower(split).compile()) == []
    updated = jax.tree.map(jnp.negative, quant.calibrate([1.0], symmetric=True))
    assert np.isnan(quant.requantize(QArray([1], updated), GOOD).dequantize())


def test_adam_drives_a_scale_below_zero_but_not_its_logarithm(rng):
    w = np.float32(0.05 * rng.normal(size=(64, 8)))
    start = quant.calibrate(w, axis=1, symmetric=True).scale

    def train(to_scale, parameter, target):
        def loss(parameter):
            params = QParams(to_scale(parameter), 0, narrow=True)
            return jnp.mean((quant.fake_quantize(w, params) - target) ** 2)

        def adam(state, t):
            parameter, mean, square = state
            value, gradient = jax.value_and_grad(loss)(parameter)
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            move = mean / (1 - 0.9**t) / (jnp.sqrt(square / (1 - 0.999**t)) + 1e-8)
            return (parameter - 1e-3 * move, mean, square), (to_scale(parameter), value)

        return jax.lax.scan(adam, (parameter, 0 * start, 0 * start), jnp.arange(1.0, 301))[1]

    scales, losses = train(lambda scale: scale, start, w)
    first_negative = np.flatnonzero((scales < 0).any((1, 2)))[0]
    assert np.isfinite(losses[:first_negative]).all() and np.isnan(losses[first_negative:]).all()

    scales, losses = train(jnp.exp, jnp.log(start), w)
    assert (scales > 0).all() and (losses < start.max() ** 2 / 12).all()  # Rounding noise.
    scales, losses = train(jnp.exp, jnp.log(start), w / 2)  # Only clipping gets closer to this.
    assert (scales > 0).all() and losses[-1] < losses[0]
