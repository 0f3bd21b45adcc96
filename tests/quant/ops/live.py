"""Each op as one layer of a real runtime, and the same layer in `quant`."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import quant
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_onnx, run_tflite

LITERT = ["litert_reference", "litert_xnnpack"]
TFLITE = [*LITERT, "tflite_micro"]
ALL = [*TFLITE, "onnxruntime"]


def targets(runtimes):
    """Parametrize over runtimes and dtypes. TFLite Micro has no uint8 kernels."""
    pairs = [(r, d) for r in runtimes for d in ("int8", "uint8")]
    pairs = [pair for pair in pairs if pair != ("tflite_micro", "uint8")]
    return pytest.mark.parametrize(("runtime", "dtype"), pairs)


class Grid(NamedTuple):
    """A scale and a zero point, counted from the lowest code."""

    scale: float
    zero: int

    def zero_point(self, dtype):
        return np.dtype(dtype).type(int(self.zero) + np.iinfo(dtype).min)

    def params(self, runtime, dtype):
        return quant.QParams(self.scale, self.zero_point(dtype), dtype, runtime=runtime)

    def tensor(self, shape, dtype):
        return Tensor(shape, dtype, self.scale, self.zero_point(dtype))

    def onnx(self, dtype):
        return np.float32(self.scale), self.zero_point(dtype)


def every_code(dtype):
    return (np.arange(256) + np.iinfo(dtype).min).astype(dtype)[None]


def random_codes(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def grid_pairs(rng, count):
    """Grids of inputs and outputs. Two in three have a simple ratio, which makes ties common."""
    for i in range(count):
        scale = np.float32(np.exp(rng.uniform(-5, -1)))
        simple = rng.choice([1, 2, 4, 1 / 2, 1 / 3, 3 / 2, 2 / 5])
        ratio = simple if i % 3 else np.exp(rng.uniform(-1.5, 1.5))
        yield Grid(scale, rng.integers(256)), Grid(np.float32(scale * ratio), rng.integers(256))


def tflite(runtime, name, x, grid, out, shape=None, constants=(), **options):
    inputs = [grid.tensor(x.shape, x.dtype), *map(constant, constants)]
    op = Op(name, inputs, [out.tensor(x.shape if shape is None else shape, x.dtype)], **options)
    return run_tflite(build_tflite([op]), [x], runtime)[0]


def qlinear(name, x, grid, out, **attributes):
    inputs = [x, *grid.onnx(x.dtype), *out.onnx(x.dtype)]
    return run_onnx(name, inputs, domain="com.microsoft", constants=range(1, 5), **attributes)


def qarray(runtime, x, grid):
    return quant.QArray(x, grid.params(runtime, x.dtype))


def for_each_grid(f, runtime, x, grids):
    """The codes of `f(x, out)` for each pair of grids, in one compiled function."""
    inputs = [(qarray(runtime, x, grid), out.params(runtime, x.dtype)) for grid, out in grids]
    compiled = jax.jit(partial(f))
    return np.stack([compiled(*pair).values for pair in inputs])
