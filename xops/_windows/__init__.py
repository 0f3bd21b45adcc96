"""Pooling, patches, resizing and depthwise convolution."""

from xops._windows.average import adaptive_avg_pool, avg_pool
from xops._windows.depthwise import depthwise_conv
from xops._windows.maximum import adaptive_max_pool, max_pool
from xops._windows.norms import lp_pool
from xops._windows.patches import fold, unfold
from xops._windows.resizing import resize
from xops._windows.routing import max_unpool

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "depthwise_conv",
    "fold",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "resize",
    "unfold",
]
