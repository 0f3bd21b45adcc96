"""`embedding_bag` at its edges, against PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import xops
from tests import helpers
from tests.table.sampling import embedding_bag

each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])


def with_gradient(reduce, table, ids, cotangent):
    y, pull = jax.vjp(lambda table: xops.embedding_bag(table, ids, reduce=reduce), table)
    return y, pull(cotangent)[0]


@each_reduction
def test_values_and_gradients_are_pytorchs_with_ties_and_empty_bags(reduce, rng):
    torch = pytest.importorskip("torch")
    table, ids = np.float32(rng.integers(-3, 3, (20, 5))), rng.integers(-9, 20, (6, 37)).clip(-1)
    ids[2], cotangent = -1, np.float32(rng.normal(size=(6, 5)))
    tensor = torch.tensor(np.pad(table, [(0, 1), (0, 0)]), requires_grad=True)
    y = torch.nn.functional.embedding_bag(
        torch.tensor(ids % 21), tensor, mode=reduce, padding_idx=20
    )
    y.backward(torch.tensor(cotangent))
    expected = y.detach().numpy(), tensor.grad[:20].numpy()
    helpers.assert_near(with_gradient(reduce, table, ids, cotangent), expected)


def test_the_gradient_of_weights_is_pytorchs(rng):
    torch = pytest.importorskip("torch")
    table, weights, cotangent = (np.float32(rng.normal(size=s)) for s in [(9, 4), (3, 37), (3, 4)])
    ids, weights[0, :5] = rng.integers(-1, 9, (3, 37)), 0
    tensor, padded = torch.tensor(weights, requires_grad=True), np.pad(table, [(0, 1), (0, 0)])
    bags = torch.nn.functional.embedding_bag
    y = bags(torch.tensor(ids % 10), torch.tensor(padded), mode="sum", per_sample_weights=tensor)
    y.backward(torch.tensor(cotangent))
    pull = jax.vjp(lambda w: xops.embedding_bag(table, ids, weights=w), weights)[1]
    helpers.assert_near(pull(cotangent)[0], tensor.grad.numpy())


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_padding_reads_nothing_whatever_its_weight(reduce):
    table, ids = np.float32([[np.nan], [2], [np.inf]]), [[1, -1, 3], [-1, -1, -1]]
    weights = np.float32([[1, np.nan, np.inf]] * 2)
    y, pull = jax.vjp(
        lambda t, w: xops.embedding_bag(t, ids, weights=w, reduce=reduce), table, weights
    )
    np.testing.assert_array_equal(y, [[2], [0]])
    d_table, d_weights = pull(jnp.ones((2, 1)))
    np.testing.assert_array_equal(d_table, [[0], [1], [0]])
    np.testing.assert_array_equal(d_weights, [[2 * (reduce == "sum"), 0, 0], [0, 0, 0]])


def test_a_maximum_of_minus_infinity_and_of_nan():
    table = np.float32([[-np.inf, 1], [-np.inf, np.nan]])
    y = xops.embedding_bag(table, [[-1, 0, -1], [-1, 0, 1]], reduce="max")
    np.testing.assert_array_equal(y, [[-np.inf, 1], [-np.inf, np.nan]])


def test_a_mean_is_rounded_once_and_does_not_overflow():
    table = np.float32([[10, 3e38], [40, 3e38]])
    y = xops.embedding_bag(table, [0, 1, 1], reduce="mean")
    assert y[0] == 30 and y[1] == pytest.approx(3e38)
    assert xops.embedding_bag(table, [0, 1], weights=[1e30, 1e30], reduce="mean")[
        0
    ] == pytest.approx(25)


def test_a_long_id_is_left_out_and_not_wrapped():
    assert xops.embedding_bag(jnp.ones((2, 1)), np.array([2**32, 1])) == 1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.slow
def test_long_sums_do_not_drift(dtype):
    table, ids = jnp.full((2, 8), 0.1, dtype), np.zeros(2**18, np.int32)
    exact, tolerance = 2**18 * float(table[0, 0]), 1e-3
    np.testing.assert_allclose(np.float32(xops.embedding_bag(table, ids)), exact, rtol=tolerance)
    cotangent = jnp.full((2**16, 8), 0.1, dtype)
    gradient = with_gradient("sum", table, ids.reshape(-1, 4), cotangent)[1]
    np.testing.assert_allclose(np.float32(gradient[0]), exact, rtol=tolerance)


@each_reduction
def test_no_array_holds_all_the_rows(reduce):
    shapes = [((1000, 256), "f4"), ((2048, 50), "i4"), ((2048, 256), "f4")]
    specs = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    compiled = jax.jit(partial(with_gradient, reduce)).lower(*specs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 50 * 256 * 4 / 5


@each_reduction
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("ids_spec", [jax.P(), jax.P("data"), jax.P("rows")], ids=str)
@pytest.mark.slow
def test_a_table_that_is_split_by_rows_stays_where_it_is(reduce, kind, ids_spec, rng):
    table, cotangent = np.float32(rng.normal(size=(998, 6))), np.float32(rng.normal(size=(4, 6)))
    ids = rng.integers(-1, 998, (4, 19), np.int32)
    expected = (
        embedding_bag(table, ids, reduce=reduce),
        with_gradient(reduce, table, ids, cotangent)[1],
    )
    with jax.set_mesh(mesh := helpers.mesh(kind, data=2, rows=2)):
        shardings = [NamedSharding(mesh, spec) for spec in (jax.P("rows"), ids_spec, ids_spec)]
        split = jax.device_put([table, ids, cotangent], shardings)
        compiled = jax.jit(partial(with_gradient, reduce)).lower(*split).compile()
        helpers.assert_near(compiled(*split), expected)
    moved = [line for line in helpers.collectives(compiled) if "[998," in line]
    assert not [line for line in moved if "all-gather" in line]
    assert kind == AxisType.Auto or not moved  # Only a type says where a gradient is to lie.
