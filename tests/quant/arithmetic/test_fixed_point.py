"""Fixed-point arithmetic, against Python's integers and floats."""

import math
import re
from fractions import Fraction

import jax
import numpy as np
import pytest

from quant._arithmetic import gemmlowp, ratios, rescaling
from tests import helpers

RULES = {"double": ratios.multiplier, "float64": ratios.ratio64, "float32": ratios.ratio32}

EXTREMES = [0, 1, -1, 2**30, -(2**30), 2**31 - 1, -(2**31)]
lowerings = pytest.mark.parametrize("platform", ["cpu", "cuda"])


def away(value):
    return int(math.copysign(math.floor(abs(Fraction(value)) + Fraction(1, 2)), value))


def exact_multiplier(ratio):
    fraction, exponent = math.frexp(ratio)
    mantissa = away(fraction * 2**31)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1
    return (0, 0) if exponent < -31 else (mantissa, exponent)


def exact_rescale(rule, x, a, b, c):
    ratio = float(a) * float(b) / float(c)
    if rule == "float32":
        return round(float(np.float32(x) * (a * b / c)))
    if rule == "float64":
        return away(int(x) * ratio)
    mantissa, exponent = exact_multiplier(ratio)
    high = ((int(x) << max(exponent, 0)) * mantissa + 2**30) >> 31
    return away(Fraction(high, 2 ** max(-exponent, 0)))


def scales(rng, n):
    """Random scales, small whole ones whose ratios make ties, and ratios just below 1."""
    random = np.exp2(rng.uniform(-16, 8, (3, n)))
    whole = rng.integers(1, 50, (3, n)) * [[1], [1], [6]]
    step = rng.integers(1, 300, n) * 2.0**-23
    return np.hstack([random, whole, [1 + step, 1 - step, np.ones(n)]]).astype(np.float32)


def test_products_and_shifts(rng):
    a, b = rng.integers(-(2**31), 2**31, (2, 2000), np.int32)
    a[:42], b[:42] = np.repeat(EXTREMES, 6), np.tile(EXTREMES[:6], 7)
    n = rng.integers(0, 32, a.size, np.int32)
    n[:42], a[1000:] = 31, (a[1000:] >> n[1000:] << 1 | 1) << np.maximum(n[1000:] - 1, 0)

    halves = np.array([0, 1, 0x3FFF, 0x4000, 0x7FFF, 0x8000, 0xFFFF], np.uint32)
    words = (halves[:, None] << 16 | halves).view(np.int32).ravel()
    x, y = words[:, None], words[words > -(2**31)]
    np.testing.assert_array_equal(
        gemmlowp.high_multiply(x, y), (x.astype(np.int64) * y + 2**30) >> 31
    )

    high, shifted = gemmlowp.high_multiply(a, b), jax.jit(gemmlowp.rounding_shift)(a, n)
    np.testing.assert_array_equal(high, (a.astype(np.int64) * b + 2**30) >> 31)
    expected = [away(Fraction(int(x), 2 ** int(k))) for x, k in zip(a, n, strict=True)]
    np.testing.assert_array_equal(shifted, expected)


@lowerings
def test_ratios_known_or_traced(rng, platform):
    a, b, c = np.hstack([scales(rng, 2000), np.exp2(rng.uniform(-125, 127, (3, 500)), dtype="f")])
    ratio = a.astype(np.float64) * b / c

    def forms(*scales):
        return ratios.ratio64(*scales), ratios.multiplier(*scales)

    for words, multiplier in (forms(a, b, c), helpers.run_lowering(forms, platform, a, b, c)):
        np.testing.assert_array_equal(np.stack(words[::-1], -1).view(np.float64)[:, 0], ratio)
        np.testing.assert_array_equal(np.transpose(multiplier), [*map(exact_multiplier, ratio)])


@lowerings
@pytest.mark.parametrize("rule", RULES)
def test_rescaling_on_rounding_boundaries(rng, rule, platform):
    a, b, c = scales(rng, 2000)
    tie = (rng.integers(-300, 300, a.size) + 0.5) / (a.astype(np.float64) * b / c)
    x = np.clip(np.rint(tie) + rng.choice([-1, 0, 0, 1], a.size), -(2**31), 2**31 - 1)
    x[::20] = rng.choice(EXTREMES, x[::20].size)
    x = x.astype(np.int32)
    exact = [exact_rescale(rule, *each) for each in zip(x, a, b, c, strict=True)]
    expected = [min(max(value, -rescaling.LIMIT), rescaling.LIMIT) for value in exact]

    def known_and_traced(x, *traced):
        return [rescaling.rescale(x, RULES[rule](*scales)) for scales in ((a, b, c), traced)]

    for result in helpers.run_lowering(known_and_traced, platform, x, a, b, c):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("rule", RULES)
def test_a_traced_ratio_is_not_recomputed_for_each_element(rule):
    def f(x, a, b, c):
        return rescaling.rescale(x, RULES[rule](a, b, c))

    x, channels, one = np.zeros((64, 24), np.int32), np.ones(24, np.float32), np.float32(1)
    text = jax.jit(f).lower(x, one, channels, one).compile().as_text()
    # On a whole array there is only arithmetic. The ratio's bits are picked apart elsewhere.
    fusions = [part for part in text.split("\n\n") if "[64,24]" in part and "ENTRY" not in part]
    assert fusions
    assert not re.search(r" divide\(|constant\(-?1022\)", "".join(fusions))


@lowerings
@pytest.mark.parametrize("rule", ["float32", "float64"])
def test_a_factor_that_is_not_finite_saturates_all_but_zero(rule, platform):
    def f(x, scale):
        return rescaling.rescale(x, RULES[rule](scale, 1, 1))

    x, scale = np.int32([-1, 0, 1]), np.float32([[np.inf], [np.nan]])
    expected = [[-rescaling.LIMIT, 0, rescaling.LIMIT]] * 2
    np.testing.assert_array_equal(helpers.run_lowering(f, platform, x, scale), expected)
