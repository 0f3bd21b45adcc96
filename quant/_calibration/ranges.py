"""What `calibrate` and `Observer` share: their options, and the way from a range to parameters.

Symmetric calibration sees magnitudes, so its range always starts at zero.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Literal, NamedTuple, TypeAlias, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from quant._numerics import AnyArray
from quant._tensor import blocks, placement, scales
from quant._tensor.arguments import real_array
from quant._tensor.blocks import Block
from quant._tensor.formats import code_dtype, format_of, is_integer
from quant._tensor.gradient import without_gradient
from quant._tensor.params import (
    RUNTIMES,
    QParams,
    Runtime,
    arithmetic,
    compact,
    map_leaves,
    with_block,
)
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import ArrayLike

Axes: TypeAlias = int | tuple[int, ...] | None
"""The axes that keep parameters of their own. With `None` the parameters are scalars."""

Method: TypeAlias = Literal["minmax", "percentile", "mse"]
"""How to find the range to cover."""


class CalibrateOptions(TypedDict, total=False):
    """The keyword arguments of `calibrate`, for a function that passes them on."""

    axis: int | Sequence[int] | None
    block: int | Sequence[int] | None
    symmetric: bool
    dtype: DTypeLike
    scale_dtype: DTypeLike | None
    runtime: Runtime
    method: Method | None
    percentile: float | None


class Options(NamedTuple):
    """The same options, checked. Released pickles hold the first six fields, in this order."""

    axis: Axes
    symmetric: bool
    dtype: np.dtype
    runtime: Runtime
    method: Method
    percentile: float
    block: int | Block | None = None
    scale_dtype: np.dtype | None = None


def checked_options(
    op: str,
    axis: int | Sequence[int] | None,
    symmetric: bool,
    dtype: DTypeLike,
    runtime: Runtime,
    method: Method | None,
    percentile: float | None,
    block: int | Sequence[int] | None = None,
    scale_dtype: DTypeLike | None = None,
) -> Options:
    """The options as plain hashable values, or an error."""
    method = chosen_method(method, percentile)
    percentile = 99.99 if percentile is None else percentile
    extend.check_choice(op, "runtime", runtime, RUNTIMES)
    extend.check_choice(op, "method", method, get_args(Method))
    if not isinstance(percentile, Real) or not 50 <= float(percentile) <= 100:
        raise ValueError(f"{op}: `percentile` must lie in [50, 100], got {percentile!r}.")
    dtype = code_dtype(op, dtype)
    return Options(
        _checked_axes(op, axis),
        bool(symmetric) or not is_integer(dtype),
        dtype,
        runtime,
        method,
        float(percentile),
        blocks.checked_option(op, block),
        scales.checked_dtype(op, scale_dtype),
    )


def chosen_method(method: Method | None, percentile: float | None) -> Method:
    """The method that these arguments ask for."""
    if method is not None:
        return method
    return "minmax" if percentile is None else "percentile"


def _checked_axes(op: str, axis: int | Sequence[int] | None) -> Axes:
    if axis is None:
        return None
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    if not all(isinstance(i, Integral) and not isinstance(i, bool) for i in axes):
        raise TypeError(f"{op}: `axis` must be an integer, a tuple of them or None, got {axis!r}.")
    return tuple(map(int, axes)) if isinstance(axis, Sequence) else int(axis)


def _listed(axis: Axes) -> tuple[int, ...]:
    return () if axis is None else axis if isinstance(axis, tuple) else (axis,)


def shared_axes(axis: Axes, rank: int) -> list[int]:
    """The axes that keep no parameters of their own."""
    own = [i % rank for i in _listed(axis)]
    return [i for i in range(rank) if i not in own]


def samples(op: str, x: ArrayLike | QArray, options: Options) -> Array:
    """`x` as the float32 values to calibrate on, which pass no gradient.

    With blocks, each of their axes is split in two, and `by_channel(options)` then applies.
    """
    x, axes = real_array(op, x).astype(jnp.float32), _listed(options.axis)
    if not all(-x.ndim <= i < x.ndim for i in axes):
        raise ValueError(
            f"{op}: `axis` must be an axis of `x`, got axis={options.axis} and x.shape={x.shape}."
        )
    if len({i % x.ndim for i in axes}) < len(axes):
        raise ValueError(f"{op}: `axis` must not repeat an axis, got axis={options.axis}.")
    if options.block is not None:
        _check_block(op, x.shape, options)
        x = split_axes(x, _lengths(options, x.ndim))
    x = without_gradient(x)
    return abs(x) if options.symmetric else x


def _check_block(op: str, shape: tuple[int, ...], options: Options) -> None:
    axis, block, rank = options.axis, options.block, len(shape)
    if isinstance(block, int) and len(shared_axes(axis, rank)) != 1:
        raise ValueError(
            f"{op}: with `block`, `axis` must name every axis but that of the blocks, got "
            f"axis={axis} and x.shape={shape}. For runs down a matrix's columns, pass axis=1."
        )
    if isinstance(block, tuple) and (
        len(block) > rank or any(i % rank in blocks.lengths_of(block, rank) for i in _listed(axis))
    ):
        raise ValueError(
            f"{op}: `block` must line up with the last axes of `x`, and `axis` name none of its "
            f"long ones, got block={block}, axis={axis} and x.shape={shape}."
        )


def _lengths(options: Options, rank: int) -> dict[int, int]:
    """The length of the blocks by their axis, in an array of this rank."""
    if isinstance(options.block, int):
        return {shared_axes(options.axis, rank)[0]: options.block}
    return blocks.lengths_of(options.block, rank) or {rank - 1: 1}


def _split_lengths(options: Options, rank: int) -> dict[int, int]:
    """The same, given the rank of the `samples`. It is empty if there are no blocks."""
    if options.block is None or rank == 0:
        return {}
    spans_two = isinstance(options.block, tuple) and sum(n > 1 for n in options.block) == 2
    return _lengths(options, rank - 1 - spans_two)


def split_axes(x: Array, lengths: Mapping[int, int]) -> Array:
    """`x` with each of these axes split into blocks and their elements."""
    for axis in sorted(lengths, reverse=True):
        x = _split_axis(x, axis, lengths[axis])
    return x


def element_axes(lengths: Mapping[int, int]) -> tuple[int, ...]:
    """The axes that run over the elements of a block, after `split_axes`."""
    return tuple(axis + i + 1 for i, axis in enumerate(sorted(lengths)))


def _split_axis(x: Array, along: int, length: int) -> Array:
    """`x` with one axis split into blocks and their elements. NaN fills up the last block."""
    x = jnp.asarray(placement.in_whole_runs(x, along, length))
    count = blocks.count(x.shape[along], length)
    if (missing := count * length - x.shape[along]) != 0:  # Calibration ignores NaN.
        padding = [(0, missing if i == along else 0) for i in range(x.ndim)]
        x = jnp.pad(x, padding, constant_values=np.nan)
    return x.reshape(*x.shape[:along], count, length, *x.shape[along + 1 :])


def by_channel(options: Options, rank: int) -> Options:
    """The options for `samples` of this rank, among whose channels the blocks count."""
    if not (shared := element_axes(_split_lengths(options, rank))):
        return options
    return options._replace(axis=tuple(i for i in range(rank) if i not in shared), block=None)


def by_block(params: QParams, options: Options) -> QParams:
    """Parameters found `by_channel`, as those of the blocks."""
    if not (lengths := _split_lengths(options, params.scale.ndim)):
        return params
    params = map_leaves(lambda leaf: leaf.squeeze(element_axes(lengths)), params)
    block = blocks.from_lengths(lengths, params.scale.ndim)
    return compact(with_block(params, block), options.symmetric)


def global_scale(
    low: Array, high: Array, options: Options, block_axis: int | None = None
) -> Array | None:
    """The global scale for the `extremes` of some `samples`, if these options have one.

    A matrix is the last two axes, and all from the first of the blocks on. That is `block_axis`
    where the options have no block.
    """
    if options.scale_dtype is None or options.scale_dtype != scales.E4M3:
        return None
    lengths = _split_lengths(options, low.ndim)
    first = min(lengths, default=low.ndim) if block_axis is None else block_axis
    axes = range(max(min(first, low.ndim - len(lengths) - 2), 0), low.ndim)
    return scales.global_scale(jnp.maximum(-low, high), axes, format_of(options.dtype))


def parameter_shape(shape: tuple[int, ...], axis: Axes) -> tuple[int, ...]:
    """The shape of the parameters of an array of this shape."""
    shared = shared_axes(axis, len(shape))
    return () if axis is None else tuple(1 if i in shared else n for i, n in enumerate(shape))


def per_channel(reduce: Callable[..., Array], x: Array, axis: Axes, **kwargs: object) -> Array:
    """Reduce `x` to the shape of its parameters."""
    if axis is None:
        return reduce(x, **kwargs)
    return reduce(x, shared_axes(axis, x.ndim), keepdims=True, **kwargs)


def extremes(x: Array, axis: Axes) -> tuple[Array, Array]:
    """The least and greatest of zero and the finite values of `x`, as float32, in one pass.

    As an unsigned integer the least has the largest bits, and as a signed one the greatest.
    """
    x = x.astype(jnp.float32)
    bits = jnp.where(jnp.isfinite(x) & (x != 0), x, 0).view(jnp.int32)
    shared, zeros = shared_axes(axis, x.ndim), [np.uint32(0), np.int32(0)]
    operands, kept = [bits.view(jnp.uint32), bits], [] if axis is None else shared
    ends = lax.reduce(operands, zeros, lambda a, b: list(map(lax.max, a, b)), shared)
    low, high = (jnp.expand_dims(end, kept).view(jnp.float32) for end in ends)
    # XLA leaves out the initial zero where a channel has a single value.
    return jnp.where(low < 0, low, 0), jnp.where(high > 0, high, 0)


def check_tally(op: str, shape: tuple[int, ...], axis: Axes, size: int) -> None:
    """Raise unless int32 can count a channel's values, and number `size` slots a channel."""
    most = np.iinfo(np.int32).max
    channels = math.prod(parameter_shape(shape, axis))
    count = math.prod(shape[i] for i in shared_axes(axis, len(shape)))
    if isinstance(count, int) and count > most:
        raise ValueError(
            f"{op}: this method counts at most {most} values of a channel at once, got {count}. "
            "Give them to an `Observer` in smaller batches."
        )
    if isinstance(channels, int) and channels * size >= most:
        raise ValueError(
            f"{op}: this method takes at most {(most - 1) // size} channels, got {channels}. "
            'Split the channels, or use method="minmax".'
        )


def tally(slots: Array, counted: Array, shape: tuple[int, ...], size: int) -> Array:
    """How many `counted` elements of each channel are in each slot, at shape `(*shape, size)`."""
    channels = int(np.prod(shape))
    slots += size * lax.iota(jnp.int32, channels).reshape(shape)
    # A spare slot takes what is not counted, so that the scatter needs no bounds.
    slots = jnp.where(counted, slots, channels * size)
    counts = jnp.zeros(channels * size + 1, jnp.int32)
    counts = counts.at[slots].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
    return counts[:-1].reshape(*shape, size)


def running_total(counts: Array, loop: bool) -> Array:
    """Cumulative sums along the last axis. `cumsum` may lower to a loop."""
    last = counts.ndim - 1
    return lax.cumsum(counts, last) if loop else lax.associative_scan(lax.add, counts, axis=last)


def tail_rank(count: Array, percentile: float) -> tuple[Array, Array]:
    """How many places the percentile lies from the extreme: a whole number and a fraction."""
    last = jnp.maximum(count - 1, 0).astype(jnp.float32)
    place = extend.exact_multiply(last, np.float32((100 - percentile) / 100))
    return jnp.floor(place), place - jnp.floor(place)


def between(a: Array, b: Array, fraction: Array) -> Array:
    """Interpolate from `a` up to `b`, with no overflow and the same bits in any program."""
    value = extend.exact_multiply(a, 1 - fraction) + extend.exact_multiply(b, fraction)
    return jnp.where(fraction > 0, jnp.clip(value, a, b), a)


def unless_empty(tails: tuple[Array, Array], low: Array, high: Array) -> tuple[Array, Array]:
    """The range between two percentiles, or the extremes where both of those are zero.

    The few other values of so sparse a channel are all that it holds, and no outliers.
    """
    is_empty = tails[0] == tails[1]
    return jnp.where(is_empty, low, tails[0]), jnp.where(is_empty, high, tails[1])


def cover(
    low: Array, high: Array, options: Options, global_scale: AnyArray | None = None
) -> QParams:
    """The parameters whose codes span `[low, high]`, which holds zero."""
    codes, narrow_dtype = format_of(options.dtype), options.scale_dtype
    rounding = arithmetic(options.runtime, scales.FLOAT32 if narrow_dtype is None else narrow_dtype)
    scale, zero_point = codes.cover(low, high, options.symmetric, rounding)
    if narrow_dtype is not None:
        scale = scales.rounded(scale, jnp.maximum(-low, high), narrow_dtype, codes, global_scale)
    return QParams(
        scale,
        zero_point,
        options.dtype,
        narrow=options.symmetric,
        runtime=options.runtime,
        global_scale=global_scale,
    )


def mean_gap(low: Array, high: Array, options: Options) -> AnyArray:
    """The real distance between the codes that span `[low, high]`, on average."""
    scale = cover(low, high, options._replace(scale_dtype=None)).scale
    return scale if is_integer(options.dtype) else scale * format_of(options.dtype).mean_gap


# Factors from 1/1024 to 1024, closest together around 1. On a tie the first wins, which is 1.
_FACTORS = np.exp2(10 * (np.array(sorted(range(-12, 13), key=abs)) / 12) ** 3).astype(np.float32)


@extend.classic_scan()
def least_error(
    error: Callable[[QParams], Array],
    low: Array,
    high: Array,
    options: Options,
    loop: bool,
    global_scale: Array | None = None,
) -> tuple[Array, Array]:
    """The part of `[low, high]` whose parameters have the least `error`, by coordinate search.

    Each round scales one end or both, and keeps the best. With `loop`, candidates take turns,
    for compilers that would otherwise store a copy of the data for each.
    """

    def improve(ends: tuple[Array, Array], moves: AnyArray) -> tuple[tuple[Array, Array], None]:
        def scaled(factor: Array) -> tuple[Array, Array]:
            lower, upper = (
                extend.exact_multiply(ends[i], jnp.where(moves[i], factor, 1)) for i in range(2)
            )
            return jnp.maximum(lower, low), jnp.minimum(upper, high)

        def score(factor: Array) -> Array:
            return error(cover(*scaled(factor), options, global_scale))

        scores = lax.map(score, _FACTORS) if loop else jax.vmap(score)(_FACTORS)
        scores = jnp.where(jnp.isnan(scores), np.inf, scores)
        return scaled(jnp.asarray(_FACTORS)[lax.argmin(scores, 0, jnp.int32)]), None

    rounds = [(0, 1)] * 3 if options.symmetric else [(1, 1), (0, 1), (1, 0)] * 2
    return lax.scan(improve, (low, high), np.array(rounds, bool), unroll=not loop)[0]
