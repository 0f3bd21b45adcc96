"""LiteRT's generated schema, and how its names map to a graph's."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from quant.tflite._operators import OPERATORS, Options

Table: TypeAlias = Any
"""An object of one of the schema's generated classes, which have no types."""

# Options that have a field for the height and one for the width.
_PAIRS = {
    "strides": ("strideH", "strideW"),
    "dilation": ("dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
# The values of enumerated options, in the schema's order.
_ENUMS: dict[str, tuple[str | None, ...]] = {
    "padding": ("same", "valid"),
    "activation": (None, "relu", "relu_n1_to_1", "relu6"),
    "quantized_bias_type": (None, "float16", "int32", "uint8", "int64"),
    "recurrent_activation": (None, "relu", "relu_n1_to_1", "relu6", "tanh"),
    "kernel_type": ("full",),
    "mode": ("reflect", "symmetric"),
}


def schema() -> Any:
    """The module of generated classes, imported on first use."""
    try:
        return importlib.import_module("ai_edge_litert.schema_py_generated")
    except ImportError as error:
        raise ImportError(
            "quant.tflite needs LiteRT's schema. Run `pip install ai-edge-litert`, or "
            "`pip install '.[tflite]'` in a clone of xops."
        ) from error


@functools.cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(getattr(schema(), enum))
    return {value: name for name, value in members.items() if not name.startswith("_")}


def operator_name(code: Table) -> str:
    """Old files use only the deprecated field, and new ones saturate it."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = enum_names("BuiltinOperator").get(number, f"operator {number}")
    if name != "CUSTOM":
        return name
    custom = text(code.customCode)
    is_supported = custom in OPERATORS and not hasattr(schema().BuiltinOperator, custom)
    return custom if is_supported else f"custom op {custom!r}"


def at(entries: Sequence[Table] | None, index: int, what: str) -> Table:
    """The entry that a file refers to, or a `ValueError` that says `what` is missing."""
    if entries is None or not 0 <= index < len(entries):
        raise ValueError(f"it refers to {what} {index}, but has {len(entries or [])}")
    return entries[index]


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def read_options(name: str, entry: Table) -> Options:
    """An operator's options. Raises `NotImplementedError` with the name of one that cannot run."""
    operator = OPERATORS[name]
    if not hasattr(schema().BuiltinOperator, name):
        return operator.read_custom(bytes(freeze(entry.customOptions)))
    if not operator.options:
        return {}
    expected = getattr(schema(), f"{operator.table}OptionsT")
    table = entry.builtinOptions or expected()
    if not isinstance(table, expected):
        raise ValueError(f"it has the options of another layer, {type(table).__name__[:-1]}")
    for field in ("weightsFormat", "quantSpec"):
        if getattr(table, field, None) is not None and np.any(getattr(table, field)):
            raise NotImplementedError(f"{name} with {field}")
    options: Options = {}
    for option in operator.options:
        if option in _PAIRS:
            options[option] = tuple(getattr(table, field) for field in _PAIRS[option])
        elif option in _ENUMS:
            number = getattr(table, _field(option))
            if number not in range(len(_ENUMS[option])):
                enum = enum_names("ActivationFunctionType") if "activation" in option else {}
                raise NotImplementedError(f"{name} with {option} {enum.get(number, number)}")
            options[option] = _ENUMS[option][number]
        else:
            options[option] = freeze(getattr(table, _field(option)))
    if "pot_scale_int16" in options and entry.builtinOptions is None:
        options["pot_scale_int16"] = False  # Without a table, LiteRT ignores the schema's default.
    return options


def write_options(name: str, options: Options) -> tuple[int, Table]:
    """The type code and the table of an operator's options."""
    operator = OPERATORS[name]
    if not operator.table:
        return 0, None
    table = getattr(schema(), f"{operator.table}OptionsT")()
    for option in operator.options:
        if option in _PAIRS:
            vars(table).update(zip(_PAIRS[option], options[option], strict=True))
        elif option in _ENUMS:
            setattr(table, _field(option), _ENUMS[option].index(options[option]))
        else:
            setattr(table, _field(option), options[option])
    return getattr(schema().BuiltinOptions, f"{operator.table}Options"), table


def freeze(value: Any) -> Any:
    """A vector or matrix as tuples. An absent vector is empty."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(freeze, value or ())) if isinstance(value, list | None) else value


def _field(option: str) -> str:
    """The schema's name for an option."""
    if option.endswith("activation"):
        return "fusedActivationFunction"
    first, *rest = option.split("_")
    return first + "".join(map(str.title, rest))
