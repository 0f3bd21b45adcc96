"""`q.at[index]`, and quantized tables on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import quant
from tests import helpers

pytestmark = pytest.mark.slow


def rounded(x, axis=-1):
    scale = abs(x).max(axis, keepdims=True) / np.float32(127)
    return (np.trunc(x / scale + np.copysign(0.5, x)) * scale).astype(np.float32) + 0


@pytest.fixture
def tokens(rng):
    """Five tokens of two heads, whose sizes differ a millionfold."""
    return (rng.normal(size=(5, 2, 8)) * np.geomspace(1e-3, 1e3, 5)[:, None, None]).astype("f4")


def empty_cache():
    return quant.quantize(jnp.zeros((5, 2, 8)), axis=(0, 1), symmetric=True)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_cache_written_in_a_scan_gives_each_token_its_own_scale(tokens, quantized):
    def write(cache, pair):
        t, token = pair
        token = quant.quantize(token, axis=0, symmetric=True) if quantized else token
        return cache.at[t].set(token), None

    cache, _ = jax.lax.scan(write, empty_cache(), (jnp.arange(5), tokens))
    helpers.assert_same(cache.dequantize(), rounded(tokens))
    assert len(jax.tree.leaves(cache)) == 3


@pytest.mark.parametrize(
    "key", [np.s_[1:3], np.s_[[4, 0]], np.s_[:, 1], np.s_[2, 1, :], np.s_[[1, 2], [0, 1]]], ids=str
)
def test_a_region_with_parameters_of_its_own_gets_new_ones(tokens, key):
    expected = np.zeros_like(tokens)
    expected[key] = rounded(tokens[key])
    helpers.assert_same(empty_cache().at[key].set(tokens[key]).dequantize(), expected)


def test_a_value_that_fits_the_parameters_that_it_shares_is_quantized_to_them():
    q = quant.QArray([[1, 2], [3, 4]], quant.QParams([[0.5], [2.0]], 0))
    for value in [[63.1, 5.2], quant.QArray([79, 7], quant.QParams(0.8, 0))]:
        updated = q.at[:, 0].set(value)
        assert updated.params == q.params
        assert updated.values.tolist() == [[126, 2], [3, 4]]


def test_codes_of_another_kind_are_quantized_again(tokens):
    token = quant.quantize(tokens[3], axis=1, dtype=jnp.uint8)
    written = empty_cache().at[3].set(token)
    helpers.assert_same(written[3].dequantize(), rounded(np.asarray(token)))


def test_a_cache_in_blocks_keeps_them(tokens):
    options = {"axis": (0, 1), "block": 3, "dtype": jnp.int4}
    cache = quant.quantize(np.zeros_like(tokens), **options).at[2].set(tokens[2])
    expected = quant.quantize(tokens * (np.arange(5) == 2)[:, None, None], **options)
    assert cache.params == expected.params
    np.testing.assert_array_equal(cache.dequantize(), expected.dequantize())


def test_the_gradient_reaches_what_was_written_last(tokens):
    def total(first, second):
        cache = empty_cache().attach().at[:2].set(first).at[1].set(second)
        return (cache.dequantize() * np.float32([1, 2, 3, 4, 5])[:, None, None]).sum()

    first, second = jax.grad(total, (0, 1))(tokens[:2], tokens[2])
    assert (first[0] == 1).all() and (first[1] == 0).all() and (second == 2).all()


def test_a_stored_cache_refuses_to_drop_a_gradient(tokens):
    cache = empty_cache()

    def total(tokens, prepare):
        def write(cache, t):
            return cache.at[t].set(prepare(jnp.asarray(tokens)[t])), None

        return jax.lax.scan(write, cache, jnp.arange(5))[0].dequantize().sum()

    for prepare in [jnp.asarray, quant.quantize]:
        with pytest.raises(TypeError, match=r"q\.attach\(\)"):
            jax.grad(jax.jit(total, static_argnums=1))(tokens, prepare)
    assert not jax.grad(total)(tokens, jax.lax.stop_gradient).any()


@pytest.mark.parametrize("key", [np.s_[3, 1], np.s_[1:2]], ids=str)
def test_a_write_past_a_batch_of_one_changes_no_scale(key):
    cache = quant.QArray([[[1, 2], [3, 4]]], quant.QParams([[[0.5], [2.0]]], 0))
    assert cache.at[key].set(100.0).dequantize().tolist() == [[[0.5, 1.0], [6.0, 8.0]]]


def test_a_slice_of_whole_blocks_has_parameters_of_its_own():
    q = quant.QArray([1, 2, 3, 4, 5], quant.QParams([0.5, 1.0, 2.0], 0, narrow=True, block=2))
    assert q[2:].params.block == (2,) and q[2:].dequantize().tolist() == [3, 4, 10]
    assert q.at[2:].set([508.0, 4.0, 1016.0]).dequantize().tolist() == [0.5, 1, 508, 4, 1016]
    assert q.at[1:3].set(508.0).dequantize().tolist() == [0, 508, 508, 4, 10]


@pytest.mark.parametrize("length", [3, 8])
def test_a_mesh_may_cut_through_the_blocks_of_what_is_quantized(tokens, length):
    padded = np.pad(tokens, [(0, 0), (0, 0), (0, -8 % length)]).reshape(5, 2, -1, length)
    expected = rounded(padded).reshape(5, 2, -1)[..., :8]
    with jax.set_mesh(helpers.mesh(model=2)):
        split = jax.device_put(tokens, P(None, None, "model"))
        q = quant.quantize(split, axis=(0, 1), block=length, symmetric=True)
        helpers.assert_same(q.dequantize(), expected)
        helpers.assert_same(jax.jit(lambda q: q[..., 2:].dequantize())(q), expected[..., 2:])
    assert q.values.sharding.spec[2] == "model"


def test_a_split_cache_takes_a_position_for_each_example(tokens):
    rows, places = np.arange(2, dtype=np.int32), np.int32([3, 1])
    expected = np.zeros_like(tokens)
    expected[places, rows] = rounded(tokens[0])
    with jax.set_mesh(helpers.mesh(data=2)):
        cache = empty_cache().place(P(None, "data"))
        places, token = jax.device_put((places, tokens[0]), P("data"))
        written = jax.jit(lambda q, t, x: q.at[t, rows].set(x))(cache, places, token)
        helpers.assert_same(written.dequantize(), expected)
    assert jax.tree.map(jax.typeof, written).scale == jax.tree.map(jax.typeof, cache).scale


def test_a_dynamic_slice_keeps_its_axis():
    q = quant.QArray([[1, 2, 3], [4, 5, 6]], quant.QParams([[1.0], [10.0]], 0))
    window = jax.jit(lambda start: q[:, jax.ds(start, 2)])(1)
    assert window.dequantize().tolist() == [[2, 3], [50, 60]]


def test_bad_updates_are_named():
    cache = empty_cache()
    with pytest.raises(ValueError, match="set: `value` must broadcast"):
        cache.at[0].set(np.ones(3))
    with pytest.raises(TypeError, match=r"q\.at\[index\]\.set"):
        cache[0] = 1.0
    with pytest.raises(AttributeError, match="only `get` and `set`"):
        cache.at[0].add(1.0)


@pytest.mark.parametrize("spec", [P(), P("model"), P(None, "model")], ids=str)
@pytest.mark.parametrize("options", [{"axis": 0}, {"axis": 1}, {"axis": 0, "block": 2}], ids=str)
def test_a_placed_table_takes_split_ids(rng, spec, options):
    table = quant.quantize(rng.normal(size=(6, 8)), **options)
    ids, mesh = np.array([[5, 0], [2, 2]], np.int32), helpers.mesh(data=2, model=2)
    expected = np.asarray(table)[ids]
    with jax.set_mesh(mesh):
        table, ids = table.place(spec), jax.device_put(ids, P("data"))
        assert table.values.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
        rows = jax.jit(lambda table, ids: table[ids].dequantize())(table, ids)
        asked = table.at[ids].get(out_sharding=P(None, "data"))
    helpers.assert_same([rows, asked.dequantize()], [expected] * 2)
    assert rows.sharding.spec[0] == "data"
    assert asked.values.sharding.spec[:2] == (None, "data")


@pytest.mark.parametrize("runtime", ["litert_reference", "litert_xnnpack", "onnxruntime"])
def test_masked_entries_of_a_softmax_take_no_part(runtime):
    params = quant.QParams(0.05, 3, runtime=runtime)
    x = np.float32([[0.5, 0.1, -np.inf, 6.0], [1.0, 2.0, 3.0, 4.0]])
    where = np.array([[True, True, False, False], [False] * 4])

    def shares(x):
        return quant.softmax(quant.quantize(x, params), where=where).dequantize()

    kept = quant.softmax(quant.quantize(x[0, :2], params)).dequantize()
    helpers.assert_same(shares(x), np.float32([[*kept, 0, 0], [0] * 4]))
    slope = np.float32(np.exp(0.4) / (1 + np.exp(0.4)) ** 2)
    gradient = jax.grad(lambda x: shares(x)[:, 0].sum())(x)
    helpers.assert_near(gradient, np.float32([[slope, -slope, 0, 0], [0] * 4]))
    with pytest.raises(TypeError, match="must be booleans"):
        quant.softmax(quant.quantize(x, params), where=np.zeros(4))
