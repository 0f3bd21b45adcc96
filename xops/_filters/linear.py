"""`linear_filter`: its arguments, its state and its derivatives. `recursion` runs it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops._compiler import thresholds
from xops._filters import recursion
from xops._filters.convolution import convolve, window
from xops._filters.twofold import Pair
from xops._indexing.sharding import Placement, merge, split_of
from xops.extend import ArrayLike
from xops.extend._host import x64_is_on
from xops.extend._precision import accumulator, float_dtype

_OP = "linear_filter"

# How much a filter may magnify rounding before it is off by about 1e-3: if it goes by blocks, if
# its state is kept in float32 between calls, and with the 48 bits that a coefficient is held to.
_BLOCK_GROWTH, _STATE_GROWTH, _MOST_GROWTH = 2.0**17, 2.0**16, 2.0**36
_PART = 256  # The length of a stream's parts, for that estimate.


@overload
def linear_filter(
    x: ArrayLike, b: ArrayLike, a: ArrayLike, *, axis: int = ..., state: None = ...
) -> Array: ...
@overload
def linear_filter(
    x: ArrayLike, b: ArrayLike, a: ArrayLike, *, axis: int = ..., state: ArrayLike
) -> tuple[Array, Array]: ...
def linear_filter(
    x: ArrayLike, b: ArrayLike, a: ArrayLike, *, axis: int = -1, state: ArrayLike | None = None
) -> Array | tuple[Array, Array]:
    """Filter a signal as `scipy.signal.lfilter` does.

    `a[0] * y[n] = sum(b[k] * x[n - k] for k >= 0) - sum(a[k] * y[n - k] for k >= 1)`

    Differentiable in `x`, `b`, `a` and `state`. Coefficients that are NumPy float64 or Python
    floats keep their precision even while x64 is off, unless JAX traces them. With feedback, the
    result is not finite from the first sample that is not.

    Args:
        x: Real array.
        b: The numerator's coefficients, as one row. Use `vmap` for a bank of filters.
        a: The denominator's, of which the first is not zero. A scalar means no feedback.
        axis: The axis of `x` that is time.
        state: SciPy's `zi`: what earlier samples left behind, or zeros to start. It has the shape
            of `x`, or one that broadcasts to it, with `max(len(a), len(b)) - 1` along `axis`.

    Returns:
        Floats with the shape of `x`, in the common dtype of the arguments that are no lists. With
        a `state`, also the state for the samples that follow, in at least float32.

    Raises:
        ValueError: If float64 coefficients have so many poles close together that float32 cannot
            run the filter, or hold its state. Second-order sections are less sensitive.

    Examples:
        >>> xops.linear_filter([8.0, 0.0, 0.0], [1.0], [1.0, -0.5])
        Array([8., 4., 2.], dtype=float32)
        >>> y, state = xops.linear_filter([8.0, 0.0], [1.0], [1.0, -0.5], state=[0.0])
        >>> xops.linear_filter([0.0], [1.0], [1.0, -0.5], state=state)[0]
        Array([2.], dtype=float32)
    """
    known, stepwise = _on_host(a), False
    if known is not None and known[0] == 0:
        raise ValueError(f"{_OP}: `a[0]` must not be zero, got a={known.tolist()}.")
    b_rest, a_rest = _lost_digits(_on_host(b)), _lost_digits(known)
    if known is not None and a_rest is not None:
        stepwise = _needs_steps(known, has_state=state is not None)
    typed = tuple(name for name, row in [("b", b), ("a", a)] if not isinstance(row, list | tuple))
    return _linear_filter(x, b, a, b_rest, a_rest, state, axis, stepwise, typed)


def _on_host(coefficients: ArrayLike) -> np.ndarray | None:
    """A row of known, finite coefficients in float64. `_linear_filter` reports other faults."""
    row = extend.known(coefficients)
    if row is None or row.dtype.kind not in "biufV" or row.ndim > 1 or row.size == 0:
        return None
    row = np.atleast_1d(row).astype(np.float64)
    return row if (abs(row) <= np.finfo(np.float32).max).all() else None


def _lost_digits(row: np.ndarray | None) -> np.ndarray | None:
    """What JAX rounds off some coefficients, if anything. That can make a filter unstable."""
    if row is None or x64_is_on():
        return None
    rest = (row - row.astype(np.float32)).astype(np.float32)
    return rest if rest.any() else None


def _needs_steps(a: np.ndarray, has_state: bool) -> bool:
    """Whether to go a sample at a time. Raises if not even that is accurate."""
    if len(a) - 1 > thresholds.BLOCKED_ORDER:
        return True
    growths, decays = _growths(a)
    if (growth := growths.max(initial=0)) > _MOST_GROWTH:
        raise ValueError(
            f"{_OP}: the poles of `a` must lie further apart for float32 to run the filter, got "
            f"one that magnifies rounding {growth:.0e} times. Design it as second-order sections, "
            "with output='sos' in SciPy, and apply each in turn."
        )
    # The roundings of all the calls add up until they decay.
    in_stream = (growths * np.maximum(1 / (_PART * decays), 1)).max(initial=0)
    if has_state and in_stream > _STATE_GROWTH:
        raise ValueError(
            f"{_OP}: the poles of `a` must lie further apart for float32 to hold the state, got a "
            f"filter that magnifies its rounding {in_stream:.0e} times. Filter the whole signal in "
            "one call, use sections of a lower order, or turn on `jax_enable_x64`."
        )
    return bool(growth > _BLOCK_GROWTH)


def _growths(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pole, about how many times an error in the state grows, and its rate of decay."""
    poles = np.roots(a)
    poles = poles[abs(poles) > 0]
    decays = np.maximum(abs(1 - abs(poles)), 2.0**-20)
    gaps = np.maximum(abs(poles[:, None] - poles), decays[:, None])
    np.fill_diagonal(gaps, 1)
    return abs(a / a[0]).sum() / gaps.prod(1), decays


@extend.public("x", "b", "a", "b_rest", "a_rest", "state")
def _linear_filter(
    x: Any,
    b: Any,
    a: Any,
    b_rest: Any,
    a_rest: Any,
    state: Any,
    axis: int,
    stepwise: bool,
    typed: tuple[str, ...],
) -> Any:
    """`typed` names the coefficients whose dtype counts. That of a list does not."""
    given = {"x": x, "b": b, "a": a} | ({} if state is None else {"state": state})
    for name, array in given.items():
        extend.check_real(_OP, name, jnp.asarray(array))
    x = jnp.asarray(x)
    if type(axis) is not int or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{_OP}: `axis` must be an axis of x.shape={x.shape}, got {axis!r}.")
    dtype = float_dtype(extend.promote(x, *[given[name] for name in typed])[0])
    kept = accumulator(dtype if state is None else jnp.result_type(dtype, state))
    wide = jnp.result_type(kept, b, a)
    b, a = _as_row("b", b).astype(wide), _as_row("a", a).astype(wide)
    if state is not None:
        state = _as_state(state, x.shape, axis % x.ndim, max(len(b), len(a)) - 1)

    def compute(x: Array, b: Array, a: Array, b_rest: Any, a_rest: Any, state: Any) -> Any:
        x, b, a = jnp.moveaxis(x, axis, -1).astype(wide), _as_pair(b, b_rest), _as_pair(a, a_rest)
        y = _from_rest(x, b, a, stepwise)
        if state is None:
            return jnp.moveaxis(y, -1, axis).astype(dtype)
        # A state acts as more input, which goes only through the feedback.
        state, size = jnp.moveaxis(state, axis, -1).astype(wide), x.shape[-1]
        order = state.shape[-1]
        y += _from_rest(window(state, 0, size), a[:, :1], a, stepwise)
        owed = _echo(x, b[0], order) - _echo(y, a[0], order)
        state = (owed / a[0, 0] + window(state, size, order)).astype(kept)
        return jnp.moveaxis(y, -1, axis).astype(dtype), jnp.moveaxis(state, -1, axis)

    split = list(split_of(x) if state is None else merge(split_of(x), split_of(state)))
    if state is not None:
        split[axis] = ()
    placement = Placement(_OP, [x, b, a], x.shape, tuple(split))
    return placement.run(compute, x, b, a, b_rest, a_rest, state)


def _as_row(name: str, row: Any) -> Array:
    row = jnp.asarray(row)
    if row.ndim > 1 or row.size == 0:
        raise ValueError(
            f"{_OP}: `{name}` must be one row of coefficients, got shape {row.shape}. Use vmap for "
            "a filter on each signal, and a loop for second-order sections."
        )
    return jnp.atleast_1d(row)


def _as_pair(row: Array, rest: Array | None) -> Pair:
    return jnp.stack([row, jnp.zeros_like(row) if rest is None else rest.astype(row.dtype)])


def _as_state(state: Any, shape: Sequence[int], axis: int, order: int) -> Array:
    state, wanted = jnp.asarray(state), (*shape[:axis], order, *shape[axis + 1 :])
    sizes = zip(state.shape[::-1], wanted[::-1], strict=False)
    has_order = state.ndim >= len(shape) - axis and state.shape[axis - len(shape)] == order
    if not has_order or state.ndim > len(shape) or any(n not in (1, m) for n, m in sizes):
        raise ValueError(
            f"{_OP}: `state` must have shape {wanted}, with max(len(a), len(b)) - 1 along `axis`, "
            f"got shape {state.shape}."
        )
    return jnp.broadcast_to(state, wanted)


def _from_rest(x: Array, b: Array, a: Array, stepwise: bool) -> Array:
    """The filter's response when all earlier samples were zero."""
    if x.size == 0:
        return x
    if a.shape[1] == 1:
        return convolve(x, b[0] / a[0, 0])
    if b.shape[1] > max(a.shape[1], thresholds.BLOCKED_ORDER + 1):  # It need not be in the state.
        x, b = convolve(x, b[0]), _unit(b)
    return _recursive(x, b, a, stepwise=stepwise)


def _unit(like: Array) -> Array:
    return jnp.array([[1], [0]], like.dtype)


def _echo(x: Array, taps: Array, length: int) -> Array:
    """What the end of `x` adds to the samples of `convolve` that would follow it."""
    lag = len(taps) - 1
    if lag == 0:
        return jnp.zeros((*x.shape[:-1], length), x.dtype)
    return window(convolve(window(x, x.shape[-1] - lag, 2 * lag), taps), lag, length)


_recursive = extend.Op("linear_filter", recursion.in_pairs)
_recursive.def_lowering("cpu")(recursion.in_float64)
_recursive.def_shape(lambda x, b, a, stepwise: x)


@_recursive.def_transpose(0)
def _recursive_transpose(cotangent: Array, x: Any, b: Array, a: Array, *, stepwise: bool) -> Array:
    return _recursive(cotangent[..., ::-1], b, a, stepwise=stepwise)[..., ::-1]


@_recursive.def_jvp
def _recursive_jvp(operands: Sequence[Array], tangents: Any, *, stepwise: bool) -> Any:
    """From `a * y = b * x` comes `a * dy = b * dx + db * x - da * y`, where `*` convolves."""
    (x, b, a), (dx, db, da) = operands, tangents
    run = partial(_recursive, stepwise=stepwise)
    y = run(x, b, a)
    drives = [] if db is None else [convolve(x, db[0])]
    drives += [] if da is None else [convolve(y, -da[0])]
    terms = [run(sum(drives[1:], drives[0]), _unit(b), a)] if drives else []
    terms += [] if dx is None else [run(dx, b, a)]
    return y, sum(terms[1:], terms[0])
