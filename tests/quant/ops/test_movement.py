"""`resize`, `pad` and `concatenate`, against the live runtimes."""

import itertools

import jax
import numpy as np
import pytest

import quant
from quant._ops.resize import resize_bilinear, resize_nearest
from tests import helpers
from tests.quant.ops import live
from tests.quant.ops.live import ALL, LITERT, TFLITE, Grid, targets
from tests.quant.oracles import Op, build_tflite, run_onnx, run_tflite

pytestmark = pytest.mark.slow

GRID = Grid(0.1, 100)
SIZES = [(12, 28), (21, 3), (1, 47)]
FLAGS = [(False, False), (True, False), (False, True), (True, True)]


@targets(TFLITE)
@pytest.mark.parametrize(
    ("name", "layer", "flags"),
    [("BILINEAR", resize_bilinear, FLAGS[:3]), ("NEAREST_NEIGHBOR", resize_nearest, FLAGS)],
    ids=["bilinear", "nearest"],
)
def test_resize_layers_are_exact(name, layer, flags, runtime, dtype, rng):
    x, cases = live.random_codes(rng, (2, 6, 14, 40), dtype), list(itertools.product(SIZES, flags))
    resize_all = jax.jit(lambda x: [layer(x, size, *flags).values for size, flags in cases])
    for actual, (size, flag) in zip(resize_all(live.qarray(runtime, x, GRID)), cases, strict=True):
        options = dict(zip(["alignCorners", "halfPixelCenters"], flag, strict=True))
        args = x, GRID, GRID, (2, *size, 40), [size]
        helpers.assert_same(actual, live.tflite(runtime, f"RESIZE_{name}", *args, **options))


@targets(["onnxruntime"])
@pytest.mark.parametrize("method", ["linear", "nearest"])
def test_resize_is_exact_in_onnxruntime(method, runtime, dtype, rng):
    x = live.random_codes(rng, (2, 6, 14, 40), dtype)
    cases = list(itertools.product(SIZES, ["asymmetric", "align_corners", "half_pixel"]))

    @jax.jit
    def resize_all(x):
        return [quant.resize(x, size, method=method, coordinates=c).values for size, c in cases]

    for actual, (size, c) in zip(resize_all(live.qarray(runtime, x, GRID)), cases, strict=True):
        expected = run_onnx(
            "Resize",
            [x, None, None, np.int64([2, *size, 40])],
            mode=method,
            coordinate_transformation_mode=c,
            nearest_mode="floor" if c == "asymmetric" else "round_prefer_ceil",
        )
        helpers.assert_same(actual, expected)


@pytest.mark.parametrize("runtime", TFLITE)
def test_nearest_resize_is_exact_where_the_step_rounds_badly(runtime):
    x, size = live.every_code("int8")[:, :242].reshape(1, 2, 121, 1), (82, 571)
    expected = live.tflite(runtime, "RESIZE_NEAREST_NEIGHBOR", x, GRID, GRID, (1, *size, 1), [size])
    actual = quant.resize(live.qarray(runtime, x, GRID), size, method="nearest")
    helpers.assert_same(actual.values, expected)


def test_bilinear_layer_refuses_both_options_as_litert_does():
    with pytest.raises(ValueError, match="exclude each other"):
        resize_bilinear(quant.quantize(np.ones((1, 2, 2, 1))), (3, 3), True, True)


def test_nearest_layer_takes_floats(rng):
    x = rng.normal(size=(1, 5, 3, 2)).astype(np.float32)
    image, size = live.Tensor(x.shape, np.float32), live.constant([7, 8])
    result = live.Tensor((1, 7, 8, 2), np.float32)
    op = Op(
        "RESIZE_NEAREST_NEIGHBOR", [image, size], [result], alignCorners=True, halfPixelCenters=True
    )
    helpers.assert_same(resize_nearest(x, (7, 8), True, True), run_tflite(build_tflite([op]), [x]))


@targets(ALL)
def test_pad_is_exact(runtime, dtype, rng):
    x, widths = live.random_codes(rng, (2, 3, 4, 5), dtype), [(0, 0), (1, 2), (0, 3), (2, 0)]
    if runtime == "onnxruntime":
        expected = run_onnx("Pad", [x, np.int64(widths).T.ravel(), GRID.zero_point(dtype)])
    else:
        expected = live.tflite(runtime, "PAD", x, GRID, GRID, (2, 6, 7, 7), [widths])
    helpers.assert_same(quant.pad(live.qarray(runtime, x, GRID), widths).values, expected)


def run_concatenation(runtime, x, grids, out):
    if runtime == "onnxruntime":
        inputs = [*out.onnx(x.dtype), *(v for grid in grids for v in (x, *grid.onnx(x.dtype)))]
        return run_onnx("QLinearConcat", inputs, domain="com.microsoft", axis=1)
    inputs = [grid.tensor(x.shape, x.dtype) for grid in grids]
    result, ops = out.tensor((1, 256 * len(grids)), x.dtype), []
    if x.dtype == np.int8:  # This kernel does not rescale, so converters put a layer before it.
        for i in [i for i, grid in enumerate(grids) if grid != out]:
            ops.append(Op("QUANTIZE", [inputs[i]], [out.tensor(x.shape, x.dtype)]))
            inputs[i] = ops[-1].outputs[0]
    model = build_tflite([*ops, Op("CONCATENATION", inputs, [result], axis=1)])
    return run_tflite(model, [x] * len(grids), runtime)[0]


@targets(ALL)
def test_concatenate_is_exact(runtime, dtype, rng):
    x = live.every_code(dtype)
    for other, first in [(GRID, GRID), *live.grid_pairs(rng, 40)]:
        arrays = [live.qarray(runtime, x, grid) for grid in (first, other)]
        expected = run_concatenation(runtime, x, [first, other], first)
        helpers.assert_same(quant.concatenate(arrays, -1, out=arrays[0].params).values, expected)


@pytest.mark.parametrize("runtime", LITERT)
def test_legacy_concatenation_rescales_to_any_output(runtime, rng):
    x = live.every_code("uint8")
    for grid, out in live.grid_pairs(rng, 20):
        arrays = [live.qarray(runtime, x, each) for each in (grid, GRID)]
        actual = quant.concatenate(arrays, 1, out=out.params(runtime, "uint8"))
        helpers.assert_same(actual.values, run_concatenation(runtime, x, [grid, GRID], out))
