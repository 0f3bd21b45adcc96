"""Surrogate and straight-through gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops_grad
from tests.helpers import assert_near, assert_same, skipped_by_check_op
from tests.table.spec import CHOSEN


def test_straight_through_values_are_exact():
    def quantize(x):
        return xops_grad.clip(xops_grad.round(x), -128, 127)

    x = np.float32([1e10, -np.inf, -0.4, 2.5])
    values, gradients = jax.vmap(jax.value_and_grad(quantize))(x)
    assert_same(values, np.float32([127, -128, -0.0, 2]))
    assert_same(gradients, np.ones(4, np.float32))


def test_every_order_is_the_derivative_of_g():
    f = xops_grad.surrogate(jnp.floor, jnp.sin)
    x = np.float32(1.3)
    assert_near([f(x), jax.grad(f)(x), jax.hessian(f)(x)], [np.floor(x), np.cos(x), -np.sin(x)])


def test_value_survives_a_nan_in_g_and_pytrees_pass():
    f = xops_grad.surrogate(lambda d: {"y": d["x"] + 1}, lambda d: {"y": jnp.log(d["x"])})
    assert f({"x": -2.0}) == {"y": -1}
    assert jax.grad(lambda d: f(d)["y"])({"x": 4.0}) == {"x": 0.25}


def test_g_may_close_over_what_is_differentiated():
    def f(slope):
        return xops_grad.surrogate(lambda x: slope * jnp.sign(x), lambda x: slope * x)(3.0)

    assert jax.jit(jax.value_and_grad(f))(2.0) == (2, 3)


def test_inference_does_not_compute_g():
    f = jax.jit(xops_grad.surrogate(jnp.sign, jnp.tanh))
    assert " tanh(" not in f.lower(np.ones(3)).compile().as_text()


def test_obeys_the_laws():
    f = xops_grad.surrogate(jnp.sign, jnp.tanh)
    assert skipped_by_check_op(f, np.float32([0.3, -2])) == {CHOSEN}


@pytest.mark.parametrize(
    ("f", "error", "match"),
    [
        (lambda x: (x, x), ValueError, "same structure"),
        (jnp.sum, ValueError, "must broadcast"),
        (lambda x: x > 0, TypeError, "must return floats"),
    ],
)
def test_mismatched_results_raise(f, error, match):
    with pytest.raises(error, match=f"^surrogate: .*{match}"):
        xops_grad.surrogate(f, lambda x: x)(jnp.ones(3))


def test_integers_that_would_wrap_are_refused():
    wide, f = np.array([2**32]), xops_grad.surrogate(jnp.sign, jnp.abs)
    with pytest.raises(ValueError, match=r"^surrogate: `args\[0\]` must fit in int32"):
        f(wide)
    with pytest.raises(ValueError, match=r"^surrogate: `f\(...\)` must fit in int32"):
        xops_grad.surrogate(lambda: wide, lambda: 0)()
    with jax.enable_x64(True):
        assert f(wide) == 1


def test_later_arguments_may_be_wide_integers_that_stay_on_the_host():
    def dither(x, seed):
        return x + int(seed) % 7

    seed = np.uint64(2**40)
    for f in xops_grad.straight_through(dither), xops_grad.surrogate(dither, lambda x, _: x):
        assert jax.value_and_grad(f)(1.0, seed) == (1 + 2**40 % 7, 1)
