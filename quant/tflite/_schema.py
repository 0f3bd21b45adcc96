"""LiteRT's generated schema, and how its names map to a graph's."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from quant._model.layers import LAYER_TYPES

# Options whose fields are not simply their name in camel case.
_FIELDS = {
    "activation": "fusedActivationFunction",
    "strides": ("strideH", "strideW"),
    "dilation": ("dilationHFactor", "dilationWFactor"),
    "window": ("filterHeight", "filterWidth"),
}
# The values of enumerated options, in the schema's order.
_ENUMS = {"padding": ("same", "valid"), "activation": (None, "relu", "relu_n1_to_1", "relu6")}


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


def operator_name(code: Any) -> str:
    """Old files use only the deprecated field, and new ones saturate it."""
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = enum_names("BuiltinOperator").get(number, f"operator {number}")
    return f"custom op {text(code.customCode)!r}" if name == "CUSTOM" else name


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def tensor_names(tensors: Any) -> list[str]:
    """The file's names, with `#<index>` after any that is empty or already taken."""
    names: dict[str, None] = {}
    for index, tensor in enumerate(tensors):
        name = text(tensor.name)
        while not name or name in names:
            name += f"#{index}"
        names[name] = None
    return list(names)


def read_options(kind: str, table: Any) -> dict[str, Any]:
    """A layer's options. Raises `NotImplementedError` with the name of one that cannot run."""
    layer_type = LAYER_TYPES[kind]
    if not layer_type.options:
        return {}
    expected = getattr(schema(), f"{layer_type.table}OptionsT")
    table = table or expected()
    if not isinstance(table, expected):
        raise ValueError(f"it has the options of another layer, {type(table).__name__[:-1]}")
    for field in ("weightsFormat", "quantSpec"):
        if getattr(table, field, None) is not None and np.any(getattr(table, field)):
            raise NotImplementedError(f"{kind} with {field}")
    options: dict[str, Any] = {}
    value: Any
    for name in layer_type.options:
        field = _field(name)
        if isinstance(field, tuple):
            value = tuple(getattr(table, part) for part in field)
        else:
            value = freeze(getattr(table, field))
        if name in _ENUMS:
            if value not in range(len(_ENUMS[name])):
                enum = enum_names("Padding" if name == "padding" else "ActivationFunctionType")
                raise NotImplementedError(f"{kind} with {name} {enum.get(value, value)}")
            value = _ENUMS[name][value]
        options[name] = value
    return options


def write_options(kind: str, options: Mapping[str, Any]) -> tuple[int, Any]:
    """The type code and the table of a layer's options."""
    layer_type = LAYER_TYPES[kind]
    if not layer_type.table:
        return 0, None
    table = getattr(schema(), f"{layer_type.table}OptionsT")()
    for name in layer_type.options:
        field = _field(name)
        value: Any = _ENUMS[name].index(options[name]) if name in _ENUMS else options[name]
        vars(table).update(
            zip(field, value, strict=True) if isinstance(field, tuple) else {field: value}
        )
    return getattr(schema().BuiltinOptions, f"{layer_type.table}Options"), table


def freeze(value: Any) -> Any:
    """A vector or matrix as tuples. An absent vector is empty."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(map(freeze, value or ())) if isinstance(value, list | None) else value


def _field(option: str) -> Any:
    first, *rest = option.split("_")
    return _FIELDS.get(option, first + "".join(map(str.title, rest)))
