"""Things that a file can say and that its runtime ignores, or refuses to run.

Computing what such a file says would give values that no interpreter does.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.tensor import Tensor
from quant.tflite import _int16_limits, _product_limits, _recurrent_limits
from quant.tflite._operators import Options


def contradictions(
    node: Node,
    options: Options,
    tensors: Mapping[str, Tensor],
    computed: Collection[str],
    runtime: str,
) -> Iterator[str]:
    """Each thing about a node that `runtime` would not compute as the file says.

    `computed` names its inputs that are not constants.
    """
    layer, result = node.layer, tensors[node.results[0]]
    operands = {role: tensors[name] for role, name in node.operands.items()}
    if isinstance(layer, layers.Softmax) and result.is_quantized and not 0 < layer.beta < np.inf:
        yield f"a beta of {layer.beta}"
    if isinstance(layer, layers.LeakyRelu) and result.is_quantized and not np.isfinite(layer.alpha):
        yield f"an alpha of {layer.alpha}"
    if isinstance(layer, layers.ResizeBilinear):
        yield from _of_sampling(layer, result, runtime)
    if isinstance(layer, layers.EmbeddingLookup):
        yield from _of_table(operands["x"], result)
    if isinstance(layer, layers.Gated):
        yield from _recurrent_limits.of_lstm(layer, operands, runtime)
    if isinstance(layer, layers.Svdf):
        yield from _recurrent_limits.of_svdf(layer, operands, runtime)
    if isinstance(layer, layers.Detect) and runtime == "tflite_micro":
        if any(x.is_quantized for x in operands.values()):
            yield "quantized inputs"
        if layer.classes_per_detection > 1 and not layer.by_class:
            yield "several classes for each box"
    if isinstance(layer, layers.Weighted):
        yield from _product_limits.of_weights(layer, operands, runtime)
    if isinstance(layer, layers.BatchMatMul):
        yield from _product_limits.of_factors(operands, "b" in computed, runtime)
    if runtime == "onnxruntime":  # It reads no such file, and lends only its arithmetic.
        return
    if isinstance(layer, layers.DepthwiseConv):
        multiplier = options["depth_multiplier"]
        yield from _product_limits.of_multiplier(layer, multiplier, operands, runtime)
    yield from _int16_limits.of_layer(layer, operands, result, runtime)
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


def _of_compared(
    layer: layers.Layer, operands: Mapping[str, Tensor], runtime: str
) -> Iterator[str]:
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
