"""Running a model on a mesh whose axes are Explicit."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from quant._graph.layers.base import Result

Outputs = TypeVar("Outputs")


def call_on_mesh(f: Callable[..., Outputs], inputs: Sequence[Result], *others: Any) -> Outputs:
    """`f(inputs, *others)`, with the batch of its results split as that of the inputs is.

    Within, XLA chooses the shardings. Many layers reshape, join or look up in ways for which JAX
    has no rule, although they all keep examples apart.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((inputs, others))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return f(inputs, *others)
    types = map(jax.typeof, jax.tree.leaves(inputs))
    splits = {x.shape[:1]: x.sharding.spec[:1] for x in types if any(x.sharding.spec[:1])}

    def sharding(shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*splits.get(shape[:1], ())))

    def automatic(out: Any) -> Callable[..., Outputs]:
        return jax.sharding.auto_axes(traced_once, axes=mesh.explicit_axes, out_sharding=out)

    traced_once = jax.jit(f)
    results = jax.eval_shape(automatic(sharding(())), inputs, *others)
    return automatic(jax.tree.map(lambda y: sharding(y.shape), results))(inputs, *others)
