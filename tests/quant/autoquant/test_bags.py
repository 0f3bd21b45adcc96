"""`xops.embedding_bag` of a quantized table, by itself and under `autoquant`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import quant
import xops
from tests import helpers
from tests.table.sampling import embedding_bag

RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(300, 64)) * RNG.uniform(0.1, 3, (300, 1)))
IDS = np.int32([[*RNG.integers(0, 300, 4), -1], [-1] * 5, [299, 300, 0, 0, -7]])
WEIGHTS = np.float32(RNG.uniform(0.5, 2, IDS.shape))
FORMATS = {
    "one scale": {},
    "by rows": {"axis": 0},
    "by columns": {"axis": 1},
    "int4 blocks": {"axis": 0, "block": 32, "dtype": jnp.int4, "scale_dtype": jnp.bfloat16},
    "blocks of rows": {"axis": 1, "block": 16},
    "nf4": {"axis": 0, "block": 64, "dtype": "nf4"},
}
each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "max"])


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_pools_its_real_rows(name):
    table = quant.quantize(TABLE, **FORMATS[name])
    for reduce, weights in ("mean", WEIGHTS), ("max", None):
        actual = xops.embedding_bag(table, IDS, weights=weights, reduce=reduce)
        helpers.assert_near(actual, embedding_bag(np.asarray(table), IDS, weights, reduce))


def test_many_bags_narrow_ids_and_the_gradient_of_weights(rng):
    table, ids = quant.quantize(TABLE, axis=0), rng.integers(0, 256, (7, 31, 40), np.uint8)
    weights = np.float32(rng.normal(size=ids.shape))
    y, pull = jax.vjp(lambda w: xops.embedding_bag(table, ids, weights=w), weights)
    helpers.assert_near(y, embedding_bag(np.asarray(table), ids, weights))
    helpers.assert_near(pull(jnp.ones_like(y))[0], np.asarray(table)[ids].sum(-1))


def test_the_gradient_passes_straight_through_to_the_rows():
    def loss(table):
        return xops.embedding_bag(quant.quantize(table, axis=0), IDS, weights=WEIGHTS).sum()

    is_row = (IDS >= 0) & (IDS < 300)
    expected = np.bincount(IDS[is_row], WEIGHTS[is_row], 300)
    np.testing.assert_allclose(jax.grad(loss)(TABLE), np.tile(expected[:, None], 64), atol=1e-6)


def test_bad_arguments_are_refused_as_for_floats():
    table = quant.quantize(TABLE)
    with pytest.raises(ValueError, match="embedding_bag: `weights` must have the shape"):
        xops.embedding_bag(table, IDS, weights=WEIGHTS[0])
    with pytest.raises(TypeError, match="embedding_bag: `ids` must hold integers"):
        xops.embedding_bag(table, WEIGHTS)


def model(params, ids, reduce="sum"):
    return jnp.tanh(xops.embedding_bag(params["table"], ids, reduce=reduce)) @ params["head"]


PARAMS = {"table": TABLE, "head": np.float32(RNG.normal(size=(64, 32)))}


@each_reduction
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.slow
def test_autoquant_finds_the_table(reduce, mapped):
    fn, scheme = partial(model, reduce=reduce), quant.Scheme(jnp.int4, block=32)
    fn = jax.vmap(fn, (None, 0)) if mapped else fn
    stored = quant.quantize_weights(fn, scheme, PARAMS, IDS)
    assert stored["table"].scale.shape == (300, 2)
    rows = embedding_bag(np.asarray(stored["table"]), IDS, reduce=reduce)
    for params in stored, PARAMS:
        actual = quant.autoquant(fn, scheme)(params, IDS)
        np.testing.assert_allclose(actual, np.tanh(rows) @ np.asarray(stored["head"]), atol=1e-4)


def test_bags_that_are_logits_and_bags_of_single_numbers():
    def classify(params, ids):
        deep, wide = (xops.embedding_bag(params[name], ids) for name in ("deep", "wide"))
        return jax.nn.softmax(deep + wide)

    params = {"deep": TABLE, "wide": np.tile(TABLE[:, :1], (9, 1))}
    report = quant.sensitivity(classify, quant.Scheme(), params, IDS)
    assert list(report) == ["['deep']"]
    assert report.floats["['wide']"].reason == "each id reads a single number of it"


@pytest.mark.slow
def test_a_stack_of_tables_under_vmap_and_scan():
    tables, scheme = TABLE.reshape(3, 100, 64), quant.Scheme()
    for over in jax.vmap, lambda f: partial(jax.lax.map, f):

        def fn(tables, ids, over=over):
            return over(partial(xops.embedding_bag, ids=ids))(tables)

        stored = quant.quantize_weights(fn, scheme, tables, IDS % 100)
        assert stored.scale.shape == (3, 100, 1)
        expected = np.stack([embedding_bag(table, IDS % 100) for table in np.asarray(stored)])
        helpers.assert_near(quant.autoquant(fn, scheme)(stored, IDS % 100), expected)


@pytest.mark.slow
def test_training_calibration_and_sensitivity_see_the_table():
    scheme = quant.Scheme(jnp.int4, block=32)
    stored = quant.quantize_weights(model, scheme, PARAMS, IDS)
    actual = jax.grad(lambda p: quant.autoquant(model, scheme)(p, IDS).sum())(PARAMS)
    expected = jax.grad(lambda p: model(p, IDS).sum())(
        {k: q.dequantize() for k, q in stored.items()}
    )
    np.testing.assert_allclose(actual["table"], expected["table"], atol=1e-4)

    ids = RNG.integers(0, 300, (256, 5), np.int32)
    calibrated = quant.quantize_weights(model, scheme, PARAMS, ids, calibration=[ids])
    exact = model(PARAMS, ids)
    errors = [
        np.linalg.norm(quant.autoquant(model, scheme)(p, ids) - exact) for p in (calibrated, stored)
    ]
    assert isinstance(calibrated["table"], quant.QArray) and errors[0] < errors[1]

    report = quant.sensitivity(model, scheme, PARAMS, ids)
    bags = [embedding_bag(np.asarray(table), ids) for table in (TABLE, stored["table"])]
    decibels = 20 * np.log10(np.linalg.norm(bags[0]) / np.linalg.norm(bags[0] - bags[1]))
    assert f"{decibels:.1f}" in next(line for line in str(report).splitlines() if "table" in line)


@pytest.mark.parametrize("under_autoquant", [False, True])
def test_neither_the_table_nor_all_the_rows_are_dequantized(under_autoquant):
    floats, ids = jax.ShapeDtypeStruct((10**6, 64), "f4"), jax.ShapeDtypeStruct((2048, 50), "i4")
    f, scheme = xops.embedding_bag, quant.Scheme(block=32)
    table = jax.eval_shape(partial(quant.quantize_weights, f, scheme), floats, ids)
    compiled = (
        jax.jit(quant.autoquant(f, scheme) if under_autoquant else f).lower(table, ids).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 50 * 64 * 4 / 3


def test_a_quantized_table_that_is_split_by_rows():
    table = quant.quantize(TABLE, axis=0)
    with jax.set_mesh(mesh := helpers.mesh(rows=2)):
        actual = xops.embedding_bag(table.place(NamedSharding(mesh, jax.P("rows"))), IDS)
    helpers.assert_near(actual, embedding_bag(np.asarray(table), IDS))
