"""Tools for defining an op that obeys the laws of every xops op."""

from xops.extend._arguments import (
    ArrayLike,
    check_choice,
    check_real,
    promote,
    public,
    static_value,
)
from xops.extend._call import Call
from xops.extend._exact import evenly, exact_divide, exact_multiply, in_turn, materialize
from xops.extend._host import check_fits, known, unwrap
from xops.extend._nested import Nested, classic_scan, open_jaxpr
from xops.extend._op import Op, op
from xops.extend._precision import accumulator
from xops.extend._sharding import even_length, may_be_split, mesh_of
from xops.extend._window import Window

__all__ = [
    "ArrayLike",
    "Call",
    "Nested",
    "Op",
    "Window",
    "accumulator",
    "check_choice",
    "check_fits",
    "check_real",
    "classic_scan",
    "even_length",
    "evenly",
    "exact_divide",
    "exact_multiply",
    "in_turn",
    "known",
    "materialize",
    "may_be_split",
    "mesh_of",
    "op",
    "open_jaxpr",
    "promote",
    "public",
    "static_value",
    "unwrap",
]
