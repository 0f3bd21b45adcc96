"""Which layers with quantized weights XNNPACK leaves to LiteRT's own kernels."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import replace

from quant._graph import layers
from quant._graph.tensor import Tensor
from quant.tflite._operators import Options
from quant.tflite._schema import Table, schema


def with_delegation(
    layer: layers.Weighted,
    operands: Mapping[str, Tensor],
    options: Options,
    computed: Collection[str],
    entry: Table,
) -> layers.Weighted:
    """The layer, told whether XNNPACK takes it.

    Args:
        layer: A layer whose shapes fit.
        operands: Its operands.
        options: Its options, as the file has them.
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
    is_static = all(role == "x" for role in computed)
    return replace(layer, delegated=takes_weights and is_static and _has_kernel(layer, x, options))


def _has_kernel(layer: layers.Weighted, x: Tensor, options: Options) -> bool:
    if x.kind == "int16":
        return False
    if isinstance(layer, layers.DepthwiseConv):
        return x.is_quantized
    if isinstance(layer, layers.TransposedConv) and options["padding"] == "same":
        return all(map(operator.ge, layer.window.shape, layer.window.strides))
    return True
