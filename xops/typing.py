"""The types of the ops' options, for annotating code that passes them on."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

__all__ = [
    "Coordinates",
    "Encoding",
    "GridPadding",
    "IndexMode",
    "Interpolation",
    "MeanRounding",
    "Padding",
    "PerAxis",
    "RoundMode",
    "ScatterReduction",
    "SegmentReduction",
    "Side",
]

RoundMode: TypeAlias = Literal["half_even", "half_away", "half_up"]
"""The `mode` of `round`: where a tie goes."""

Side: TypeAlias = Literal["left", "right"]
"""The `side` of `searchsorted`."""

Encoding: TypeAlias = Literal["int", "one_hot", "multi_hot", "count"]
"""The `output` of `discretize`."""

IndexMode: TypeAlias = Literal["drop", "clip", "error"]
"""The `mode` of a gather or a scatter: what becomes of an index out of range."""

ScatterReduction: TypeAlias = Literal["set", "add", "mul", "min", "max", "mean"]
"""The `reduce` of `scatter_nd_update` and `scatter_along_axis`."""

SegmentReduction: TypeAlias = Literal[
    "sum", "mean", "prod", "min", "max", "logsumexp", "var", "std"
]
"""The `reduce` of `segment_reduce`."""

PerAxis: TypeAlias = int | Sequence[int]
"""The `strides` or `dilation` of a window: one number for all spatial axes, or one for each."""

Padding: TypeAlias = Literal["valid", "same", "VALID", "SAME"] | int | Sequence[int | Sequence[int]]
"""The `padding` of a window: a name, a number, or a number or `(before, after)` for each axis."""

MeanRounding: TypeAlias = Literal["half_away", "half_even", "half_up", "floor", "trunc"]
"""The `rounding` of `avg_pool`, for integers."""

Interpolation: TypeAlias = Literal["nearest", "linear", "cubic"]
"""The `method` of `resize` and `grid_sample`."""

Coordinates: TypeAlias = Literal["half_pixel", "align_corners", "asymmetric"]
"""The `coordinates` of `resize`: where each output samples the input."""

GridPadding: TypeAlias = Literal["zeros", "border", "reflection"]
"""The `padding` of `grid_sample`: what lies outside the image."""
