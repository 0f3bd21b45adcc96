"""32-bit fixed point with the bits that gemmlowp gives: products, shifts, exp, log and roots.

A number with `bits` integer bits is stored as `real * 2**(31 - bits)`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from quant._arithmetic.ratios import Multiplier
from quant._numerics import AnyArray
from xops.extend import ArrayLike, materialize

ONE = 2**31 - 1
"""The closest to 1 with no integer bits."""


@jax.jit
def high_multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """`floor((a * b + 2**30) / 2**31)` for int32 `a` and `b`, not both `-2**31`.

    This is gemmlowp's `SaturatingRoundingDoublingHighMul`. Products of 16-bit halves need no
    int64, and fill a vector twice as well.
    """
    a, b = jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32)
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a1 * b0 + (a0 * b0 >> 16 & 0xFFFF)
    return a1 * (2 * b1) + (middle >> 15) + ((a0 * b1 + (middle & 0x7FFF) + 2**14) >> 15)


def rounding_shift(x: Array, n: AnyArray | int) -> Array:
    """`x / 2**n` with ties away from zero, for int32 `x` and `0 <= n <= 31`.

    This is gemmlowp's `RoundingDivideByPOT`.
    """
    mask = ~(-1 << n)
    return (x >> n) + ((x & mask) > (mask >> 1) - (x >> 31)).astype(jnp.int32)


def unchecked_shift(x: Array, n: AnyArray) -> Array:
    """`rounding_shift` as the runtimes have it on x86-64, which is wrong unless `0 <= n < 32`."""
    return jnp.where(n & 32 == 0, rounding_shift(x, n & 31), (x >> (n & 31)) + (x >= 0))


def radius(by: Multiplier, bits: int) -> Array:
    """How many steps a multiplier can take before its product needs more than `bits` bits."""
    return jnp.int32(_constant(2**bits - 1, bits)) >> jnp.clip(by.exponent, 0, 31)


def exp(x: Array, bits: int) -> Array:
    """`exp(x)` for `x <= 0`: a quartic within a quarter, times a factor for each higher bit."""
    quarter = _constant(1 / 4, bits)
    within = (x & quarter - 1) - quarter
    t = (within << bits) + _constant(1 / 8)
    square = high_multiply(t, t)
    higher = rounding_shift(high_multiply(square, square), 2) + high_multiply(square, t)
    series = t + rounding_shift(high_multiply(higher, _constant(1 / 3)) + square, 1)
    result = _constant(math.exp(-1 / 8)) + high_multiply(series, _constant(math.exp(-1 / 8)))
    for bit in range(bits + 2):
        scaled = high_multiply(result, _constant(math.exp(-(2**bit) / 4)))
        result = jnp.where((within - x) & quarter << bit, scaled, result)
    return jnp.where(x == 0, ONE, result)


def one_over_one_plus(x: Array) -> Array:
    """`1 / (1 + x)` for `x` in `[0, 1)`."""
    return _shift_left(_two_over_one_plus(x), 1)


def logistic(x: Array, bits: int) -> Array:
    """`1 / (1 + exp(-x))`."""
    above = one_over_one_plus(exp(-abs(x), bits))
    return jnp.where(x == 0, _constant(1 / 2), jnp.where(x > 0, above, ONE - above))


def tanh(x: Array, bits: int) -> Array:
    """`tanh(x)`. Reading `x` with one more integer bit doubles it."""
    size = _two_over_one_plus(exp(-abs(x), bits + 1)) - _constant(1, 2)
    return jnp.sign(x) * _shift_left(size, 2)


def reciprocal(x: Array) -> Multiplier:
    """`1 / x` for a positive integer."""
    headroom = lax.clz(x)
    return Multiplier(one_over_one_plus(x << headroom & ONE), headroom - 31)


def inverse_root(x: Array) -> Multiplier:
    """`1 / sqrt(x)` for an integer, by five Newton iterations. Zero counts as one.

    The mantissa may be below `2**30`.
    """
    quarterings = (4 - lax.clz(x)) >> 1  # Which bring it into [2**27, 2**29).
    near_one = jnp.where(quarterings > 0, x >> 2 * quarterings, x << -2 * quarterings)
    half, guess = rounding_shift(near_one >> 1, 1), jnp.full_like(x, _constant(1, 3))
    for _ in range(5):
        guess = materialize(guess)  # XLA can take forever to compile all five as one loop.
        cube = _shift_left(high_multiply(high_multiply(guess, guess), guess), 6)
        guess = _shift_left(high_multiply(guess, _constant(1.5, 3)) - high_multiply(half, cube), 3)
    mantissa, exponent = high_multiply(materialize(guess), _constant(0.5**0.5)), -11 - quarterings
    mantissa = jnp.where(x > 1, mantissa << jnp.maximum(exponent, 0), ONE)
    return Multiplier(mantissa, jnp.minimum(exponent, 0))


def log(x: Array, bits: int) -> Array:
    """`log(x)` with five integer bits, for `x >= 1`: a rational function within half an octave."""
    root_half, centre = _constant(0.5**0.5), _constant(0.5**0.25)

    # `x` is a number near `centre` times a power of the root of 2, which is odd or even.
    spare, other_spare = lax.clz(x) - 1, lax.clz(high_multiply(x, root_half)) - 1
    r = jnp.minimum(
        _shift_left(high_multiply(x << spare, root_half), 1), _shift_left(x, other_spare)
    )
    quarters = jnp.maximum(4 * (bits - spare) - 3, 4 * (bits - other_spare) - 1)

    p, q = (r >> 1) + (centre + 1) // 2, 2 * (r - centre)  # `centre` is odd.
    square, root = high_multiply(q, q), 2**0.25
    cubic = high_multiply(high_multiply(q, square), _constant(11 / 240 * root))
    inner = _constant(2 / root - root) + q + high_multiply(square, _constant(root / 20))
    inverse = one_over_one_plus(high_multiply(p, inner) + high_multiply(q, _constant(root / 4)))
    fraction = high_multiply(rounding_shift(high_multiply(q, r) + cubic, 6), inverse)
    return 2 * (high_multiply(quarters * _constant(1 / 4, 6), _constant(math.log(2))) + fraction)


def _constant(real: float, bits: int = 0) -> int:
    return round(real * 2 ** (31 - bits))


def _shift_left(x: Array, n: Array | int) -> Array:
    return jnp.where(x > ONE >> n, ONE, x << n)


def _two_over_one_plus(x: Array) -> Array:
    """`2 / (1 + x)` with two integer bits, by three Newton iterations."""
    half = (x >> 1) + _constant(1 / 2)
    guess = _constant(48 / 17, 2) + high_multiply(half, _constant(-32 / 17, 2))
    for _ in range(3):
        guess += high_multiply(guess, _constant(1, 2) - high_multiply(half, guess)) << 2
    return guess
