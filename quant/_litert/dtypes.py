"""The kinds of tensor that each layer has a kernel for. `Tensor.kind` names the kinds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from quant._graph import layers

Operands: TypeAlias = Mapping[str, str]
Results: TypeAlias = Sequence[str]

_FLOAT = ("float32",)
_BYTES = ("int8", "uint8")
_SIGNED = ("int8", "int16")
_CODES = ("int8", "uint8", "int16")
_WIDE = ("int32", "int64")
_UNSCALED = ("unscaled int8", "unscaled int16")
_INDICES = (*_WIDE, "unscaled int16")
_NUMBERS = (*_FLOAT, *_CODES, *_WIDE, *_UNSCALED, "unscaled uint8")
_ORDERED = (*_NUMBERS, "bool")
_COMPLEX = ("complex64",)
COMPUTED = (*_ORDERED, *_COMPLEX)
"""The kinds of tensor that flow between layers. A constant may also be "float16" or "int4"."""

# Most layers have one kind for all operands and results. These are the kinds that it may be.
_ONE_KIND: dict[tuple[str, ...], list[type[layers.Layer]]] = {
    _FLOAT: [
        *(layers.Atan2, layers.Cos, layers.Sin, layers.Square),
        *(layers.Ceil, layers.Floor, layers.Round),
    ],
    (*_FLOAT, "int8"): [layers.Elu],
    (*_FLOAT, *_BYTES): [
        *(layers.HardSwish, layers.ReluMinusOneToOne, layers.ReluZeroToOne),
        *(layers.L2Normalize, layers.LogSoftmax),
    ],
    (*_FLOAT, *_SIGNED): [layers.Exp, layers.Log, layers.Rsqrt, layers.Sqrt],
    (*_FLOAT, *_SIGNED, "int32"): [layers.SquaredDifference],
    (*_FLOAT, *_SIGNED, "int32", "unscaled int16"): [layers.Absolute],
    (*_FLOAT, *_SIGNED, *_WIDE): [layers.Product],
    (*_FLOAT, *_SIGNED, *_WIDE, *_UNSCALED): [layers.Negate],
    (*_FLOAT, *_CODES): [
        *(layers.Gelu, layers.LeakyRelu, layers.Logistic, layers.Relu, layers.Relu6, layers.Tanh),
        *(layers.Pool, layers.ResizeBilinear, layers.ResizeNearest),
    ],
    (*_FLOAT, *_CODES, "int32"): [layers.Divide],
    (*_FLOAT, *_CODES, *_WIDE): [layers.Mean, layers.Subtract, layers.Sum],
    (*_FLOAT, *_CODES, *_WIDE, "unscaled int16"): [layers.Add],
    (*_FLOAT, *_CODES, *_WIDE, *_COMPLEX, "unscaled int16"): [layers.Multiply],
    (*_FLOAT, "int32"): [layers.AddMany, layers.Power, layers.Sign],
    (*_FLOAT, "int32", *_UNSCALED): [layers.FloorDivide],
    (*_FLOAT, *_WIDE): [layers.CumulativeSum],
    (*_FLOAT, *_WIDE, *_UNSCALED): [layers.FloorModulo],
    _NUMBERS: [layers.Maximum, layers.Minimum],
    _ORDERED: [layers.Concatenate, layers.Extreme, layers.Pad],
    COMPUTED: [
        *(layers.Reshape, layers.Squeeze, layers.ExpandDims, layers.Transpose),
        *(layers.Slice, layers.StridedSlice, layers.BroadcastTo, layers.Tile),
    ],
    ("bool",): [layers.AllTrue, layers.And, layers.AnyTrue, layers.Not, layers.Or],
}

# The kinds that an LSTM's operand may have, by the last word of its name. The default is float32.
_MATRICES = ("weights", "recurrent", "aux", "projection")
_HYBRID_LSTM = {
    **dict.fromkeys((*_MATRICES, "peephole"), ("int8",)),
    "recurrent": ("int8", "float32"),
}
_INT8_LSTM = {
    **dict.fromkeys(("x", "hidden", *_MATRICES), ("int8",)),
    **dict.fromkeys(("cell", "peephole", "norm"), ("int16",)),
    "bias": ("int32",),
}
_INT16_LSTM = _INT8_LSTM | {"x": ("int16",), "hidden": ("int16",), "bias": ("int64",)}


def accepts(layer: type[layers.Layer], operands: Operands, results: Results) -> bool:
    """Whether a layer runs on tensors of these kinds, by its own check or its nearest base's."""
    check = next(_CHECKS[base] for base in layer.__mro__ if base in _CHECKS)
    return check(operands, results)


def _one_kind(kinds: Sequence[str], operands: Operands, results: Results) -> bool:
    kind, *others = {*operands.values(), *results}
    return not others and kind in kinds


def _from_to(
    given: Sequence[str], made: Sequence[str], operands: Operands, results: Results
) -> bool:
    return _one_kind(given, operands, []) and results[0] in made


def _moving(operands: Operands, results: Results) -> bool:
    moved = dict(operands)
    indices, condition = moved.pop("indices", "int32"), moved.pop("condition", "bool")
    return indices in _INDICES and condition == "bool" and _one_kind(_ORDERED, moved, results)


def _update_slice(operands: Operands, results: Results) -> bool:
    moved = dict(operands)
    return moved.pop("starts") in _WIDE and _one_kind(_ORDERED, moved, results)


def _gather(operands: Operands, results: Results) -> bool:
    return _moving({**operands, "x": "int8"} if operands["x"] == "int4" else operands, results)


def _lookup(operands: Operands, results: Results) -> bool:
    dequantizes = operands["x"] in (*_CODES, "int4") and results[0] == "float32"
    return _moving({**operands, "x": "float32"} if dequantizes else operands, results)


def _prelu(operands: Operands, results: Results) -> bool:
    """The slopes `b` have 8 bits even if `a` has 16."""
    a = operands["a"]
    slopes = "int8" if a == "int16" else a
    return a in _FLOAT + _CODES and operands["b"] == slopes and results[0] == a


def _softmax(operands: Operands, results: Results) -> bool:
    widens = operands["x"] in _CODES and results[0] == "int16"
    return widens or _one_kind(_FLOAT + _CODES, operands, results)


def _top_k(operands: Operands, results: Results) -> bool:
    has_indices = list(results[1:]) in (["int32"], ["unscaled int16"])
    return has_indices and _one_kind(_NUMBERS, operands, results[:1])


def _weighted(
    signed: Sequence[str], wide: Sequence[str], operands: Operands, results: Results
) -> bool:
    """Floats and int8 codes take `signed` weights, and int16 codes take `wide` ones."""
    x = operands["x"]
    weights = {"float32": (*_FLOAT, *signed), "int8": signed, "uint8": ["uint8"], "int16": wide}
    sums = {"float32": _FLOAT, "int16": _WIDE}.get(x, ("int32",))
    has_kernel = operands["weights"] in weights.get(x, ()) and results[0] == x
    return has_kernel and operands.get("bias", sums[0]) in sums


def _dense(operands: Operands, results: Results) -> bool:
    widens = (operands["x"], results[0]) == ("uint8", "int16")
    kept = ["uint8"] if widens else results
    return _weighted(["int8", "int4"], ["int16", "int8", "int4"], operands, kept)


def _depthwise(operands: Operands, results: Results) -> bool:
    signed = ["int8", "int4"] if operands["x"] == "int8" else ["int8"]
    no_kernel = (operands["x"], operands.get("bias")) == ("int16", "int32")
    return _weighted(signed, ["int8"], operands, results) and not no_kernel


def _batch_matmul(operands: Operands, results: Results) -> bool:
    return (operands["a"], operands["b"], results[0]) in {
        ("float32", "float32", "float32"),
        ("float32", "int8", "float32"),
        ("int8", "int8", "int8"),
        ("int16", "int8", "int16"),
        ("int16", "int16", "int16"),
        ("unscaled int8", "unscaled int8", "int32"),
    }


def _lstm(operands: Operands, results: Results) -> bool:
    """Whether the kinds make a float, a hybrid, an int8 or an int16 LSTM."""
    return {*results} == {operands["x"]} and any(
        all(kind in table.get(role.split("_")[-1], _FLOAT) for role, kind in operands.items())
        for table in (_HYBRID_LSTM if "int8" in operands.values() else {}, _INT8_LSTM, _INT16_LSTM)
    )


def _bidirectional_lstm(operands: Operands, results: Results) -> bool:
    return operands["x"] == "float32" and _lstm(operands, results)


def _svdf(operands: Operands, results: Results) -> bool:
    roles = ("x", "weights", "time_weights", "bias", "memory")
    kernels = (
        ("float32", "float32", "float32", "float32", "float32"),
        ("float32", "int8", "int8", "float32", "float32"),
        ("int8", "int8", "int16", "int32", "int16"),
        ("int8", "int8", "int8", "int32", "int8"),
    )
    fits = any(operands.items() <= set(zip(roles, kinds, strict=True)) for kinds in kernels)
    return fits and results[0] == operands["x"]


def _detect(operands: Operands, results: Results) -> bool:
    alike = operands["encodings"] == operands["anchors"]
    return alike and {*operands.values()} <= {"float32", "uint8"} and {*results} == {"float32"}


_COMPARED = (*_FLOAT, *_CODES, *_WIDE)
_CHECKS: dict[type[layers.Layer], Callable[[Operands, Results], bool]] = {
    **{layer: partial(_one_kind, kinds) for kinds, some in _ONE_KIND.items() for layer in some},
    layers.Cast: partial(_from_to, (*COMPUTED, "float16"), COMPUTED),
    layers.Quantize: partial(_from_to, _FLOAT + _CODES, _CODES),
    layers.Dequantize: partial(_from_to, (*_CODES, "int4", "float16"), _FLOAT),
    layers.ArgMax: partial(_from_to, _ORDERED, _WIDE),
    layers.ArgMin: partial(_from_to, _ORDERED, _WIDE),
    layers.Equal: partial(_from_to, (*_COMPARED, "bool", "unscaled int16"), ["bool"]),
    layers.NotEqual: partial(_from_to, (*_COMPARED, "bool"), ["bool"]),
    layers.Ordering: partial(_from_to, (*_COMPARED, "unscaled int16"), ["bool"]),
    layers.RealFft: partial(_from_to, _FLOAT, _COMPLEX),
    layers.Magnitude: partial(_from_to, _COMPLEX, _FLOAT),
    layers.RealPart: partial(_from_to, _COMPLEX, _FLOAT),
    layers.ImaginaryPart: partial(_from_to, _COMPLEX, _FLOAT),
    layers.Moving: _moving,
    layers.UpdateSlice: _update_slice,
    layers.Gather: _gather,
    layers.EmbeddingLookup: _lookup,
    layers.Prelu: _prelu,
    layers.Softmax: _softmax,
    layers.TopK: _top_k,
    layers.Conv: partial(_weighted, ["int8", "int4"], ["int8", "int4"]),
    layers.TransposedConv: partial(_weighted, ["int8"], ["int8"]),
    layers.Dense: _dense,
    layers.DepthwiseConv: _depthwise,
    layers.BatchMatMul: _batch_matmul,
    layers.Gated: _lstm,
    layers.BidirectionalLstm: _bidirectional_lstm,
    layers.Svdf: _svdf,
    layers.Detect: _detect,
}
