"""The custom op that ends an SSD detector."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quant._graph import layers
from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant.tflite._operators.flexbuffers import read_numbers
from quant.tflite._operators.spelling import Operator, Options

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


@dataclass(frozen=True)
class _Detect(Operator):
    def read_custom(self, raw: bytes) -> Options:
        options = _INTEGERS | _FLOATS | read_numbers(raw, [*_INTEGERS, *_FLOATS])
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


OPERATORS = {
    "TFLite_Detection_PostProcess": _Detect(layers.Detect, ("encodings", "scores", "anchors")),
}
