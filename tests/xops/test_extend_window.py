"""`Window`, and the calls that describe window ops in a jaxpr."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from xops.extend import Call, Window

# The last window overhangs the padding of the first axis, and stops short along the second.
WINDOW = Window((6, 9), (3, 2), (2, 4), (1, 3), ((1, 1), (0, 0)), (4, 2))


def test_reach_and_counts():
    assert WINDOW.reach == ((1, 2), (0, -1))
    assert WINDOW.counts().tolist() == [[4, 4], [6, 6], [6, 6], [2, 2]]
    assert WINDOW.counts(include_pad=True).tolist() == [[6, 6], [6, 6], [6, 6], [4, 4]]


@pytest.mark.parametrize("channels_first", [False, True])
def test_every_way_to_read_a_tap(rng, channels_first):
    x = rng.integers(99, size=(2, 6, 9, 3), dtype=np.int32)
    padded = np.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], constant_values=-1)
    expected = np.stack(
        [padded[:, i : i + 7 : 2, j : j + 5 : 4] for i in (0, 1, 2) for j in (0, 3)]
    )
    if channels_first:
        x, expected = np.moveaxis(x, -1, -3), np.moveaxis(expected, -1, -3)

    @jax.jit
    def reads(x, fill):
        read = partial(WINDOW.read, x, fill=fill, channels_first=channels_first)
        padded, inner = WINDOW.pad(x, fill, channels_first=channels_first)
        return [
            jnp.stack([read(tap) for tap in WINDOW.taps]),
            jnp.stack([read(n) for n in range(6)]),
            jax.lax.map(read, jnp.arange(6)),
            jax.lax.map(partial(inner.read, padded, channels_first=channels_first), jnp.arange(6)),
        ]

    helpers.assert_same(reads(x, -1), [expected] * 4)


def test_reading_checks_its_arguments():
    with pytest.raises(ValueError, match=r"Window\.read: `x` must have spatial size \(6, 9\)"):
        WINDOW.read(np.ones((1, 6, 9)), 0)
    for tap in [6, -1, (0, 2), (0,), jnp.ones(())]:
        with pytest.raises(ValueError, match=r"Window\.read: `tap` must be a cell"):
            WINDOW.read(np.ones((6, 9, 1)), tap)


def calls(jaxpr):
    for equation in jaxpr.eqns:
        if call := Call.of(equation):
            yield call
        elif "jaxpr" in equation.params:
            yield from calls(equation.params["jaxpr"])


def call_of(f, *args):
    (call,) = calls(jax.make_jaxpr(f)(*args))
    return call


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_window_ops_have_public_parameters(dtype):
    x = np.ones((2, 6), dtype)
    window = Window((6,), (3,), (3,), (1,), ((0, 0),), (2,))
    layout = {"window": window, "channels_first": True}
    mean = layout | {"count_include_pad": False, "rounding": "half_away"}
    for f, expected in [
        (partial(xops.avg_pool, window=(3,)), Call("avg_pool", mean, ())),
        (partial(xops.adaptive_avg_pool, size=(2,)), Call("avg_pool", mean, ())),
        (partial(xops.max_pool, window=(3,)), Call("max_pool", layout, ())),
        (partial(xops.adaptive_max_pool, size=(2,)), Call("max_pool", layout, ())),
        (
            partial(xops.depthwise_conv, kernel=np.ones((3, 2, 1), dtype), strides=3),
            Call("depthwise_conv", layout, ()),
        ),
    ]:
        assert call_of(partial(f, channels_first=True), x) == expected
    for pool in xops.adaptive_avg_pool, xops.adaptive_max_pool:
        assert call_of(partial(pool, size=(4,)), x.T).name == pool.__name__


def test_a_resize_has_the_parameters_that_repeat_it():
    call = call_of(partial(xops.resize, scale=[1.7], method="nearest"), np.ones((4, 1)))
    assert call.name == "resize"
    assert call.params == {
        "size": (6,),
        "scale": (1.7,),
        "method": "nearest",
        "coordinates": "asymmetric",
        "antialias": False,
        "channels_first": False,
    }


def test_a_call_lists_its_vmaps_outermost_first():
    f = jax.vmap(jax.vmap(xops.depthwise_conv, (0, None)), (None, 0))
    call = call_of(f, np.ones((5, 4, 1)), np.ones((3, 2, 1, 1)))
    assert call.vmaps == ((False, True), (True, False))
    assert set(call.params) == {"window", "channels_first"}
