"""The array ops that JAX lacks, gets wrong or runs slowly."""

from xops import extend
from xops._arithmetic import (
    ceil,
    deg2rad,
    divmod,
    floor,
    floor_divide,
    fmod,
    rad2deg,
    remainder,
    round,
    trunc,
)
from xops._binning import digitize, discretize, histogram, quantile_bins, searchsorted
from xops._indexing import (
    gather_nd,
    remove_padding,
    restore_padding,
    scatter_nd,
    scatter_nd_update,
    segment_reduce,
)
from xops._mapping import Spec, map, output_spec, vectorized_map
from xops._windows import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    depthwise_conv,
    max_pool,
    max_unpool,
    resize,
)

__all__ = [
    "Spec",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "ceil",
    "deg2rad",
    "depthwise_conv",
    "digitize",
    "discretize",
    "divmod",
    "extend",
    "floor",
    "floor_divide",
    "fmod",
    "gather_nd",
    "histogram",
    "map",
    "max_pool",
    "max_unpool",
    "output_spec",
    "quantile_bins",
    "rad2deg",
    "remainder",
    "remove_padding",
    "resize",
    "restore_padding",
    "round",
    "scatter_nd",
    "scatter_nd_update",
    "searchsorted",
    "segment_reduce",
    "trunc",
    "vectorized_map",
]
