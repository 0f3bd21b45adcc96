"""The names and the order of a function's inputs and outputs, which may lie in dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from quant._convert.options import Options, checked_names
from quant._graph.signature import Nest, Signature, fill, has_dict
from quant._tensor.qarray import QArray


class _Side(NamedTuple):
    """The inputs or the outputs of a function.

    Attributes:
        names: In the model's order.
        order: For each of those, its place among the function's arrays, with keys sorted.
        nest: How the function holds them, or `None` if it has no dict.
        own: The names that the function gives them, as keys or as fields.
    """

    names: list[str]
    order: list[int]
    nest: "Nest | None"
    own: Sequence[str]


class Ends:
    """Finds a function's inputs from its first batch, and its outputs when it is traced."""

    def __init__(self, options: Options):
        self._options = options
        self.inputs = self.outputs = _Side([], [], None, [])

    @property
    def signature(self) -> Signature | None:
        """What a model needs to be called as the function is, beyond its tensors."""
        arguments, result = self.inputs.nest, self.outputs.nest
        is_plain = arguments is None and result is None
        if is_plain and set(self.outputs.names).isdisjoint(self.inputs.names):
            return None
        if isinstance(result, dict) and all(isinstance(i, int) for i in result.values()):
            result = {name: i for i, name in enumerate(self.outputs.names)}
        return Signature(arguments, result, tuple(self.outputs.names))

    @property
    def tensor_names(self) -> list[str]:
        """Of the inputs and then the outputs. A key may name both an input and an output."""
        inputs, outputs = self.inputs.names, self.outputs.names
        taken = set(inputs) & set(self.outputs.own)
        return inputs + [f"{name}/output" if name in taken else name for name in outputs]

    def read_arguments(self, arguments: tuple[Any, ...]) -> Nest:
        """Name the inputs of the first batch, and return the nest of its arguments."""
        paths = _argument_paths(arguments)
        keyed = [any(isinstance(key, DictKey) for key in path) for path in paths]
        # The place of an argument is no part of the names of the arrays in its dict.
        own = [_name(path[1:]) if k else "" for path, k in zip(paths, keyed, strict=True)]
        if len(set(filter(None, own))) < sum(keyed):
            own = [_name(path) if k else "" for path, k in zip(paths, keyed, strict=True)]
        self.inputs = _side("input", paths, own, self._options.input_names)
        return self.inputs.nest or list(range(len(paths)))

    def positional(self, fn: Callable[..., Any]) -> Callable[..., list[Any]]:
        """`fn`, which takes and returns arrays one after another, in the model's order."""

        def call(*arrays: Any) -> list[Any]:
            nest = self.inputs.nest
            result = fn(*(arrays if nest is None else fill(nest, arrays)))
            found, _ = jax.tree.flatten_with_path(result, lambda y: isinstance(y, QArray))
            paths = [path for path, _ in found]
            own = [_name(path) if any(map(_is_named, path)) else "" for path in paths]
            if found:
                self.outputs = _side("output", paths, own, self._options.output_names)
            return [found[place][1] for place in self.outputs.order]

        return call


def _side(kind: str, paths: Sequence[KeyPath], own: Sequence[str], given: Any) -> _Side:
    """Name some arrays. A `given` name that is an array's `own` goes to that array."""
    order = list(range(len(paths)))
    if given is None:
        names = [name or f"{kind}_{i}" for i, name in enumerate(own)]
    else:
        names = checked_names(kind, given, len(paths))
        others = iter(place for place in order if own[place] not in names)
        order = [own.index(name) if name in own else next(others) for name in names]
    is_nested = any(_is_dict_key(key) for path in paths for key in path)
    by_path = {tuple(paths[place]): index for index, place in enumerate(order)}
    nest = _nest([(tuple(path), by_path[tuple(path)]) for path in paths]) if is_nested else None
    return _Side(names, order, nest, own)


def _nest(entries: Sequence[tuple[KeyPath, int]]) -> Nest:
    """The nest with an index at each path. Any container but a dict of names becomes a tuple."""
    (first, index), *_ = entries
    if not first:
        return index
    parts: dict[Any, list[tuple[KeyPath, int]]] = {}
    for path, index in entries:
        parts.setdefault(path[0], []).append((path[1:], index))
    if all(map(_is_dict_key, parts)):
        return {key.key: _nest(inner) for key, inner in parts.items()}
    return [_nest(inner) for inner in parts.values()]


def _argument_paths(arguments: tuple[Any, ...]) -> list[KeyPath]:
    """The path of each array. A list is an array, and so is a tuple unless there is a dict."""

    def plain(x: Any) -> Any:
        if isinstance(x, Mapping):
            if not all(isinstance(key, str) and key for key in x):
                raise TypeError(f"convert: the keys of a batch must be names, got {list(x)}.")
            return {key: plain(inner) for key, inner in x.items()}
        return tuple(map(plain, x)) if isinstance(x, tuple) and has_dict(arguments) else 0

    return [path for path, _ in jax.tree.leaves_with_path(tuple(map(plain, arguments)))]


def _is_dict_key(key: object) -> bool:
    return isinstance(key, DictKey) and isinstance(key.key, str)


def _is_named(key: object) -> bool:
    return _is_dict_key(key) or isinstance(key, GetAttrKey)


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
