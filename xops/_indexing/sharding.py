"""Where results go on a mesh, and indexing a split table without moving it."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from xops import extend
from xops._indexing.indices import indexed_sizes

OutSharding: TypeAlias = P | NamedSharding | None

Split: TypeAlias = tuple[tuple[str, ...], ...]
"""For each axis of an array, the Explicit mesh axes that split it."""


Results = TypeVar("Results")
"""An array, or several that are split alike."""


def split_of(x: Array) -> Split:
    """How the type of `x` says that it is split."""
    return _as_split(jax.typeof(x).sharding.spec, x.ndim)


def _as_split(spec: P, ndim: int) -> Split:
    split = [axes if isinstance(axes, tuple) else () if axes is None else (axes,) for axes in spec]
    return (*split, *[()] * (ndim - len(split)))


def _as_spec(split: Split) -> P:
    return P(*[axes or None for axes in split])


def _names(split: Split) -> tuple[str, ...]:
    return sum(split, ())


def merge(first: Split, *others: Split) -> Split:
    """`first`, with its whole axes split as in the others, where mesh axes are still free."""
    split = list(first)
    for other in others:
        for axis, axes in enumerate(other):
            if not split[axis] and set(axes).isdisjoint(_names(tuple(split))):
                split[axis] = axes
    return tuple(split)


class Placement:
    """The sharding of a result: `out_sharding` if there is one, and otherwise `default`.

    Attributes:
        split: How the type of the result is split.
    """

    def __init__(
        self,
        op: str,
        operands: Sequence[Array],
        shape: Sequence[Any],
        default: Split,
        out_sharding: OutSharding = None,
    ):
        self._mesh: Any = extend.mesh_of(*operands)
        self._requested: Split | None = None
        self.split = default
        if isinstance(out_sharding, NamedSharding):
            self._mesh = self._mesh if self._mesh.manual_axes else out_sharding.mesh
            out_sharding = out_sharding.spec
        if out_sharding is not None:
            self._requested = _check_spec(op, out_sharding, shape, self._mesh)
            explicit = self._mesh.explicit_axes
            self.split = tuple(tuple(a for a in axes if a in explicit) for axes in self._requested)

    def run(self, f: Callable[..., Results], *operands: Array | None) -> Results:
        """Compute the result by `f`, leaving to the compiler all that happens inside."""
        mesh = self._mesh

        def constrained(*operands: Array | None) -> Results:
            if self._requested is None or mesh.empty:
                return f(*operands)
            kinds = tuple(AxisType.Auto if k == AxisType.Explicit else k for k in mesh.axis_types)
            sharding = NamedSharding(mesh.update(axis_types=kinds), _as_spec(self._requested))
            return lax.with_sharding_constraint(f(*operands), sharding)

        if not mesh.explicit_axes:
            return constrained(*operands)
        result = NamedSharding(mesh, _as_spec(self.split))
        auto = jax.sharding.auto_axes(constrained, axes=mesh.explicit_axes, out_sharding=result)
        return auto(*operands)


def _check_spec(op: str, spec: Any, shape: Sequence[Any], mesh: Any) -> Split:
    if not isinstance(spec, P):
        raise TypeError(
            f"{op}: `out_sharding` must be a PartitionSpec or a NamedSharding, got {spec!r}."
        )
    if spec.unreduced or spec.reduced:
        raise ValueError(
            f"{op}: `out_sharding` must have no reduced or unreduced axes, got {spec}. For "
            "partial sums, call the op inside jax.shard_map."
        )
    split = _as_split(spec, len(shape))
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not set(_names(split)) <= set(free):
        raise ValueError(
            f"{op}: `out_sharding` must name axes of the current mesh, {free}, got {spec}. Enter "
            "a mesh with jax.set_mesh, or pass a NamedSharding."
        )
    if len(split) > len(shape) or any(
        not export.is_symbolic_dim(size) and size % prod(mesh.shape[name] for name in axes)
        for size, axes in zip(shape, split, strict=True)
    ):
        raise ValueError(
            f"{op}: `out_sharding` must divide the result's shape {tuple(shape)} evenly, got "
            f"{spec} on a mesh of shape {dict(mesh.shape)}."
        )
    return split


def gather_by_shard(
    kernel: Callable[..., Array], x: Array, indices: Array, batch_dims: int, split: Split
) -> Array:
    """Gather from each shard of `x` the slices that it holds, and add up the results."""
    if not any(split[batch_dims:]) or 0 in (*x.shape, *indices.shape):
        return kernel(x, _whole_coordinates(indices), batch_dims)

    def local(x: Array, indices: Array) -> Array:
        return kernel(x, indices, batch_dims)[None]

    rows = _names(indexed_sizes(split, indices, batch_dims))
    stacked = (rows, *_values_split(indices, batch_dims, split))
    return _merge_parts(_on_shards(local, batch_dims, split, stacked, x, indices))


def _merge_parts(parts: Array) -> Array:
    """Add up parts of which all but one are zero. Adding bits keeps the sign of a negative zero."""
    if jnp.iscomplexobj(parts):
        return lax.complex(_merge_parts(parts.real), _merge_parts(parts.imag))
    if jnp.issubdtype(parts.dtype, jnp.floating):
        unsigned = jnp.dtype(f"uint{jnp.finfo(parts.dtype).bits}")
        zero = np.array(0.0).astype(parts.dtype).view(unsigned)  # NaN, in a dtype with no zero.
        bits = _merge_parts(lax.bitcast_convert_type(parts, unsigned) ^ zero) ^ zero
        return lax.bitcast_convert_type(bits, parts.dtype)
    if jnp.issubdtype(parts.dtype, jnp.integer) and jnp.iinfo(parts.dtype).bits < 8:
        return _merge_parts(parts.astype(jnp.int8)).astype(parts.dtype)
    return parts.sum(0, dtype=parts.dtype)


def sum_by_shard(
    kernel: Callable[..., Array], split: Split, x: Array, indices: Array, values: Array
) -> Array:
    """Apply to each shard of rows a `kernel` that pools those it holds, and add up the results."""
    if not split[0]:
        return kernel(x, indices, values)
    parts = _on_shards(lambda *args: kernel(*args)[None], 0, split, split[:1], x, indices, values)
    return parts.sum(0)


def update_by_shard(
    kernel: Callable[..., Array],
    x: Array,
    indices: Array,
    updates: Array,
    batch_dims: int,
    split: Split,
    **params: Any,
) -> Array:
    """Apply to each shard of `x` the updates that land in it."""
    local = partial(kernel, batch_dims=batch_dims, **params)
    if not any(split[batch_dims:]) or 0 in (*x.shape, *indices.shape):
        return local(x, _whole_coordinates(indices), updates)
    return _on_shards(local, batch_dims, split, split, x, indices, updates)


def _whole_coordinates(indices: Array) -> Array:
    """Keep each index on one device, since XLA can fail to partition a gather otherwise."""
    mesh = extend.mesh_of(indices)
    if not mesh.auto_axes or indices.shape[-1] == 1:
        return indices
    spec = P(*[P.UNCONSTRAINED] * (indices.ndim - 1), None)
    return lax.with_sharding_constraint(indices, NamedSharding(mesh, spec))


def _on_shards(
    f: Callable[..., Array], batch_dims: int, split: Split, result: Split, *operands: Array
) -> Array:
    """Call `f` on each shard of a table, with indices that count from the shard's corner."""
    x, indices, *updates = operands
    mesh = jax.sharding.get_abstract_mesh()
    rows, sizes = (indexed_sizes(axes, indices, batch_dims) for axes in (split, x.shape))
    # Corners are passed in, since `lax.axis_index` does not compile beside Auto axes.
    counts = [prod(mesh.shape[name] for name in axes) for axes in rows]
    steps = [size // count for size, count in zip(sizes, counts, strict=True)]
    corners = jnp.array([steps], jnp.int32) * np.array(list(np.ndindex(*counts)), np.int32)

    def local(corner: Array, x: Array, indices: Array, *updates: Array) -> Array:
        return f(x, indices - lax.broadcast_to_rank(corner[0], indices.ndim), *updates)

    splits = [(_names(rows),), split, split[:batch_dims]]
    splits += [_values_split(indices, batch_dims, split)] * len(updates)
    return jax.shard_map(
        local,
        in_specs=tuple(map(_as_spec, splits)),
        out_specs=_as_spec(result),
        axis_names=set(_names(split)),
    )(corners, *operands)


def _values_split(indices: Array, batch_dims: int, split: Split) -> Split:
    points = ((),) * (indices.ndim - 1 - batch_dims)
    return split[:batch_dims] + points + split[batch_dims + indices.shape[-1] :]
