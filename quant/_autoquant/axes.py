"""The primitives that only lay a weight out, and where they take its axes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile
from operator import mul
from typing import TypeVar

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from quant._jaxpr.walker import type_of
from xops.extend import Call

T = TypeVar("T")

JOINS = frozenset({"concatenate", "stack"})
RESHAPES = frozenset({"reshape", "squeeze"})
ALL_GATHERS = frozenset({"all_gather", "all_gather_invariant", "all_gather_reduced"})
MARKS = frozenset(
    {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
)
"""Primitives that leave every element where it is."""

_SLICES = frozenset({"slice", "split", "rev", "dynamic_slice"})
_KEEPING_AXES = _SLICES | {"concatenate", "select_n", "tile"}


def laid_out(equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T]]:
    """The operands that a layout moves, and the indices or the condition that say how."""
    if equation.primitive.name in JOINS:
        return list(operands), []
    if equation.primitive.name == "select_n":  # As `vmap` makes of the operands of a `cond`.
        return list(operands[1:]), list(operands[:1])
    return list(operands[:1]), list(operands[1:])


def sources(equation: JaxprEqn) -> list[list[int]] | None:
    """For each axis of the result, the operand's that it is made from. `None` for no layout."""
    name, params = equation.primitive.name, equation.params
    if not equation.invars or not equation.outvars:
        return None
    given, result = type_of(equation.invars[0]), type_of(equation.outvars[0])
    if (
        name in _KEEPING_AXES
        or (name in MARKS and len(equation.invars) == 1)
        or (name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.floating))
        or (name in ALL_GATHERS and params["tiled"])
    ):
        return [[axis] for axis in range(result.ndim)]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _overlaps(given.shape, result.shape)
    if name == "transpose":
        return [[axis] for axis in params["permutation"]]
    if name == "unstack":
        return [[axis] for axis in range(given.ndim) if axis != params["axis"]]
    if name in ("stack", "broadcast_in_dim"):
        kept = kept_axes(equation)
        return [[kept.index(axis)] if axis in kept else [] for axis in range(result.ndim)]
    if (
        name == "gather" and len(row_axes(equation)) > 1
    ):  # It picks whole matrices, such as experts.
        moved = sliced_axes(equation)
        return [[moved[axis]] if axis in moved else [] for axis in range(result.ndim)]
    return None


def is_bag(equation: JaxprEqn) -> bool:
    """Whether this is an `xops.embedding_bag`, whose operands are a table, ids and weights."""
    call = Call.of(equation)
    return call is not None and call.name == "embedding_bag"


def is_lookup(equation: JaxprEqn) -> bool:
    """Whether this reads the rows of its first operand that its second names."""
    return equation.primitive.name == "gather" or is_bag(equation)


def row_axes(gather: JaxprEqn) -> list[int]:
    """The axes along which a lookup takes more than one element for each id."""
    if is_bag(gather):
        table = type_of(gather.invars[0])
        return [] if table.shape[-1] == 1 else [table.ndim - 1]
    indexed = gather.params["dimension_numbers"].start_index_map
    sizes = zip(gather.params["slice_sizes"], type_of(gather.invars[0]).shape, strict=True)
    return [i for i, (size, n) in enumerate(sizes) if size != 1 and (size == n or i not in indexed)]


def sliced_axes(gather: JaxprEqn) -> dict[int, int]:
    """For each axis of a gather's result that does not run over the ids, the operand's."""
    numbers = gather.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(type_of(gather.invars[0]).ndim) if axis not in dropped]
    return dict(zip(numbers.offset_dims, kept, strict=True))


def kept_axes(equation: JaxprEqn) -> list[int]:
    """Where the operand's axes lie in the result of a `stack` or a `broadcast_in_dim`."""
    if equation.primitive.name == "broadcast_in_dim":
        return list(equation.params["broadcast_dimensions"])
    rank = type_of(equation.outvars[0]).ndim
    return [axis for axis in range(rank) if axis != equation.params["axis"]]


def _overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]]:
    """For each axis of a reshaped array, the old axes with which it shares its part of an index."""
    old_spans, new_spans = _spans(old), _spans(new)
    return [
        [axis for axis, (low, high) in enumerate(old_spans) if max(low, start) < min(high, end)]
        for start, end in new_spans
    ]


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """The stride of each axis, and that of the one before. Up to a symbolic size they are empty."""
    known = takewhile(lambda size: isinstance(size, int), reversed(shape))
    spans = list(pairwise(accumulate(known, mul, initial=1)))
    return [(0, 0)] * (len(shape) - len(spans)) + spans[::-1]
