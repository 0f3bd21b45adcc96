"""Which layers with quantized weights XNNPACK leaves to LiteRT's own kernels."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from quant._graph import layers
from quant._graph.tensor import Tensor
from quant.tflite._schema import Table, schema


def with_delegation(
    layer: layers.Weighted, operands: Mapping[str, Tensor], computed: Collection[str], entry: Table
) -> layers.Weighted:
    """The layer, told whether XNNPACK takes it.

    Args:
        layer: A layer whose shapes fit.
        operands: Its operands.
        computed: The names of its inputs that are not constants.
        entry: The file's table for its weights.
    """
    x, weights = operands["x"], operands["weights"]
    if not weights.is_quantized:
        return layer
    if weights.kind == "int4":
        takes_weights = isinstance(layer, layers.Dense) and weights.shape[1] % 2 == 0
        if takes_weights and "bias" in computed and not x.is_quantized:
            # LiteRT then has a kernel of its own for 4 bits, which quantizes in another way.
            raise NotImplementedError(f"{layer.label} with hybrid int4 weights and a computed bias")
    elif weights.kind == "uint8":
        takes_weights = entry.quantization.quantizedDimension == 0
    else:
        takes_weights = entry.type == schema().TensorType.INT8 and not any(weights.zero_point)
    takes_input = x.kind != "int16" and (
        x.is_quantized or not isinstance(layer, layers.DepthwiseConv)
    )
    is_static = all(role == "x" for role in computed)
    return replace(layer, delegated=takes_weights and takes_input and is_static)
