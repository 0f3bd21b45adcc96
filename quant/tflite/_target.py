"""What LiteRT and TFLite Micro demand of a graph, and the rules that make it so."""

from dataclasses import replace
from itertools import pairwise
from math import inf, prod

from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.rewriting import ReadOnce, rule
from quant._graph.target import Illegal, Limits, Target
from xops.extend import Window

# TFLite Micro's limits.
_MOST_TRANSPOSED_AXES = 5
_MOST_JOINED_TENSORS = 10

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
    softmax_sum=512,
    without_int8=_ONLY_FLOATS,
    # The table of an int16 RSQRT has 512 even steps, which miss the small variances of a norm.
    without_int16=(*_WITHOUT_INT16, layers.Rsqrt),
)
_XNNPACK = replace(
    _REFERENCE,
    ratios={**_REFERENCE.ratios, layers.Add: 255, layers.Subtract: 255},
    softmax_sum=inf,
)
_MICRO = replace(
    _REFERENCE,
    without_int8=_ONLY_FLOATS_IN_MICRO,
    without_int16=(
        *_WITHOUT_INT16,
        *_ONLY_FLOATS_IN_MICRO,
        *(layers.Extreme, layers.MirrorPad, layers.ResizeBilinear),
    ),
    absent=(layers.Atan2, layers.Gelu, layers.Power, layers.Sign),
    has_hybrids=False,
)
_LIMITS = {"litert_xnnpack": _XNNPACK, "tflite_micro": _MICRO}


def _in_precision(layer: layers.Layer, precision: str) -> layers.Layer:
    """XNNPACK takes no int16 layer and no hybrid depthwise one. Hybrid rows get zero points."""
    is_hybrid_depthwise = precision == "dynamic" and isinstance(layer, layers.DepthwiseConv)
    if isinstance(layer, layers.Weighted) and (precision == "int16" or is_hybrid_depthwise):
        return replace(layer, delegated=False)
    if isinstance(layer, layers.Dense) and precision == "dynamic":
        return replace(layer, asymmetric=True)
    return layer


@rule(layers.Transpose)
def _join_axes(operation: Operation[layers.Transpose], _: ReadOnce) -> Value | None:
    """Make one axis of two that move together, while there are too many."""
    x, permutation = operation.x, operation.layer.permutation
    if len(permutation) <= _MOST_TRANSPOSED_AXES:
        return None
    first = next((a for a, b in pairwise(permutation[1:]) if b == a + 1), None)
    if first is None:
        return None
    joined = (*x.shape[:first], prod(x.shape[first : first + 2]), *x.shape[first + 2 :])
    shorter = tuple(axis - (axis > first) for axis in permutation if axis != first + 1)
    transposed = operation.but(layers.Transpose(shorter), x=draft.reshape(x, joined))
    return draft.reshape(transposed, operation.result.shape)


@rule(layers.Concatenate)
def _join_in_stages(operation: Operation[layers.Concatenate], _: ReadOnce) -> Value | None:
    """Join the first few parts on their own, while there are too many."""
    layer, parts = operation.layer, list(operation.operands.values())
    if len(parts) <= _MOST_JOINED_TENSORS:
        return None
    first = draft.apply(layer, **layer.operands(parts[:_MOST_JOINED_TENSORS]))
    return draft.apply(layer, **layer.operands([first, *parts[_MOST_JOINED_TENSORS:]]))


@rule(layers.Windowed)
def _name_padding(operation: Operation[layers.Windowed], _: ReadOnce) -> Value | None:
    """Give a window the padding of "valid" or "same", with the help of another layer if need be."""
    layer, window, x = operation.layer, operation.layer.window, operation.x
    # LiteRT pads a convolution with zeros, and skips the padding of a pool.
    counts_padding = isinstance(layer, layers.AveragePool) and layer.count_include_pad
    if isinstance(layer, layers.AveragePool):
        layer = replace(layer, count_include_pad=False)

    for name in ["valid"] if counts_padding else ["valid", "same"]:
        if (named := _padded_as(window, name)) is not None:
            legal = replace(layer, window=named)
            return None if legal == operation.layer else operation.but(legal)

    zeros_will_do = isinstance(layer, layers.MaxPool) and _is_non_negative(x)
    if zeros_will_do or counts_padding or not isinstance(layer, layers.Pool):
        padded = draft.pad(x, [(0, 0), *window.padding, (0, 0)])
        unpadded = _lay_out(replace(window, size=padded.shape[1:3]), "valid")
        return operation.but(replace(layer, window=unpadded), x=padded)

    if not _can_skip_padding(window):
        reason = f"LiteRT cannot pad this pool by {window.padding} unless its input is a relu's"
        raise Illegal(operation, reason)
    everywhere = operation.but(replace(layer, window=_at_every_cell(window)))
    subsample = _lay_out(replace(window, shape=(1, 1)), "valid")
    return operation.but(replace(layer, window=subsample), x=everywhere)


def _can_skip_padding(window: Window) -> bool:
    """Whether "same" gives these windows, perhaps as some of those at every cell."""
    if _padded_as(window, "same") is not None:
        return True
    as_many = _lay_out(window, "same").output == window.output
    return as_many and _starts(_at_every_cell(window)) == _starts(window)


def _padded_as(window: Window, name: str) -> Window | None:
    """The same windows under the padding of this name, if it gives them."""
    try:
        named = _lay_out(window, name)
    except ValueError:  # Without padding the window does not fit.
        return None
    return named if named.output == window.output and _starts(named) == _starts(window) else None


def _at_every_cell(window: Window) -> Window:
    return _lay_out(replace(window, strides=(1, 1)), "same")


def _lay_out(window: Window, padding: str) -> Window:
    """A window of the same size, shape, strides and dilation, with other padding."""
    image = (*window.size, 1)
    return Window.over("convert", image, window.shape, window.strides, padding, window.dilation)


def _starts(window: Window) -> list[int]:
    return [before for before, _ in window.padding]


def _is_non_negative(x: Value) -> bool:
    """Whether the layers that make `x` show that it is never below zero."""
    stack, seen = [x], {x}
    while stack:
        maker = stack.pop().maker
        if maker is None:
            return False
        layer = maker.layer
        if isinstance(layer, layers.Relu | layers.Relu6 | layers.Logistic | layers.Softmax):
            continue
        if isinstance(layer, layers.Fusing) and layer.activation in ("relu", "relu6"):
            continue
        if not (layer.keeps_params or isinstance(layer, layers.Quantize)):
            return False
        unseen = set(maker.operands.values()) - seen
        seen |= unseen
        stack += unseen
    return True


LITERT = Target(
    size_rules=(_join_axes, _join_in_stages),
    padding_rules=(_name_padding,),
    can_skip_padding=_can_skip_padding,
    fixed_params={
        layers.Softmax: (1 / 256, -128),
        layers.LogSoftmax: (1 / 16, 127),
        layers.Logistic: (1 / 256, -128),
        layers.Tanh: (1 / 128, 0),
        layers.L2Normalize: (1 / 128, 0),
    },
    # TFLite Micro's kernel only clamps, whatever the result's parameters are.
    shared_params=(layers.Relu6,),
    limits=lambda runtime: _LIMITS.get(runtime, _REFERENCE),
    in_precision=_in_precision,
)
