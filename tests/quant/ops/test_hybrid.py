"""The hybrid matrix product, and the zero point that it works out."""

import jax
import numpy as np
import pytest

from quant import QArray, QParams
from quant._ops.linear import hybrid
from quant._ops.linear.hybrid import hybrid_matmul
from tests.helpers import run_lowering
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite


def ranges_on_ties(rng, count):
    """The ends of ranges in which zero lies halfway between two codes, or a last bit from there."""
    unit = rng.integers(2**14, 2**15, count) * 2.0 ** rng.integers(-40, 10, count)
    below = 2 * rng.integers(0, 255, count) + 1
    low, high = np.float32(-below * unit), np.float32((510 - below) * unit)
    return low, (high.view(np.int32) + rng.choice(np.int32([-1, 0, 0, 1]), count)).view(np.float32)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_zero_point_is_float64s_on_every_platform(platform, rng):
    low, high = ranges_on_ties(rng, 100_000)
    high[:20_000] = rng.uniform(0, 4, 20_000)
    low[:20_000] = -high[:20_000] * rng.choice([0, 0.3, 1, 7], 20_000)
    scale = np.float64(high - low) / 255
    below, above = -low / scale, high / scale
    exact = np.where(128 + below < 127 + above, below - 128, 127 - above)
    rest = exact - np.trunc(exact)
    assert ((abs(rest) != 0.5) & (abs(abs(rest) - 0.5) < 1e-12)).sum() > 1000
    found = run_lowering(hybrid._zero_point, platform, low, high)
    np.testing.assert_array_equal(found, np.trunc(exact) + np.trunc(2 * rest))


@pytest.mark.parametrize(
    "runtime, asymmetric",
    [("litert_reference", False), ("litert_reference", True), ("litert_xnnpack", False)],
)
def test_the_product_has_the_runtimes_bits_on_ties(runtime, asymmetric, rng):
    low, high = ranges_on_ties(rng, 2000)
    x = np.float32(low[:, None] + rng.integers(0, 511, (2000, 19)) * (high - low)[:, None] / 510)
    x[:, 0], x[:, 1] = low, high
    x[:500] = rng.integers(-254, 255, (500, 19)) * high[:500, None]
    x[:500, 0] = 254 * high[:500]
    x[0], x[1], x[2], x[3:5] = 0, abs(x[1]), -abs(x[2]), np.nextafter(np.float32(0.5), 0)
    x[3, 0], x[4, 0] = 127, 255
    codes = rng.integers(-127, 128, (5, 19)).astype(np.int8)
    scale, bias = rng.uniform(0.01, 0.02, 5), np.float32(rng.normal(size=5))
    operands = [Tensor(x.shape, np.float32), constant(codes, scale), constant(bias)]
    y = Tensor((2000, 5), np.float32)
    op = Op("FULLY_CONNECTED", operands, [y], asymmetricQuantizeInputs=asymmetric)
    weights = QArray(codes.T, QParams(scale[None], 0, runtime=runtime))

    def product(x, bias):
        return hybrid_matmul(x, weights, bias, asymmetric=asymmetric, delegated=True)

    (expected,) = run_tflite(build_tflite([op]), [x], runtime)
    np.testing.assert_array_equal(jax.jit(product)(x, bias), expected)
