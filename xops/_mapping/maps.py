"""Applying a function to each row of a pytree of arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from xops import extend
from xops._mapping import chunks


def map(f: Callable[[Any], Any], xs: Any) -> Any:
    """`stack([f(x) for x in xs])` as a compiled loop, one row at a time.

    On a mesh, each device that may hold a part of the batch takes one row at a time.

    Args:
        f: Takes the pytree `xs` without the leading axis of its arrays, and returns a pytree.
        xs: A pytree of arrays with the same leading size. A list of numbers is an array.

    Returns:
        The pytree that `f` returns, with a leading axis on each array.

    Examples:
        >>> xops.map(lambda row: {"sum": row["a"] + row["b"]}, {"a": [1, 2], "b": [10, 20]})
        {'sum': Array([11, 22], dtype=int32)}
    """
    on_row, arrays = _flatten("map", f, xs, 0)
    if arrays[0].shape[0] == 0:
        return jax.vmap(on_row)(arrays)
    _check_countable("map", arrays[0].shape[0])
    shards = chunks.count_shards(arrays)
    if shards == 1 and jax.typeof(arrays[0]).sharding.spec[0] is None:
        return chunks.over_rows(on_row, arrays)
    return chunks.over_chunks(jax.vmap(on_row), arrays, 1, shards)


def vectorized_map(
    f: Callable[[Any], Any],
    xs: Any,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    chunk_size: int | None = None,
) -> Any:
    """`stack([f(x) for x in xs])`, computed for all rows at once, or for a chunk at a time.

    With `chunk_size`, the intermediates of `f` exist for one chunk only. That holds in the
    backward pass too, which computes each chunk again. Rows stay on their devices.

    Args:
        f: Takes the pytree `xs` without its mapped axes, and returns a pytree.
        xs: A pytree of arrays. A list of numbers is an array.
        in_axes: The axis to map over, or a prefix of `xs` that holds axes. A part whose axis is
            `None` reaches `f` as it is.
        out_axes: Where the mapped axis goes, or a prefix of the result that holds axes. `None`
            is for a part that is the same for every row.
        chunk_size: The most rows to take at once, over all devices together, though each device
            takes at least one. It need not divide the batch.

    Examples:
        >>> x, w = jnp.arange(6).reshape(3, 2), jnp.array([10, 1])
        >>> xops.vectorized_map(lambda a: a[0] @ a[1], (x, w), in_axes=(0, None), chunk_size=2)
        Array([ 1, 23, 45], dtype=int32)
    """
    if chunk_size is not None and not _is_int(chunk_size):
        raise TypeError(
            f"vectorized_map: `chunk_size` must be a static integer or None, got {chunk_size!r}."
        )
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(
            f"vectorized_map: `chunk_size` must be positive, got {chunk_size}. Pass None to take "
            "the whole batch at once."
        )
    on_row, arrays = _flatten("vectorized_map", f, xs, in_axes)
    structure: Any = None  # Of the result, known once `f` is traced.
    axes: list[int | None] = []

    def sorted_results(row: Sequence[Array]) -> tuple[list[Any], list[Any]]:
        """The results that are mapped, and those that are not."""
        nonlocal structure, axes
        result = on_row(row)
        leaves, structure = jax.tree.flatten(result)
        parts = _parts("vectorized_map", "out_axes", out_axes, result)[0]
        axes = [axis for axis, part in parts for _ in jax.tree.leaves(part)]
        pairs = list(zip(axes, leaves, strict=True))
        return [y for a, y in pairs if a is not None], [y for a, y in pairs if a is None]

    on_rows, size = jax.vmap(sorted_results, out_axes=(0, None)), arrays[0].shape[0]
    if chunk_size is None or (not export.is_symbolic_dim(size) and size <= chunk_size):
        mapped, shared = on_rows(arrays)
    else:
        _check_countable("vectorized_map", size)
        on_chunk = jax.checkpoint(lambda chunk: on_rows(chunk)[0], prevent_cse=False)
        shards = chunks.count_shards(arrays)
        mapped, shared = chunks.over_chunks(on_chunk, arrays, int(chunk_size), shards), []
        if None in axes:
            shared = on_rows([x[:0] for x in arrays])[1]

    stacked, same = iter(mapped), iter(shared)
    return structure.unflatten(next(same) if a is None else _place(next(stacked), a) for a in axes)


def _flatten(op: str, f: Callable[[Any], Any], xs: Any, in_axes: Any) -> tuple[Any, list[Array]]:
    """`f` as a function of a row of each mapped array, and those arrays with that axis first."""
    if not callable(f):
        raise TypeError(f"{op}: `f` must be callable, got {type(f).__name__}.")
    parts, outline = _parts(op, "in_axes", in_axes, xs)
    arrays: list[Array] = []
    inner: dict[int, Any] = {}
    for i, (axis, part) in enumerate(parts):
        if axis is not None:
            leaves, inner[i] = jax.tree.flatten(part, is_leaf=partial(_is_one_array, axis))
            arrays += [_batch_first(op, leaf, axis) for leaf in leaves]
    if not arrays:
        raise ValueError(f"{op}: `xs` must hold an array to map over, got none.")
    if any(x.shape[0] != arrays[0].shape[0] for x in arrays):
        raise ValueError(
            f"{op}: the mapped axes of `xs` must have one size, got {[x.shape[0] for x in arrays]}."
        )

    def on_row(row: Sequence[Array]) -> Any:
        remaining = iter(row)
        filled = {
            i: tree.unflatten([next(remaining) for _ in range(tree.num_leaves)])
            for i, tree in inner.items()
        }
        result = f(outline.unflatten(filled.get(i, part) for i, (_, part) in enumerate(parts)))
        result = jax.tree.map(extend.unwrap, result)
        for leaf in jax.tree.leaves(result):
            extend.check_fits(op, "f(row)", leaf)
        return result

    return on_row, chunks.split_alike(arrays)


def _parts(op: str, name: str, axes: Any, tree: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Each axis in `axes` with its part of `tree`, and the structure that joins the parts."""
    if type(axes) in (list, tuple) and type(tree) in (list, tuple):
        axes = type(tree)(axes)
    outline: Any
    leaves, outline = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
    if not all(axis is None or _is_int(axis) for axis in leaves):
        raise TypeError(f"{op}: `{name}` must hold static integers or None, got {axes!r}.")
    try:
        return list(zip(leaves, outline.flatten_up_to(tree), strict=True)), outline
    except ValueError:
        raise ValueError(
            f"{op}: `{name}` must be an axis or a prefix of {jax.tree.structure(tree)}, got "
            f"{axes!r}."
        ) from None


def _batch_first(op: str, leaf: Any, axis: int) -> Array:
    extend.check_fits(op, "xs", leaf)
    try:
        x = jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise TypeError(
            f"{op}: `xs` must hold numeric arrays, got {type(leaf).__name__}. Let `f` close over "
            "anything else."
        ) from None
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"{op}: each mapped array in `xs` must have an axis {axis}, got shape {x.shape}. Let "
            "`f` close over what all rows share."
        )
    return jnp.moveaxis(x, axis, 0)


def _check_countable(op: str, rows: int) -> None:
    counter = jax.dtypes.canonicalize_dtype(np.int64)
    if not export.is_symbolic_dim(rows) and rows > np.iinfo(counter).max:
        raise ValueError(
            f"{op}: a loop must have fewer than 2**31 rows while x64 is off, got {rows}. Turn on "
            "`jax_enable_x64`, or split the batch."
        )


def _place(y: Array, axis: int) -> Array:
    if not -y.ndim <= axis < y.ndim:
        raise ValueError(
            f"vectorized_map: `out_axes` must be from {-y.ndim} to {y.ndim - 1} where `f` returns "
            f"shape {y.shape[1:]}, got {axis}."
        )
    return jnp.moveaxis(y, 0, axis)


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_one_array(axis: int, node: Any) -> bool:
    """Whether to map `node` as an array, though it may be a pytree.

    A `QArray` stays one if each row has its own scale. Otherwise its leaves cannot be mapped.
    """
    if not hasattr(node, "__jax_array__"):
        return _is_number_list(node)
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(node)]
    if not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return True
    return len({shape[axis] for shape in shapes}) != 1


def _is_number_list(node: Any) -> bool:
    """Whether `node` is a list of numbers, or of such lists. Numbers have no axis to map over."""
    return (
        type(node) is list
        and bool(node)
        and all(
            isinstance(x, int | float | complex | np.generic) or _is_number_list(x) for x in node
        )
    )
