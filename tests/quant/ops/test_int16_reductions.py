"""Means, softmax, pools and moves of int16 codes, against the live runtimes."""

import numpy as np
import pytest

import quant
from quant import QArray
from quant._ops.resize import resize_bilinear, resize_nearest
from quant._ops.softmax import softmax_layer
from tests.quant.ops.int16 import (
    EVERY_CODE,
    INT16,
    assert_codes,
    codes,
    live,
    params,
    runtimes,
    scales,
)
from tests.quant.ops.live import LITERT, random_codes
from tests.quant.oracles import constant


@runtimes
def test_mean(runtime, rng):
    for trial in range(8):
        x = QArray(codes(rng, (1, 3, 4, 500)), params(scales(rng, -12, -8), runtime))
        out = params(x.scale * (scales(rng, -4, 1) if trial % 2 else 2.0 ** (trial - 4)), runtime)
        y = quant.mean(x, (1, 2), out=out)
        assert_codes(y, live("MEAN", [x], out, y.shape, [constant([1, 2])]))


def test_a_mean_whose_sum_outgrows_int32(rng):
    values = rng.integers([[30000], [-32768]], [[32768], [-30000]], (2, 300_000)).astype(INT16)
    x = QArray(values, params(0.5, zero_point=-20000))
    expected = np.float64(x.dequantize()).mean(1)
    np.testing.assert_allclose(quant.mean(x, 1).dequantize(), expected, atol=0.6)
    assert quant.mean(x[:, :0], 1, out=x.params).values.tolist() == [-20000] * 2


@runtimes
@pytest.mark.parametrize("beta", [1.0, 0.7])
def test_softmax(runtime, beta, rng):
    # Every gap, and sums of every size.
    values = np.stack(
        [EVERY_CODE[0], np.full(2**16, 2**15 - 1), *codes(rng, (2, 2**16))], 1, dtype=INT16
    )
    out = params(2.0**-15, runtime)
    for scale in scales(rng, -16, -8, 6):
        x = QArray(values, params(scale, runtime))
        y = quant.softmax(x) if beta == 1 else softmax_layer(x, beta, out)
        assert y.params == out
        assert_codes(y, live("SOFTMAX", [x], out, beta=beta))


def test_the_longest_softmax_and_a_masked_one(rng):
    x, out = QArray(codes(rng, (3, 2**16)), params(1e-5)), params(2.0**-15)
    assert_codes(quant.softmax(x), live("SOFTMAX", [x], out, beta=1.0))
    expected = live("SOFTMAX", [x[:, :4]], out, beta=1.0)
    masked = quant.softmax(x[:, :6], where=np.arange(6) < np.array([[4], [4], [0]]))
    assert_codes(masked, np.pad(expected[:2], [(0, 1), (0, 2)]))
    with pytest.raises(ValueError, match="softmax: at most 65536 classes"):
        quant.softmax(x.reshape(-1))


@runtimes
def test_softmax_of_bytes_with_an_int16_result(runtime, rng):
    out = params(2.0**-16, runtime, -(2**15))
    for scale in scales(rng, -12, -2, 6):
        x = QArray(random_codes(rng, (8, 1000), np.int8), params(scale, runtime, 3, np.int8))
        assert_codes(softmax_layer(x, 1.0, out), live("SOFTMAX", [x], out, beta=1.0))
    with pytest.raises(ValueError, match="softmax: at most 4095 classes"):
        softmax_layer(x.reshape(-1), 1.0, out)


@runtimes
def test_pools_pads_and_joins(runtime, rng):
    x = QArray(codes(rng, (1, 9, 8, 20)), params(0.01, runtime))
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1, "padding": "SAME"}
    for pool, name in (quant.avg_pool, "AVERAGE_POOL_2D"), (quant.max_pool, "MAX_POOL_2D"):
        y = pool(x, (3, 2), (2, 1), "same")
        assert_codes(y, live(name, [x], x.params, y.shape, **window))
    widths = [[0, 0], [1, 2], [0, 1], [0, 0]]
    y = quant.pad(x, widths)
    assert_codes(y, live("PAD", [x], x.params, y.shape, [constant(widths)]))
    other = QArray(x.values, params(0.007, runtime))
    rescaled = QArray(live("QUANTIZE", [other], x.params), x.params)
    y = quant.concatenate([x, other], 1, out=x.params)
    assert_codes(y, live("CONCATENATION", [x, rescaled], x.params, y.shape, axis=1))


@runtimes
@pytest.mark.parametrize(("corners", "centers"), [(False, False), (True, False), (False, True)])
def test_resizes(runtime, corners, centers, rng):
    x = QArray(codes(rng, (1, 14, 6, 30)), params(0.01, runtime, 11))
    size, options = (46, 12), {"alignCorners": corners, "halfPixelCenters": centers}
    y = resize_nearest(x, size, corners, centers)
    assert_codes(
        y, live("RESIZE_NEAREST_NEIGHBOR", [x], x.params, y.shape, [constant(size)], **options)
    )
    if runtime in LITERT:
        size = 28, 11
        y = resize_bilinear(x, size, corners, centers)
        assert_codes(
            y, live("RESIZE_BILINEAR", [x], x.params, y.shape, [constant(size)], **options)
        )
