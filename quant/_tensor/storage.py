"""What pickles, copies and exported functions hold of our pytrees.

A stored form is a dict of plain values with a format version. Every version that a release has
written must open for good, so a change to what is stored takes the next number.
"""

import copy
import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax import export

FORMAT_VERSION = 2
"""Version 1 is what release 0.1.0 wrote, which carries no number."""

Fields: TypeAlias = Mapping[str, Any]
Reduced: TypeAlias = tuple[Callable[..., object], tuple[type], Fields]
Tree = TypeVar("Tree")
Static = TypeVar("Static")


def reduce_to(cls: type, fields: Fields) -> Reduced:
    """What `__reduce__` returns to pickle `fields`, which `cls.__setstate__` gets back."""
    return object.__new__, (cls,), {"format": FORMAT_VERSION, **jax.tree.map(_to_numpy, fields)}


def check_format(name: str, fields: Fields) -> None:
    """Raise a `ValueError` if a later release stored these fields of the class `name`."""
    if fields["format"] > FORMAT_VERSION:
        raise ValueError(
            f"{name}: this release reads format versions up to {FORMAT_VERSION}, got "
            f"{fields['format']}. Upgrade to the release that saved it."
        )


def copy_arrays(tree: Tree, memo: dict[int, object]) -> Tree:
    """`tree` with a buffer of its own for each array. Other leaves are shared."""

    def copy_leaf(leaf: object) -> object:
        return copy.deepcopy(leaf, memo) if isinstance(leaf, jax.Array | np.ndarray) else leaf

    return jax.tree.map(copy_leaf, tree)


def without_cast(leaf: Any) -> Any:
    """`leaf`, unless it tells Orbax to cast the codes that it restores: then the same with no cast.

    Orbax maps a template to a tree of `RestoreArgs` that have the template's dtypes, and would wrap
    int8 codes into int4. Codes that come back in the dtype that was saved show the mismatch. A leaf
    or a key that named the dtype would too, but no earlier checkpoint or export would then match.
    """
    request = getattr(sys.modules.get("orbax.checkpoint"), "RestoreArgs", None)
    if request is None or not isinstance(leaf, request):
        return leaf
    changes: dict[str, object] = {"dtype": None}
    if hasattr(like := getattr(leaf, "abstract_leaf", None), "dtype"):  # Orbax's `v1` reads this.
        place = {name: getattr(like, name, None) for name in ("shape", "sharding")}
        changes["abstract_leaf"] = SimpleNamespace(dtype=None, **place)
    return dataclasses.replace(leaf, **changes)


def register_for_export(
    cls: type, to_fields: Callable[[Static], Fields], from_fields: Callable[[Fields], Static]
) -> None:
    """Let `jax.export` serialize the pytree `cls`, under the name `quant.<class name>`.

    The two functions turn its static data into JSON values and back.
    """

    def serialize(static: Static) -> bytes:
        return json.dumps({"format": FORMAT_VERSION, **to_fields(static)}).encode()

    def deserialize(data: bytes) -> Static:
        fields = json.loads(data)
        check_format(cls.__name__, fields)
        return from_fields(fields)

    export.register_pytree_node_serialization(
        cls,
        serialized_name=f"quant.{cls.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=deserialize,
    )


def _to_numpy(leaf: object) -> object:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf
