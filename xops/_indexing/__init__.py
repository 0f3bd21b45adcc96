"""The indexing ops."""

from xops._indexing.gather import gather_nd
from xops._indexing.padding import remove_padding, restore_padding
from xops._indexing.scatter import scatter_nd, scatter_nd_update
from xops._indexing.segments import segment_reduce

__all__ = [
    "gather_nd",
    "remove_padding",
    "restore_padding",
    "scatter_nd",
    "scatter_nd_update",
    "segment_reduce",
]
