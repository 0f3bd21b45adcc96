"""What a function changes in place in Flax NNX models: a dropout's count, or a recurrent state.

The function is traced on a copy. That has the model's shared parts shared too, and what the
function assigns in it is written back.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
from jax import Array

from quant._tensor.arguments import Tree, is_qarray

Place: TypeAlias = tuple[int, str]
"""A node by its number, and the name of an attribute of it. A variable has only the name ""."""


def _is_variable(x: object) -> bool:
    """There are none unless the program has imported NNX."""
    return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(x, nnx.Variable)


def _is_node(x: object) -> bool:
    """Whether `x` is a variable or a module, which others may refer to and change."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, nnx.Variable | nnx.Pytree)


def _inner_nodes(tree: Tree) -> tuple[list[Any], Any]:
    """`tree` flattened as far as the nodes inside it."""
    return jax.tree.flatten(tree, lambda x: x is not tree and (_is_node(x) or is_qarray(x)))


def _nodes(tree: Tree) -> Iterator[Any]:
    for x in _inner_nodes(tree)[0]:
        if x is not tree and _is_node(x):
            yield x
            yield from _nodes(x)


def shared_as(original: Tree, copy: Tree) -> Tree:
    """A pytree's `copy`, with one node wherever the `original` refers to one node several times."""
    made: dict[int, Any] = {}

    def rebuild(old: Tree, new: Tree) -> Tree:
        if id(old) not in made:
            (olds, _), (news, structure) = _inner_nodes(old), _inner_nodes(new)
            pairs = zip(olds, news, strict=True)
            made[id(old)] = structure.unflatten(
                rebuild(x, y) if x is not old and _is_node(x) else y for x, y in pairs
            )
        return made[id(old)]

    ids = list(map(id, _nodes([original])))
    return copy if len(set(ids)) == len(ids) else rebuild(original, copy)


def _contents(held: Tree) -> list[object]:
    """The leaves of a variable, or of an attribute."""
    return jax.tree.leaves(held, is_leaf=is_qarray)


class Watch:
    """Remembers what the nodes of a pytree hold, to tell later which places were assigned to."""

    def __init__(self, tree: Tree):
        self._nodes = list({id(x): x for x in _nodes([tree])}.values())
        self._before = {place: _contents(x) for place, x in self._places().items()}

    def _places(self) -> dict[Place, Any]:
        """Each variable, and each attribute that is an array or a variable that was not there."""
        known, places = set(map(id, self._nodes)), {}
        for i, node in enumerate(self._nodes):
            if _is_variable(node):
                places[i, ""] = node
                continue
            for name, x in vars(node).items():
                if isinstance(x, Array) or is_qarray(x) or (_is_variable(x) and id(x) not in known):
                    places[i, name] = x
        return places

    def changed(self) -> dict[Place, Any]:
        """What the places now hold, if it is something else."""
        return {place: x for place, x in self._places().items() if not self._holds(place, x)}

    def replacements(self, changed: Mapping[Place, Any]) -> list[tuple[object, list[object]]]:
        """Each leaf that a `changed` place held, with the leaves that it holds now."""
        pairs = [(self._before.get(place, ()), _contents(x)) for place, x in changed.items()]
        return [(old, new) for olds, new in pairs for old in olds]

    def write(self, values: Mapping[Place, Any]) -> None:
        """Assign what another `Watch` found `changed`, in a copy of the same pytree."""
        for (i, name), new in values.items():
            if self._holds((i, name), new):
                continue
            if name:
                setattr(self._nodes[i], name, new)
            else:
                self._nodes[i].update_from_state(new)

    def _holds(self, place: Place, x: Tree) -> bool:
        before = self._before.get(place)
        return before is not None and list(map(id, _contents(x))) == list(map(id, before))
