"""Reducing the rows that share an id."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, export

from xops import extend
from xops._indexing import arguments, kernels, primitives
from xops._indexing.indices import as_int32, saturate
from xops._indexing.sharding import OutSharding, Placement, split_of
from xops.extend import ArrayLike


def segment_reduce(
    x: ArrayLike,
    ids: ArrayLike,
    num_segments: int,
    *,
    reduce: str = "sum",
    fill_value: ArrayLike | None = None,
    deterministic: bool = False,
    out_sharding: OutSharding = None,
) -> Array:
    """Reduce the rows that share an id: `out[s] = reduce(x[ids == s], axis=0)`.

    Tied extremes share the gradient equally, and the derivatives of a product are right with
    zeros. Half precision accumulates in float32.

    Args:
        x: An array of shape `(*ids.shape, *row)`.
        ids: Integers in any order. Rows with an id outside `[0, num_segments)` are dropped.
        num_segments: The number of segments.
        reduce: `"sum"`, `"mean"`, `"prod"`, `"min"` or `"max"`.
        fill_value: The scalar that an empty segment gets. By default it is the identity of the
            reduction, and 0 for the mean.
        deterministic: Whether results have the same bits on every run on an accelerator.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result.

    Returns:
        An array of shape `(num_segments, *row)` with the dtype of `x`, except that a mean of
        integers is a float, and a sum or product of bools is an int32.

    Examples:
        >>> xops.segment_reduce([1.0, 2.0, 4.0, 8.0], [0, 2, 0, -1], 3, reduce="mean")
        Array([2.5, 0. , 2. ], dtype=float32)
        >>> product = lambda x: xops.segment_reduce(x, [0, 0, 0], 1, reduce="prod")[0]
        >>> jax.grad(product)(jnp.array([2.0, 0.0, 3.0]))
        Array([0., 6., 0.], dtype=float32)
    """
    options = reduce, fill_value, deterministic, out_sharding
    result = _segment_reduce(x, saturate(ids), num_segments, *options)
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
            return primitives.scatter(ids[..., None], x, shape=shape[:rank], split=split, **params)

        if reduce == "sum":
            result = total(x)
        elif reduce == "mean":
            result = _mean(total, x, jnp.ones_like(ids))
        else:
            kind = "mul" if reduce == "prod" else reduce
            start = jnp.full(shape, kernels.identity(kind, x.dtype))
            result = primitives.update(
                start,
                ids[..., None],
                x,
                reduce=kind,
                x_can_tie=False,
                split=placement.split,
                **params,
            )
        if fill_value is None:
            return result
        return arguments.fill(op, total(jnp.ones_like(ids)) > 0, result, fill_value)

    return placement.run(compute, x, ids, fill_value)


def _mean(total: Callable[[Array], Array], x: Array, ones: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        sums = _integer_total(total, x, ones.size)
        dtype = sums.dtype
    else:
        sums, dtype = total(arguments.widen(x)), x.dtype
    counts = arguments.per_slice(jnp.maximum(total(ones), 1), sums).astype(sums.dtype)
    divide = jnp.divide if jnp.iscomplexobj(sums) else extend.exact_divide
    return divide(sums, counts).astype(dtype)


def _integer_total(total: Callable[[Array], Array], x: Array, rows: Any) -> Array:
    """The sums as floats, from digits so short that `rows` of them cannot overflow an int32."""
    spare = 1 if export.is_symbolic_dim(rows) else 31 - rows.bit_length()
    width = min(max(spare, 1), 16)
    shifts, mask = range(0, jnp.iinfo(x.dtype).bits, width), 2**width - 1
    carry, digits = jnp.int32(0), []
    for shift in shifts:
        digit = (x >> shift).astype(jnp.int32)
        carry += total(digit if shift == shifts[-1] else digit & mask)
        digits.append(carry & mask)
        carry >>= width
    sums = carry.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)
    for digit in reversed(digits):
        sums = sums * 2**width + digit.astype(sums.dtype)
    return sums
