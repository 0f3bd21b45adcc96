"""Where the leaves of a quantized tensor lie on a mesh."""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from quant._numerics import AnyArray
from xops.extend import mesh_of

Placement: TypeAlias = NamedSharding | PartitionSpec

Entry: TypeAlias = str | tuple[str, ...] | None
"""The mesh axes that split one axis of an array."""


def resolve(op: str, placement: Placement, *arrays: AnyArray) -> NamedSharding:
    """`placement` with a mesh, which a bare spec takes from the context or from the arrays."""
    if isinstance(placement, NamedSharding):
        return placement
    if not isinstance(placement, PartitionSpec):
        raise TypeError(
            f"{op}: a sharding must be a PartitionSpec or a NamedSharding, got {placement!r}."
        )
    mesh = mesh_of(*arrays)
    for x in arrays:
        own = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
        if isinstance(own, NamedSharding) and own.mesh.abstract_mesh == mesh:
            return NamedSharding(own.mesh, placement)
    if mesh.empty:
        raise ValueError(
            f"{op}: a PartitionSpec needs a mesh, got {placement} and none. Use `jax.set_mesh`, "
            "or pass a NamedSharding."
        )
    return NamedSharding(mesh, placement)


def for_parameter(shape: Sequence[int], sharding: NamedSharding) -> NamedSharding:
    """The values' `sharding` for a parameter of this shape: whole on the axes it cannot split."""
    spec = [
        entry if size % _parts(sharding, entry) == 0 else None
        for size, entry in zip(shape, sharding.spec, strict=False)
    ]
    return sharding.update(spec=PartitionSpec(*spec))


def beside(values: Array, leaf: AnyArray) -> AnyArray:
    """A parameter at the rank of `values`, split as they are if it has an entry for each."""
    sharding = jax.typeof(values).sharding
    if leaf.shape != values.shape or not any(sharding.spec):
        return leaf
    return put(leaf, sharding)


def in_whole_runs(x: Array, axis: int, length: int) -> AnyArray:
    """`x`, no longer split along `axis` if an Explicit mesh cuts through runs of this length."""
    sharding = jax.typeof(x).sharding
    cuts = x.shape[axis] % (_parts(sharding, sharding.spec[axis]) * length) != 0
    return unsplit(x, axis) if cuts else x


def unsplit(x: AnyArray, axis: int) -> AnyArray:
    """`x`, whole along `axis` on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    spec = list(sharding.spec)
    if spec[axis] is None:
        return x
    spec[axis] = None
    return put(x, sharding.update(spec=PartitionSpec(*spec)))


def put(x: AnyArray, sharding: NamedSharding) -> Array:
    """`x` with this sharding, on Explicit and on Auto axes, traced or not."""
    if isinstance(x, jax.core.Tracer):
        return _constrain(x, sharding)
    if isinstance(sharding.mesh, AbstractMesh):  # Only the context knows its devices.
        return jax.jit(_constrain, static_argnums=1)(x, sharding)
    return jax.device_put(x, sharding)


def _constrain(x: Array, sharding: NamedSharding) -> Array:
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return lax.with_sharding_constraint(x, sharding)


def without_clashes(entries: Sequence[Entry]) -> PartitionSpec:
    """A spec in which only the first axis that asks for a mesh axis gets it."""
    spec: list[Entry] = []
    used: set[str] = set()
    for entry in entries:
        spec.append(entry if used.isdisjoint(_names(entry)) else None)
        used.update(_names(spec[-1]))
    return PartitionSpec(*spec)


def _parts(sharding: NamedSharding, entry: object) -> int:
    return prod(sharding.mesh.shape[name] for name in _names(entry))


def _names(entry: object) -> tuple[str, ...]:
    if isinstance(entry, tuple):
        return entry
    return (entry,) if isinstance(entry, str) else ()
