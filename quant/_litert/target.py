"""`LITERT`: what LiteRT and TFLite Micro demand of a graph."""

from dataclasses import replace

import numpy as np

from quant._graph import layers
from quant._graph.target import Limits, Target
from quant._litert.dtypes import accepts
from quant._litert.rules import can_skip_padding, join_axes, join_in_stages, name_padding
from quant._model.weights import BIAS_LIMIT

_INT8, _UINT8, _INT16 = map(np.dtype, ["int8", "uint8", "int16"])

# DIV has kernels for codes, but a code of zero makes them fail.
_ONLY_FLOATS = (
    *(layers.Atan2, layers.Cos, layers.Divide, layers.Power, layers.Sin),
    *(layers.Ceil, layers.Floor, layers.Round, layers.Sign),
)
_ONLY_FLOATS_IN_MICRO = (*_ONLY_FLOATS, layers.Exp, layers.Log, layers.Sqrt)
_WITHOUT_INT16 = (
    *_ONLY_FLOATS,
    layers.ArgMax,
    layers.ArgMin,
    layers.DepthToSpace,
    layers.Elu,
    layers.HardSwish,
    layers.L2Normalize,
    layers.LogSoftmax,
)

# These kernels abort on a sum at a ratio of 2**19. The others shift left within 32 bits.
_REFERENCE = Limits(
    ratios={
        **dict.fromkeys([layers.Add, layers.Subtract], 2**18),
        **dict.fromkeys([layers.Relu, layers.LeakyRelu, layers.Quantize], 2**22),
        **dict.fromkeys([layers.Multiply, layers.BatchMatMul, layers.Mean], 255),
    },
    int16_ratios={
        **dict.fromkeys([layers.Add, layers.Subtract, layers.Mean], 2**13),
        **dict.fromkeys([layers.Relu, layers.LeakyRelu, layers.Quantize], 2**14),
        **dict.fromkeys([layers.BatchMatMul, layers.Conv, layers.Dense, layers.DepthwiseConv], 32),
        layers.Multiply: 1,
    },
    logit_scale=2**-25,
    # XNNPACK has no such limits, but its files may be opened without it.
    longest_rows={
        (layers.Softmax, _INT8, _INT8): 2**9 - 1,
        (layers.Softmax, _INT8, _INT16): 2**12 - 1,
        (layers.Softmax, _INT16, _INT16): 2**16,
        (layers.LogSoftmax, _INT8, _INT8): 2**12 - 1,
    },
    without_int8=_ONLY_FLOATS,
    # The table of an int16 RSQRT has 512 even steps, which miss the small variances of a norm.
    without_int16=(*_WITHOUT_INT16, layers.Rsqrt),
    non_negative=(layers.Log, layers.Rsqrt, layers.Sqrt),
    int8_constants=((layers.Prelu, "b"),),
    through_int8=((_UINT8, _INT16), (_INT16, _UINT8)),  # Not every runtime goes straight there.
    quantize_reach=2**12,  # A kernel rounds floats to int32 before it saturates.
    bias_dtypes={_INT8: np.dtype(np.int32), _INT16: np.dtype(np.int64)},
    bias_limits={_INT8: BIAS_LIMIT, _INT16: 2**40},
    # The int8 kernels refuse 256. At 2**16 the shift of an int16 one would overflow.
    saturating_ratios={_INT8: 255, _INT16: 3 * 2**14},
)
_XNNPACK = replace(
    _REFERENCE,
    ratios={**_REFERENCE.ratios, layers.Add: 255, layers.Subtract: 255},
)
_MICRO = replace(
    _REFERENCE,
    without_int8=_ONLY_FLOATS_IN_MICRO,
    without_int16=(
        *_WITHOUT_INT16,
        *_ONLY_FLOATS_IN_MICRO,
        *(layers.Extreme, layers.Gather, layers.MirrorPad, layers.ResizeBilinear),
    ),
    without_int32=(
        *(layers.ArgMax, layers.ArgMin, layers.CumulativeSum, layers.Extreme, layers.Sum),
        *(layers.Cast, layers.Gather, layers.MirrorPad, layers.Transpose),
    ),
    absent=(layers.Atan2, layers.Gelu, layers.Power, layers.Sign),
    has_hybrids=False,
)
_LIMITS = {"litert_xnnpack": _XNNPACK, "tflite_micro": _MICRO}


def _in_precision(layer: layers.Layer, precision: str) -> layers.Layer:
    """Give the rows of a hybrid dense layer zero points."""
    if precision == "dynamic" and isinstance(layer, layers.Dense):
        return replace(layer, asymmetric=True)
    return layer


def _falls_back(layer: layers.Layer, precision: str) -> bool:
    """XNNPACK takes no int16 layer and no hybrid depthwise one."""
    if precision == "dynamic":
        return isinstance(layer, layers.DepthwiseConv)
    return precision == "int16" and isinstance(layer, layers.Weighted)


LITERT = Target(
    size_rules=(join_axes, join_in_stages),
    padding_rules=(name_padding,),
    can_skip_padding=can_skip_padding,
    fixed_params={
        layers.Softmax: (1 / 256, -128),
        layers.LogSoftmax: (1 / 16, 127),
        layers.Logistic: (1 / 256, -128),
        layers.Tanh: (1 / 128, 0),
        layers.L2Normalize: (1 / 128, 0),
    },
    fixed_int16_scale=2**-15,
    # TFLite Micro's kernel only clamps, whatever the result's parameters are.
    shared_params=(layers.Relu6,),
    accepts=accepts,
    limits=lambda runtime: _LIMITS.get(runtime, _REFERENCE),
    in_precision=_in_precision,
    falls_back=_falls_back,
)
