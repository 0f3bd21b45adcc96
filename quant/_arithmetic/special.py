"""glibc's float32 square root, logarithm and error function, the same on every platform."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import libm, pairs
from quant._arithmetic.pairs import Pair, rounded
from xops.extend import exact_divide, exact_multiply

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
        libm.horner([jnp.asarray(column)[interval] for column in table.T], t)
        for table in (_ERF_NUMERATORS, _ERF_DENOMINATORS)
    )
    ratio = exact_divide(above, below)

    excess = exact_multiply(x, ratio)
    small = jnp.where(x < 0.25, 1 - rounded(x + excess), 0.5 - rounded(excess + rounded(x - 0.5)))
    near_one = jnp.where(x > 0, (1 - _ERF_NEAR_ONE) - ratio, 1 + rounded(_ERF_NEAR_ONE + ratio))

    short = (size.view(jnp.int32) & -(2**13)).view(jnp.float32)  # Whose square is exact.
    lost = exact_multiply(short - size, short + size)
    factors = libm.expf(jnp.stack([-short * short - 0.5625, lost + ratio]))
    tail = exact_divide(exact_multiply(*factors), size)
    return jnp.select([interval == 0, interval == 1, x > 0], [small, near_one, tail], 2 - tail)
