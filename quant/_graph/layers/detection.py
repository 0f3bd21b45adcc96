"""The layer that turns an SSD network's outputs into detections."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.layers.base import Layer, Result, require
from quant._graph.tensor import Shape
from quant._ops import detection
from quant._tensor.arguments import reals
from quant._tensor.qarray import QArray

_MOST_ROWS = 2**20


@dataclass(frozen=True)
class Detect(Layer):
    """Decode boxes, and keep the best that do not overlap.

    It takes `encodings` of shape `(1, anchors, 4 or more)`, `scores` of shape
    `(1, anchors, classes)`, with or without a background class in front, and `anchors` of shape
    `(anchors, 4)`. It gives rows of boxes, of classes and of scores, which are zeros where they
    are unused, and the number of detections. The boxes and the scores have a derivative.

    Attributes:
        num_classes: How many classes there are, without the background.
        max_detections: The most boxes to keep.
        min_score: The least score of a box that is kept.
        max_iou: A box is dropped if its intersection over union with a better one is more.
        scales: What the encodings of y, x, height and width are divided by.
        by_class: Whether each class has boxes of its own. Otherwise a box has its best score.
        detections_per_class: With `by_class`, the most boxes of one class.
        classes_per_detection: Without `by_class`, how many rows each box takes, one for each of
            its best classes. With it the results are as long, and the extra rows are unused.
    """

    label = "TFLite_Detection_PostProcess"
    multiple_results = True
    fixed = ("anchors",)

    num_classes: int
    max_detections: int
    min_score: float
    max_iou: float
    scales: tuple[float, ...]
    by_class: bool = False
    detections_per_class: int = 100
    classes_per_detection: int = 1

    def shape(self, encodings: Shape, scores: Shape, anchors: Shape) -> list[Shape]:
        self._check_options()
        require(anchors[1:] == (4,), "the anchors must have shape (n, 4)", anchors)
        rows = (1, anchors[0])
        fits = encodings[:-1] == rows and encodings[-1] >= 4
        require(fits, f"the boxes must have shape (1, {anchors[0]}, 4 or more)", encodings)
        classes = (*rows, self.num_classes)
        fits = scores in (classes, (*rows, self.num_classes + 1))
        require(fits, f"the scores must have shape {classes}, or one more class", scores)
        return [(1, self._rows, 4), (1, self._rows), (1, self._rows), (1,)]

    def in_float(self, encodings: Array, scores: Array, anchors: Array) -> list[Result]:
        encodings, scores = encodings[0, :, :4], scores[0, :, -self.num_classes :]
        rule = detection.Suppression(
            self.max_detections,
            self.min_score,
            self.max_iou,
            self.detections_per_class if self.by_class else None,
            self.classes_per_detection,
        )
        results = detection.detect(encodings, scores, anchors, self.scales, rule)
        return [result[None].astype(jnp.float32) for result in results]

    def in_integers(
        self, encodings: Result, scores: Result, anchors: Result, *, out: Sequence[None]
    ) -> list[Result]:
        real = detection.dequantize_scores(scores) if isinstance(scores, QArray) else scores
        return self.in_float(reals(encodings), real, reals(anchors))

    @property
    def _rows(self) -> int:
        return self.max_detections * self.classes_per_detection

    def _check_options(self) -> None:
        counts = {
            "num_classes": self.num_classes,
            "max_detections": self.max_detections,
            "max_classes_per_detection": self.classes_per_detection,
            "detections_per_class": self.detections_per_class if self.by_class else 1,
        }
        for name, count in counts.items():
            require(count > 0, f"its {name} must be positive", count)
        require(self._rows <= _MOST_ROWS, f"it may give at most {_MOST_ROWS} rows", self._rows)
        require(0 < self.max_iou <= 1, "its IoU threshold must be in (0, 1]", self.max_iou)
        require(not np.isnan(self.min_score), "its score threshold must be a number", np.nan)
        sane = len(self.scales) == 4 and all(1e-30 < abs(scale) < 1e30 for scale in self.scales)
        require(sane, "its four scales must be neither zero nor huge", self.scales)
