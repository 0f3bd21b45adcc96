"""The array ops that JAX lacks, gets wrong or runs slowly."""

from xops import extend, typing
from xops._arithmetic.angles import deg2rad, rad2deg
from xops._arithmetic.division import divmod, floor_divide, fmod, remainder
from xops._arithmetic.rounding import ceil, floor, round, trunc
from xops._binning.counts import discretize, histogram
from xops._binning.quantiles import quantile, quantile_bins
from xops._binning.search import digitize, searchsorted
from xops._filters.gaussian import gaussian_filter
from xops._filters.linear import linear_filter
from xops._indexing.along_axis import scatter_along_axis
from xops._indexing.gather import gather_nd
from xops._indexing.padding import remove_padding, restore_padding
from xops._indexing.scans import segment_scan
from xops._indexing.scatter import scatter_nd, scatter_nd_update
from xops._indexing.segments import segment_reduce, segment_softmax
from xops._mapping.maps import map, vectorized_map
from xops._mapping.spec import Spec, output_spec
from xops._points.distances import pairwise_distance
from xops._points.neighbors import nearest_neighbors
from xops._points.norm import norm
from xops._sampling.bags import embedding_bag
from xops._sampling.grids import affine_grid, grid_sample
from xops._sampling.roi_align import roi_align
from xops._sampling.suppression import non_max_suppression
from xops._windows.depthwise.conv import depthwise_conv
from xops._windows.patches import fold, unfold
from xops._windows.pooling.average import adaptive_avg_pool, avg_pool
from xops._windows.pooling.lp import lp_pool
from xops._windows.pooling.maximum import adaptive_max_pool, max_pool
from xops._windows.pooling.unpool import max_unpool
from xops._windows.resize import resize

__all__ = [
    "Spec",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "ceil",
    "deg2rad",
    "depthwise_conv",
    "digitize",
    "discretize",
    "divmod",
    "embedding_bag",
    "extend",
    "floor",
    "floor_divide",
    "fmod",
    "fold",
    "gather_nd",
    "gaussian_filter",
    "grid_sample",
    "histogram",
    "linear_filter",
    "lp_pool",
    "map",
    "max_pool",
    "max_unpool",
    "nearest_neighbors",
    "non_max_suppression",
    "norm",
    "output_spec",
    "pairwise_distance",
    "quantile",
    "quantile_bins",
    "rad2deg",
    "remainder",
    "remove_padding",
    "resize",
    "restore_padding",
    "roi_align",
    "round",
    "scatter_along_axis",
    "scatter_nd",
    "scatter_nd_update",
    "searchsorted",
    "segment_reduce",
    "segment_scan",
    "segment_softmax",
    "trunc",
    "typing",
    "unfold",
    "vectorized_map",
]
