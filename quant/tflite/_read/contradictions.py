"""Things that a file can say and that its runtime ignores, or refuses to run.

Computing what such a file says would give values that no interpreter does. Each `_of_` function
checks one sort of layer, and yields a phrase that completes "<operator> with ..." for each finding.
"""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from quant._arithmetic.ratios import nearest_power
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.tensor import Tensor
from quant.tflite._operators import Options

Operands = Mapping[str, Tensor]

# The layers whose int16 kernels take no zero point: in any runtime, and in just some.
_NO_ZERO_POINT = (
    layers.Absolute,
    layers.BatchMatMul,
    layers.Concatenate,
    layers.Conv,
    layers.DepthwiseConv,
    layers.Logistic,
    layers.Multiply,
    layers.Relu,
    layers.Rsqrt,
    layers.Softmax,
    layers.Tanh,
    layers.TransposedConv,
)
_NONE_IN_LITERT = (
    layers.Additive,
    layers.Dense,
    layers.Dequantize,
    layers.Exp,
    layers.LeakyRelu,
    layers.Log,
    layers.Quantize,
    layers.Reduction,
    layers.Relu6,
    layers.Sqrt,
)
_NONE_IN_MICRO = (layers.Pad,)


def contradictions(
    node: Node,
    options: Options,
    tensors: Mapping[str, Tensor],
    computed: Collection[str],
    runtime: str,
) -> Iterator[str]:
    """Yield each thing about a node that `runtime` would not compute as the file says.

    `computed` names its inputs that are not constants.
    """
    layer, result = node.layer, tensors[node.results[0]]
    operands = {role: tensors[name] for role, name in node.operands.items()}
    if isinstance(layer, layers.Softmax) and result.is_quantized and not 0 < layer.beta < np.inf:
        yield f"a beta of {layer.beta}"
    if isinstance(layer, layers.LeakyRelu) and result.is_quantized and not np.isfinite(layer.alpha):
        yield f"an alpha of {layer.alpha}"
    if isinstance(layer, layers.Multiply) and result.kind == "complex64" and layer.activation:
        yield "a fused activation of complex numbers"
    if isinstance(layer, layers.ResizeBilinear):
        yield from _of_sampling(layer, result, runtime)
    if isinstance(layer, layers.EmbeddingLookup):
        yield from _of_table(operands["x"], result)
    if isinstance(layer, layers.Gated):
        yield from _of_lstm(layer, operands, runtime)
    if isinstance(layer, layers.Svdf):
        yield from _of_svdf(layer, operands, runtime)
    if isinstance(layer, layers.Detect) and runtime == "tflite_micro":
        if any(x.is_quantized for x in operands.values()):
            yield "quantized inputs"
        if layer.classes_per_detection > 1 and not layer.by_class:
            yield "several classes for each box"
    if isinstance(layer, layers.Weighted):
        yield from _of_weights(layer, operands, runtime)
    if isinstance(layer, layers.BatchMatMul):
        yield from _of_factors(operands, "b" in computed, runtime)
    if runtime == "onnxruntime":  # It reads no such file, and lends only its arithmetic.
        return
    if isinstance(layer, layers.DepthwiseConv):
        multiplier = options["depth_multiplier"]
        yield from _of_multiplier(multiplier, node.fallback, operands, runtime)
    yield from _of_int16(layer, operands, result, runtime)
    if isinstance(layer, layers.Predicate) and operands["a"].is_quantized:
        yield from _of_compared(layer, operands, runtime)
    if isinstance(layer, layers.Concatenate):
        if layer.activation:
            yield "a fused activation"
        if result.kind in ("int8", "int16") and any(
            _params(x) != _params(result) for x in operands.values()
        ):
            yield f"{result.kind} inputs whose scale or zero point is not the output's"
    pads_places = isinstance(layer, layers.SpaceToBatch) and np.any(layer.widths)
    if pads_places and runtime == "tflite_micro" and any(result.zero_point):
        yield f"padding at a zero point of {result.zero_point[0]}"
    if layer.keeps_params and "x" in operands and result.is_quantized:
        yield from _of_kept_params(layer, operands["x"], result, runtime)
    if "x" in operands and result.is_quantized:
        yield from _of_fixed_params(layer, operands["x"], result, runtime)
    if isinstance(layer, layers.L2Normalize) and layer.activation:
        yield "a fused activation"
    adds_in_micro = isinstance(layer, layers.Add) and runtime == "tflite_micro"
    if adds_in_micro and result.kind == "int32" and options["activation"]:
        yield "a fused activation of int32"


def _of_sampling(layer: layers.ResizeBilinear, result: Tensor, runtime: str) -> Iterator[str]:
    # XNNPACK has a float kernel of its own, which lets the first option win.
    refuses_both = result.is_quantized or runtime in ("litert_reference", "tflite_micro")
    if layer.align_corners and layer.half_pixel_centers and refuses_both:
        yield "both align_corners and half_pixel_centers"


def _of_table(table: Tensor, result: Tensor) -> Iterator[str]:
    """The kernel that dequantizes rows reads signed codes, and only that one has many scales."""
    if result.is_quantized and len(table.scale) > 1:
        yield "a scale for each row and a quantized output"
    if result.kind == "float32" and (table.kind == "uint8" or any(table.zero_point)):
        yield "a table that is not symmetric"


def _of_kept_params(layer: layers.Layer, x: Tensor, result: Tensor, runtime: str) -> Iterator[str]:
    """The reference kernels move codes whatever their parameters are, and some others check."""
    if isinstance(layer, layers.Extreme):  # XNNPACK takes 8-bit codes, and does not check.
        unchecked = runtime == "litert_xnnpack" and x.dtype != np.int16
        refused = _params(x) != _params(result) and not unchecked
    elif runtime == "litert_xnnpack":
        checking = layers.MaxPool | layers.Pad | layers.Transpose | layers.ResizeBilinear
        refused = isinstance(layer, checking) and _params(x) != _params(result)
        refused = refused and x.kind != "int16"  # Which it leaves to LiteRT's own kernels.
    else:
        differ = abs(x.scale[0] - result.scale[0]) > 1e-6 or x.zero_point != result.zero_point
        refused = runtime == "tflite_micro" and isinstance(layer, layers.Pool) and differ
    if refused:
        yield "an output whose scale or zero point is not the input's"


def _of_compared(layer: layers.Layer, operands: Operands, runtime: str) -> Iterator[str]:
    """A kernel that rescales its inputs aborts at some scales."""
    if isinstance(layer, layers.Ordering) and operands["a"].kind == "int16":
        return
    for (scale,) in (x.scale for x in operands.values()):
        if scale == 1 or (scale > 1 and runtime == "tflite_micro"):
            yield f"an input of scale {scale:g}"


def _of_fixed_params(layer: layers.Layer, x: Tensor, result: Tensor, runtime: str) -> Iterator[str]:
    """Some kernels give codes under parameters of their own."""
    scale, zero_point = _assumed_params(layer, x, result, runtime)
    other_scale = scale is not None and abs(result.scale[0] / scale - 1) > 1e-3
    if other_scale or zero_point not in (None, result.zero_point[0]):
        yield f"an output of scale {result.scale[0]:g} and zero point {result.zero_point[0]}"


def _assumed_params(
    layer: layers.Layer, x: Tensor, result: Tensor, runtime: str
) -> tuple[float | None, int | None]:
    """The scale and the zero point that a kernel assumes, with `None` for one that it reads."""
    codes = np.iinfo(result.dtype)
    if isinstance(layer, layers.L2Normalize):
        return 1 / 128, codes.min + 128
    if isinstance(layer, layers.LogSoftmax):
        return 1 / 16, codes.max
    if isinstance(layer, layers.Softmax | layers.Logistic | layers.Tanh) and x.dtype == np.int16:
        return 2.0**-15, 0
    if isinstance(layer, layers.Softmax) and result.dtype == np.int16:
        return (None, None) if runtime == "litert_xnnpack" else (2.0**-16, codes.min)
    if isinstance(layer, layers.Softmax) and result.dtype == np.int8:
        return 1 / 256, codes.min
    if isinstance(layer, layers.Logistic) and runtime == "litert_reference":
        return 1 / 256, None
    if isinstance(layer, layers.Logistic) and runtime == "tflite_micro":
        return None, codes.min
    return None, None


def _params(tensor: Tensor) -> tuple[tuple[float, ...], tuple[int, ...]]:
    return tensor.scale, tensor.zero_point


def _of_weights(layer: layers.Weighted, operands: Operands, runtime: str) -> Iterator[str]:
    """Few kernels read the zero point of signed weights, or many scales of unsigned ones."""
    weights, per_channel = operands["weights"], len(operands["weights"].scale) > 1
    if weights.is_quantized and not operands["x"].is_quantized:
        if any(weights.zero_point):
            yield "hybrid weights with a zero point"
        if isinstance(layer, layers.DepthwiseConv) and len(weights.scale) != weights.shape[3]:
            yield "hybrid weights without a scale for each channel"
    elif runtime == "onnxruntime":
        return
    elif weights.kind == "uint8":
        if per_channel:
            yield "uint8 weights with a scale for each channel"
    elif any(weights.zero_point):
        is_read = isinstance(layer, layers.Dense) and weights.kind != "int4" and not per_channel
        if not is_read:
            yield f"{weights.kind} weights with a zero point"


def _of_factors(operands: Operands, is_computed: bool, runtime: str) -> Iterator[str]:
    """The limits of a batched product, given whether its right side `is_computed`."""
    a, b = operands["a"], operands["b"]
    if a.is_quantized:
        if len(b.scale) > 1 and runtime != "onnxruntime":
            yield "a quantized left side, and a scale for each channel on the right"
    elif any(b.zero_point):
        yield "hybrid weights with a zero point"
    elif b.is_quantized and is_computed and runtime == "litert_xnnpack":
        yield "hybrid weights that are computed"


def _of_multiplier(
    multiplier: int, fallback: bool, operands: Operands, runtime: str
) -> Iterator[str]:
    """The reference kernels go by the shapes alone, and TFLite Micro by the option alone."""
    x, weights = operands["x"], operands["weights"]
    by_shapes = weights.shape[3] // x.shape[3]
    # XNNPACK leaves the zero that some converters write to LiteRT's own kernels.
    by_xnnpack = runtime == "litert_xnnpack" and multiplier != 0 and not fallback
    if multiplier != by_shapes and (runtime == "tflite_micro" or by_xnnpack):
        yield f"a depth_multiplier of {multiplier}, where its shapes give {by_shapes}"


def _of_int16(
    layer: layers.Layer, operands: Operands, result: Tensor, runtime: str
) -> Iterator[str]:
    """The checks that apply to int16 codes in any layer."""
    if isinstance(layer, layers.Weighted) and operands["x"].kind == "int16" and "bias" in operands:
        yield from _of_bias(layer, operands["bias"], runtime)
    if isinstance(layer, layers.Additive) and layer.shifts:
        yield from _of_shifts(operands["a"], operands["b"], result, runtime)
    yield from _of_int16_zero_points(layer, operands, result, runtime)


def _of_bias(layer: layers.Weighted, bias: Tensor, runtime: str) -> Iterator[str]:
    """LiteRT checks the option, and TFLite Micro goes by the bias alone."""
    if runtime != "tflite_micro" and layer.bias_type not in (None, bias.kind):
        yield f"an {bias.kind} bias, where its quantized_bias_type is {layer.bias_type}"
    reads_only_int64 = runtime == "tflite_micro" and isinstance(layer, layers.TransposedConv)
    if reads_only_int64 and bias.kind == "int32":
        yield "int16 activations and an int32 bias"


def _of_shifts(a: Tensor, b: Tensor, result: Tensor, runtime: str) -> Iterator[str]:
    """Where all scales are powers of two, LiteRT can only shift one input to the right."""
    exponents, are_powers = nearest_power(np.array([a.scale, b.scale, result.scale], np.float32))
    if runtime != "tflite_micro" and are_powers.all() and exponents[:2].max() != exponents[2]:
        yield "pot_scale_int16, and an output whose scale is not the larger of the inputs'"


def _of_int16_zero_points(
    layer: layers.Layer, operands: Operands, result: Tensor, runtime: str
) -> Iterator[str]:
    """Most int16 kernels insist on zero points of 0, or assume them."""
    tensors = [result, *(tensor for role, tensor in operands.items() if role != "weights")]
    wide = [tensor for tensor in tensors if tensor.kind == "int16"]
    if len(wide) < len(tensors) and isinstance(layer, layers.Quantize | layers.Softmax):
        return
    insisting = _NO_ZERO_POINT + (_NONE_IN_MICRO if runtime == "tflite_micro" else _NONE_IN_LITERT)
    if isinstance(layer, insisting) and any(any(tensor.zero_point) for tensor in wide):
        yield "int16 codes with a zero point"


def _of_lstm(layer: layers.Gated, operands: Operands, runtime: str) -> Iterator[str]:
    """ONNX Runtime has no such kernel, so it computes as LiteRT does and has its limits."""
    x = operands["x"]
    yield from _of_recurrent_zero_points(operands)
    if layer.activation is None:  # LiteRT then reads a buffer that it has not written.
        yield "no activation"
    elif layer.activation != "tanh" and (x.is_quantized or runtime == "tflite_micro"):
        yield f"the activation {layer.activation}"
    if runtime == "tflite_micro":
        yield from _of_micro_lstm(layer, operands)
    elif x.kind == "int16":
        yield "int16 activations, which only tflite_micro runs"
    for role, tensor in operands.items():
        if role.endswith("recurrent"):
            weights = operands[role.replace("recurrent", "weights")]
            diagonal = len(tensor.shape) == 1
            if diagonal and (tensor.is_quantized or type(layer) is not layers.Lstm):
                yield "diagonal recurrent weights"
            elif not diagonal and tensor.dtype != weights.dtype:
                yield "weights of several types"
    if isinstance(layer, layers.Lstm) and x.is_quantized:
        yield from _of_integer_lstm(layer, operands, runtime)
    if isinstance(layer, layers.BidirectionalLstm):
        yield from _of_both_directions(layer, operands)


def _of_svdf(layer: layers.Svdf, operands: Operands, runtime: str) -> Iterator[str]:
    x = operands["x"]
    yield from _of_recurrent_zero_points(operands)
    if runtime == "tflite_micro":
        if operands["weights"].dtype != x.dtype:
            yield "hybrid weights"
        if "bias" not in operands:
            yield "no bias"
    elif x.is_quantized:
        if operands["memory"].kind == "int8":
            yield "an int8 state, which only tflite_micro runs"
        if layer.activation != "relu":
            yield "codes and an activation other than relu"


def _of_recurrent_zero_points(operands: Operands) -> Iterator[str]:
    for role, tensor in operands.items():
        may_have_one = tensor.kind == "int8" and role in ("x", "hidden", "memory")
        if tensor.is_quantized and any(tensor.zero_point) and not may_have_one:
            yield f"a zero point in its {role}"


def _of_both_directions(layer: layers.BidirectionalLstm, operands: Operands) -> Iterator[str]:
    x = operands["x"]
    if operands["forward_cell_recurrent"].shape != operands["backward_cell_recurrent"].shape:
        yield "directions of two sizes"
    # LiteRT steps through the second input by the size of the first.
    if not layer.time_major and operands.get("aux_x", x).shape != x.shape:
        yield "batch-major inputs of two sizes"
    # It steps through the state by the size of the output.
    if not layer.time_major and layer.merge_outputs and x.shape[0] > 1:
        yield "merged outputs for a batch-major batch"


def _of_micro_lstm(layer: layers.Gated, operands: Operands) -> Iterator[str]:
    if type(layer) is not layers.Lstm:
        yield "any operands, for lack of a kernel"
        return
    extras = {
        "forget_peephole": "peepholes",
        "forget_norm": "layer norm",
        "projection": "a projection",
    }
    yield from (what for role, what in extras.items() if role in operands)
    if "input_weights" not in operands:
        yield "no input gate"
    if len(operands["forget_recurrent"].shape) == 1:
        yield "diagonal recurrent weights"
    if operands["forget_weights"].is_quantized and not operands["x"].is_quantized:
        yield "hybrid weights"


def _of_integer_lstm(layer: layers.Lstm, operands: Operands, runtime: str) -> Iterator[str]:
    (scale,) = operands["cell"].scale
    bits = 15 + math.log2(scale)
    integer_bits = range(-4, 11) if runtime == "tflite_micro" else range(7)
    if abs(bits - round(bits)) > 1e-3 or round(bits) not in integer_bits:
        yield f"a cell state of scale {scale:g}"
    if "forget_peephole" in operands:  # LiteRT takes their rows to be as long as the output's.
        cells, outputs = operands["output_weights"].shape[0], operands["output_recurrent"].shape[-1]
        x = operands["x"].shape
        rows_at_once = x[-2] if layer.time_major or len(x) == 2 else 1
        if outputs > cells or (outputs < cells and rows_at_once > 1):
            yield f"peepholes on codes, {cells} cells and {outputs} outputs"
    finest = operands["hidden"].scale[0] if "projection" in operands else 0
    if 0 < layer.cell_clip < scale or 0 < layer.projection_clip < finest:
        yield "a clip of less than a step"
    if runtime != "tflite_micro":
        named = zip(("input", "forget", "cell", "output"), layer.gate_scales, strict=False)
        scales = [layer.gated_scale, *(s for gate, s in named if f"{gate}_norm" in operands)]
        if not all(1e-30 < s < 1e30 for s in scales) or not -128 <= layer.gated_zero_point < 128:
            yield "intermediate tensors that lack usable scales or zero points"
