"""What an op needs in order to share its work: on a mesh, in `shard_map`, and between threads."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike

from xops._compiler import thresholds, tricks


def mesh_of(*arrays: ArrayLike) -> AbstractMesh:
    """Return the mesh of the context, or else of the first array that has one. It may be empty.

    Args:
        *arrays: JAX or NumPy arrays, traced or not.

    Examples:
        >>> xops.extend.mesh_of(jnp.ones(3)).empty
        True
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def may_be_split(*arrays: ArrayLike) -> bool:
    """Return whether the compiler may spread work on these arrays over several devices.

    It may if their mesh has an Auto or Explicit axis longer than 1. Ask before choosing a loop
    or a branch that would make the devices communicate.

    Args:
        *arrays: JAX or NumPy arrays, traced or not.

    Examples:
        >>> xops.extend.may_be_split(jnp.ones(3))
        False
        >>> with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("data",))):
        ...     xops.extend.may_be_split()
        True
    """
    mesh = mesh_of(*arrays)
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def even_length(length: int) -> int:
    """Return `length`, rounded up so that a CPU's threads can share a pass over it evenly.

    XLA may not vectorize an uneven pass, so one that does much for each element is worth padding.
    A short or symbolic length stays as it is.

    Args:
        length: The number of elements or rows.

    Examples:
        >>> xops.extend.even_length(100_001), xops.extend.even_length(101)
        (100008, 101)
    """
    if export.is_symbolic_dim(length) or length <= 256:
        return length
    return length + -length % thresholds.THREAD_SHARES


def uneven_axis(*arrays: Array) -> int | None:
    """For arrays of one shape, the axis of short rows that threads would share unevenly."""
    shape = arrays[0].shape
    if not isinstance(prod(shape), int) or prod(shape) < thresholds.SHARED_PASS:
        return None
    axis = next(i for i, size in enumerate(shape) if size > 1)
    rows, width = shape[axis], prod(shape[axis + 1 :])
    # The `in_shardings` of a `jit` can split the rows with no mesh in sight.
    divides = any(rows % n == 0 for n in range(2, max(jax.device_count(), 2) + 1))
    return None if divides or width > thresholds.SHORT_ROW or may_be_split(*arrays) else axis


def in_even_shares(f: Callable[..., Array], *arrays: Array) -> Array:
    """A costly elementwise `f` of arrays of one shape, for a CPU.

    XLA may not vectorize a pass over an odd number of short rows, so the last few get their own.
    """
    if (axis := uneven_axis(*arrays)) is None:
        return f(*arrays)
    rows = arrays[0].shape[axis]
    shared = rows - rows % thresholds.THREAD_SHARES
    parts = zip(*[jnp.split(x, [shared], axis) for x in arrays], strict=True)
    return jnp.concatenate([tricks.stored_on_cpu(f(*part)) for part in parts], axis)


def follow_operands(operands: Sequence[Array], result: Any) -> PartitionSpec:
    """Split each axis of `result` like the first operand of its rank that splits that axis."""
    shardings = [jax.typeof(x).sharding for x in operands if x.ndim == result.ndim]
    spec: list[Any] = [None] * result.ndim
    used: set[str] = set()
    for sharding in shardings:
        for axis, entry in enumerate(sharding.spec):
            if entry is None or spec[axis] is not None:
                continue
            names = entry if isinstance(entry, tuple) else (entry,)
            parts = prod(sharding.mesh.shape[name] for name in names)
            if used.isdisjoint(names) and result.shape[axis] % parts == 0:
                spec[axis] = entry
                used.update(names)
    return PartitionSpec(*spec)


def vary_together(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark each array as varying along every axis that any of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if own == union else lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(arrays, varying, strict=True)
    ]


def unvarying(types: Sequence[Any]) -> list[Any]:
    """Types as a body sees them inside `shard_map`, where a loop may then start from a constant."""
    return [_varying(t, frozenset()) for t in types]


def vary_like(result: Any, types: Sequence[Any]) -> Any:
    """The type `result`, varying along every axis that any of `types` does."""
    return _varying(
        result, frozenset().union(*[t.manual_axis_type.varying for t in (result, *types)])
    )


def _varying(t: Any, axes: frozenset[Any]) -> Any:
    kind = t.manual_axis_type
    return t if kind.varying == axes else t.update(manual_axis_type=kind.update(varying=axes))
