"""Choosing parameters from a stream of batches.

The histogram's bins are the bfloat16 numbers: 128 to an octave, whatever the data. Nothing is
ever rebinned, so the counts do not depend on the order or the size of the batches.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from quant._calibration import ranges
from quant._calibration.ranges import Axes, Method, Options
from quant._compiler import thresholds
from quant._numerics import INT32_MAX, AnyArray
from quant._tensor import storage
from quant._tensor.arguments import real_operand
from quant._tensor.formats import is_integer
from quant._tensor.gradient import without_gradient
from quant._tensor.params import QParams, Runtime, decode, encode, map_leaves, widened, with_scale
from quant._tensor.qarray import QArray
from quant._tensor.storage import KeyedLeaves, Leaf
from quant._tensor.validity import nan_where
from xops import extend
from xops.extend import ArrayLike

# Bins for each sign. A tensor has every octave. A channel has the 32 below its largest magnitude,
# and its first bin takes all that is smaller.
_TENSOR_BINS, _CHANNEL_BINS = 256 * 128, 32 * 128

_LEAF_NAMES = "low", "high", "counts"


@jax.tree_util.register_pytree_with_keys_class
class Observer:
    """`calibrate` for data that comes in batches, in memory that does not grow.

    An immutable pytree. `"minmax"` gives exactly what `calibrate` gives on all the data. The other
    methods read a histogram whose bins are under 1% wide: 256 KB a tensor, or 32 KB a channel.

    Args:
        axis: The axis or axes that keep parameters of their own. The first update then sets the
            shape of the state, so make one before using the observer as a `scan` carry.
        block: The length or the shape of a run with parameters of its own. See `calibrate`.
        symmetric: Whether to calibrate on magnitudes, with a fixed zero point.
        dtype: That of the codes. See `QParams`.
        scale_dtype: That of the scales, or `None` for float32. See `calibrate`.
        runtime: See `QParams`.
        method: `"minmax"`, `"percentile"` or `"mse"`. See `calibrate`. Here `"mse"` can only
            estimate each error, so it may do slightly worse than the extremes.
        percentile: From 50 to 100. See `calibrate`.

    Examples:
        >>> observer = quant.Observer(symmetric=True)
        >>> for batch in [[1.0, -254.0], [3.0]]:
        ...     observer = observer.update(batch)
        >>> observer.params()
        QParams(scale=2.0, zero_point=0, dtype=int8, narrow=True)
    """

    def __init__(
        self,
        *,
        axis: int | Sequence[int] | None = None,
        block: int | Sequence[int] | None = None,
        symmetric: bool = False,
        dtype: DTypeLike = jnp.int8,
        scale_dtype: DTypeLike | None = None,
        runtime: Runtime = "litert_reference",
        method: Method | None = None,
        percentile: float | None = None,
    ):
        self._options = ranges.checked_options(
            "Observer", axis, symmetric, dtype, runtime, method, percentile, block, scale_dtype
        )
        self._state = _empty_state(self._options)

    def update(self, x: ArrayLike | QArray) -> "Observer":
        """Return a new observer that has also seen `x`.

        Args:
            x: A batch of real values. With `axis`, all batches have the same rank and channels.

        Examples:
            >>> quant.Observer().update([0.0, 51.0]).update([255.0]).params()
            QParams(scale=1.0, zero_point=-128, dtype=int8)
        """
        return _update(self, real_operand("Observer", "x", x))

    def params(self) -> QParams:
        """Return the parameters for all that has been seen.

        Examples:
            >>> quant.Observer(axis=1).update(jnp.ones((8, 3))).params().scale.shape
            (1, 3)
        """
        return _params(self)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in _given(self._options).items())
        return f"Observer({options})"

    def __reduce__(self) -> storage.Reduced:
        return storage.reduce_to(
            Observer, {"options": _to_fields(self._options), "state": self._state}
        )

    def __setstate__(self, fields: storage.Fields) -> None:
        if "format" not in fields:  # Release 0.1.0 pickled the instance's own attributes.
            self._options, self._state = Options(*fields["_options"]), tuple(fields["_state"])
            return
        storage.check_format("Observer", fields)
        self._options, self._state = _from_fields(fields["options"]), fields["state"]

    def __copy__(self) -> "Observer":
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "Observer":
        return storage.copy_arrays(self, memo)

    def tree_flatten_with_keys(self) -> tuple[KeyedLeaves, Options]:
        return list(zip(map(GetAttrKey, _LEAF_NAMES), self._state, strict=False)), self._options

    @classmethod
    def tree_unflatten(cls, options: Options, state: Iterable[Leaf]) -> "Observer":
        self = object.__new__(cls)
        self._options, self._state = options, tuple(state)
        return self


def _given(options: Options) -> dict[str, object]:
    """The options by name, with `block` and `scale_dtype` only if they are set."""
    return {k: v for k, v in options._asdict().items() if k == "axis" or v is not None}


def _to_fields(options: Options) -> storage.Fields:
    return {k: str(v) if k.endswith("dtype") else v for k, v in _given(options).items()}


def _from_fields(fields: storage.Fields) -> Options:
    given = {name: fields[name] for name in Options._fields if name in fields}
    return ranges.checked_options("Observer", **given)


Observer.__module__ = "quant"  # Pickles name the class, and must outlive this file.
storage.register_static(Observer, _to_fields, _from_fields)


def _empty_state(options: Options) -> tuple[Leaf, ...]:
    """The extremes, and for most methods a histogram, before any value has been seen."""
    shapes = [(), ()] if options.method == "minmax" else [(), (), (_slots(options),)]
    return tuple(np.zeros(shape, np.float32) for shape in shapes)


def _slots(options: Options) -> int:
    """The length of a histogram, which has bins for both signs."""
    return 2 * (_TENSOR_BINS if options.axis is None and options.block is None else _CHANNEL_BINS)


def is_worth_a_histogram(size: int, channels: int, options: Options) -> bool:
    """Whether a search is much faster on the histograms of so many values than on themselves."""
    least = thresholds.VALUES_PER_BIN * channels * _slots(options)
    return isinstance(size + least, int) and least <= size <= INT32_MAX


def range_by_histogram(
    x: Array, options: Options, global_scale: Array | None
) -> tuple[Array, Array]:
    """The range that an observer would choose for some `samples`, under options `by_channel`."""
    state = _observe(x, *_empty_state(options), axis=options.axis)
    return _range(*state, *jax.tree.leaves(global_scale), options=options)


def _check_state(observer: Observer) -> None:
    """Raise if the state was saved by an observer with another `method` or `axis`."""
    options, lengths = observer._options, [x.shape[-1] for x in observer._state[2:]]
    if lengths != ([] if options.method == "minmax" else [_slots(options)]):
        raise ValueError(
            f"Observer: the state must suit method={options.method!r} and axis={options.axis}, "
            f"got leaves of shapes {[x.shape for x in observer._state]}. Restore a checkpoint "
            "into an observer with the options that were saved."
        )


@jax.jit
def _update(observer: Observer, x: Array | QArray) -> Observer:
    _check_state(observer)
    x = ranges.samples("Observer", x, observer._options)
    axis, seen = ranges.by_channel(observer._options, x.ndim).axis, observer._state[0].shape
    shape = ranges.parameter_shape(x.shape, axis)
    if seen and seen != shape:
        raise ValueError(
            f"Observer: batches must agree in rank and channels, got shape {x.shape} after "
            f"parameters of shape {seen}. Use one observer for each tensor."
        )
    if observer._options.method != "minmax":
        ranges.check_tally("Observer", x.shape, axis, _slots(observer._options))
    state = _observe(x, *without_gradient(observer._state), axis=axis)
    return Observer.tree_unflatten(observer._options, state)


@extend.op("observe", multiple_results=True)
def _observe(x: Array, low: Array, high: Array, *histogram: Array, axis: Axes) -> tuple[Array, ...]:
    least, greatest = ranges.extremes(x, axis)
    ends = jnp.minimum(low, least), jnp.maximum(high, greatest)
    if not histogram:
        return ends
    counts, threshold = _split_counts(*histogram)
    shape, bins = least.shape, counts.shape[-1] // 2
    first: Array | int = 0
    if axis is not None:
        first = _first_key(*ends, bins)
        counts = _slide(counts, first - _first_key(low, high, bins))
    slots = jnp.maximum(_key(x) - first, 0) + jnp.where(x < 0, 0, jnp.int32(bins))
    new = ranges.tally(slots, jnp.isfinite(x), shape, 2 * bins).astype(jnp.float32)
    return *ends, _add_counts(counts, new, threshold)


_observe.def_sharding(lambda x, *state, axis: (PartitionSpec(),) * len(state))


def _key(x: Array) -> Array:
    """The magnitude's exponent and first seven bits."""
    return lax.bitcast_convert_type(x, jnp.int32) >> 16 & 0x7FFF


def _first_key(low: Array, high: Array, bins: int) -> Array:
    return jnp.maximum(jnp.maximum(_key(low), _key(high)) - (bins - 1), 0)


def _slide(counts: Array, distance: Array) -> Array:
    """Move each sign's counts down by `distance` bins, piling them up in the first."""
    bins, shape = counts.shape[-1] // 2, distance.shape
    sides = jnp.broadcast_to(counts, (*shape, 2 * bins)).reshape(*shape, 2, bins)
    place, distance = lax.iota(jnp.int32, bins), distance[..., None, None]
    source = jnp.broadcast_to(place + distance, sides.shape)
    moved = jnp.take_along_axis(sides, source, -1, mode="fill", fill_value=0)
    piled = jnp.where(place <= distance, sides, 0).sum(-1, keepdims=True)
    return jnp.where(place == 0, piled, moved).reshape(*shape, 2 * bins)


_SWEEP = 5184445 / 2**23
"""The golden ratio's fraction, with few enough bits that adding it never rounds."""


def _split_counts(histogram: Array) -> tuple[Array, Array]:
    """The whole counts in a stored histogram, and its threshold."""
    counts = jnp.floor(histogram)
    return counts, histogram[..., :1] - counts[..., :1]


def _add_counts(counts: Array, new: Array, threshold: Array) -> Array:
    """The histogram to store, from float32 `counts` and `new` ones, negative bins first.

    Past `2**24` a float32 moves in units of 2 or more, so adding a small batch and rounding to
    nearest could add nothing, for ever. Instead an addend is rounded up or down to whole units, by
    comparing its fraction with a threshold that sweeps evenly over `[0, 1)` from one update to the
    next.

    The threshold is kept in the histogram, whose layout checkpoints fix. The first bin of each sign
    stands for zero, so the positive one counts for both and the negative one is free. It stays 0
    until a count reaches `2**24`.
    """
    slot = lax.broadcasted_iota(jnp.int32, new.shape, new.ndim - 1)
    counts, threshold = (lax.broadcast_to_rank(x, new.ndim) for x in (counts, threshold))
    new += jnp.where(slot == new.shape[-1] // 2, counts[..., :1] + new[..., :1], 0)
    unit = _unit(counts + new)
    whole = jnp.floor(new / unit)
    rounded = (whole + (new / unit - whole > threshold).astype(jnp.float32)) * unit
    threshold = jnp.where(unit.max(-1, keepdims=True) > 1, (threshold + _SWEEP) % 1, threshold)
    return jnp.where(slot == 0, threshold, counts + rounded)


def _unit(count: Array) -> Array:
    """The distance from `count` to the next whole number that float32 holds."""
    exponent = lax.bitcast_convert_type(count, jnp.int32) & 0x7F800000
    return jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32) * 2.0**-23, 1)


@jax.jit
def _params(observer: Observer) -> QParams:
    _check_state(observer)
    state = without_gradient(observer._state)
    options = ranges.by_channel(observer._options, state[0].ndim)
    low, high, *histogram = state
    divisor = ranges.global_scale(low, high, observer._options)
    if histogram:
        low, high = _range(*state, *jax.tree.leaves(divisor), options=options)
    params = ranges.cover(low, high, options, divisor)
    if options.symmetric:  # It sees only magnitudes, so a negative value is another's state.
        params = with_scale(params, nan_where(state[0] < 0, params.scale))
    return ranges.by_block(params, observer._options)


def _find_range(
    low: Array,
    high: Array,
    counts: Array,
    global_scale: Array | None = None,
    *,
    options: Options,
    loop: bool,
) -> tuple[Array, Array]:
    counts, _ = _split_counts(counts)
    bins = counts.shape[-1] // 2
    place = lax.iota(jnp.int32, bins)
    key = jnp.minimum(_first_key(low, high, bins)[..., None] + place, 0x7F7F)
    inner, outer = (
        jnp.where(place > 0, lax.bitcast_convert_type(k << 16, jnp.float32), 0)
        for k in (key, key + 1)
    )

    def rising(negative: Array, positive: Array) -> Array:
        return jnp.concatenate([negative[..., ::-1], positive], -1)

    counts = rising(counts[..., :bins], counts[..., bins:])
    if options.method == "percentile":
        starts, stops = (
            jnp.clip(edges, low[..., None], high[..., None])
            for edges in (rising(-outer, inner), rising(-inner, outer))
        )
        mirrored = counts[..., ::-1], -stops[..., ::-1], -starts[..., ::-1]
        tail = partial(_lower_tail, options=options, loop=loop)
        return ranges.unless_empty((tail(counts, starts, stops), -tail(*mirrored)), low, high)
    values = jnp.clip(rising(-outer, outer), low[..., None], high[..., None])
    error = partial(_squared_error, counts, values, ranges.mean_gap(low, high, options))
    return ranges.least_error(error, low, high, options, loop, global_scale)


def _lower_tail(counts: Array, starts: Array, stops: Array, options: Options, loop: bool) -> Array:
    """The percentile's lower end, if negative, taking values as evenly spread within a bin."""
    reached = ranges.running_total(counts, loop)
    rank, fraction = ranges.tail_rank(reached[..., -1], options.percentile)
    ranks = jnp.stack([rank, rank + 1], -1)
    found = (reached[..., None, :] <= ranks[..., None]).sum(-1, jnp.int32)
    count, end, start, stop = (
        jnp.take_along_axis(x, found, -1, mode="clip") for x in (counts, reached, starts, stops)
    )
    within = extend.exact_divide(ranks - (end - count), jnp.maximum(count, 1))
    values = ranges.between(start, stop, jnp.minimum(within, 1))
    return jnp.minimum(ranges.between(values[..., 0], values[..., 1], fraction), 0)


def _squared_error(counts: Array, values: Array, unit: AnyArray, params: QParams) -> Array:
    """The expected squared error, in `unit`s squared."""
    params = widened(params)
    if not is_integer(params.dtype):  # Its gaps are all far wider than a bin.
        each = map_leaves(lambda leaf: leaf[..., None], params)
        rounded = decode(jnp.clip(encode(values, each), each.qmin, each.qmax), each)
        return (counts * ((values - rounded) / unit[..., None]) ** 2).sum(-1)
    codes = values / params.scale[..., None]
    zero_point = params.zero_point[..., None].astype(np.float32)
    low, high = params.qmin - zero_point, params.qmax - zero_point
    clipped = jnp.clip(codes, low, high)
    # Past 32 steps a bin is over a quarter step wide, too wide to say how its values round.
    blurred = (codes - clipped) ** 2 + 1 / 12
    errors = jnp.where(abs(clipped) < 32, (codes - jnp.round(clipped)) ** 2, blurred)
    return (counts * (errors * (params.scale / unit)[..., None] ** 2)).sum(-1)


_range = extend.Op("observed_range", partial(_find_range, loop=False), multiple_results=True)
_range.def_lowering("cpu")(partial(_find_range, loop=True))
_range.def_shape(lambda low, high, counts, *_, options: (low, high))
