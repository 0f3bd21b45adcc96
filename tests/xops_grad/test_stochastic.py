"""Stochastic rounding is unbiased, and gives only the two neighbours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops_grad

DRAWS = 50_000
KEY = np.uint32([0, 1])


def neighbours(x, dtype):
    """The values of `dtype` on either side of `x`, from a list of them all."""
    if dtype is None:
        return np.floor(x), np.ceil(x)
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(256**size, dtype=f"u{size}").view(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    return values[np.searchsorted(values, x, "right") - 1], values[np.searchsorted(values, x)]


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16, np.float16, jnp.float8_e4m3fn])
def test_the_mean_is_the_value(dtype, rng):
    # From below the smallest subnormal of float16 to the top of float8, and just under powers of 2.
    x = np.float32([*2.0 ** rng.uniform(-26, 8.8, 24), 0.999, 1.9999, 255.99, 447, 3, 0])
    x *= rng.choice(np.float32([-1, 1]), len(x))
    y = xops_grad.stochastic_round(KEY, np.broadcast_to(x, (DRAWS, len(x))), dtype)
    assert y.dtype == (dtype or np.float32)
    x, y = x.astype(np.float64), np.asarray(y).astype(np.float64)
    low, high = neighbours(x, dtype)
    assert ((y == low) | (y == high)).all()
    error = np.sqrt((x - low) * (high - x) / DRAWS)
    assert (abs(y.mean(0) - x) <= 4 * error + (high - low) / DRAWS).all()


def test_small_steps_add_up_in_bfloat16():
    def step(total, key):
        return xops_grad.stochastic_round(key, total.astype(np.float32) + 1e-3, total.dtype), None

    start, keys = jnp.ones(2000, jnp.bfloat16), jax.random.split(jax.random.key(0), 500)
    assert start[0] + 1e-3 == 1
    assert abs(np.float32(jax.lax.scan(step, start, keys)[0]).mean() - 1.5) < 0.005


@pytest.mark.unoptimized
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16, np.float16])
def test_special_values_convert_as_usual_and_have_slope_one(dtype):
    x = jnp.array([np.nan, np.inf, -np.inf, -0.0, 2.0**100, 3.4e38])
    y, pull = jax.vjp(lambda x: xops_grad.stochastic_round(KEY, x, dtype), x)
    expected = x.astype(dtype or np.float32)
    np.testing.assert_array_equal(np.float32(y), np.float32(expected))
    assert np.signbit(np.float32(y[3]))
    assert pull(jnp.ones_like(y))[0].tolist() == [1] * 6


def test_integers_are_whole_already():
    assert xops_grad.stochastic_round(KEY, [2**31 - 1, -3]).tolist() == [2**31 - 1, -3]
