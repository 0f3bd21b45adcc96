"""The indexing ops."""

from xops._indexing.along_axis import scatter_along_axis
from xops._indexing.gather import gather_nd
from xops._indexing.padding import remove_padding, restore_padding
from xops._indexing.scatter import scatter_nd, scatter_nd_update
from xops._indexing.segments import segment_reduce, segment_softmax

__all__ = [
    "gather_nd",
    "remove_padding",
    "restore_padding",
    "scatter_along_axis",
    "scatter_nd",
    "scatter_nd_update",
    "segment_reduce",
    "segment_softmax",
]
