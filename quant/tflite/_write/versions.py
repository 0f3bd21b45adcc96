"""Operator versions, by which an older runtime knows that it lacks a kernel and refuses a file.

They are those that LiteRT's converter writes, even where it overlooks a dtype.
"""

from collections.abc import Iterator

import numpy as np

from quant.tflite._operators import OPERATORS
from quant.tflite._schema import Table, read_options
from quant.tflite._subgraph import Subgraph, inputs_of

_INT8 = {"int8": 2}
_INT16 = {"int16": 3, "int8": 2}
_EITHER = {"int16": 2, "int8": 2}

# An operator has the version of its first entry whose `_traits` it has all of, or else version 1.
_VERSIONS: dict[str, dict[str, int]] = {
    "CONV_2D": {
        "int16, int8 weights, quantized_bias_type": 8,
        "grouped": 6,
        "int8, int4 weights": 7,
        "int8": 3,
        "float32, int8 weights, per channel": 5,
        "float32, int8 weights": 2,
    },
    "DEPTHWISE_CONV_2D": {
        "float32, int8 weights, per channel": 6,
        "float32, int8 weights": 4,
        "int8, int4 weights": 7,
        "int8": 3,
        "dilated": 2,
    },
    "TRANSPOSE_CONV": {"activation": 4, "bias": 3, "int8 weights": 2},
    "FULLY_CONNECTED": {
        "int16, int4 weights": 13,
        "float32, int8 weights, per channel": 12,
        "int16, int8 weights, quantized_bias_type": 11,
        "sparse weights": 8,
        "int16, int16 weights": 7,
        "2 inputs": 6,
        "keep_num_dims": 5,
        "int8, int4 weights": 10,
        "int8": 4,
        "float32, int8 weights, asymmetric_quantize_inputs": 9,
        "float32, int8 weights": 3,
    },
    "BATCH_MATMUL": {**_INT16, "int8 b, asymmetric_quantize_inputs": 4},
    "ADD": {"unscaled int16": 5, "int64": 4, "int16, pot_scale_int16": 1, **_INT16},
    "SUB": {
        "int16, no pot_scale_int16": 5,
        "int64": 4,
        "broadcast, over 4 axes": 3,
        **_INT8,
    },
    "MUL": {"unscaled int16": 7, "complex64": 6, "int64": 5, "int16": 4, "scales up": 3, **_INT8},
    "DIV": {"broadcast, over 4 axes": 2},
    "FLOOR_DIV": {"int16": 3, "int8": 3, "float32": 2},
    "MAXIMUM": {"int16": 4, "broadcast, over 4 axes": 3, **_INT8},
    "MINIMUM": {"int16": 4, "broadcast, over 4 axes": 3, **_INT8},
    **dict.fromkeys(["FLOOR_MOD", "EXP", "LOG", "SQRT", "REDUCE_PROD"], _EITHER),
    "ABS": {"int32": 5, "unscaled int16": 4, **_INT16},
    "SIGN": {"int32": 2},
    "EQUAL": {"int16": 5, **_INT8},
    "NOT_EQUAL": {"int16": 4, **_INT8},
    **dict.fromkeys(["LESS", "GREATER_EQUAL"], _INT16),
    **dict.fromkeys(["GREATER", "LESS_EQUAL", "SQUARED_DIFFERENCE", "SUM"], _INT8),
    **dict.fromkeys(["MEAN", "REDUCE_MAX", "REDUCE_MIN", "SOFTMAX", "RSQRT"], _INT16),
    **dict.fromkeys(["LOG_SOFTMAX", "L2_NORMALIZATION"], _INT8),
    "ARG_MAX": {"bool": 3, **_INT8},
    "ARG_MIN": {"bool": 3, **_INT8},
    "TOPK_V2": {"int16 result": 3, **_INT8},
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "LOGISTIC", "TANH", "RELU6"], _INT16),
    "RELU": {**_INT16, "uint8": 2},
    "LEAKY_RELU": {"int16": 2},
    "GELU": {**_INT8, "uint8": 2},
    "RESIZE_BILINEAR": {"int16": 4, "half_pixel_centers": 3, **_INT8},
    "RESIZE_NEAREST_NEIGHBOR": {"int16": 4, "half_pixel_centers": 3, "align_corners": 3, **_INT8},
    "QUANTIZE": {"int16 result": 2},
    "DEQUANTIZE": {"int4": 6, "float16": 3, "int8, several scales": 5, **_INT16},
    "CAST": {"float16": 5, "int8": 3, "int8 result": 3},
    "TRANSPOSE": {"over 5 axes": 6, "int16": 5, "over 4 axes": 4, "bool": 3, **_INT8},
    "REVERSE_V2": {"int8": 3, "bool": 2},
    **dict.fromkeys(["DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "SPLIT_V"], _INT8),
    "SPACE_TO_BATCH_ND": {"int16": 4, "3 axes": 3, **_INT8},
    "BATCH_TO_SPACE_ND": {"int16": 4, "3 axes": 3, **_INT8},
    "STRIDED_SLICE": {
        "offset": 8,
        "ellipsis_mask": 6,
        "new_axis_mask": 6,
        "over 4 axes": 4,
        "bool": 3,
        **_INT8,
    },
    "SLICE": {"over 4 axes": 5, "int16": 4, **_INT8},
    "DYNAMIC_UPDATE_SLICE": {"int16": 4, "int64 starts": 2},
    "SPLIT": {"int16": 4, "int32": 3, **_INT8},
    "UNPACK": {"int16": 4, "bool": 3, **_INT8, "uint8": 2},
    **dict.fromkeys(["CONCATENATION", "PACK", "MIRROR_PAD"], _INT16),
    "PAD": {"bool": 5, "over 4 axes": 4, **_INT16},
    "PADV2": {"bool": 5, "over 4 axes": 4, **_INT16},
    "FILL": {"int16": 3, "int8": 3, "bool": 2},
    "BROADCAST_TO": {"int16": 3, "int8": 3, "any": 2},
    "TILE": {"int8": 3},
    "GATHER": {"int4": 7, "int16 indices": 6, "batch_dims": 5, "int16": 4, "bool": 3, **_INT8},
    "GATHER_ND": {"bool": 5, "int16 indices": 4, "int16": 3},
    "EMBEDDING_LOOKUP": {"int4": 4, "several scales": 4},
    "SELECT": {"5 axes": 3},
}


def raise_versions(subgraph: Subgraph) -> None:
    """Give each operator code at least the version that a graph's uses of it need."""
    for operator in subgraph.operators:
        code = subgraph.inlined.codes[operator.opcodeIndex]
        code.version = max(code.version, version(subgraph, operator))


def version(subgraph: Subgraph, operator: Table) -> int:
    """The version that LiteRT's converter gives an operator."""
    entries = _VERSIONS.get(subgraph.operator_name(operator), {})
    traits = set(_traits(subgraph, operator)) if entries else set()
    return next((n for needed, n in entries.items() if traits >= set(needed.split(", "))), 1)


def _traits(subgraph: Subgraph, operator: Table) -> Iterator[str]:
    """All that `_VERSIONS` may ask about an operator. A bare dtype is that of its main operand."""
    name = subgraph.operator_name(operator)
    operands, _ = OPERATORS[name].name_inputs(inputs_of(operator))
    x = operands.get("x", next(iter(operands.values())))
    rank = max(len(subgraph.shape(index)) for index in operands.values())
    yield from ("any", f"{len(operator.inputs)} inputs", f"{rank} axes")
    yield from (f"over {fewer} axes" for fewer in range(rank))
    yield from (subgraph.dtype(x), subgraph.kind(x), *operands)
    yield from (f"{subgraph.dtype(index)} {role}" for role, index in operands.items())
    yield from (f"{subgraph.dtype(index)} result" for index in operator.outputs)
    options = read_options(name, operator)
    yield from (option if value else f"no {option}" for option, value in options.items())

    def scales(index: int) -> np.ndarray:
        scale = getattr(subgraph.entry(index).quantization, "scale", None)
        return np.array([] if scale is None else scale, np.float32)

    if len(scales(x)) > 1:
        yield "several scales"
    if options.get("dilation", (1, 1)) != (1, 1):
        yield "dilated"
    if (weights := operands.get("weights")) is not None:
        shape = subgraph.shape(weights)
        if len(scales(weights)) == shape[3 if name == "DEPTHWISE_CONV_2D" else 0]:
            yield "per channel"
        if subgraph.shape(x)[3:] not in ((), shape[3:]):
            yield "grouped"
        if subgraph.entry(weights).sparsity is not None:
            yield "sparse weights"
    if (b := operands.get("b")) is not None:
        if subgraph.shape(x) != subgraph.shape(b):
            yield "broadcast"
        if name == "MUL" and np.any(scales(x) * scales(b) / scales(operator.outputs[0]) >= 1):
            yield "scales up"
