"""Products with float results, against exact integers and float64."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import quant
from quant._compiler import thresholds
from tests import helpers

DTYPES = ["int4", "int8", "uint8", "int16"]


def codes(rng, shape, dtype, own, block=None):
    """A `QArray` over the whole range of codes, and its real values in float64."""
    info = jnp.iinfo(dtype)
    draw = partial(rng.integers, info.min, info.max + 1)
    values, zero_point, scale = draw(shape), draw(own), rng.uniform(0.5, 2, own).astype("f4")
    q = quant.QArray(values.astype(dtype), quant.QParams(scale, zero_point, dtype, block=block))
    for axis, length in enumerate(block or ()):
        if length > 1:
            scale, zero_point = (
                x.take(np.arange(shape[axis]) // length, axis) for x in (scale, zero_point)
            )
    return q, (values - zero_point) * scale.astype(np.float64)


def assert_product(subscripts, pairs, platform="cpu"):
    """Each pair holds two operands, each with its real values."""
    operands = [(a, b) for (a, _), (b, _) in pairs]
    results = helpers.run_lowering(
        lambda xs: [quant.einsum(subscripts, *x) for x in xs], platform, operands
    )
    expected = [np.einsum(subscripts, a, b).astype(np.float32) for (_, a), (_, b) in pairs]
    helpers.assert_near(results, expected)


def floats(rng, *shape):
    x = rng.normal(size=shape).astype(np.float32)
    return x, x.astype(np.float64)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_every_mix_of_dtypes_with_batch_axes_and_zero_points(rng, platform):
    left = [floats(rng, 2, 3, 7), *(codes(rng, (2, 3, 7), t, (2, 3, 1)) for t in DTYPES)]
    right = [floats(rng, 7, 2, 4), *(codes(rng, (7, 2, 4), t, (1, 2, 4)) for t in DTYPES)]
    assert_product("bmk,kbn->nbm", list(product(left, right)), platform)


def test_blocks_of_different_lengths_on_several_summed_axes(rng):
    left = [floats(rng, 3, 2, 14), codes(rng, (3, 2, 14), "int8", (3, 1, 3), (1, 1, 6))]
    right = [codes(rng, (2, 14, 5), t, (2, 4, 5), (1, 4, 1)) for t in ("int4", "int16")]
    assert_product("mhk,hkn->mn", list(product(left, right)))


def test_many_blocks_take_turns(rng, monkeypatch):
    monkeypatch.setattr(thresholds, "GROUP_BYTES", 0)
    left, right = codes(rng, (3, 11), "int8", (3, 1)), codes(rng, (11, 5), "int4", (3, 5), (4, 1))
    assert_product("mk,kn->mn", [(left, right)])


def test_integers_are_summed_exactly_where_floats_would_cancel():
    unit = quant.QParams(1.0, -1, "int16")
    a = quant.QArray([32766, 0, -32768] * 1000, unit)
    b = quant.QArray([32767, 0, 32767] * 1000, unit)
    assert quant.einsum("k,k", a, b) == 1000


def test_a_sum_too_long_for_int32_does_not_wrap():
    q = quant.QArray(np.full((2, 40_001), 127, np.int8), quant.QParams(1.0, -128))
    helpers.assert_near(quant.einsum("ij,ij", q, q), np.float32(255**2 * 80_002))


def test_scales_at_the_ends_of_the_range_and_bad_ones():
    @jax.jit
    def square(first, second):
        return quant.einsum(
            "k,k", *(quant.QArray([100] * 9, quant.QParams(s, 0)) for s in (first, second))
        )

    helpers.assert_near(
        [square(1e-20, 1e-20), square(1e36, 1e-36)], [np.float32(9e-36), np.float32(9e4)]
    )
    assert np.isnan(square(-1.0, 1.0))


@pytest.mark.parametrize("subscripts", ["mk,kn->mn", "mk,nk->mn"])
@pytest.mark.parametrize(
    ("dtype", "length"), [("int8", None), ("int4", 32), ("int4", None), ("int16", 24)]
)
@pytest.mark.slow
def test_large_weights_are_never_held_whole_in_float(rng, subscripts, dtype, length):
    summed = subscripts[3:5].index("k")
    shape, own, block = [1030, 1030], [1030, 1030], [1, 1]
    shape[summed], own[summed], block[summed] = 256, -(-256 // (length or 256)), length or 1
    weights = codes(rng, shape, dtype, own, block)
    inputs = [floats(rng, rows, 256) for rows in (1, 5)]
    row = codes(rng, (1, 256), "uint8", (1, 1))
    assert_product(subscripts, [(x, weights) for x in [*inputs, row]])
    if length != 24:  # A short last block costs a padded copy of the codes.
        for x, _ in inputs:
            compiled = jax.jit(partial(quant.einsum, subscripts)).lower(x, weights[0]).compile()
            assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * 4 * weights[0].size


@pytest.mark.parametrize(
    ("subscripts", "x", "shape"),
    [
        ("mk,kn->mn", (1, 257), (257, 1030)),
        ("mk,nk->mn", (2, 257), (1030, 257)),
        ("bmk,bkn->bmn", (3, 1, 256), (3, 256, 500)),
        ("bmk,bnk->bmn", (3, 2, 256), (3, 500, 256)),
    ],
)
def test_a_row_or_two_hold_no_weight_whole_in_float_at_any_shape(rng, subscripts, x, shape):
    ones = [1] * len(shape)
    x, weights = floats(rng, *x), codes(rng, shape, "int8", ones, ones)
    assert_product(subscripts, [(x, weights)])
    compiled = jax.jit(partial(quant.einsum, subscripts)).lower(x[0], weights[0]).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.6 * 4 * weights[0].size


@pytest.mark.parametrize(
    ("subscripts", "x", "shape", "own", "block"),
    [
        ("mk,kn->mn", (5, 512), (512, 70), (16, 70), (32, 1)),
        ("mk,kn->mn", (5, 510), (510, 70), (1, 70), (1, 1)),
        ("hmk,khn->mn", (3, 5, 256), (256, 3, 40), (1, 1, 40), (1, 1, 1)),
        ("mhk,hnk->mn", (5, 64, 32), (64, 10, 32), (1, 10, 1), (1, 1, 1)),
        ("bmk,bkhn->bmhn", (2, 3, 64), (2, 64, 3, 150), (2, 2, 3, 150), (1, 32, 1, 1)),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.slow
def test_a_weight_in_bands_of_terms_or_of_columns(rng, dtype, subscripts, x, shape, own, block):
    assert_product(subscripts, [(floats(rng, *x), codes(rng, shape, dtype, own, block))])


def test_two_qarrays_meet_in_no_float_product_and_a_float_operand_keeps_its_dtype(rng):
    (a, _), (b, _) = codes(rng, (4, 8), "int8", (4, 1)), codes(rng, (8, 3), "int4", (2, 3), (4, 1))
    f = partial(quant.einsum, "mk,kn->mn")
    dots = [line for line in jax.jit(f).lower(a, b).as_text().splitlines() if "dot_general" in line]
    assert dots and all("xi32>" in line for line in dots)
    assert f(a, b).dtype == np.float32
    assert f(a.dequantize(jnp.bfloat16), b).dtype == jnp.bfloat16
    assert f(a, b, preferred_element_type=np.float16).dtype == np.float16


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.slow
def test_column_and_row_parallel_layers_gather_no_weight(rng, kind, block):
    def network(x, first, second):
        hidden = quant.einsum("ti,ih->th", x, first, out_sharding=P("data", "model"))
        hidden = quant.quantize(hidden, quant.QParams(0.25, 0))
        return quant.einsum("th,ho->to", hidden, second, out_sharding=P("data"))

    x = rng.normal(size=(4, 8)).astype(np.float32)
    first, second = (
        quant.quantize(rng.normal(size=s), axis=1, block=block) for s in [(8, 16), (16, 6)]
    )
    hidden = np.rint(x.astype(np.float64) @ np.asarray(first) * 4) / 4
    with jax.set_mesh(helpers.mesh(kind, data=2, model=2)):
        args = jax.device_put(x, P("data")), first.place(P(None, "model")), second.place(P("model"))
        compiled = jax.jit(network).lower(*args).compile()
        y, gradient = compiled(*args), jax.jit(jax.grad(lambda *xs: network(*xs).sum()))(*args)
    helpers.assert_near(y, np.float32(hidden @ np.asarray(second)))
    helpers.assert_near(
        gradient, np.float32(np.ones((4, 6)) @ np.asarray(second).T @ np.asarray(first).T)
    )
    assert y.sharding.spec[0] == "data"
    assert all("all-reduce" in line for line in helpers.collectives(compiled))
