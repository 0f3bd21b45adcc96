"""`calibrate` and `Observer`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import quant
from tests import helpers
from tests.helpers import assert_same
from tests.table.quant_tensors import calibrated, fake

pytestmark = pytest.mark.slow

METHODS = ["minmax", "percentile", "mse"]
SHAPE = (8000, 4)


@pytest.fixture(scope="module")
def data():
    """Channels with heavy tails, one sign, an offset, and zeros; and some values to ignore."""
    rng, n = np.random.default_rng(0), SHAPE[0]
    columns = [rng.laplace(size=n), -rng.lognormal(size=n) * 1e-9, rng.normal(2e6, 1e6, n)]
    x = np.stack([*columns, np.maximum(rng.standard_t(3, n), 0)], 1).astype(np.float32)
    x[5, 0], x[6, 1], x[7, 2] = np.nan, np.inf, -np.inf
    return x


def observe(batches, **options):
    observer = quant.Observer(**options)
    for batch in batches:
        observer = observer.update(batch)
    return observer


def squared_error(x, scale, zero_point, **static):
    x = np.where(np.isfinite(x), x, 0)
    return ((fake(x, scale, np.asarray(zero_point), **static) - x.astype(np.float64)) ** 2).sum(0)


@pytest.mark.parametrize("symmetric", [False, True])
def test_percentile_is_numpys_and_the_observers_is_within_a_bin(data, symmetric):
    options = {"axis": 1, "symmetric": symmetric, "method": "percentile", "percentile": 99.9}
    scale, zero_point = calibrated(data, **options)
    exact, streamed = quant.calibrate(data, **options), observe([data], **options).params()
    np.testing.assert_allclose(exact.scale, scale, rtol=1e-6)
    assert_same(exact.zero_point, zero_point)
    np.testing.assert_allclose(streamed.scale, scale, rtol=2**-7)
    np.testing.assert_allclose(streamed.zero_point, zero_point, rtol=0, atol=1)


@given(arrays(np.float32, 11, elements=st.sampled_from([-9, -2.5, -0.0, 0, 1, 7, np.nan, np.inf])))
def test_percentile_with_repeats_and_few_values(x):
    options = {"method": "percentile", "percentile": 75}
    scale, _ = calibrated(x, **options)
    assert_same(quant.calibrate(x, **options).scale, scale)
    np.testing.assert_allclose(observe([x], **options).params().scale, scale, rtol=0.05)


def test_a_range_holds_zero_for_channels_of_one_value():
    x = np.float32([[-255], [510], [0]])
    for params in [quant.calibrate(x, axis=0), observe([x], axis=0).params()]:
        assert params.scale.ravel().tolist() == [1, 2, 1]
        assert params.zero_point.ravel().tolist() == [127, -128, -128]


def test_a_percentile_alone_chooses_its_method():
    x = np.append(np.arange(256, dtype=np.float32), 1e6)
    percentile = 100 * 255 / 256
    assert quant.calibrate(x, percentile=percentile).scale == 1
    np.testing.assert_allclose(observe([x], percentile=percentile).params().scale, 1, rtol=2**-7)
    assert quant.calibrate(x, method="minmax", percentile=percentile).scale == np.float32(1e6 / 255)
    gradient = jax.grad(lambda x: quant.quantize(x, percentile=percentile).dequantize().sum())(x)
    assert_same(gradient, np.float32(x < 256))


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_percentile_keeps_the_few_values_of_a_sparse_channel(symmetric):
    x = np.zeros((100_000, 2), np.float32)
    x[:3, 0], x[:, 1] = [0.02, -0.01, 0.005], 1
    options = {"axis": 1, "symmetric": symmetric, "method": "percentile"}
    for params in [quant.calibrate(x, **options), observe([x], **options).params()]:
        np.testing.assert_allclose(quant.fake_quantize(x, params)[:, 0], x[:, 0], atol=1e-4)


@pytest.mark.parametrize("symmetric", [False, True])
def test_mse_beats_the_extremes_and_matches_a_grid_search(data, symmetric):
    def error(scale, zero_point):
        return squared_error(data, scale, zero_point, narrow=symmetric)

    finite = np.where(np.isfinite(data), data, 0)
    low, high, shares = finite.min(0), finite.max(0), np.linspace(0.5, 1, 11, dtype=np.float32)
    ranges = [np.stack([low * a, high * b]) for a in shares for b in shares]
    grid = np.array([error(*calibrated(ends, 1, symmetric)) for ends in ranges])
    options = {"axis": 1, "symmetric": symmetric, "method": "mse", "percentile": 99.9}
    exact, streamed = quant.calibrate(data, **options), observe([data], **options).params()
    assert (error(exact.scale, exact.zero_point) <= grid[-1]).all()
    assert (error(exact.scale, exact.zero_point) < grid[-1]).any()
    assert (error(exact.scale, exact.zero_point) <= 1.02 * grid.min(0)).all()
    assert (error(streamed.scale, streamed.zero_point) <= 1.05 * grid.min(0)).all()


def test_mse_trades_an_outlier_against_rounding(rng):
    x = np.append(rng.uniform(0, 20, 400_000), 1000).astype(np.float32)
    best = min(squared_error(x, top / 255, -128) for top in range(400, 1001, 25))
    assert best < 0.75 * squared_error(x, 1000 / 255, -128)
    for params in [quant.calibrate(x, method="mse"), observe([x], method="mse").params()]:
        assert squared_error(x, params.scale, params.zero_point) <= 1.02 * best


@pytest.mark.parametrize(
    "options", [{}, {"axis": 1}, {"symmetric": True}, {"dtype": jnp.int4}], ids=str
)
def test_mse_of_many_values_matches_a_grid_search(rng, options):
    x = rng.laplace(size=(80_001, 2)).astype(np.float32)
    x[:2, 0] = np.nan, np.inf
    finite, summed = np.where(np.isfinite(x), x, 0), 0 if "axis" in options else None

    def error(params):
        low, high = params.qmin - params.zero_point, params.qmax - params.zero_point
        steps = np.clip(np.rint(np.float64(finite) / params.scale), low, high)
        return ((steps * params.scale - finite) ** 2).sum(summed)

    shares = np.linspace(0.2, 1, 17, dtype=np.float32)
    best = np.min([error(quant.calibrate(finite * share, **options)) for share in shares], 0)
    assert (error(quant.calibrate(x, method="mse", **options)) <= 1.02 * best).all()


def test_mse_of_many_values_keeps_a_grid_that_is_exact(rng):
    """A histogram cannot show that every value lies on the grid of the extremes."""
    x = np.float32(np.append(rng.integers(40, 90, 200_000), [-128, 127]))
    params = quant.calibrate(x, method="mse")
    assert (params.scale, params.zero_point) == (1, 0)


@pytest.mark.parametrize("method", METHODS)
def test_empty_and_extreme_ranges(method):
    x = np.zeros(SHAPE, np.float32)
    x[:, 1], x[::2, 2], x[1::2, 2], x[:, 3] = np.nan, 3e38, -3e38, 1e-37
    options = {"axis": 1, "symmetric": False, "method": method, "percentile": 99.9}
    for params in [quant.calibrate(x, **options), observe([x], **options).params()]:
        expected = [1, 1, 6e38 / 255, np.finfo(np.float32).tiny]
        np.testing.assert_allclose(
            params.scale[0], expected, rtol=0.2 if method == "mse" else 2**-7
        )
    assert quant.calibrate([], method=method).scale == 1
    assert observe([[]], method=method).params().scale == 1


@pytest.mark.parametrize("axis", [None, 1])
def test_observer_state_does_not_depend_on_batching(rng, axis):
    # The magnitudes grow through more octaves than a channel's histogram holds.
    x = (rng.normal(size=(64, 3)) * np.geomspace(1e-15, 1e15, 64)[:, None]).astype(np.float32)
    options = {"axis": axis, "method": "percentile"}
    whole, batches = observe([x], **options), x.reshape(8, 8, 3)
    assert_same(observe(batches, **options), whole)
    assert_same(observe(batches[::-1], **options), whole)
    start = quant.Observer(**options) if axis is None else observe([x[:0]], **options)
    assert_same(jax.lax.scan(lambda seen, x: (seen.update(x), None), start, batches)[0], whole)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(whole)) < 2**18 + 100


@pytest.mark.parametrize("options", [{}, {"axis": -1, "symmetric": True, "dtype": jnp.uint8}])
def test_min_max_observer_is_calibrate(data, options):
    params = observe(np.split(data, 4), **options).params()
    assert_same(params, calibrated(data, **options))
    assert jax.tree.structure(params) == jax.tree.structure(quant.calibrate(data, **options))


def test_observer_errors():
    with pytest.raises(ValueError, match="Observer: `method`"):
        quant.Observer(method="entropy")
    with pytest.raises(ValueError, match="Observer: batches must agree"):
        observe([np.ones((2, 1)), np.ones((2, 3))], axis=1)
    with pytest.raises(ValueError, match="Observer: `axis`"):
        observe([np.ones(2)], axis=1)


def every_method(x):
    options = {"axis": 1, "symmetric": False, "percentile": 99.9}
    params = [quant.calibrate(x, method=method, **options) for method in METHODS]
    return jax.tree.leaves([params, observe([x], method="percentile", **options)])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_data_calibrates_as_on_one_device(data, kind):
    def f(x):
        q = quant.quantize(x)
        return every_method(x), q.detach(), quant.compare(q, x).max_error

    mesh = helpers.mesh(kind, x=2, y=2)
    sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("x", "y")))
    expected = f(data)
    with jax.set_mesh(mesh):
        assert_same(jax.jit(f)(sharded), expected)


def test_accelerator_lowerings_choose_the_same_parameters(data):
    def f(x):
        options = {"axis": 1, "symmetric": True, "method": "mse", "percentile": 99.9}
        return jax.tree.leaves(quant.calibrate(x, **options))

    def streamed(x):
        params = [observe([x], axis=1, method=method).params() for method in METHODS]
        return jax.tree.leaves([params, quant.calibrate(x, symmetric=True, method="percentile")])

    for g in (f, streamed):
        helpers.assert_fits_accelerators(helpers.exported(g, "cuda", data))
    assert_same(helpers.run_lowering(f, "cuda", data), f(data))


@pytest.mark.parametrize("axis", [None, 1])
def test_an_observer_keeps_counting_small_batches_past_2_to_the_24(axis):
    """Each bin starts with `2**26` values, to which adding one or two rounds to nothing."""
    batch = np.float32([[-1], [2], [2], [0]])
    observer = quant.Observer(method="percentile", axis=axis).update(batch[1:]).update(batch[:1])
    low, high, counts = jax.tree.leaves(observer)
    start = np.where(counts > 0, np.float32(2**26), 0)
    full = jax.tree.unflatten(jax.tree.structure(observer), [low, high, start])
    later = jax.lax.fori_loop(0, 400, lambda _, seen: seen.update(batch), full)
    added = np.floor(jax.tree.leaves(later)[2]) - start
    np.testing.assert_allclose(added[start > 0], 400 * counts[counts > 0], atol=3 * 8)
    assert not added[start == 0].any()
