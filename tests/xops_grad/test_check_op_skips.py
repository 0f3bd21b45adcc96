"""`check_op` checks everything around a chosen gradient, and names what it leaves out."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quant
import xops_grad
from tests.helpers import skipped_by_check_op
from tests.table.spec import CHOSEN
from xops_grad import check_op

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]

X = np.float32([0.3, -1.2, 1.7])
PARAMS = quant.QParams(0.25, 0)
KINKS = "finite differences across jumps and kinks"


def sine(slope):
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: t * slope(x))
    return f


def reverse_sine(slope):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (cotangent * slope(x),))
    return f


def off(x):
    return 1.05 * jnp.cos(x)


def in_scan(sin, x):
    return lax.scan(lambda y, _: (sin(xops_grad.round(3 * y)), None), x, length=2)[0]


def in_cond(sin, x):
    return lax.cond(x[0] > 0, lambda x: sin(xops_grad.floor(x)), jnp.cos, x)


def quantized(x):
    return quant.quantize(x, PARAMS).dequantize()


PLACES = {
    "beside": lambda sin, x: sin(x) + 0 * xops_grad.round(x),
    "before": lambda sin, x: xops_grad.round(sin(x)),
    "after": lambda sin, x: sin(xops_grad.round(x)),
    "in another result": lambda sin, x: (xops_grad.ceil(x), sin(x)),
    "in g": lambda sin, x: xops_grad.surrogate(jnp.sign, sin)(x),
    "in scan": in_scan,
    "in cond": in_cond,
    "in remat": lambda sin, x: jax.checkpoint(lambda x: sin(xops_grad.round(x)))(x),
    "before scale_gradient": lambda sin, x: xops_grad.scale_gradient(sin(x), -2),
    "before fake_quantize": lambda sin, x: quant.fake_quantize(sin(x), PARAMS),
    "between quantizers": lambda sin, x: quantized(sin(quantized(x))),
    "on a kink": lambda sin, x: jax.nn.relu(xops_grad.round(sin(x))),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_chosen_gradient_hides_no_wrong_derivative(place):
    with pytest.raises(AssertionError, match="order 1 disagrees with finite differences"):
        check_op(lambda x: PLACES[place](sine(off), x), X)


@pytest.mark.parametrize(
    "place", ["in scan", "in cond", "in remat", "between quantizers", "on a kink"]
)
def test_a_right_derivative_passes(place):
    assert skipped_by_check_op(lambda x: PLACES[place](sine(jnp.cos), x), X) == {CHOSEN}


def test_a_chosen_gradient_hides_no_fault_of_second_order():
    wrong = sine(lambda x: jnp.cos(lax.stop_gradient(x)))
    with pytest.raises(AssertionError, match="order 2"):
        check_op(lambda x: wrong(xops_grad.round(x)), X)


def test_clip_gradient_hides_no_wrong_derivative():
    def clipped(slope):
        return lambda x: xops_grad.clip_gradient(reverse_sine(slope)(x), 0.01)

    assert skipped_by_check_op(clipped(jnp.cos), X) == {CHOSEN, "forward mode"}
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(clipped(off), X)


def test_kinks_within_a_step_are_excused_and_nothing_else():
    def kinked(slope):
        return lambda x: jax.nn.relu(quantized(x / 4)) + sine(slope)(x)

    assert skipped_by_check_op(kinked(jnp.cos), X) == {CHOSEN, KINKS}
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(kinked(off), X)


def test_a_quantized_network_full_of_kinks_passes(rng):
    x, first, second = (rng.normal(size=s).astype("float32") for s in [(8, 6), (6, 16), (16, 8)])

    def loss(x, weights):
        hidden = quantized(jax.nn.relu(quantized(x) @ quantized(weights) / 3))
        return (jax.nn.relu(hidden @ second / 3) ** 2).mean()

    assert skipped_by_check_op(loss, x, first) == {CHOSEN, KINKS}


def test_stop_gradient_is_a_fault_unless_it_is_marked_as_chosen():
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(lambda x: xops_grad.round(x) * lax.stop_gradient(x), X)
    marked = skipped_by_check_op(lambda x: xops_grad.round(x) * xops_grad.scale_gradient(x, 0), X)
    assert marked == {CHOSEN}


def test_a_stopped_scale_is_named_and_hides_no_wrong_derivative():
    def layer(slope):
        def f(x):
            scale = lax.stop_gradient(abs(x).max() / 7.3)
            return xops_grad.round(sine(slope)(x) / scale) * scale

        return f

    skipped = skipped_by_check_op(layer(jnp.cos), X)
    assert skipped == {CHOSEN, KINKS, "finite differences of stop_gradient"}
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(layer(off), X)


def test_a_chosen_gradient_inside_a_custom_rule_is_checked_to_first_order():
    f = jax.custom_jvp(lambda x: xops_grad.round(x) ** 2)
    f.defjvps(lambda t, _, x: 2 * xops_grad.round(x) * t)
    assert skipped_by_check_op(f, X) == {CHOSEN, "finite differences of order 2"}


def test_names_switch_nothing_off():
    def named(slope):
        @jax.jit
        def xops_surrogate_conv_general_dilated(x):
            return sine(slope)(x)

        return xops_surrogate_conv_general_dilated

    with warnings.catch_warnings(action="error"):
        assert check_op(named(jnp.cos), X) is None
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(named(off), X)


def test_results_that_are_not_finite_are_named():
    skipped = skipped_by_check_op(xops_grad.round, np.float32([np.nan, -np.inf, 1.5]))
    assert skipped == {
        CHOSEN,
        "derivatives of infinite results",
        "finite differences of NaN results",
    }


def test_many_or_complex_arguments_are_named():
    skipped = skipped_by_check_op(lambda *xs: sum(xs), *[np.complex64([1j, 2])] * 4)
    assert skipped == {"vmap over some subsets", "derivatives in complex arguments"}


def test_one_device_is_named_in_a_warning_that_points_at_the_caller(monkeypatch):
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    with pytest.warns(UserWarning, match="- collectives: there is one device") as caught:
        check_op(jnp.negative, np.arange(3))
    assert [warning.filename for warning in caught] == [__file__]
