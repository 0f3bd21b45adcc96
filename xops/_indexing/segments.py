"""Reducing the rows that share an id."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, export, lax

from xops import extend
from xops._indexing import arguments, overflow, primitives
from xops._indexing.dtypes import identity
from xops._indexing.indices import as_int32, saturate
from xops._indexing.sharding import OutSharding, Placement, split_of
from xops.extend import ArrayLike
from xops.extend._host import is_narrowed


def segment_reduce(
    x: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    *,
    reduce: str = "sum",
    fill_value: ArrayLike | None = None,
    deterministic: bool = False,
    precise: bool = False,
    out_sharding: OutSharding = None,
) -> Array:
    """Reduce the rows that share an id: `out[s] = reduce(x[ids == s], axis=0)`.

    Tied extremes share the gradient equally, and the derivatives of a product are right with
    zeros. Half precision accumulates in float32. A mean never drifts or overflows.

    Args:
        x: An array of shape `(*ids.shape, *row)`.
        ids: Integers in any order. Rows with an id outside `[0, num_segments)` are dropped.
        num_segments: The number of segments.
        reduce: `"sum"`, `"mean"`, `"prod"`, `"min"` or `"max"`.
        fill_value: The scalar that an empty segment gets. By default it is the identity of the
            reduction, and 0 for the mean.
        deterministic: Whether results have the same bits on every run on an accelerator.
        precise: Whether float sums stay within 1e-3 however many terms they have. Without
            it, those of over 4096 terms can drift unless the ids outnumber the segments 8 to 1.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array of shape `(num_segments, *row)` with the dtype of `x`, except that a mean of
        integers is a float, and a sum or product of bools is an int32.

    Raises:
        ValueError: If 64-bit integers from the host give a result past 32 bits while x64 is off.

    Examples:
        >>> xops.segment_reduce([1.0, 2.0, 4.0, 8.0], [0, 2, 0, -1], 3, reduce="mean")
        Array([2.5, 0. , 2. ], dtype=float32)
        >>> product = lambda x: xops.segment_reduce(x, [0, 0, 0], 1, reduce="prod")[0]
        >>> jax.grad(product)(jnp.array([2.0, 0.0, 3.0]))
        Array([0., 6., 0.], dtype=float32)
    """
    ids, options = saturate(ids), (deterministic, precise)
    result = _segment_reduce(x, ids, num_segments, reduce, fill_value, *options, out_sharding)
    if reduce in ("sum", "prod") and is_narrowed(x):
        overflow.check_totals(
            "segment_reduce",
            "x",
            result,
            lambda x, _: _segment_reduce(x, ids, num_segments, reduce, None, *options, None),
            x,
            places=[ids],
            reduce="add" if reduce == "sum" else "mul",
        )
    if fill_value is not None:
        arguments.check_fill("segment_reduce", fill_value, result.dtype)
    return result


@extend.public("x", "ids", "fill_value")
def _segment_reduce(
    x: Any,
    ids: Any,
    num_segments: int,
    reduce: str,
    fill_value: Any,
    deterministic: bool,
    precise: bool,
    out_sharding: OutSharding,
) -> Array:
    op = "segment_reduce"
    extend.check_choice(op, "reduce", reduce, ("sum", "mean", "prod", "min", "max"))
    arguments.check_size(op, "num_segments", num_segments)
    x, ids = jnp.asarray(x), as_int32(op, "ids", ids)
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"{op}: `ids` must have the shape of the leading axes of `x`, one id for each row, "
            f"got ids.shape={ids.shape} and x.shape={x.shape}."
        )
    arguments.check_count(op, "the `ids`", ids.size)
    if reduce in ("min", "max"):
        extend.check_real(op, "x", x)
    elif x.dtype == jnp.bool_:
        x = x.astype(jnp.int32)
    shape = (num_segments, *x.shape[ids.ndim :])
    placement = Placement(op, [x, ids], shape, ((), *split_of(x)[ids.ndim :]), out_sharding)
    params = {"batch_dims": 0, "deterministic": deterministic}

    def compute(x: Array, ids: Array, fill_value: Array | None) -> Array:
        def total(x: Array) -> Array:
            rank = 1 + x.ndim - ids.ndim
            split = placement.split[:rank]
            return primitives.scatter(
                ids[..., None], x, shape=shape[:rank], split=split, precise=precise, **params
            )

        def mean(x: Array) -> Array:
            if jnp.iscomplexobj(x):
                return lax.complex(mean(x.real), mean(x.imag))
            counts = jnp.maximum(total(jnp.ones_like(ids)), 1)
            counts = jnp.broadcast_to(jnp.expand_dims(counts, range(1, len(shape))), shape)
            if jnp.issubdtype(x.dtype, jnp.floating):
                return primitives.mean(counts, ids[..., None], x, split=placement.split, **params)
            sums = _integer_total(total, x, ids.size)
            return extend.exact_divide(sums, counts.astype(sums.dtype))

        if reduce == "sum":
            result = total(x)
        elif reduce == "mean":
            result = mean(x)
        else:
            kind = "mul" if reduce == "prod" else reduce
            start = jnp.full(shape, identity(kind, x.dtype))
            result = primitives.update(
                start,
                ids[..., None],
                x,
                reduce=kind,
                x_can_tie=False,
                split=placement.split,
                precise=precise,
                **params,
            )
        if fill_value is None:
            return result
        return arguments.fill(op, total(jnp.ones_like(ids)) > 0, result, fill_value)

    return placement.run(compute, x, ids, fill_value)


def _integer_total(total: Callable[[Array], Array], x: Array, rows: Any) -> Array:
    """The sums as floats, from digits so short that `rows` of them cannot overflow an int32."""
    spare = 1 if export.is_symbolic_dim(rows) else 31 - rows.bit_length()
    width = min(max(spare, 1), 16)
    shifts, mask = range(0, jnp.iinfo(x.dtype).bits, width), 2**width - 1
    carry, digits = jnp.int32(0), []
    for shift in shifts:
        digit = (x >> shift).astype(jnp.int32)
        column = total(digit if shift == shifts[-1] else digit & mask)
        low = (column & mask) + (carry & mask)  # The whole of both could pass int32.
        digits.append(low & mask)
        carry = (column >> width) + (carry >> width) + (low >> width)
    sums = carry.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)
    for digit in reversed(digits):
        sums = sums * 2**width + digit.astype(sums.dtype)
    return sums
