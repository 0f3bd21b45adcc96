"""Models for the tests: small ones built in memory, and public ones from a folder."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.quant.model.layer_cases import X, add_layer
from tests.quant.model.layer_table import cases
from tests.quant.oracles import Op, Tensor, build_tflite, constant


def public_file(name):
    folder = os.environ.get("XOPS_MODELS")
    if not folder:
        pytest.skip("set XOPS_MODELS to the folder of public models (see CONTRIBUTING.md)")
    pytest.importorskip("ai_edge_litert")
    return Path(folder) / name


def cifar10():
    with np.load(public_file("cifar10_test_100_lossless.npz")) as data:
        return data["x"].astype(np.float32), data["y"].ravel()


def random_inputs(model, batch, seed=0):
    rng = np.random.default_rng(seed)

    def draw(port):
        shape = (batch, *port.shape[1:])
        if port.params is None:
            return rng.normal(size=shape).astype(np.float32)
        return rng.integers(0, 256, shape).astype(port.dtype)

    return [draw(port) for port in model.inputs]


def raw(value):
    """What LiteRT holds for a tensor: codes, floats or indices."""
    return np.asarray(getattr(value, "values", value))


class Builder:
    """Makes layers of one dtype, with random weights and scales that seldom clip."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.ops, self.rng = np.dtype(dtype), [], np.random.default_rng(seed)
        self.middle = 128 * (self.dtype == np.uint8)

    def tensor(self, shape, scale=0.05, zero_point=None, name=None):
        if self.dtype == np.float32:
            return Tensor(shape, np.float32, name=name)
        if zero_point is None:
            scale, zero_point = scale * self.rng.uniform(0.8, 1.2), self.rng.integers(-30, 30)
        return Tensor(shape, self.dtype, np.float32(scale), zero_point + self.middle, name=name)

    def like(self, x, shape):
        return Tensor(shape, x.dtype, x.scale, x.zero_point)

    def values(self, shape):
        if self.dtype == np.float32:
            return constant(self.rng.normal(size=shape).astype(np.float32))
        return constant(self.rng.integers(0, 256, shape).astype(self.dtype), 0.02, self.middle + 5)

    def add(self, kind, inputs, output, **options):
        output.name = output.name or f"{kind}_{len(self.ops)}"
        self.ops.append(Op(kind, inputs, [output], **options))
        return output

    def kernel(self, shape, axis):
        """Weights whose output channels lie along `axis`."""
        channels, spread = shape[axis], np.sqrt(np.prod(shape) / shape[axis])
        if self.dtype == np.float32:
            return constant((self.rng.normal(size=shape) / spread).astype(np.float32))
        scale = self.rng.uniform(0.005, 0.01, channels if self.dtype == np.int8 else 1) / spread
        codes = (self.rng.integers(-127, 128, shape) + self.middle).astype(self.dtype)
        return constant(codes, scale, self.middle + 3 * (self.middle > 0), axis)

    def bias(self, x, kernel, axis):
        channels = kernel.shape[axis]
        if self.dtype == np.float32:
            return self.values((channels,))
        return constant(self.rng.integers(-999, 999, channels, np.int32), kernel.scale * x.scale)

    def weighted(self, kind, x, kernel, shape, bias=True, **options):
        axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
        weights = self.kernel(kernel, axis)
        offsets = self.bias(x, weights, axis)
        if kind != "FULLY_CONNECTED":
            options = {"strideH": 1, "strideW": 1} | options
        return self.add(
            kind, [x, weights, offsets if bias else None], self.tensor(shape), **options
        )

    def build(self, **ports):
        return build_tflite(self.ops, **ports)


def small_network(dtype=np.int8, batch=1):
    """A classifier of 8x8 images, as a builder to add to or to build."""
    b = Builder(dtype)
    x = b.tensor((batch, 8, 8, 2), name="image")
    x = b.weighted("CONV_2D", x, (4, 3, 3, 2), (batch, 8, 8, 4), fusedActivationFunction="RELU")
    y = b.weighted("DEPTHWISE_CONV_2D", x, (1, 3, 3, 4), x.shape, depthMultiplier=1)
    x = b.add("ADD", [x, y], b.tensor(x.shape, 0.08))
    pool = {"filterHeight": 4, "filterWidth": 4, "strideH": 4, "strideW": 4}
    x = b.add("AVERAGE_POOL_2D", [x], b.like(x, (batch, 2, 2, 4)), **pool)
    x = b.add("RESHAPE", [x, constant([batch, 16])], b.like(x, (batch, 16)))
    b.weighted("FULLY_CONNECTED", x, (3, 16), (batch, 3)).name = "logits"
    return b


def every_layer(dtype):
    """The table's cases that LiteRT runs, side by side on shared inputs, and a chain of dtypes."""
    b, inputs = Builder(dtype), {}
    for kind, operator, case in cases(dtype):
        if case.in_litert:
            add_layer(b, kind, operator, case, inputs)
    x = inputs[X]
    other = b.add("QUANTIZE", [x], Tensor(x.shape, np.int8, 0.03, 9))
    other = b.add("QUANTIZE", [other], Tensor(x.shape, np.uint8, 0.04, 100))
    b.add("DEQUANTIZE", [other], Tensor(x.shape, np.float32))
    return b
