"""The types of the ops' options, for annotating code that passes them on."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

__all__ = [
    "BagReduction",
    "Coordinates",
    "Encoding",
    "FilterPadding",
    "GridCoordinates",
    "GridPadding",
    "IndexMode",
    "Interpolation",
    "MeanRounding",
    "Metric",
    "Padding",
    "PerAxis",
    "QuantileMethod",
    "RoundMode",
    "ScanReduction",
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

QuantileMethod: TypeAlias = Literal["linear", "lower", "higher", "midpoint", "nearest"]
"""The `method` of `quantile`: what it gives between two values."""

IndexMode: TypeAlias = Literal["drop", "clip", "error"]
"""The `mode` of a gather or a scatter: what becomes of an index out of range."""

ScatterReduction: TypeAlias = Literal["set", "add", "mul", "min", "max", "mean", "sum", "prod"]
"""The `reduce` of `scatter_nd_update` and `scatter_along_axis`."""

SegmentReduction: TypeAlias = Literal[
    "sum", "mean", "prod", "min", "max", "logsumexp", "var", "std", "argmin", "argmax", "add", "mul"
]
"""The `reduce` of `segment_reduce`."""

ScanReduction: TypeAlias = Literal["sum", "prod", "min", "max", "logsumexp", "add", "mul"]
"""The `reduce` of `segment_scan`."""

BagReduction: TypeAlias = Literal["sum", "mean", "max", "add"]
"""The `reduce` of `embedding_bag`."""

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

GridPadding: TypeAlias = Literal["zeros", "border", "reflection", "wrap"]
"""The `padding` of `grid_sample`: what lies outside the image."""

GridCoordinates: TypeAlias = Literal["normalized", "pixels"]
"""The `coordinates` of `grid_sample`: the units of its grid."""

FilterPadding: TypeAlias = Literal["symmetric", "reflect", "edge", "wrap", "zeros"]
"""The `padding` of `gaussian_filter`: what lies outside the image, by `jnp.pad`'s names."""

Metric: TypeAlias = Literal["euclidean", "squared", "manhattan", "cosine"]
"""The `metric` of `pairwise_distance` and `nearest_neighbors`."""
