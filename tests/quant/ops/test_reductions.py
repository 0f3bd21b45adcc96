"""`mean`, `softmax` and the pools, against the live runtimes."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest

import quant
from quant._ops.softmax import softmax_layer
from tests import helpers
from tests.quant.ops import live
from tests.quant.ops.live import ALL, LITERT, Grid, targets
from tests.quant.oracles import run_onnx

pytestmark = pytest.mark.slow

PROBABILITIES = Grid(1 / 256, 0)


@targets(ALL)
def test_mean_is_exact(runtime, dtype, rng):
    cases = {
        "int8": [((1, 7, 7, 600), (1, 2), False), ((1500, 14), (1,), False)],
        "uint8": [((2, 2, 3, 400), (1, 2), True), ((600, 5, 20), (0,), True)],
    }
    for shape, axes, keepdims in cases[dtype]:
        x, grids = live.random_codes(rng, shape, dtype), list(live.grid_pairs(rng, 20))
        result = x.sum(axes, keepdims=keepdims).shape

        def oracle(grid, out, x=x, axes=axes, keepdims=keepdims, result=result):
            if runtime != "onnxruntime":
                return live.tflite(runtime, "MEAN", x, grid, out, result, [axes], keepDims=keepdims)
            rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(1, np.prod(result), -1)
            return live.qlinear("QLinearGlobalAveragePool", rows, grid, out).reshape(result)

        def f(x, out, axes=axes, keepdims=keepdims):
            return quant.mean(x, axes, keepdims=keepdims, out=out)

        expected = np.stack([oracle(*pair) for pair in grids])
        helpers.assert_same(live.for_each_grid(f, runtime, x, grids), expected)


@targets(ALL)
def test_softmax_is_exact(runtime, dtype, rng):
    classes = 300 if dtype == "int8" else 3
    x = live.random_codes(rng, (60000 // classes, classes), dtype)
    x[::2] //= 16  # Close rivals.
    x[0], x[1, 0], x[1, 1:] = 0, 127, 0  # Rows stay under the 512 classes that abort LiteRT.
    scales = [*np.geomspace(1e-4, 40, 12), *np.exp(rng.uniform(-4, -1, 20))]
    grids = [(Grid(np.float32(scale), 77), PROBABILITIES) for scale in scales]
    if runtime == "onnxruntime":
        run = partial(live.qlinear, "QLinearSoftmax", opset=13, axis=-1)
    else:
        run = partial(live.tflite, runtime, "SOFTMAX", beta=1.0)
    expected = np.stack([run(x, *pair) for pair in grids])
    helpers.assert_same(
        live.for_each_grid(lambda x, _: quant.softmax(x), runtime, x, grids), expected
    )


@targets(ALL)
def test_softmax_is_exact_on_rounding_boundaries(runtime, dtype, rng):
    """With `k` maxima and the rest a gap below, the scale puts each maximum's share on a tie."""
    x = np.where(np.arange(20) < np.arange(1, 9)[:, None], 100, 90).astype(dtype)
    x = np.concatenate([rng.permuted(x, axis=1) for _ in range(8)])
    grids = []
    for k in rng.integers(1, 9, 120):
        share = (rng.integers(14, 256 // k - 1) + 0.5) / 256
        scale = -np.log((1 / share - k) / (20 - k)) / 10 * (1 + rng.integers(-2, 3) * 2.0**-23)
        grids.append((Grid(np.float32(scale), 0), PROBABILITIES))
    if runtime == "onnxruntime":
        run = partial(live.qlinear, "QLinearSoftmax", opset=13, axis=-1)
    else:
        run = partial(live.tflite, runtime, "SOFTMAX", beta=1.0)
    expected = np.stack([run(x, *pair) for pair in grids])
    helpers.assert_same(
        live.for_each_grid(lambda x, _: quant.softmax(x), runtime, x, grids), expected
    )


@pytest.mark.parametrize("runtime", LITERT)
def test_softmax_layer_takes_beta_and_legacy_output_parameters(runtime, rng):
    x = live.random_codes(rng, (500, 10), "uint8")
    outs = PROBABILITIES, Grid(1 / 255, 0), Grid(1 / 200, 5)
    grids = [(grid, outs[i % 3]) for i, (grid, _) in enumerate(live.grid_pairs(rng, 12))]
    expected = np.stack([live.tflite(runtime, "SOFTMAX", x, *pair, beta=0.7) for pair in grids])
    actual = live.for_each_grid(lambda x, out: softmax_layer(x, 0.7, out), runtime, x, grids)
    helpers.assert_same(actual, expected)


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack"])
def test_softmax_of_rows_that_abort_the_reference_is_near_the_true_one(runtime):
    # The sums pass 512, where LiteRT aborts, and 4096 and 8192, where its int32 wraps around.
    counts = np.array([1, 100, 400, 511, 513, 1001, 4096, 5000, 8192, 8193, 8300])
    x = np.where(np.arange(8300) < counts[:, None], 127, -128).astype(np.int8)
    expected = np.where(x > 0, np.minimum(np.rint(256 / counts[:, None]), 255), 0) - 128
    actual = quant.softmax(live.qarray(runtime, x, Grid(0.2, 0))).values
    helpers.assert_same(actual, expected.astype(np.int8))


POOLS = [((2, 2), (2, 2), "VALID"), ((3, 2), (2, 1), "SAME"), ((9, 10), (1, 1), "VALID")]
POOLS.append(((6, 4), (3, 3), "SAME"))


@targets(ALL)
@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
def test_pools_are_exact(name, runtime, dtype, rng):
    x = live.random_codes(rng, (2, 9, 10, 100), dtype)
    grids = [grid for grid, _ in live.grid_pairs(rng, 3)]
    pools = jax.jit(lambda x: [getattr(quant, name)(x, *pool).values for pool in POOLS])
    results = [pools(live.qarray(runtime, x, grid)) for grid in grids]
    for (i, grid), (j, pool) in itertools.product(enumerate(grids), enumerate(POOLS)):
        expected = run_pool(name, runtime, x, grid, results[i][j].shape, *pool)
        helpers.assert_same(results[i][j], expected)


def run_pool(name, runtime, x, grid, shape, window, strides, padding):
    if runtime != "onnxruntime":
        options = dict(
            zip(
                ["filterHeight", "filterWidth", "strideH", "strideW"], window + strides, strict=True
            )
        )
        layer = {"avg_pool": "AVERAGE_POOL_2D", "max_pool": "MAX_POOL_2D"}[name]
        return live.tflite(runtime, layer, x, grid, grid, shape, padding=padding, **options)
    options = {"kernel_shape": window, "strides": strides}
    options["auto_pad"] = padding.replace("SAME", "SAME_UPPER")
    x = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    if name == "max_pool":
        return np.moveaxis(run_onnx("MaxPool", [x], **options), 1, -1)
    return np.moveaxis(live.qlinear("QLinearAveragePool", x, grid, grid, **options), 1, -1)


@pytest.mark.parametrize("options", [{"count_include_pad": True}, {"ceil_mode": True}], ids=str)
def test_avg_pool_options_are_exact_in_onnxruntime(options, rng):
    x, grid = live.random_codes(rng, (2, 50, 9, 8), "uint8"), Grid(0.037, 91)
    geometry = {"kernel_shape": (3, 4), "strides": (2, 3), "pads": (1, 1, 1, 1)}
    expected = live.qlinear("QLinearAveragePool", x, grid, grid, **geometry, **options)
    q = live.qarray("onnxruntime", x, grid)
    actual = quant.avg_pool(q, (3, 4), (2, 3), 1, channels_first=True, **options)
    helpers.assert_same(actual.values, expected)
