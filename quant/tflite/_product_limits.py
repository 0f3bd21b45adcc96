"""What runtimes ignore or refuse in the layers that sum products."""

from collections.abc import Iterator, Mapping

from quant._graph import layers
from quant._graph.tensor import Tensor


def of_weights(
    layer: layers.Weighted, operands: Mapping[str, Tensor], runtime: str
) -> Iterator[str]:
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


def of_factors(operands: Mapping[str, Tensor], is_computed: bool, runtime: str) -> Iterator[str]:
    """The limits of a batched product, given whether its right side `is_computed`."""
    a, b = operands["a"], operands["b"]
    if a.is_quantized:
        if len(b.scale) > 1 and runtime != "onnxruntime":
            yield "a quantized left side, and a scale for each channel on the right"
    elif any(b.zero_point):
        yield "hybrid weights with a zero point"
    elif b.is_quantized and is_computed and runtime == "litert_xnnpack":
        yield "hybrid weights that are computed"


def of_multiplier(
    layer: layers.DepthwiseConv, multiplier: int, operands: Mapping[str, Tensor], runtime: str
) -> Iterator[str]:
    """The reference kernels go by the shapes alone, and TFLite Micro by the option alone."""
    x, weights = operands["x"], operands["weights"]
    by_shapes = weights.shape[3] // x.shape[3]
    # XNNPACK leaves the zero that some converters write to LiteRT's own kernels.
    by_xnnpack = runtime == "litert_xnnpack" and multiplier != 0 and layer.delegated
    if multiplier != by_shapes and (runtime == "tflite_micro" or by_xnnpack):
        yield f"a depth_multiplier of {multiplier}, where its shapes give {by_shapes}"
