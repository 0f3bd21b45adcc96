"""How far one tensor is from another, once both are dequantized."""

import html
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._numerics import AnyArray
from quant._tensor import storage
from quant._tensor.arguments import public, real_array, real_operand
from quant._tensor.formats import format_of, is_integer
from quant._tensor.gradient import without_gradient
from quant._tensor.params import encode, step
from quant._tensor.qarray import QArray, without_blocks
from xops import extend
from xops.extend import ArrayLike

_FORMATS = {
    "max_error": ".4g",
    "max_steps": ".3g",
    "sqnr_db": ".1f",
    "cosine": ".6f",
    "clipped": ".2%",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measures: a pytree of scalars.

    Attributes:
        max_error: The largest absolute difference.
        max_steps: The largest difference in steps of the coarser quantized side. Between two
            float arrays there is no step, so it is 0 if they are equal and NaN otherwise.
        sqnr_db: `10 * log10(sum(expected**2) / sum((actual - expected)**2))`.
        cosine: The cosine of the angle between the two.
        clipped: The share of elements, from 0 to 1, more than half a step outside the range of
            `actual`, or of `expected` if only that is quantized.
    """

    max_error: Array
    max_steps: Array
    sqnr_db: Array
    cosine: Array
    clipped: Array

    def _cells(self) -> dict[str, str]:
        def cell(value: object, spec: str) -> str:
            number = extend.known(value) if isinstance(value, Array | np.ndarray) else None
            return str(value) if number is None or number.ndim else format(float(number), spec)

        return {name: cell(getattr(self, name), spec) for name, spec in _FORMATS.items()}

    def __repr__(self) -> str:
        return f"Comparison({', '.join(f'{k}={v}' for k, v in self._cells().items())})"

    def _repr_html_(self) -> str:
        cells = self._cells()
        head = "".join(f"<th>{name}</th>" for name in cells)
        body = "".join(f"<td>{html.escape(value)}</td>" for value in cells.values())
        return f"<table><thead><tr>{head}</tr></thead><tbody><tr>{body}</tr></tbody></table>"


storage.register_static(Comparison, lambda _: {}, lambda _: ())


@public(reals=["actual", "expected"])
def compare(actual: ArrayLike | QArray, expected: ArrayLike | QArray) -> Comparison:
    """Measure how far `actual` is from `expected`. Either may be quantized, or both.

    Equal infinities agree, and so do two NaNs. The result passes no gradient.

    Args:
        actual: The values to judge.
        expected: The reference, of the same shape.

    Returns:
        The scalars `max_error`, `max_steps` (in steps of the coarser quantized side), `sqnr_db`,
        `cosine` and `clipped` (the share of values outside the quantized side's range).

    Examples:
        >>> x = jnp.array([1.0, 2.25, 3.0, 65.0])
        >>> quant.compare(quant.quantize(x, quant.QParams(0.5, 0)), x)
        Comparison(max_error=1.5, max_steps=3, sqnr_db=32.6, cosine=0.99998..., clipped=25.00%)
    """
    got, want = _real_pair("compare", actual, expected)
    got, want, actual, expected = without_gradient((got, want, actual, expected))
    same = (got == want) | jnp.isnan(got) & jnp.isnan(want)
    error = extend.evenly(jnp.where(same, 0, abs(got - want)))
    clipped = _clipped(actual, want) if isinstance(actual, QArray) else _clipped(expected, got)

    got, want = (extend.evenly(jnp.where(same & ~jnp.isfinite(x), 0, x)) for x in (got, want))
    max_steps, max_error, *peaks = _largest(_steps(actual, expected, error), error, got, want)
    # In units of each array's peak, no square overflows, and only all zeros sum to under 1.
    tiny = jnp.finfo(error.dtype).tiny
    units = [jnp.clip(peak, tiny, 1 / tiny) for peak in (max_error, *peaks)]
    error, got, want = (x / unit for x, unit in zip((error, got, want), units, strict=True))
    noise, got_energy, signal = ((x * x).sum() for x in (error, got, want))
    sqnr_db = 20 * (jnp.log10(units[2]) - jnp.log10(units[0])) + 10 * jnp.log10(signal / noise)
    cosine = (got * want).sum() / jnp.maximum(jnp.sqrt(got_energy * signal), 0.5)
    return Comparison(
        max_error=max_error,
        max_steps=max_steps,
        sqnr_db=jnp.where(max_error == 0, np.inf, sqnr_db),
        cosine=jnp.where(max_error == 0, 1, jnp.clip(cosine, -1, 1)),
        clipped=clipped.astype(error.dtype),
    )


def assert_close(
    actual: ArrayLike | QArray, expected: ArrayLike | QArray, *, steps: float = 1, atol: float = 0
) -> None:
    """Check that `abs(actual - expected) <= steps * scale + atol` everywhere, once dequantized.

    `scale` is that of the coarser quantized side, or 0 if there is none. The rounding of
    dequantizing is allowed for, so codes one apart are one step apart. Between codes that are not
    evenly spaced, a step is the wider gap beside the code. The values must be known.

    Args:
        actual: The values to judge.
        expected: The reference, of the same shape.
        steps: How many steps they may differ by.
        atol: A further difference to allow, in real units.

    Raises:
        AssertionError: Naming the worst element.

    Examples:
        >>> q = quant.quantize([1.0, 2.0], quant.QParams(0.5, 0))
        >>> quant.assert_close(q, [1.2, 2.5])
        >>> quant.assert_close(q, [1.2, 3.0])
        Traceback (most recent call last):
        AssertionError: assert_close: 1 of 2 elements differ ... [1] is 2.0, expected 3.0. ...
    """
    if not (steps >= 0 and atol >= 0):
        raise ValueError(
            f"assert_close: `steps` and `atol` must not be negative, got {steps} and {atol}."
        )
    actual = real_operand("assert_close", "actual", actual)
    expected = real_operand("assert_close", "expected", expected)
    got, want = map(extend.known, _real_pair("assert_close", actual, expected))
    if got is None or want is None:
        raise TypeError(
            "assert_close: the values must be known, got traced ones or ones that span processes. "
            "Use `quant.compare` there."
        )
    sides = [without_blocks("assert_close", x) for x in (actual, expected) if isinstance(x, QArray)]
    scales = [np.asarray(_gaps(x), np.float64) for x in sides]
    with np.errstate(invalid="ignore"):
        excess = abs(got.astype(np.float64) - want) - atol
        if scales:
            rounding = np.finfo(np.float32).eps * np.maximum(abs(got), abs(want))
            excess -= steps * np.maximum(scales[0], scales[-1]) + rounding
    wrong = ~((got == want) | np.isnan(got) & np.isnan(want) | (excess <= 0))
    if wrong.any():
        worst = np.where(wrong, np.nan_to_num(excess, nan=np.inf), -1).argmax()
        index = tuple(map(int, np.unravel_index(worst, got.shape)))
        raise AssertionError(
            f"assert_close: {wrong.sum()} of {wrong.size} elements differ by more than "
            f"steps={steps} and atol={atol}. Element {list(index)} is {got[index]!s}, expected "
            f"{want[index]!s}. {compare(actual, expected)}"
        )


def _real_pair(op: str, actual: ArrayLike | QArray, expected: ArrayLike | QArray) -> list[Array]:
    got, want = real_array(op, actual, "actual"), real_array(op, expected, "expected")
    if got.shape != want.shape:
        raise ValueError(
            f"{op}: `actual` and `expected` must have one shape, got {got.shape} and {want.shape}."
        )
    dtype = jnp.float64 if np.float64 in (got.dtype, want.dtype) else jnp.float32
    return [got.astype(dtype), want.astype(dtype)]


def _largest(*arrays: Array) -> list[Array]:
    """The largest magnitude in each array, in one pass.

    Magnitudes order as their bits do, NaN last, where a float maximum across devices drops it.
    """
    dtype, axes = arrays[0].dtype, tuple(range(arrays[0].ndim))
    bits = [lax.bitcast_convert_type(abs(x), f"int{8 * dtype.itemsize}") for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in bits]
    peaks = lax.reduce(bits, zeros, lambda a, b: list(map(lax.max, a, b)), axes)
    return [lax.bitcast_convert_type(peak, dtype) for peak in peaks]


def _steps(actual: ArrayLike | QArray, expected: ArrayLike | QArray, error: Array) -> Array:
    sides = [x for x in (actual, expected) if isinstance(x, QArray)]
    if not sides:
        return jnp.where(error == 0, error, np.nan)
    a, b = sides[0], sides[-1]
    steps = extend.exact_divide(error, jnp.maximum(_gaps(a), _gaps(b)))
    if len(sides) == 1 or not all(is_integer(q._params.dtype) for q in sides):
        return steps
    # On one grid the distance is a whole number, which dequantizing has only blurred.
    return jnp.where(_gaps(a) == _gaps(b), jnp.round(steps), steps)


def _gaps(q: QArray) -> AnyArray:
    """The real distance from each code to the further of its neighbours."""
    return step(q.params) * format_of(q._params.dtype).gaps(q.values)


def _clipped(q: ArrayLike | QArray, x: Array) -> Array:
    if not isinstance(q, QArray):
        return jnp.float32(0)
    if is_integer(q.params.dtype):
        codes = x / step(q.params).astype(x.dtype) + q.zero_point.astype(x.dtype)
        margin = 0.5 + format_of(q.params.dtype).levels / 256_000  # The division above rounds.
    else:
        codes, margin = encode(x, q.params), 0
    outside = (codes < q.params.qmin - margin) | (codes > q.params.qmax + margin)
    return outside.sum(dtype=jnp.float32) / jnp.maximum(jnp.float32(1), x.size * 1.0)
