"""What a function changes in place: the variables of Flax NNX, such as a dropout's count."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from quant._tensor.qarray import Tree, is_qarray


def variables(tree: Tree) -> list[Any]:
    """The NNX variables of a pytree. There are none unless the program has imported NNX."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [x for x in leaves if isinstance(x, nnx.Variable)]


class Watch:
    """Remembers what the variables of a pytree hold, to tell later which were assigned to."""

    def __init__(self, tree: Tree):
        self._variables = variables(tree)
        self._before = [_contents(variable) for variable in self._variables]

    def changed(self) -> dict[int, Any]:
        """The variables that now hold something else, by their places among all of them."""
        return {i: x for i, x in enumerate(self._variables) if not _holds(x, self._before[i])}


def write_back(tree: Tree, changed: Mapping[int, Any], weights: Sequence[object]) -> None:
    """Give the caller's variables the values that the function left in its copies of them.

    The `weights` are left alone. An NNX transform assigns to every variable that it is given, and
    could replace them with their rounded values.
    """
    if not changed:
        return
    own, kept = variables(tree), set(map(id, weights))
    for i, new in changed.items():
        old = _contents(own[i])
        if kept.isdisjoint(map(id, old)) and not _holds(new, old):
            own[i].update_from_state(new)


def _contents(variable: Tree) -> list[object]:
    return jax.tree.leaves(variable, is_leaf=is_qarray)


def _holds(variable: Tree, contents: Sequence[object]) -> bool:
    """Whether a variable holds these very objects."""
    return list(map(id, _contents(variable))) == list(map(id, contents))
