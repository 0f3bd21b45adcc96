"""The custom op that ends an SSD detector. Its options are a FlexBuffers map."""

import importlib
import struct
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.base import Operator, Options

_MOST_BYTES, _MOST_ENTRIES = 2**16, 256

# The reader checks nothing, so damage surfaces as any of these.
_DAMAGE = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError, struct.error)
_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")

# What the kernel reads for an option that is left out.
_INTEGERS = {
    "num_classes": 0,
    "max_detections": 0,
    "max_classes_per_detection": 0,
    "detections_per_class": 100,
    "use_regular_nms": 0,
}
_FLOATS = dict.fromkeys(("nms_score_threshold", "nms_iou_threshold", *_SCALES), 0.0)


class _Detect(Operator):
    def read_custom(self, raw: bytes) -> Options:
        options = _INTEGERS | _FLOATS | _read_numbers(raw, [*_INTEGERS, *_FLOATS])
        for name in _INTEGERS:
            require(abs(options[name]) < 2**31, f"its {name} must fit int32", options[name])
        with np.errstate(over="ignore"):
            floats = {name: float(np.float32(options[name])) for name in _FLOATS}
        return floats | {name: int(options[name]) for name in _INTEGERS}

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        return layers.Detect(
            num_classes=options["num_classes"],
            max_detections=options["max_detections"],
            min_score=options["nms_score_threshold"],
            max_iou=options["nms_iou_threshold"],
            scales=tuple(options[name] for name in _SCALES),
            by_class=bool(options["use_regular_nms"]),
            detections_per_class=options["detections_per_class"],
            classes_per_detection=options["max_classes_per_detection"],
        )


def _read_numbers(raw: bytes, names: Collection[str]) -> dict[str, float]:
    """The entries of a map that are among `names`. A `ValueError` says what is damaged.

    Nothing else is followed, so vectors and maps inside this one cost no time.
    """
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"its options must take at most {_MOST_BYTES} bytes, got {len(raw)}")
    try:
        entries = _entries(raw)
        found = {name: _number(entries[name]) for name in names if name in entries}
    except _DAMAGE:
        raise ValueError(
            f"its options must be a FlexBuffers map with at most {_MOST_ENTRIES} keys, in order"
        ) from None
    if others := [name for name, value in found.items() if value is None]:
        raise ValueError(f"its option {others[0]} must be a number")
    return {name: value for name, value in found.items() if value is not None}


def _entries(raw: bytes) -> dict[str, Any]:
    """A reference to each value that is not null."""
    table = importlib.import_module("flatbuffers.flexbuffers").GetRoot(raw).AsMap
    if len(table) > _MOST_ENTRIES:
        raise ValueError("too many keys")
    keys = [bytes(table.Keys[i].AsKeyBytes) for i in range(len(table))]
    if keys != sorted(set(keys)):
        raise ValueError("a runtime's search would miss some keys")
    return {key.decode("latin-1"): table[i] for i, key in enumerate(keys) if not table[i].IsNull}


def _number(reference: Any) -> float | None:
    return reference.Value if reference.IsNumeric or reference.IsBool else None


OPERATORS = {
    "TFLite_Detection_PostProcess": _Detect(layers.Detect, ("encodings", "scores", "anchors")),
}
