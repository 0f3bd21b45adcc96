"""`linear_filter` at its edges, against SciPy, and against a loop in PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from scipy import signal

import xops
from tests import helpers

SLOW_POLES = {
    "a pole at 0.99999": ([1e-5], [1, -0.99999]),
    "an integrator": ([1], [1, -1]),
    "a double pole at 0.999": ([1e-6], np.poly([0.999, 0.999])),
    "a resonator": ([1e-3], [1, -2 * 0.99999 * np.cos(0.3), 0.99999**2]),
    "a high-pass at 20 Hz": signal.butter(2, 20 / 24_000, "highpass"),
    "a fourth-order low-pass": signal.butter(4, 0.01),
    "an eighth-order band-pass": signal.butter(4, [0.1, 0.2], "bandpass"),
    "a comb": ([1], [1, *[0] * 15, -0.999]),
}


def on(platform, f, *args):
    return f(*args) if platform == "cpu" else helpers.run_lowering(f, platform, *args)


def error(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


each_platform = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)]
)


@each_platform
@pytest.mark.parametrize("name", SLOW_POLES)
def test_a_million_samples_are_as_accurate_as_scipys_float32(name, platform, rng):
    size = 10**5 if name == "a comb" else 10**6
    x, (b, a) = np.float32(rng.normal(0.5, 1, size)), map(np.float32, SLOW_POLES[name])
    exact = signal.lfilter(np.float64(b), np.float64(a), np.float64(x))
    ours = error(on(platform, xops.linear_filter, x, b, a), exact)
    assert ours <= error(signal.lfilter(b, a, x), exact) and ours < 1e-4


@each_platform
@pytest.mark.parametrize(
    "design",
    [(2, 1e-4), (4, 0.013), (4, 0.005), (8, 0.05), (3, [0.01, 0.05], "bandpass")],
    ids=str,
)
def test_float64_coefficients_keep_their_precision(design, platform, rng):
    x, (b, a) = np.float32(rng.normal(size=20_000)), signal.butter(*design)
    actual = on(platform, lambda x: xops.linear_filter(x, b, a), x)
    assert actual.dtype == np.float32 and error(actual, signal.lfilter(b, a, x)) < 1e-4


def test_a_filter_that_float32_cannot_run_is_refused_and_its_sections_work(rng):
    x = np.float32(rng.normal(size=5000))
    with pytest.raises(ValueError, match=r"linear_filter: .* run the filter.*output='sos'"):
        xops.linear_filter(x, *signal.butter(10, 0.02))
    with pytest.raises(ValueError, match="hold the state"):
        xops.linear_filter(x, *signal.butter(6, 0.03), state=np.zeros(6))
    with pytest.raises(ValueError, match="hold the state"):
        xops.linear_filter(x, *signal.butter(2, 1, "highpass", fs=48_000), state=np.zeros(2))
    y, sections = x, signal.butter(10, 0.02, output="sos")
    for section in sections:
        y = xops.linear_filter(y, section[:3], section[3:])
    assert error(y, signal.sosfilt(sections, x)) < 1e-5


@each_platform
@pytest.mark.parametrize(("zeros", "poles"), [(3, 3), (1, 4), (6, 2), (5, 1), (90, 3), (2, 70)])
def test_a_state_carries_a_signal_across_calls(zeros, poles, platform, rng):
    b, a = (
        np.float32(rng.normal(size=zeros)),
        np.float32([-3, *rng.uniform(-2, 2, poles - 1) / poles]),
    )
    x, start = (
        np.float32(rng.normal(size=(2, 9203))),
        np.float32(rng.normal(size=max(zeros, poles) - 1)),
    )

    def in_parts(x):
        state, parts = start, []
        for part in jnp.split(x, [1, 1], -1):
            y, state = xops.linear_filter(part, b, a, state=state)
            parts.append(y)
        return jnp.concatenate(parts, -1), state

    expected = signal.lfilter(np.float64(b), np.float64(a), x, zi=np.float64([start, start]))
    helpers.assert_near(on(platform, in_parts, x), tuple(map(np.float32, expected)))


def test_a_state_goes_through_scan_in_half_precision(rng):
    x, (b, a) = (
        jnp.asarray(rng.normal(size=(8, 16)), jnp.bfloat16),
        map(jnp.bfloat16, ([1], [2, -1])),
    )

    def step(state, part):
        return xops.linear_filter(part, b, a, state=state)[::-1]

    y = jax.lax.scan(step, jnp.zeros(1), x)[1]
    expected = signal.lfilter([1], [2, -1], np.float64(x).ravel())
    helpers.assert_near(y.ravel(), expected.astype(jnp.bfloat16))


@each_platform
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_spoils_only_what_follows_it_in_its_own_signal(fault, platform, rng):
    x, (b, a) = np.float32(rng.normal(size=(2, 9000))), map(np.float32, signal.butter(2, 0.1))
    x[0, 1030] = fault
    y, expected = np.asarray(on(platform, xops.linear_filter, x, b, a)), signal.lfilter(b, a, x)
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(expected))
    np.testing.assert_allclose(y[np.isfinite(y)], expected[np.isfinite(y)], atol=1e-5)
    assert np.isfinite(xops.linear_filter(x, b, 1)).sum() == x.size - 3


@each_platform
def test_an_unstable_filter_is_right_until_it_overflows(platform):
    x = np.ones(20_000, np.float32)
    y = on(platform, xops.linear_filter, x, np.float32([1]), np.float32([1, -1.03125]))
    expected = signal.lfilter([1], [1, -1.03125], np.float64(x))
    np.testing.assert_allclose(y[:2500], expected[:2500], rtol=1e-6)
    assert not np.isfinite(y[3000:]).any()


@pytest.mark.parametrize(("size", "taps"), [(30, 3), (900, 3), (900, 20)])
def test_gradients_are_those_of_a_loop_in_pytorch(size, taps, rng):
    torch = pytest.importorskip("torch")
    shapes = (20, size), taps, (20, taps - 1), (20, size), (20, taps - 1)
    x, b, state, *cotangents = (np.float32(rng.normal(size=shape)) for shape in shapes)
    arguments = x, b, np.float32([2, -2.4, 0.9]), state
    tensors = tx, tb, ta, ts = [torch.tensor(np.float64(v), requires_grad=True) for v in arguments]
    tb, ta, outputs = tb / ta[0], torch.nn.functional.pad(ta, (0, taps - 3)) / ta[0], []
    for sample in tx.T[..., None]:
        outputs.append(y := tb[0] * sample + ts[:, :1])
        ts = torch.nn.functional.pad(ts[:, 1:], (0, 1)) + tb[1:] * sample - ta[1:] * y
    pulled = [torch.tensor(np.float64(c)) for c in cotangents]
    expected = torch.autograd.grad([torch.cat(outputs, 1), ts], tensors, pulled)
    pull = jax.vjp(lambda x, b, a, state: xops.linear_filter(x, b, a, state=state), *arguments)[1]
    for got, want in zip(pull(tuple(cotangents)), expected, strict=True):
        assert error(got, want.numpy()) < 1e-5


@pytest.mark.parametrize(
    "design", [(2, 5 / 24_000, "highpass"), (3, 0.01), (4, 0.03), (6, 0.15)], ids=str
)
def test_a_stream_that_is_not_refused_stays_within_a_thousandth(design):
    x, (b, a) = np.ones((200, 256), np.float32), signal.butter(*design)

    def step(state, part):
        return xops.linear_filter(part, b, a, state=state)[::-1]

    y = jax.lax.scan(step, jnp.zeros(len(a) - 1), x)[1]
    np.testing.assert_allclose(y.ravel(), signal.lfilter(b, a, x.ravel()), atol=1e-3)


def test_lists_of_coefficients_leave_the_dtype_alone():
    assert xops.linear_filter(jnp.ones(2, jnp.bfloat16), [0.1], [1, -0.9]).dtype == jnp.bfloat16
    with jax.enable_x64(True):
        results = xops.linear_filter(np.float32([1, 1]), [0.1], [1, -0.9], state=np.float32([0]))
    helpers.assert_near(results, (np.float32([0.1, 0.19]), np.float32([0.171])))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_time_axis_that_is_split(kind, platform, rng):
    x, (b, a) = np.float32(rng.normal(size=(8400, 2))), map(np.float32, signal.butter(2, 0.1))
    f = partial(xops.linear_filter, b=b, a=a, axis=0, state=np.ones((2, 1), np.float32))
    with jax.set_mesh(mesh := helpers.mesh(kind, time=4)):
        actual = on(platform, f, jax.device_put(x, NamedSharding(mesh, jax.P("time"))))
    expected = signal.lfilter(np.float64(b), np.float64(a), x, 0, np.ones((2, 2)))
    helpers.assert_near(actual, tuple(map(np.float32, expected)))


def test_a_bank_of_filters_by_vmap(rng):
    x, bank = np.float32(rng.normal(size=17_000)), [signal.butter(2, w) for w in (0.1, 0.5)]
    y = jax.vmap(partial(xops.linear_filter, x))(*np.float32(bank).swapaxes(0, 1))
    np.testing.assert_allclose(y, [signal.lfilter(b, a, x) for b, a in bank], atol=1e-5)


def test_integer_samples_do_not_wrap():
    y = xops.linear_filter(np.int16([30_000, 30_000]), np.int16([2]), np.int16([1, -1]))
    helpers.assert_same(y, np.float32([60_000, 120_000]))
