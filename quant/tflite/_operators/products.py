"""Operators that sum products."""

from quant._graph import layers
from quant.tflite._operators.spelling import Operator
from quant.tflite._operators.windows import WINDOW, Sliding

_INPUTS = ("x", "weights", "bias")

OPERATORS: dict[str, Operator] = {
    "CONV_2D": Sliding(
        layers.Conv,
        _INPUTS,
        optional=("bias",),
        table="Conv2D",
        options=(*WINDOW, "dilation"),
        version=3,
    ),
    "DEPTHWISE_CONV_2D": Sliding(
        layers.DepthwiseConv,
        _INPUTS,
        optional=("bias",),
        table="DepthwiseConv2D",
        options=(*WINDOW, "dilation", "depth_multiplier"),
        version=3,
    ),
    "FULLY_CONNECTED": Operator(
        layers.Dense,
        _INPUTS,
        optional=("bias",),
        table="FullyConnected",
        options=("activation", "keep_num_dims"),
        version=5,
    ),
}
