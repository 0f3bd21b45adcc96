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


# fmt: off
_LOG_INVERSES = np.array([float.fromhex(c) for c in [
    "1.661ec79f8f3be", "1.571ed4aaf883d", "1.49539f0f010b0", "1.3c995b0b80385",
    "1.30d190c8864a5", "1.25e227b0b8ea0", "1.1bb4a4a1a343f", "1.12358f08ae5ba",
    "1.0953f419900a7", "1", "1.e608cfd9a47acp-1", "1.ca4b31f026aa0p-1",
    "1.b2036576afce6p-1", "1.9c2d163a1aa2dp-1", "1.886e6037841edp-1", "1.767dcf5534862p-1",
]])
_LOG_SERIES = [float.fromhex(c) for c in [
    "1", "-1.ffffef20a4123p-2", "1.5575b0be00b6ap-2", "-1.00ea348b88334p-2",
]]

# The error function is a ratio of two polynomials on each of four intervals, which end here.
_ERF_ENDS = (0.84375, 1.25, 2.857142686843872)
_ERF_NUMERATORS = np.array([
    [0.12837916613, -0.32504209876, -0.028481749818, -5.770270247e-3, -2.3763017452e-5, 0, 0, 0],
    [-2.3621185683e-3, 0.41485610604, -0.37220788002, 0.31834661961, -0.11089469492,
     0.035478305072, -2.1663755178e-3, 0],
    [-9.8649440333e-3, -0.6938585639, -10.558626175, -62.375331879, -162.39666748,
     -184.60508728, -81.287437439, -9.8143291473],
    [-9.864943102e-3, -0.79928326607, -17.757955551, -160.63638306, -637.56646729,
     -1025.0950928, -483.51919556, 0],
], np.float32)
_ERF_DENOMINATORS = np.array([
    [1, 0.39791721106, 0.0650222525, 5.0813062117e-3, 1.3249473704e-4, -3.9602282413e-6, 0, 0, 0],
    [1, 0.10642088205, 0.54039794207, 0.071828655899, 0.12617121637, 0.013637083583,
     0.011984500103, 0, 0],
    [1, 19.65127182, 137.65776062, 434.56588745, 645.38726807, 429.00814819, 108.63500214,
     6.5702495575, -0.060424413532],
    [1, 30.338060379, 325.79251099, 1536.7296143, 3199.8581543, 2553.050293, 474.52853394,
     -22.440952301, 0],
], np.float32)
# fmt: on
_ERF_NEAR_ONE = np.float32(0.84506291151)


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
    tail = exact_multiply(_horner(series[3:], rest.high), rest.high)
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
    series = _horner(_EXPM1, half_square)
    t = rounded(3 - exact_multiply(series, r / 2))
    e = exact_multiply(half_square, exact_divide(series - t, 6 - exact_multiply(r, t)))
    reduced = rounded(r - ((exact_multiply(r, e - lost) - lost) - half_square))

    power, inverse = (_power_of_two(n.astype(jnp.int32)) for n in (k, -k))
    return jnp.select(
        [k == 0, k == -1, k < 0],
        [reduced, reduced / 2 - 0.5, exact_multiply(reduced + 1, power) - 1],
        exact_multiply(rounded(1 - inverse) + reduced, power),
    )


def sqrtf(x: Array) -> Array:
    """The nearest float32 to the root of `x >= 0`, which an accelerator's own may miss."""
    root = jnp.sqrt(x)
    square = pairs.exact_product(root, root)
    excess = rounded(x - square.high) - square.low
    return jnp.where(root > 0, root + exact_divide(excess, 2 * root), root)


def logf(x: Array) -> Array:
    """glibc's `logf`, a quartic in float64 around the nearest of 16 points, for normal `x > 0`."""
    offset = x.view(jnp.int32) - 0x3F330000
    exponent, index = offset >> 23, offset >> 19 & 15
    mantissa = (x.view(jnp.int32) - (exponent << 23)).view(jnp.float32)

    def entry(table: np.ndarray) -> Pair:
        return Pair(*(jnp.asarray(part)[index] for part in pairs.constant(table)))

    def times(factor: Array, pair: Pair) -> Pair:
        return pairs.multiply(Pair(factor, np.float32(0)), pair)

    rest = pairs.add(times(mantissa, entry(_LOG_INVERSES)), pairs.constant(-1.0))
    series = pairs.multiply(rest, pairs.constant(_LOG_SERIES[-1]))
    for coefficient in _LOG_SERIES[-2::-1]:
        series = pairs.multiply(pairs.add(series, pairs.constant(coefficient)), rest)
    octaves = times(exponent.astype(jnp.float32), pairs.constant(math.log(2)))
    return pairs.add(series, pairs.add(octaves, entry(-np.log(_LOG_INVERSES)))).high


def erfcf(x: Array) -> Array:
    """The `erfcf` of glibc before 2.41, by fdlibm's float32 operations, with `x` cut at 8."""
    size = jnp.minimum(abs(x), 8)
    interval = sum((size >= end).astype(jnp.int32) for end in _ERF_ENDS)
    square = exact_multiply(size, size)
    t = jnp.select([interval == 0, interval == 1], [square, size - 1], exact_divide(1.0, square))
    above, below = (
        _horner([jnp.asarray(column)[interval] for column in table.T], t)
        for table in (_ERF_NUMERATORS, _ERF_DENOMINATORS)
    )
    ratio = exact_divide(above, below)

    excess = exact_multiply(x, ratio)
    small = jnp.where(x < 0.25, 1 - rounded(x + excess), 0.5 - rounded(excess + rounded(x - 0.5)))
    near_one = jnp.where(x > 0, (1 - _ERF_NEAR_ONE) - ratio, 1 + rounded(_ERF_NEAR_ONE + ratio))

    short = (size.view(jnp.int32) & -(2**13)).view(jnp.float32)  # Whose square is exact.
    lost = exact_multiply(short - size, short + size)
    factors = expf(jnp.stack([-short * short - 0.5625, lost + ratio]))
    tail = exact_divide(exact_multiply(*factors), size)
    return jnp.select([interval == 0, interval == 1, x > 0], [small, near_one, tail], 2 - tail)


def _horner(coefficients: Sequence[float] | Sequence[Array], x: Array) -> Array:
    """A polynomial from its lowest coefficient up, with each product and sum rounded."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = exact_multiply(total, x) + coefficient
    return total


def _power_of_two(n: Array) -> Array:
    return lax.bitcast_convert_type((n + 127) << 23, jnp.float32)
