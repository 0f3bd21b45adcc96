"""The checks on edges that need their values."""

import weakref

import numpy as np
from jax import Array

from xops import extend
from xops.extend import ArrayLike

# A JAX array never changes, so it is fetched and checked once: {(id, may_fall): array}.
_ordered: weakref.WeakValueDictionary[tuple[int, bool], Array] = weakref.WeakValueDictionary()


def check_values(op: str, name: str, edges: ArrayLike, *, may_fall: bool = True) -> None:
    """Raise if known `edges` are out of order."""
    if (id(edges), may_fall) in _ordered or (values := extend.known(edges)) is None:
        return
    if not (values[..., :-1] <= values[..., 1:]).all():
        _check_order(op, name, values, may_fall)
    if isinstance(edges, Array):
        _ordered[id(edges), may_fall] = edges


def _check_order(op: str, name: str, edges: np.ndarray, may_fall: bool) -> None:
    left, right = edges[..., :-1], edges[..., 1:]
    rises, falls = (left <= right) | (right != right), (left >= right) | (left != left)
    falling = may_fall & ~(edges[..., :1] <= edges[..., -1:]) & (right == right)[..., -1:]
    wrong = ~np.where(falling, falls, rises)
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(
            f"{op}: `{name}` must be {'monotonic' if may_fall else 'in rising order'}, got "
            f"{left[index]!s} at {list(index)} and then {right[index]!s}. Sort it."
        )
