"""`soft_digitize`, `soft_histogram`, `scale_gradient` and `clip_gradient`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
import xops_grad
from tests import helpers
from tests.table import binning, relaxations

pytestmark = pytest.mark.slow


def test_hard_has_the_values_of_digitize_and_the_soft_gradient(rng):
    x = np.float32([-np.inf, 0, 0.5, 1, 1e30, np.inf, np.nan])
    bins, cotangent = np.float32([0, 1, 1, np.inf]), rng.normal(size=7).astype("float32")

    @jax.jit
    def f(x, bins):
        y, pull = jax.vjp(lambda *a: xops_grad.soft_digitize(*a, temperature=2, hard=True), x, bins)
        return y, pull(cotangent)

    with np.errstate(invalid="ignore"):
        steps = np.nan_to_num(relaxations.steps(x, bins, 2))
    slopes = (cotangent[:, None] * steps * (1 - steps) / 2).astype("float32")
    y, gradient = f(x, bins)
    helpers.assert_same(y, binning.digitize(x, bins).astype("float32"))
    helpers.assert_near(gradient, (slopes.sum(1), -slopes.sum(0)))


def test_hard_compares_exactly_or_raises():
    assert xops_grad.soft_digitize(16777219, [16777220.0], temperature=1, hard=True) == 0
    bins = np.zeros(257, jnp.bfloat16)
    with pytest.raises(TypeError, match="soft_digitize: `hard=True` needs a dtype"):
        xops_grad.soft_digitize(bins, bins, temperature=1, hard=True)


def test_cold_relaxations_are_the_hard_ops():
    x, bins = np.float32([-7, 0.1, 0.2, 1.9, 5, np.nan]), np.float32([-np.inf, 0, 1, 2, np.inf])
    for soft, hard in [
        (xops_grad.soft_digitize, xops.digitize),
        (xops_grad.soft_histogram, xops.histogram),
    ]:
        assert soft(x, bins, temperature=1e-4).tolist() == hard(x, bins).tolist()


def test_soft_histogram_keeps_the_digits_of_nearly_empty_bins():
    counts = xops_grad.soft_histogram(np.zeros(1000), [-31, -30, 30, 31], temperature=1)
    tail = 1000 * (np.exp(-30) - np.exp(-31))
    np.testing.assert_allclose(counts, [tail, 1000, tail], rtol=1e-5)


def test_temperature_is_differentiable(rng):
    def f(x, bins, t):
        return [
            g(x, bins, temperature=t) for g in (xops_grad.soft_digitize, xops_grad.soft_histogram)
        ]

    xops_grad.check_gradients(f, rng.normal(size=5), np.array([1.0, 0.2, -1.0]), 0.6)


def test_edges_can_be_learned(rng):
    x, edges = rng.uniform(-3, 3, 1000).astype("float32"), np.float32([-2, 0.5, 1.5])
    labels, counts = binning.digitize(x, edges), np.histogram(x, [-9, *edges, 9])[0]

    def from_labels(bins):
        return ((xops_grad.soft_digitize(x, bins, temperature=0.2, hard=True) - labels) ** 2).mean()

    def from_counts(bins):
        soft = xops_grad.soft_histogram(x, jnp.r_[-9, bins, 9], temperature=0.05)
        return (((soft - counts) / x.size) ** 2).sum()

    for loss, rate in [(from_labels, 0.5), (from_counts, 3.0)]:

        def step(_, bins, loss=loss, rate=rate):
            return bins - rate * jax.grad(loss)(bins)

        learned = jax.lax.fori_loop(0, 300, step, np.float32([-1, 0, 1]))
        np.testing.assert_allclose(learned, edges, atol=0.05)


def test_edges_may_be_split_over_a_mesh():
    x, bins = np.float32([0.5, 2]), np.float32([0, 1, 2, 3])
    split = jax.device_put(bins, jax.NamedSharding(helpers.mesh(edges=2), jax.P("edges")))
    counts = xops_grad.soft_histogram(x, split, temperature=1)
    helpers.assert_near(counts, relaxations.soft_histogram(x, bins, 1))


def mapped(x, bins, temperature):
    return jax.vmap(lambda x: xops_grad.soft_digitize(x, bins, temperature=temperature))(x)


@pytest.mark.parametrize("f", [xops_grad.soft_digitize, xops_grad.soft_histogram, mapped])
def test_builds_no_values_by_bins_temporary(f):
    def loss(x, bins, temperature):
        return (f(x, bins, temperature=temperature) ** 2).sum()

    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2**16,), (512,), ()]]
    memory = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*specs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * memory.argument_size_in_bytes


def test_scale_gradient_keeps_the_value_whatever_the_factor():
    x = jnp.array([-0.0, np.inf, 3], jnp.bfloat16)
    y, tangent = jax.jvp(
        lambda x: xops_grad.scale_gradient(x, np.float32([2, 0, -1])), (x,), (x[2:].repeat(3),)
    )
    helpers.assert_same((y, tangent), (x, np.array([6, 0, -3], x.dtype)))


@pytest.mark.parametrize(
    ("f", "slopes"), [(xops_grad.scale_gradient, [2, -8]), (xops_grad.clip_gradient, [1, -2])]
)
def test_each_array_of_a_pytree_is_treated_alike(f, slopes):
    x, key = np.float32([1, -4]), jax.random.key(0)
    floats = {"list": [x, x], "tuple": (x.astype(np.float16), None, {"matrix": x[None]})}

    def identity(floats):
        same, count, same_key = f((floats, np.int32(3), key), 2)
        assert (count.dtype, same_key.dtype) == (np.int32, key.dtype)
        return same

    for call in identity, jax.jit(identity):
        values, pull = jax.vjp(call, floats)
        assert jax.tree.structure(values) == jax.tree.structure(floats)
        helpers.assert_same(values, floats)
        assert [g.ravel().tolist() for g in jax.tree.leaves(pull(floats))] == [slopes] * 4
    helpers.assert_same(f([[1.0, -4.0]], 2), x[None])
    with pytest.raises(ValueError, match="must broadcast to the shape of `x`"):
        f({"a": x, "b": x[0]}, abs(x))


def test_clip_gradient_clips_each_element_in_reverse_mode_only():
    x = np.ones(4, "float32")
    pull = jax.vjp(lambda x: xops_grad.clip_gradient(x, 2), x)[1]
    cotangent = np.float32([-np.inf, 1, 5, np.nan])
    helpers.assert_same(pull(cotangent), np.float32([-2, 1, 2, np.nan]))
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(lambda x: xops_grad.clip_gradient(x, 2), (x,), (x,))


def test_clip_gradient_under_vmap_of_the_limit_equals_a_loop():
    def loss(x):
        return 3 * jax.vmap(xops_grad.clip_gradient, (None, 0))(x, jnp.array([1.0, 5.0])).sum()

    assert jax.grad(loss)(0.0) == 1 + 3


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, np.float16])
def test_a_factor_or_a_limit_may_lie_beyond_the_dtype(dtype):
    x = np.array([2.0**-9], dtype)
    scaled = jax.vjp(lambda x: xops_grad.scale_gradient(x, 2.0**17), x)[1](x)
    helpers.assert_same(scaled, np.array([256], dtype))
    helpers.assert_same(jax.vjp(lambda x: xops_grad.clip_gradient(x, np.inf), x)[1](x), x)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["soft_digitize", "soft_histogram"])
def test_sums_over_many_values_do_not_drift(name, platform):
    count, bins, temperature = 20_000_000, np.float32([0, 1]), np.float32(0.7)

    def total(bins, temperature, x):
        return getattr(xops_grad, name)(jnp.full(count, x), bins, temperature=temperature).sum()

    gaps = (0.3 - bins.astype(np.float64)) / 0.7
    steps = 1 / (1 + np.exp(-gaps))
    signs = count * np.array([1, 1 if name == "soft_digitize" else -1])
    in_bins = -signs * steps * (1 - steps) / 0.7
    f = jax.value_and_grad(total, (0, 1))
    actual = jax.tree.leaves(helpers.run_lowering(f, platform, bins, temperature, np.float32(0.3)))
    expected = [signs @ steps, *in_bins, in_bins @ gaps]
    np.testing.assert_allclose(np.hstack(actual), expected, rtol=1e-4)


@pytest.mark.parametrize("count", [1025, 1_100_003])
def test_sums_over_many_edges_do_not_drift(count):
    f = jax.value_and_grad(lambda x, bins: xops_grad.soft_digitize(x, bins, temperature=1))
    step = 1 / (1 + np.exp(2.25))
    actual = jax.jit(f)(-2.25, np.zeros(count, np.float32))
    np.testing.assert_allclose(actual, [count * step, count * step * (1 - step)], rtol=1e-4)


def test_the_largest_floats_stay_apart():
    top = np.finfo(np.float32).max
    x, bins = np.float32([-top, 1e38, 2.5e38, np.inf, np.nan]), np.float32([-3e38, 2e38, top])
    assert xops_grad.soft_digitize(x, bins, temperature=1).tolist() == [0, 1, 2, 3, 3]
    assert xops_grad.soft_histogram(x, bins, temperature=1).tolist() == [1, 1]


def test_a_traced_negative_temperature_gives_nan():
    for f in (xops_grad.soft_digitize, xops_grad.soft_histogram):
        assert np.isnan(jax.jit(f)(jnp.ones(2), jnp.arange(3.0), temperature=-0.5)).all()


@pytest.mark.parametrize("f", [xops_grad.soft_digitize, xops_grad.soft_histogram])
def test_more_values_than_int32_counts_need_no_index(f):
    def loss(x, bins):
        return f(x, bins, temperature=1).sum()

    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2**31 + 8,), (4,)]]
    module = helpers.exported(jax.value_and_grad(loss, (0, 1)), "cpu", *specs).mlir_module()
    assert "2147483656xf32" in module and "2147483656xi32" not in module


@pytest.mark.parametrize("edges", [5, 70])
def test_soft_digitize_of_many_values_that_threads_cannot_share_evenly(rng, edges):
    x, bins = rng.normal(size=(3, 1001)), np.linspace(-2, 2, edges)
    expected = (1 / (1 + np.exp((bins - x[..., None]) / 0.5))).sum(-1)
    actual = xops_grad.soft_digitize(np.float32(x), np.float32(bins), temperature=0.5)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
