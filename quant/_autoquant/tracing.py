"""The jaxpr of `fn(params, *inputs)`, in which every parameter is a float array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from quant._autoquant.state import Place, Watch, handed_on, shared_as
from quant._tensor.qarray import QArray, Tree, check_quantized, is_qarray


@dataclass(frozen=True)
class Arrays:
    """A pytree, taken apart into its arrays and the rest, such as functions and flags."""

    leaves: list[Any]
    tree: PyTreeDef
    positions: list[int]

    @classmethod
    def of(cls, tree: Tree, kinds: type | tuple[type, ...]) -> "Arrays":
        """The leaves of these `kinds` are the arrays."""
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, kinds))
        return cls(leaves, structure, [i for i, x in enumerate(leaves) if isinstance(x, kinds)])

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[i] for i in self.positions]

    def emptied(self) -> "Arrays":
        """The same without its arrays, which as tracers must not outlive their trace."""
        gone = set(self.positions)
        leaves = [None if i in gone else x for i, x in enumerate(self.leaves)]
        return Arrays(leaves, self.tree, self.positions)

    def replaced(self, arrays: Sequence[object]) -> Tree:
        """The pytree with other arrays."""
        new = dict(zip(self.positions, arrays, strict=True))
        return self.tree.unflatten(new.get(i, x) for i, x in enumerate(self.leaves))


@dataclass(frozen=True)
class Traced:
    """A call as a jaxpr, whose arguments are the arrays of `params` and then those of `inputs`.

    Attributes:
        paths: That of each array of `params`.
        results: Puts the jaxpr's results together: `fn`'s own, and the places that it changed.
        handed_on: For each of those results, the place of the argument that it is, or `None`.
        state: The places among the parameters of those that `fn` gives new values.
    """

    jaxpr: ClosedJaxpr
    params: Arrays
    paths: list[str]
    inputs: Arrays
    results: Arrays
    handed_on: list[int | None]
    state: set[int]

    def result(self, arrays: Sequence[Array]) -> Tree:
        """What `fn` returns, from the jaxpr's results."""
        return self.results.replaced(arrays)[0]

    def changed(self, arrays: Sequence[Array]) -> dict[Place, Any]:
        """What `fn` assigned in place. What it only handed on is the caller's array."""
        arguments = self.params.arrays + self.inputs.arrays
        pairs = zip(arrays, self.handed_on, strict=True)
        return self.results.replaced([x if i is None else arguments[i] for x, i in pairs])[1]


def trace(
    op: str, fn: Callable[..., Tree], params: Tree, args: Sequence[Tree], kwargs: Mapping[str, Tree]
) -> Traced:
    """Trace `fn`. Inputs that are not JAX arrays reach it as they are, so it can branch on them."""
    own, inputs = Arrays.of(params, (Array, np.ndarray, QArray)), Arrays.of((args, kwargs), Array)
    keys = [path for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_qarray)]
    paths = [jax.tree_util.keystr(keys[i]) for i in own.positions]
    returned: list[Arrays] = []
    successors: dict[int, list[int]] = {}  # For a parameter, the results that take its place.

    def flat(arrays: list[Array], others: list[Array]) -> list[Array]:
        copy = own.replaced(arrays), inputs.replaced(others)
        model, (positional, keywords) = copy = shared_as((params, (args, kwargs)), copy)
        watch = Watch(copy)
        result, changed = fn(model, *positional, **keywords), watch.changed()
        returned.append(Arrays.of((result, changed), Array))
        places = {id(x): i for i, x in enumerate(returned[0].arrays)}
        parameters = {id(x): i for i, x in enumerate(arrays)}
        for old, new in [*watch.replacements(changed), *_returned_state(model, result)]:
            if id(old) in parameters:
                successors[parameters[id(old)]] = [places[id(x)] for x in new if id(x) in places]
        return returned[0].arrays

    types = [_real_type(op, path, x) for path, x in zip(paths, own.arrays, strict=True)]
    jaxpr = jax.make_jaxpr(flat)(types, inputs.arrays)
    same = handed_on(jaxpr)
    state = {i for i, results in successors.items() if all(same[j] != i for j in results)}
    return Traced(jaxpr, own, paths, inputs, returned[0].emptied(), same, state)


def _returned_state(variables: Tree, result: Tree) -> list[tuple[object, list[object]]]:
    """Each array of a Linen collection that `apply` returns as mutable, and what it has become."""
    if not (isinstance(variables, Mapping) and "params" in variables and isinstance(result, tuple)):
        return []
    return [
        (old, jax.tree.leaves(part[name]))
        for part in result
        if isinstance(part, Mapping)
        for name in part.keys() & variables.keys() - {"params"}
        for old in jax.tree.leaves(variables[name])
    ]


def _real_type(op: str, path: str, x: Array | np.ndarray | QArray) -> object:
    if not isinstance(x, QArray):
        return x
    check_quantized(op, f"params{path}", x)
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(x._extras.real_dtype))
    return jax.typeof(x.values).update(dtype=dtype)
