"""The primitives that only lay a weight out: where they take its axes, and its parameters."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import copysign, isnan
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from quant._arithmetic.host import AnyArray
from quant._autoquant.control import type_of
from quant._ops.concatenation import join
from quant._tensor import indexing, layout, placement
from quant._tensor.params import QParams, fit, map_leaves
from quant._tensor.qarray import QArray, assemble, without_blocks

JOINS = frozenset({"concatenate", "stack"})
_RESHAPES = frozenset({"reshape", "squeeze"})
_SLICES = frozenset({"slice", "split", "rev", "dynamic_slice"})
_MARKS = frozenset(
    {"copy", "device_put", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient"}
)


def bind(equation: JaxprEqn, *operands: Any, **changes: object) -> list[Array]:
    """Apply an equation's primitive to other operands, and with some parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def sources(equation: JaxprEqn) -> list[list[int]] | None:
    """For each axis of the result, the operand's that it is made from. `None` for no layout."""
    name, params = equation.primitive.name, equation.params
    if not equation.invars or not equation.outvars:
        return None
    given, result = type_of(equation.invars[0]), type_of(equation.outvars[0])
    if name == "convert_element_type" and jnp.issubdtype(result.dtype, jnp.floating):
        return [[axis] for axis in range(given.ndim)]
    if name in _SLICES or name == "concatenate" or (name in _MARKS and len(equation.invars) == 1):
        return [[axis] for axis in range(given.ndim)]
    if name in _RESHAPES and params.get("dimensions" if name == "reshape" else "") is None:
        return _overlaps(given.shape, result.shape)
    if name == "transpose":
        return [[axis] for axis in params["permutation"]]
    if name == "unstack":
        return [[axis] for axis in range(given.ndim) if axis != params["axis"]]
    if name in ("stack", "broadcast_in_dim"):
        kept = _kept_axes(equation)
        return [[kept.index(axis)] if axis in kept else [] for axis in range(result.ndim)]
    if name == "gather" and len(row_axes(equation)) > 1:
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [axis for axis in range(given.ndim) if axis not in dropped]
        moved = dict(zip(numbers.offset_dims, kept, strict=True))
        return [[moved[axis]] if axis in moved else [] for axis in range(result.ndim)]
    return None


def row_axes(gather: JaxprEqn) -> list[int]:
    """The axes along which a gather takes more than one element for each id."""
    indexed = gather.params["dimension_numbers"].start_index_map
    sizes = zip(gather.params["slice_sizes"], type_of(gather.invars[0]).shape, strict=True)
    return [i for i, (size, n) in enumerate(sizes) if size != 1 and (size == n or i not in indexed)]


def move(equation: JaxprEqn, weights: Sequence[QArray], others: Sequence[Array]) -> list[QArray]:
    """A layout or a gather of quantized operands. `others` are the indices that follow them."""
    name, q = equation.primitive.name, weights[0]
    if name in JOINS:
        axis = equation.params["dimension" if name == "concatenate" else "axis"]
        new_axis = (slice(None),) * axis + (None,)
        return [join([w[new_axis] for w in weights] if name == "stack" else weights, axis)]
    if name == "gather":
        return [_gather(equation, q, others[0])]
    values = bind(equation, q.values, *others)
    carriers = [None] * len(values) if q._carrier is None else bind(equation, q._carrier, *others)
    params = _moved_params(equation, q, others)
    return list(map(assemble, values, params, carriers))


def _moved_params(equation: JaxprEqn, q: QArray, starts: Sequence[Array]) -> list[QParams]:
    name, options = equation.primitive.name, equation.params
    shape = type_of(equation.outvars[0]).shape
    if name in _RESHAPES:
        return [_reshape(q, shape)]
    if name == "broadcast_in_dim":
        added = tuple(axis for axis in range(len(shape)) if axis not in _kept_axes(equation))
        return [map_leaves(lambda leaf: leaf[_with_new_axes(added, len(shape))], q._params)]
    if name == "transpose":
        return [q.transpose(options["permutation"])._params]
    if name == "dynamic_slice":
        return [_dynamic_slice(q, starts, shape)]
    if name == "reshard":
        return [map_leaves(_resharding(options["dst_sharding"]), q._params)]
    if name in _MARKS:
        return [q._params]
    return [indexing.index(q._params, q.shape, key, len(shape)) for key in _keys(equation, q.shape)]


def _keys(equation: JaxprEqn, shape: Sequence[int]) -> list[tuple[slice | int, ...]]:
    """The index that gives each result of a static slicing primitive."""
    name, options = equation.primitive.name, equation.params
    if name == "slice":
        strides = options["strides"] or [1] * len(shape)
        return [tuple(map(slice, options["start_indices"], options["limit_indices"], strides))]
    if name == "rev":
        steps = [-1 if axis in options["dimensions"] else 1 for axis in range(len(shape))]
        return [tuple(slice(None, None, step) for step in steps)]
    before = (slice(None),) * options["axis"]
    if name == "unstack":
        return [(*before, i) for i in range(shape[options["axis"]])]
    edges = accumulate(map(int, options["sizes"]), initial=0)
    return [(*before, slice(start, stop)) for start, stop in pairwise(edges)]


def _reshape(q: QArray, shape: Sequence[int]) -> QParams:
    try:
        return layout.reshape(q._params, q.shape, shape)
    except ValueError:  # Channels merge with other axes, so each element takes its own along.
        spread = fit("autoquant", q._params, q.shape)
        return map_leaves(lambda leaf: jnp.broadcast_to(leaf, q.shape).reshape(shape), spread)


def _dynamic_slice(q: QArray, starts: Sequence[Array], sizes: Sequence[int]) -> QParams:
    params = _with_whole_blocks(q, sizes)

    def cut(leaf: AnyArray) -> AnyArray:
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            if size != q.shape[axis] and leaf.shape[axis] != 1:
                leaf = lax.dynamic_slice_in_dim(
                    leaf, start, size, axis, allow_negative_indices=False
                )
        return leaf

    return map_leaves(cut, params)


def _gather(equation: JaxprEqn, q: QArray, ids: Array) -> QArray:
    """The codes and the parameters at `ids`. Out of range, they stand for the gather's filler."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    params, filler = _with_whole_blocks(q, sizes), equation.params["fill_value"]
    filler = float("nan") if filler is None else float(filler)

    def take(x: AnyArray, fill_value: float) -> Array:
        cut = [axis in indexed and size != q.shape[axis] for axis, size in enumerate(sizes)]
        shape = [
            q.shape[i] if cut[i] or i in numbers.operand_batching_dims else n
            for i, n in enumerate(x.shape)
        ]
        own = tuple(
            n if size == whole else min(size, n)
            for size, whole, n in zip(sizes, q.shape, shape, strict=True)
        )
        changes: dict[str, object] = {"slice_sizes": own, "fill_value": fill_value}
        if (sharding := equation.params.get("out_sharding")) is not None:
            result = list(type_of(equation.outvars[0]).shape)
            kept = [
                n
                for i, n in enumerate(own)
                if i not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            ]
            for axis, n in zip(numbers.offset_dims, kept, strict=True):
                result[axis] = n
            changes["out_sharding"] = placement.for_parameter(result, sharding)
        return bind(equation, jnp.broadcast_to(x, shape), ids, **changes)[0]

    code = 0 if filler == 0 or isnan(filler) else int(copysign(1, filler))
    leaves = take(params.scale, abs(filler) or 1.0), take(params.zero_point, 0)
    carrier = None if q._carrier is None else take(q._carrier, 0.0)
    static = params.tree_flatten_with_keys()[1]
    return assemble(take(q.values, code), QParams.tree_unflatten(static, leaves), carrier)


def _with_whole_blocks(q: QArray, sizes: Sequence[int]) -> QParams:
    """The parameters, by blocks only if slices of these sizes take the whole of their axis."""
    block = q._params.block or (1,) * q.ndim
    whole = all(
        length == 1 or size == n for length, size, n in zip(block, sizes, q.shape, strict=True)
    )
    return (q if whole else without_blocks("autoquant", q))._params


def _resharding(sharding: NamedSharding) -> Callable[[AnyArray], Array]:
    return lambda leaf: jax.sharding.reshard(leaf, placement.for_parameter(leaf.shape, sharding))


def _kept_axes(equation: JaxprEqn) -> list[int]:
    """Where the operand's axes lie in the result of a `stack` or a `broadcast_in_dim`."""
    if equation.primitive.name == "broadcast_in_dim":
        return list(equation.params["broadcast_dimensions"])
    rank = type_of(equation.outvars[0]).ndim
    return [axis for axis in range(rank) if axis != equation.params["axis"]]


def _with_new_axes(added: Sequence[int], rank: int) -> tuple[slice | None, ...]:
    return tuple(None if axis in added else slice(None) for axis in range(rank))


def _overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]]:
    """For each axis of a reshaped array, the old axes with which it shares its part of an index."""
    old_spans, new_spans = (
        list(pairwise(accumulate(shape, mul, initial=1))) for shape in (old, new)
    )
    return [
        [axis for axis, (low, high) in enumerate(old_spans) if max(low, start) < min(high, end)]
        for start, end in new_spans
    ]
