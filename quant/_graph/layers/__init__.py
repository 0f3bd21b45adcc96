"""The types of layer, with a file for each family."""

from quant._graph.layers.activations import (
    HardSwish,
    LeakyRelu,
    Logistic,
    Relu,
    Relu6,
    Softmax,
    Tanh,
)
from quant._graph.layers.arithmetic import Add, Binary, Multiply, Subtract
from quant._graph.layers.base import Fusing, Layer, Weighted, Windowed
from quant._graph.layers.conversions import Dequantize, Quantize
from quant._graph.layers.convolutions import Conv, DepthwiseConv
from quant._graph.layers.dense import Dense
from quant._graph.layers.layout import Concatenate, ExpandDims, Pad, Reshape, Squeeze, Transpose
from quant._graph.layers.pools import AveragePool, MaxPool, Pool
from quant._graph.layers.reductions import ArgMax, Mean
from quant._graph.layers.resizes import ResizeBilinear, ResizeNearest

LAYERS: dict[str, type[Layer]] = {
    layer.label: layer
    for layer in (
        Conv,
        DepthwiseConv,
        Dense,
        Add,
        Subtract,
        Multiply,
        AveragePool,
        MaxPool,
        Mean,
        Softmax,
        Logistic,
        Tanh,
        HardSwish,
        Relu,
        Relu6,
        LeakyRelu,
        Reshape,
        Squeeze,
        ExpandDims,
        Transpose,
        Pad,
        Concatenate,
        ResizeBilinear,
        ResizeNearest,
        ArgMax,
        Quantize,
        Dequantize,
    )
}
"""Every type of layer that a model may hold, by its label."""

__all__ = [
    "LAYERS",
    "Add",
    "ArgMax",
    "AveragePool",
    "Binary",
    "Concatenate",
    "Conv",
    "Dense",
    "DepthwiseConv",
    "Dequantize",
    "ExpandDims",
    "Fusing",
    "HardSwish",
    "Layer",
    "LeakyRelu",
    "Logistic",
    "MaxPool",
    "Mean",
    "Multiply",
    "Pad",
    "Pool",
    "Quantize",
    "Relu",
    "Relu6",
    "Reshape",
    "ResizeBilinear",
    "ResizeNearest",
    "Softmax",
    "Squeeze",
    "Subtract",
    "Tanh",
    "Transpose",
    "Weighted",
    "Windowed",
]
