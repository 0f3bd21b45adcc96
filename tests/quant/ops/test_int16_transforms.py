"""The ops on int16 codes under `jit`, `vmap` and `grad`, and as an accelerator runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
from quant._ops.elementwise.activations import tanh
from tests.helpers import assert_fits_accelerators, exported
from tests.quant.ops.int16 import params

pytestmark = pytest.mark.slow


def in_integers(x, kernel, weights, bias, scale):
    grid, unit = params(scale), params(2.0**-15)
    x = quant.quantize(x, grid)
    kernel, weights = (quant.quantize(w, params(2.0**-7, dtype=np.int8)) for w in (kernel, weights))
    y = quant.conv(x, kernel, bias, padding="same", activation="relu", out=grid)
    y = quant.mul(quant.add(x, y, out=grid), tanh(x, unit), out=grid)
    y = quant.mean(quant.resize(y, (8,)), 0, out=grid)
    return quant.softmax(quant.matmul(y, weights, bias, out=grid)).dequantize()


def in_float(x, kernel, weights, bias, _):
    y = jax.lax.conv_general_dilated(
        x[None], kernel, (1,), "SAME", None, None, ("NHC", "HIO", "NHC")
    )
    y = (x + jax.nn.relu(y[0] + bias[None])) * jnp.tanh(x)
    return jax.nn.softmax(xops.resize(y, (8,)).mean(0) @ weights + bias)


@pytest.fixture
def inputs(rng):
    kernel, weights = (np.float32(rng.integers(-90, 90, s) / 128) for s in ((2, 3, 3), (3, 3)))
    x, bias = (np.float32(rng.uniform(-1, 1, shape)) for shape in ((4, 3), 3))
    return x, kernel, weights, bias, np.float32(2e-4)


def test_values_and_gradients_are_the_float_ones(inputs):
    actual, expected = (
        jax.jit(lambda *args, f=f: (f(*args), jax.jacrev(f, range(4))(*args)))(*inputs)
        for f in (in_integers, in_float)
    )
    for y, z in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert abs(z).max() > 0.02
        np.testing.assert_allclose(y, z, atol=3e-4)


def test_mapped_scales_and_an_accelerator_give_the_bits_of_constant_ones(inputs):
    x, *weights, _ = inputs
    xs, scales = np.stack([x, -x]), np.float32([2e-4, 3e-4])
    expected = jax.jit(lambda xs: [in_integers(xs[i], *weights, scales[i]) for i in range(2)])(xs)
    mapped = jax.vmap(lambda x, scale: in_integers(x, *weights, scale))
    np.testing.assert_array_equal(jax.jit(mapped)(xs, scales), expected)
    lowering = exported(mapped, "cuda", xs, scales)
    assert_fits_accelerators(lowering)
    np.testing.assert_array_equal(lowering.call(xs, scales), expected)
