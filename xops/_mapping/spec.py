"""Shapes and dtypes of results, without running anything."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of an array."""

    shape: tuple[Any, ...]
    dtype: Any


def output_spec(f: Callable[..., Any], *args: Any) -> Any:
    """The `Spec` of each array that `f(*args)` returns."""
    return jax.tree.map(lambda x: Spec(x.shape, x.dtype), jax.eval_shape(f, *args))
