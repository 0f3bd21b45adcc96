"""`Signature`: how the dicts that a model takes and returns hold its inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Nest: TypeAlias = "int | list[Nest] | dict[str, Nest]"
"""Tuples and dicts of arrays, as lists and dicts of the indices of inputs or of outputs."""


@dataclass(frozen=True)
class Signature:
    """What a function that takes or returns a dict was called with, and what it gave.

    Attributes:
        arguments: The nest of its arguments, or `None` if they are only arrays.
        result: The nest of its result, or `None` if that has no dict.
        output_names: What users call the outputs. An output that is called as an input is, such as
            the next state, has a tensor of another name.
    """

    arguments: "Nest | None"
    result: "Nest | None"
    output_names: tuple[str, ...]


def fill(nest: Nest, arrays: Sequence[Any]) -> Any:
    """The tuples and dicts that hold some arrays as a nest says."""
    if isinstance(nest, dict):
        return {key: fill(inner, arrays) for key, inner in nest.items()}
    return arrays[nest] if isinstance(nest, int) else tuple(fill(inner, arrays) for inner in nest)


def gather(nest: Nest, given: Any) -> list[Any] | None:
    """The arrays that `fill` would put where `given` has them, or `None` if it has another form."""
    pairs = list(_pairs(nest, given))
    arrays = {index: x for index, x in pairs if index is not None}
    return [arrays[index] for index in sorted(arrays)] if len(arrays) == len(pairs) else None


def indices(nest: Nest) -> list[int]:
    """The indices in a nest."""
    if isinstance(nest, int):
        return [nest]
    parts = nest.values() if isinstance(nest, dict) else nest
    return [index for inner in parts for index in indices(inner)]


def describe(given: Any) -> str:
    """The form of some arguments or of their nest, such as `(array, {'h': array})`."""
    if isinstance(given, Mapping):
        return "{" + ", ".join(f"{key!r}: {describe(x)}" for key, x in given.items()) + "}"
    return f"({', '.join(map(describe, given))})" if isinstance(given, tuple) else "array"


def has_dict(given: Any) -> bool:
    """Whether something is a dict, or a tuple with one inside."""
    return isinstance(given, Mapping) or (isinstance(given, tuple) and any(map(has_dict, given)))


def _pairs(nest: Nest, given: Any) -> Iterator[tuple[int | None, Any]]:
    """Each array with its index, which is `None` where the forms differ."""
    if isinstance(nest, int):
        yield None if has_dict(given) else nest, given
    elif isinstance(nest, dict) and isinstance(given, Mapping) and set(given) == set(nest):
        for key, inner in nest.items():
            yield from _pairs(inner, given[key])
    elif isinstance(nest, list) and isinstance(given, tuple) and len(given) == len(nest):
        for inner, x in zip(nest, given, strict=True):
            yield from _pairs(inner, x)
    else:
        yield None, given
