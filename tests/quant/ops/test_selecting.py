"""`q.at[index]`, and quantized tables on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import quant
from tests import helpers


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


def test_a_region_that_shares_its_parameters_is_quantized_to_them():
    q = quant.QArray([[1, 2], [3, 4]], quant.QParams([[0.5], [2.0]], 0))
    for value in [[100.0, 5.2], quant.QArray([125, 7], quant.QParams(0.8, 0))]:
        updated = q.at[:, 0].set(value)
        assert updated.params == q.params
        assert updated.values.tolist() == [[127, 2], [3, 4]]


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


def test_bad_updates_are_named():
    cache = empty_cache()
    with pytest.raises(ValueError, match="set: `value` must broadcast"):
        cache.at[0].set(np.ones(3))
    with pytest.raises(TypeError, match=r"q\.at\[index\]\.set"):
        cache[0] = 1.0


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
