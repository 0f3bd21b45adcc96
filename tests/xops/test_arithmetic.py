"""Arithmetic on hard inputs, against NumPy and exact fractions."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xops
from tests.helpers import assert_same, run_lowering
from tests.table.arithmetic import numpy
from tests.table.spec import INTS

DIVISIONS = ["remainder", "fmod", "floor_divide"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.1, -2.5, 3.0, 6e4, -6e4, np.inf, -np.inf, np.nan]


def any_bits(rng, dtype, size):
    """Floats from all over the range, but too large for a result to be subnormal."""
    x = np.frombuffer(rng.bytes(size * np.dtype(dtype).itemsize), dtype)
    info = jnp.finfo(dtype)
    with np.errstate(invalid="ignore"):
        return np.where(abs(x) >= float(info.tiny) / float(info.eps), x, dtype(1))


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


def divisions(x, y):
    return [getattr(xops, name)(x, y) for name in DIVISIONS]


def exact_floor_divide(x, y):
    """NumPy's result, but for the large quotients of floats, which it rounds twice."""
    if x.dtype == np.float16:
        return exact_floor_divide(np.float32(x), np.float32(y)).astype(np.float16)
    result = np.floor_divide(x, y)
    if x.dtype.kind != "f":
        return result
    x, y = np.broadcast_arrays(x, y)
    limit = 2 / float(np.finfo(x.dtype).eps)
    result = np.where(np.isfinite(x) & (abs(result) >= limit / 16), x / y, result)
    for i in np.flatnonzero((abs(result) >= limit / 32) & (abs(result) <= limit)):
        result[i] = Fraction(float(x[i])) // Fraction(float(y[i]))
    return result


def numpy_divisions(x, y):
    with np.errstate(all="ignore"):
        return [numpy(f)(x, y) for f in (np.remainder, np.fmod, exact_floor_divide)]


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_quotient_is_the_exact_floor(rng, dtype, platform):
    y = (rng.uniform(0.5, 2, 4000) * rng.choice([-1, 1], 4000)).astype(dtype)
    x = (rng.uniform(-1.99, 1.99, 4000) / np.finfo(dtype).eps * y).astype(dtype)
    floors = [Fraction(a) // Fraction(b) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    assert (x // y != floors).any()
    with jax.enable_x64(dtype == np.float64):
        assert_same(run_lowering(xops.floor_divide, platform, x, y), np.array(floors, dtype))


def test_remainder_examples():
    x, y = [2.0, 1.5, -4.0, 1e9, -1e-20, -1, 5], [-1.5, 1.5, 2.0, np.pi, 1, np.inf, -3]
    assert_same(xops.remainder(x, y), np.float32([-1, 0, 0, 1.0241950, 1, np.inf, -1]))


def test_derivative_in_the_divisor_is_the_exact_quotient():
    x, y = np.float32(1), np.float32(0.1)
    assert jax.grad(xops.remainder, (0, 1))(x, y) == (1, -9)
    assert jax.grad(xops.fmod, (0, 1))(-x, y) == (1, 9)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16, np.float64])
def test_float_division_equals_numpy_at_any_ratio(rng, dtype, platform):
    far = any_bits(rng, dtype, 100_000).reshape(2, -1)
    near = (rng.normal(size=(2, 50_000)) * [[100], [1]]).astype(dtype)
    largest = jnp.finfo(dtype).max
    special = pairs([*SPECIAL, largest, -largest], dtype)
    x, y = np.concatenate([far, near, special], axis=1)
    with jax.enable_x64(dtype == np.float64):
        assert_same(run_lowering(divisions, platform, x, y), numpy_divisions(x, y))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_exact_multiples_leave_a_zero_of_the_right_sign(rng, platform):
    whole, powers = rng.integers(-4096, 4096, (2, 20_000)), rng.integers(0, 100, (2, 20_000))
    y = np.ldexp(whole[0] >> powers[0] % 12 | 1, -powers[0]).astype(np.float32)
    x = np.ldexp(y * whole[1], powers[1]).astype(np.float32)
    assert_same(run_lowering(divisions, platform, x, y), numpy_divisions(x, y))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_normal_results_survive_a_subnormal_step(rng, platform):
    x, y = (
        rng.uniform(1, 64, (2, 10_000)) * rng.choice([-1, 1], (2, 10_000)) * [[32], [1]]
    ).astype("f4") * 2.0**-125
    for got, want in zip(
        run_lowering(divisions, platform, x, y), numpy_divisions(x, y), strict=True
    ):
        normal = abs(want) >= np.finfo(np.float32).tiny
        assert_same(got[normal], want[normal])


def test_a_constant_divisor_changes_nothing(rng):
    x = (rng.normal(size=10_000) * 1e7).astype(np.float32)
    for y in map(np.float32, [7, -0.1, 0]):
        assert_same(jax.jit(lambda x, y=y: divisions(x, y))(x), numpy_divisions(x, y))


@pytest.mark.parametrize("divisor", [49.0, -103.0])
def test_multiples_of_one_divisor_divide_exactly(divisor):
    """XLA multiplies by its reciprocal, and `49 * (1 / 49)` is below 1 even in float64."""
    wholes = np.arange(-999, 1000, 2, dtype=np.float32)
    assert_same(xops.floor_divide(wholes * divisor, divisor), wholes)
    assert_same(jax.jit(lambda x: xops.floor_divide(x, divisor))(wholes * divisor), wholes)


@pytest.mark.parametrize("dtype", INTS)
def test_integer_division_at_the_extremes(dtype):
    info = np.iinfo(dtype)
    x, y = pairs([info.min, info.max, 0, 1, 7, *([-1, -7] if info.min else [])], dtype)
    with jax.enable_x64(info.bits == 64):
        assert_same(jax.jit(divisions)(x, y), numpy_divisions(x, y))


ordinary = st.floats(2.0**-60, 2.0**100, width=32).flatmap(lambda v: st.sampled_from([v, -v]))


@given(ordinary, ordinary)
def test_fmod_is_the_exact_rational_remainder(x, y):
    exact = Fraction(x) - math.trunc(Fraction(x) / Fraction(y)) * Fraction(y)
    assert Fraction(float(xops.fmod(x, y))) == exact


def nearest(value, mode):
    if mode == "half_even":
        return round(value)
    if mode == "half_up" or value > 0:
        return math.floor(value + Fraction(1, 2))
    return math.ceil(value - Fraction(1, 2))


@pytest.mark.parametrize("mode", ["half_even", "half_away", "half_up"])
def test_ties_and_their_neighbours(mode):
    ties = np.float32([0.5, 1.5, 2.5, 2**22 + 0.5, 2**23 + 1, 1e30])
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x])
    expected = np.float32([float(nearest(Fraction(float(v)), mode)) for v in x])
    assert_same(xops.round(x, mode=mode), np.copysign(expected, x))


@pytest.mark.parametrize("mode", ["half_even", "half_away", "half_up"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integers_round_exactly(dtype, mode):
    info = np.iinfo(dtype)
    x = np.r_[info.min : info.min + 256, info.max - 255 : info.max + 1, -50:50].astype(dtype)
    places = [1, 2, 3, 9, 30]
    actual = jax.jit(lambda x: [xops.round(x, -p, mode=mode) for p in places])(x)
    exact = [[nearest(Fraction(int(v), 10**p), mode) * 10**p for v in x] for p in places]
    assert_same(actual, list(np.int64(exact).astype(dtype)))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_round_equals_numpy_unless_that_overflows(rng, dtype, platform):
    x = np.concatenate([any_bits(rng, dtype, 5000), np.arange(-2000, 2000) / 200, SPECIAL])
    x, places = x.astype(dtype), [-400, -39, -3, -1, 1, 2, 4, 6, 25, 40, 400]
    with jax.enable_x64(dtype == np.float64):
        results = run_lowering(lambda x: [xops.round(x, p) for p in places], platform, x)
    for p, result in zip(places, map(np.asarray, results), strict=True):
        with np.errstate(all="ignore"):
            expected = np.round(x, p)
        overflows = np.isfinite(x) & ~np.isfinite(expected)
        assert_same(result[np.isfinite(expected)], expected[np.isfinite(expected)])
        assert_same(result[~np.isfinite(x)], x[~np.isfinite(x)])
        assert np.isfinite(result[overflows]).all()


def test_angle_conversions_are_not_merged(rng):
    x = rng.normal(size=1000).astype(np.float32)
    actual = jax.jit(lambda x: xops.rad2deg(xops.deg2rad(x * 3)) + 1)(x)
    assert_same(actual, np.rad2deg(np.deg2rad(x * 3)) + 1)


@pytest.mark.parametrize("x64", [False, True])
def test_promotion_is_jax_numpys(x64):
    values = [2, 2.5, True, np.int8([3]), np.uint8([3]), np.float16([3]), np.int32([3])]
    with jax.enable_x64(x64):
        for x in values:
            for ours, theirs in [(xops.deg2rad, jnp.deg2rad), (xops.floor, jnp.floor)]:
                assert jax.eval_shape(ours, x) == jax.eval_shape(theirs, x)
            for y in values:
                assert jax.eval_shape(xops.remainder, x, y) == jax.eval_shape(jnp.remainder, x, y)


def test_host_integers_must_fit_the_common_dtype():
    for f in xops.remainder, xops.fmod, xops.floor_divide, xops.divmod:
        with pytest.raises(ValueError, match=f"{f.__name__}: `y` must fit in uint8"):
            f(jnp.uint8(7), y=256)
        with pytest.raises(ValueError, match=f"{f.__name__}: `x` must fit in int32"):
            f(np.uint32([2**31]), np.int32(3))


def test_results_of_narrowed_integers_are_right_or_raise():
    low, high = np.array([-(2**31)]), np.array([2**31 - 1])
    assert xops.floor_divide(low, 2).tolist() == [-(2**30)]
    assert xops.round(high, -2).tolist() == [2147483600]
    for wraps in [
        lambda: xops.floor_divide(low, -1),
        lambda: xops.divmod(-(2**31), [-1]),
        lambda: xops.round(high, -1),
    ]:
        for call in wraps, jax.jit(wraps):
            with pytest.raises(ValueError, match="the result must fit in int32, got"):
                call()


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn])
def test_narrow_floats_round_to_whole_numbers(dtype):
    x = np.array([-1.5, -0.5, 0.5, 3, jnp.finfo(dtype).max], dtype)
    for name in "trunc", "floor", "ceil", "round":
        expected = getattr(np, name)(x.astype(np.float32)).astype(dtype)
        assert_same(getattr(xops, name)(x), expected)


def test_four_bit_integers_round():
    assert xops.round(np.array([4, 5, 6, 14], jnp.uint4), -1).tolist() == [0, 0, 10, 10]
    assert xops.round(np.array([-5, 4], jnp.int4), -1).tolist() == [0, 0]


def test_a_quotient_past_float16_still_gives_a_finite_gradient():
    x, y = np.float16([65504, 1]), np.float16(0.25)
    for f, slope in [(xops.remainder, -4), (xops.extend.exact_divide, -16)]:
        assert jax.grad(lambda y, f=f: f(x, y)[1])(y) == slope


@pytest.mark.parametrize("name", ["remainder", "fmod", "floor_divide"])
@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((33_005,), ()), ((11_015, 3), (3,)), ((1, 11_009, 1), (11_009, 3))]
)
def test_divides_an_odd_number_of_short_rows(rng, name, x_shape, y_shape):
    x = rng.uniform(-50, 50, x_shape).astype(np.float32)
    y = np.float32(rng.uniform(0.5, 3, y_shape))
    expected = getattr(np, name)(x.astype(np.float64), y).astype(np.float32)
    assert_same(getattr(xops, name)(x, y), expected)
