"""Models for the tests: small ones built in memory, and public ones from a folder."""

import os
from pathlib import Path

import numpy as np
import pytest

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

    def __init__(self, dtype):
        self.dtype, self.ops, self.rng = np.dtype(dtype), [], np.random.default_rng(0)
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

    def weighted(self, kind, x, kernel, shape, bias=True, **options):
        axis = 3 if kind == "DEPTHWISE_CONV_2D" else 0
        channels, spread = kernel[axis], np.sqrt(np.prod(kernel) / kernel[axis])
        if self.dtype == np.float32:
            weights = constant((self.rng.normal(size=kernel) / spread).astype(np.float32))
            offsets = self.values((channels,))
        else:
            scale = self.rng.uniform(0.005, 0.01, channels if self.dtype == np.int8 else 1) / spread
            codes = (self.rng.integers(-127, 128, kernel) + self.middle).astype(self.dtype)
            weights = constant(codes, scale, self.middle + 3 * (self.middle > 0), axis)
            offsets = constant(self.rng.integers(-999, 999, channels, np.int32), scale * x.scale)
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
    """Each layer type with each of its options, side by side on two inputs."""
    b = Builder(dtype)
    x, y = b.tensor((1, 7, 6, 4), name="x"), b.tensor((1, 1, 6, 1), name="y")
    relu, relu6, unit = ({"fusedActivationFunction": f} for f in ("RELU", "RELU6", "RELU_N1_TO_1"))

    b.weighted("CONV_2D", x, (5, 3, 2, 4), (1, 4, 6, 5), strideH=2, **relu6)
    b.weighted("CONV_2D", x, (3, 2, 3, 4), (1, 5, 4, 3), padding="VALID", dilationHFactor=2)
    b.weighted("CONV_2D", x, (6, 1, 1, 2), (1, 7, 6, 6), **unit)
    depthwise = "DEPTHWISE_CONV_2D"
    b.weighted(depthwise, x, (1, 3, 3, 8), (1, 4, 3, 8), strideH=2, strideW=2, depthMultiplier=2)
    b.weighted(depthwise, x, (1, 2, 2, 4), x.shape, dilationWFactor=3, depthMultiplier=1, **relu)
    b.weighted("FULLY_CONNECTED", x, (5, 168), (1, 5), **relu)
    b.weighted("FULLY_CONNECTED", x, (5, 4), (1, 7, 6, 5), bias=False, keepNumDims=True)

    b.add("ADD", [x, y], b.tensor(x.shape), **relu)
    b.add("ADD", [b.values((4,)), x], b.tensor(x.shape))
    b.add("SUB", [y, x], b.tensor(x.shape), **unit)
    b.add("MUL", [x, y], b.tensor(x.shape, 0.2))
    b.add("MUL", [x, b.values(())], b.tensor(x.shape), **relu6)
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
        b.add(kind, [x], b.like(x, (1, 4, 6, 4)), **window)
        b.add(kind, [x], b.like(x, (1, 3, 5, 4)), padding="VALID", **window, **unit)
    b.add("MEAN", [x, constant([1, 2])], b.tensor((1, 1, 1, 4), 0.01), keepDims=True)
    b.add("MEAN", [x, constant(-1)], b.tensor((1, 7, 6)))

    b.add("SOFTMAX", [x], b.tensor(x.shape, 1 / 256, -128), beta=0.7)
    b.add("LOGISTIC", [x], b.tensor(x.shape, 1 / 256, -128))
    b.add("TANH", [x], b.tensor(x.shape, 1 / 128, 0))
    for kind in ("HARD_SWISH", "RELU", "RELU6"):
        b.add(kind, [x], b.tensor(x.shape))
    b.add("LEAKY_RELU", [x], b.tensor(x.shape), alpha=0.2)

    b.add("RESHAPE", [x, constant([1, -1, 8])], b.like(x, (1, 21, 8)))
    b.add("RESHAPE", [x], b.tensor((1, 168)), newShape=[-1, 168])  # With other parameters.
    b.add("SQUEEZE", [y], b.like(y, (1, 6, 1)), squeezeDims=[-3])
    b.add("EXPAND_DIMS", [x, constant(-2)], b.like(x, (1, 7, 6, 1, 4)))
    b.add("TRANSPOSE", [x, constant([0, 3, 1, 2])], b.like(x, (1, 4, 7, 6)))
    b.add("PAD", [x, constant([[0, 0], [1, 0], [2, 1], [0, 3]])], b.like(x, (1, 8, 9, 7)))
    extra = b.values((1, 2, 6, 4))
    if b.dtype == np.int8:  # Only the uint8 kernel rescales.
        extra.scale, extra.zero_point = x.scale, x.zero_point
    b.add("CONCATENATION", [x, extra, x], b.like(x, (1, 16, 6, 4)), axis=-3)
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            b.add(kind, [x, constant([12, 4])], b.like(x, (1, 12, 4, 4)), **flags)
    b.add("ARG_MAX", [x, constant(3)], Tensor((1, 7, 6), np.int64), outputType="INT64")
    b.add("ARG_MAX", [x, constant([-2])], Tensor((1, 7, 4), np.int32), outputType="INT32")

    other = b.add("QUANTIZE", [x], Tensor(x.shape, np.int8, 0.03, 9))
    other = b.add("QUANTIZE", [other], Tensor(x.shape, np.uint8, 0.04, 100))
    b.add("DEQUANTIZE", [other], Tensor(x.shape, np.float32))
    return b
