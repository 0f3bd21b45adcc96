"""The float32 functions that runtimes fill their tables with, the same on every platform.

XLA's own `exp` and `tanh` differ from these, and between devices, in the last bits. That is enough
to move a value across a rounding boundary.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import pairs
from quant._arithmetic.pairs import Pair, rounded
from xops.extend import exact_divide, exact_multiply

_LN2 = math.log(2)
_TAYLOR = tuple(1 / math.factorial(n) for n in range(6))
_GLIBC_CUBIC = tuple(
    float.fromhex(c) / _LN2**n
    for n, c in enumerate(
        ["1", "0x1.62e42ff0c52d6p-1", "0x1.ebfce50fac4f3p-3", "0x1.c6af84b912394p-5"]
    )
)
_EXPM1 = (1, -3.3333335072e-2, 1.5873016091e-3, -7.936507609e-5, 4.0082177293e-6, -2.0109921195e-7)
_MLAS_ODD = (
    2.48287947061529e-01,
    8.51377133304701e-03,
    6.08574864600143e-05,
    1.15627324459942e-07,
    4.37031012579801e-11,
)
_MLAS_EVEN = (
    9.93151921023180e-01,
    1.16817656904453e-01,
    1.70198817374094e-03,
    6.29106785017040e-06,
    5.76102136993427e-09,
    6.10247389755681e-13,
)


def exp(x: Pair, series: Sequence[float] = _TAYLOR) -> Pair:
    """`exp(x)` as `2**(k / 32) * series(x - k * ln(2) / 32)`, with `x` cut to `[-80, 80]`."""
    high, low = jnp.clip(x.high, -80, 80), jnp.where(abs(x.high) < 80, x.low, 0)
    k = jnp.rint(exact_multiply(high, 32 / _LN2))
    # The first two parts of the interval are short enough for their products with k to be exact.
    interval = _LN2 / 32
    coarse, fine = (round(interval * 2**bits) / 2**bits for bits in (17, 29))
    rest = pairs.exact_sum(
        high - k * coarse - k * (fine - coarse), low - exact_multiply(k, interval - fine)
    )
    tail = exact_multiply(horner(series[3:], rest.high), rest.high)
    total = pairs.add(Pair(tail, np.float32(0)), pairs.constant(series[2]))
    for coefficient in series[1], series[0]:
        total = pairs.add(pairs.multiply(total, rest), pairs.constant(coefficient))
    index = k.astype(jnp.int32)
    roots = pairs.constant(np.exp2(np.arange(32) / 32))
    total = pairs.multiply(total, Pair(*(jnp.asarray(part)[index & 31] for part in roots)))
    return Pair(*(exact_multiply(part, _power_of_two(index >> 5)) for part in total))


def expf(x: Array) -> Array:
    """glibc's `expf`, a cubic in float64, for `x` in `[-80, 80]`."""
    return exp(Pair(x, np.float32(0)), _GLIBC_CUBIC).high


def logistic(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, rounded only at the end."""
    power = exp(Pair(x, np.float32(0)))
    return pairs.divide(power, pairs.add(power, pairs.constant(1.0)))


def rational_logistic(x: Array) -> Array:
    """ONNX Runtime's logistic: a ratio of two polynomials, with fused multiply-adds."""
    x = jnp.clip(x, -18, 18)
    square = exact_multiply(x, x)

    def polynomial(coefficients: Sequence[float]) -> Array:
        total = jnp.full_like(x, coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = pairs.multiply_add(total, square, np.float32(coefficient))
        return total

    ratio = exact_divide(exact_multiply(polynomial(_MLAS_ODD), x), polynomial(_MLAS_EVEN))
    return jnp.clip(ratio + 0.5, 0, 1)


def tanhf(x: Array) -> Array:
    """The `tanhf` of glibc before 2.41, which is up to two units in the last place off."""
    size = jnp.minimum(abs(x), 10)
    small = size < 1
    t = expm1f(jnp.where(small, -2 * size, 2 * size))
    ratio = exact_divide(jnp.where(small, -t, 2), t + 2)
    return jnp.sign(x) * jnp.where(small, ratio, 1 - ratio)


def expm1f(x: Array) -> Array:
    """`exp(x) - 1` by the float32 operations of fdlibm, for `x` in `[-20, 0]` or `[2, 20]`."""
    k = jnp.trunc(exact_multiply(x, 1 / _LN2) + jnp.sign(x) / 2)
    k = jnp.where(abs(x) <= np.float32(_LN2 / 2), 0, k)
    high, low = x - k * 0.69313812256, exact_multiply(k, 9.0580006145e-6)
    r = high - low
    lost = (high - r) - low
    half_square = exact_multiply(r, r / 2)
    series = horner(_EXPM1, half_square)
    t = rounded(3 - exact_multiply(series, r / 2))
    e = exact_multiply(half_square, exact_divide(series - t, 6 - exact_multiply(r, t)))
    reduced = rounded(r - ((exact_multiply(r, e - lost) - lost) - half_square))

    power, inverse = (_power_of_two(n.astype(jnp.int32)) for n in (k, -k))
    return jnp.select(
        [k == 0, k == -1, k < 0],
        [reduced, reduced / 2 - 0.5, exact_multiply(reduced + 1, power) - 1],
        exact_multiply(rounded(1 - inverse) + reduced, power),
    )


def horner(coefficients: Sequence[float] | Sequence[Array], x: Array) -> Array:
    """A polynomial from its lowest coefficient up, with each product and sum rounded."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = exact_multiply(total, x) + coefficient
    return total


def _power_of_two(n: Array) -> Array:
    return lax.bitcast_convert_type((n + 127) << 23, jnp.float32)
