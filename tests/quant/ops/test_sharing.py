"""Results, joins and writes merge or borrow no scales, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
from quant import QArray, QParams
from tests import helpers

pytestmark = pytest.mark.slow

SIZES = np.array([100, 1, 1e-2, 1e-5])


def real(q):
    """The real values, from the codes and the parameters."""
    scale, zero_point = np.float64(q.scale), np.float64(q.zero_point)
    for axis, run in enumerate(q.params.block or ()):
        if run > 1:
            runs = np.arange(q.shape[axis]) // run
            scale, zero_point = scale.take(runs, axis), zero_point.take(runs, axis)
    return (np.asarray(q.values).astype(np.float64) - zero_point) * scale


def assert_keeps(q, expected, shared, steps=0.51):
    """Each group is as near as 8-bit codes of its own can be."""
    step = abs(expected).max(shared, keepdims=True) / 127
    assert q.shape == expected.shape
    assert (abs(real(q) - expected) <= steps * step).all()


def assert_loses_nothing(q, expected):
    np.testing.assert_allclose(real(q), expected, rtol=3e-7, atol=0)


@pytest.fixture
def x(rng):
    """A square matrix, so that shapes cannot tell its rows from its columns."""
    return np.float32(rng.normal(size=(4, 4)) * SIZES[:, None])


def in_blocks(rng, **options):
    x = rng.normal(size=(14, 3)) * np.repeat(SIZES, 4)[:14, None]
    return quant.quantize(x, axis=1, block=4, dtype=jnp.int4, **options)


FACTORS = [lambda q: -q, lambda q: q * 2.0, lambda q: -3 * q, lambda q: q / -0.7, lambda q: q * 0]


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 0, "dtype": jnp.uint8}, {"axis": 0, "block": 3, "dtype": jnp.int4}]
    + [{"axis": 0, "symmetric": True, "dtype": dtype} for dtype in (jnp.uint8, jnp.int16)],
    ids=str,
)
def test_a_sign_or_a_scalar_factor_loses_nothing(x, options):
    q = quant.quantize(x, **options)
    for f in FACTORS:
        assert_loses_nothing(f(q), f(real(q)))
        assert jax.tree.structure(f(q)) == jax.tree.structure(q)


def test_a_traced_factor_loses_nothing_and_has_its_gradient(x):
    q = quant.quantize(x, axis=0)
    assert_loses_nothing(jax.jit(lambda c: q * c)(np.float32(-0.25)), real(q) / -4)
    assert_loses_nothing(q / -SIZES[:, None], real(q) / -SIZES[:, None])
    dx, dc = jax.grad(lambda x, c: jnp.sum(quant.quantize(x, axis=0) * c), (0, 1))(x, 0.0)
    assert not dx.any() and np.isclose(dc, real(q).sum())


def test_a_factor_may_take_a_scale_out_of_range():
    q = QArray([-128, 0, 64], QParams(2.0**-120, 0))
    assert (q * 2.0**-10).dequantize().tolist() == [-(2.0**-123), 0, 2.0**-124]
    assert (q / 0).dequantize().tolist() == [np.finfo("f4").min, 0, np.finfo("f4").max]
    assert np.isnan((q * np.nan).dequantize()).all()


BY_ROW = {
    "add": (lambda q: q + quant.quantize(np.zeros(4)), lambda x: x),
    "relu": (lambda q: quant.sub(q, q * 3, activation="relu"), lambda x: np.maximum(-2 * x, 0)),
    "mul": (lambda q: q * q, np.square),
    "pow": (lambda q: q**3, lambda x: x**3),
    "abs": (abs, abs),
    "floats": (lambda q: np.arange(4) * q, lambda x: np.arange(4) * x),
    "float matmul": (lambda q: q @ np.tri(4), lambda x: x @ np.tri(4)),
    "matmul": (lambda q: q @ quant.quantize(np.tri(4)), lambda x: x @ np.tri(4)),
    "requantize": (lambda q: quant.requantize(q, None), lambda x: x),
    "mean": (lambda q: quant.mean(q, 1, keepdims=True), lambda x: x.mean(1, keepdims=True)),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_a_result_keeps_the_rows(x, name):
    (f, reference), q = BY_ROW[name], quant.quantize(x, axis=0)
    result = jax.jit(f)(q)
    assert_keeps(result, reference(real(q)), 1)
    assert result.scale.shape == (4, 1) and len(jax.tree.leaves(result)) == 3


@pytest.mark.parametrize(
    ("f", "scales"),
    [
        (lambda x: x.T, (1, 4)),
        (lambda x: x.sum(1), (4,)),
        (lambda x: x[::-1, 1:] - x.max(1, keepdims=True)[::-1], (4, 1)),
        (lambda x: x.reshape(4, 2, 2).swapaxes(0, 2), (1, 1, 4)),
        (lambda x: x.reshape(2, 8), (2, 8)),
        (lambda x: x[np.array([3, 0])], (2, 4)),
        (lambda x: x + x.T, (4, 4)),
        (lambda x: np.asarray(x).T, (4, 4)),
    ],
)
def test_apply_follows_the_rows_wherever_they_go(x, f, scales):
    q = quant.quantize(x, axis=0)
    result = quant.apply(f, q)
    assert result.scale.shape == scales
    assert_keeps(result, f(real(q)), tuple(i for i, n in enumerate(scales) if n == 1))


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_result_keeps_the_blocks(rng, symmetric):
    q = in_blocks(rng, symmetric=symmetric)
    for result in q + jnp.zeros(q.shape), (q + q) / 2, quant.apply(jax.nn.identity, q.T).T:
        assert jax.tree.structure(result) == jax.tree.structure(q)
        np.testing.assert_allclose(real(result), real(q), rtol=1e-6)
    np.testing.assert_allclose(real(quant.apply(jnp.flip, q)), np.flip(real(q)), rtol=1e-6)


def test_a_product_keeps_the_columns_and_feeds_the_next_op(rng, x):
    a, w = quant.quantize(rng.normal(size=(3, 4))), quant.quantize(x.T, axis=1, symmetric=True)
    y = quant.matmul(a, w, SIZES)
    assert_keeps(y, real(a) @ real(w) + SIZES, 0)
    assert_keeps(y @ a.T, real(y) @ real(a).T, None)
    assert_keeps(quant.mean(y, 1), real(y).mean(1), None)
    powers = np.exp(real(y / 100))
    shares = powers / powers.sum(1, keepdims=True)
    assert abs(real(quant.softmax(y / 100)) - shares).max() <= 0.51 / 256


def test_a_bias_is_not_held_to_the_scale_of_a_quiet_row(x):
    a, w = quant.quantize(x, axis=0), quant.quantize(np.eye(4) / 100)
    assert_keeps(quant.matmul(a, w, np.full(4, 50.0)), real(a) / 100 + 50, 1)
    codes = np.int32([3000, 0, -5000, 7])
    expected = real(a) / 100 + codes * np.float64(a.scale) * np.float64(w.scale)
    assert_keeps(quant.matmul(a, w, codes), expected, 1)


def test_a_convolution_keeps_examples_and_channels(rng):
    images = quant.quantize(rng.normal(size=(4, 6, 2)) * SIZES[:, None, None], axis=0)
    kernel = quant.quantize(rng.normal(size=(2, 2, 4)) * SIZES, axis=2)
    y = quant.conv(images, kernel)
    assert_keeps(
        y, real(images)[:, :-1] @ real(kernel)[0] + real(images)[:, 1:] @ real(kernel)[1], 1
    )
    z = quant.depthwise_conv(y, quant.quantize(np.ones((2, 4, 1))))
    assert_keeps(z, real(y)[:, :-1] + real(y)[:, 1:], 1)
    assert y.scale.shape == z.scale.shape == (4, 1, 4)


def test_a_result_by_groups_has_the_float_gradient(x):
    def total(x, w):
        q = quant.quantize(x, axis=0)
        return jnp.sum(quant.matmul(q + q, quant.quantize(w, axis=1)) ** 1.0)

    dx, _ = jax.jit(jax.grad(total, (0, 1)))(x, np.float32(np.tri(4)))
    helpers.assert_near(dx, np.float32(2 * np.ones((4, 4)) @ np.tri(4).T))


def test_a_power_has_a_finite_gradient_where_the_base_rounds_to_zero():
    params = QParams(0.25, 0)
    root = jax.grad(lambda x: jnp.sum(quant.quantize(x, params) ** 0.5))
    assert root(jnp.float32([0.01, 4])).tolist() == [0, 0.25]
    assert_keeps(2 ** QArray([4, 12], params), np.float64([2, 8]), None)


@pytest.mark.parametrize("f", [jnp.sqrt, jnp.log])
def test_apply_has_a_finite_gradient_where_an_operand_rounds_to_zero(f):
    gradient = jax.grad(lambda x: jnp.sum(quant.apply(f, quant.quantize(x, QParams(0.25, 0)))))
    assert jax.jit(gradient)(jnp.float32([0.01, 4])).tolist() == [0, 0.25]


def test_the_overshoot_of_a_cubic_is_not_clipped():
    edge = quant.quantize(np.float32([[0], [0], [1], [1]]))
    expected = np.float64(xops.resize(edge.dequantize(), (16,), method="cubic"))
    assert expected.max() > 1.05
    assert_keeps(quant.resize(edge, (16,), method="cubic"), expected, None)


def test_padding_is_not_clipped():
    q = QArray([[1], [2]], QParams([[1.0], [2.0]], 0))
    padded = quant.pad(q, ((0, 0), (0, 1)), constant_values=200.0)
    assert_keeps(padded, np.float64([[1, 200], [4, 200]]), 1)
    assert padded[1].params == q[1].params
    assert quant.pad(q, ((0, 0), (0, 1)), constant_values=-1e9).values.tolist() == [
        [1, -128],
        [2, -128],
    ]


def test_nan_does_not_turn_into_zero():
    q = quant.quantize([[1.0, -1.0], [1.0, 4.0]], axis=0)
    for result in quant.apply(jnp.sqrt, q), q.at[0].set(np.nan), q.at[0, 0].set(np.nan):
        assert np.isnan(result.dequantize()).tolist() == [[True, True], [False, False]]
    assert np.isnan((quant.quantize([1.0]) + np.nan).dequantize())


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": (0, 1)}, {"axis": 2}, {"axis": (0, 1), "block": 2, "dtype": jnp.int4}],
    ids=str,
)
def test_joining_loses_nothing(rng, options):
    parts = [quant.quantize(rng.normal(size=(1, 3, 5)) * n, **options) for n in SIZES[:0:-1]]
    for axis in range(3):
        for name in "concatenate", "stack":
            joined = getattr(quant, name)(parts, axis)
            np.testing.assert_array_equal(
                real(joined), getattr(np, name)(list(map(real, parts)), axis)
            )
    assert quant.concatenate(parts).params.block == parts[0].params.block


def test_a_cache_can_grow_from_one_row(x):
    rows = [quant.quantize(row[None], axis=0) for row in x]
    cache = rows[0][:0]
    for row in rows:
        cache = jax.jit(lambda *parts: quant.concatenate(parts))(cache, row)
    np.testing.assert_array_equal(real(cache), np.concatenate(list(map(real, rows))))


def test_codes_of_several_dtypes_join_in_the_widest(x):
    parts = [quant.quantize(x, dtype=dtype) for dtype in (jnp.int4, jnp.uint8, jnp.int8, jnp.int16)]
    for count, dtype in (3, np.uint8), (4, np.int16):
        joined = quant.concatenate(parts[:count])
        assert joined.values.dtype == dtype
        np.testing.assert_array_equal(real(joined), np.concatenate(list(map(real, parts[:count]))))


def test_equal_parameters_stay_shared_unless_each_array_is_one_row():
    q = QArray([[1, 2], [3, 4]], QParams(0.5, 0))
    assert quant.concatenate([q, q[:1]]).params == q.params
    assert quant.concatenate([q[:1], q[:1]]).scale.shape == (2, 1)
    with pytest.raises(ValueError, match="stack: the arrays must have one shape"):
        quant.stack([q, q[:1]])


@pytest.mark.parametrize(
    "options", [{"axis": 0}, {"axis": (0, 1)}, {"axis": (0, 1), "block": 2}], ids=str
)
def test_the_copies_of_one_beam_have_scales_of_their_own(x, options):
    beams = quant.quantize(np.zeros((1, 2, 4)), **options)[jnp.zeros(4, int)]
    assert_keeps(beams.at[:, 1].set(x)[:, 1], np.float64(x), 1)
    assert_keeps(beams.at[0, 1].set(x[0]).at[3, 1].set(x[3])[3, 1], np.float64(x[3]), None)


@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 1}, {"axis": 1, "symmetric": True}, {"axis": (1, 2), "block": 24}],
    ids=str,
)
def test_writes_under_shared_scales_come_back_and_pile_up_no_error(rng, options):
    tokens = rng.uniform(-1, 1, (1, 2, 3)) * np.geomspace(0.2, 5, 64)[:, None, None]
    tokens = np.float32(tokens * ([[1], [1e-3]] if options else 1))
    empty = quant.quantize(np.zeros_like(tokens), **options)

    def write(cache, t):
        cache = cache.at[t].set(jnp.asarray(tokens)[t])
        return cache, cache.dequantize()[t]

    cache, echoes = jax.lax.scan(write, empty, jnp.arange(64))
    assert (
        abs(echoes[0] - tokens[0])
        <= abs(tokens[0]).max(-1 if options else None, keepdims=True) / 250
    ).all()
    quant.assert_close(cache, tokens, steps=1)
    assert_keeps(cache, np.float64(tokens), (0, 2) if options else None, steps=2)


def test_a_write_changes_no_other_group_and_keeps_parameters_that_hold_it():
    params = QParams([0.5, 0.25], 3)
    cache = QArray(np.full((3, 2), 3, np.int8), params).at[0].set(QArray([7, 9], params))
    assert cache.params == QArray(cache.values, params).params
    written = cache.at[1, 0].set(-1000.0)
    assert real(written)[:, 1].tolist() == [1.5, 0, 0] and abs(real(written)[1, 0] + 1000) < 2


def test_a_write_that_widens_a_scale_passes_its_gradient():
    cache = quant.quantize(np.zeros((2, 2))).attach()
    gradient = jax.grad(lambda x: jnp.sum(cache.at[0].set(x).at[1].set(9 * x)))
    assert gradient(jnp.float32([-1, 1])).tolist() == [10, 10]


def test_the_gradient_of_a_lookup_goes_to_its_rows(rng, x):
    ids, weights = np.array([[3, -1, 0]]), np.float32(rng.normal(size=(3, 1, 3)))
    gradient = jax.grad(lambda x: jnp.vdot(quant.quantize(x, axis=0)[1:, ids], weights))(x)
    expected = np.zeros((4, 4))
    np.add.at(expected, np.s_[1:, ids], weights)
    helpers.assert_near(gradient, np.float32(expected))


def test_the_float_dtype_comes_from_what_is_quantized_and_survives(x):
    def results(q):
        rows, other = quant.quantize(q, axis=0), quant.quantize(x)
        return [
            *[
                q.T,
                q[0],
                q.reshape(-1),
                q.at[0].set(x[0]),
                rows.at[0].set(x[0]),
                quant.stack([q, other]),
            ],
            *[
                -q,
                q + other,
                q @ other,
                rows @ other,
                q**2,
                rows + 1,
                quant.pad(q, 1),
                quant.mean(q),
            ],
            *[quant.apply(jnp.exp, q, out=q.params), quant.matmul(q, other, out=q.params)],
        ]

    q = quant.quantize(jnp.asarray(x, jnp.bfloat16))
    assert {y.real_dtype for y in jax.eval_shape(results, q)} == {np.dtype(jnp.bfloat16)}
    assert q.dequantize().dtype == quant.quantize([1, 2]).real_dtype == np.float32
    model = quant.autoquant(lambda w, x: x @ w)
    for w in q, QArray(q.values, q.params, jnp.bfloat16):
        assert jax.eval_shape(model, w, jnp.ones(4, jnp.bfloat16)).dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="QArray: `dtype` must be a float, got int8"):
        QArray(q.values, q.params, jnp.int8)


def test_a_carry_keeps_its_float_dtype_whatever_is_added_or_written(x):
    def step(carry, row):
        return (carry + quant.quantize(row)).detach().at[0].set(row), None

    jax.eval_shape(lambda q: jax.lax.scan(step, q, jnp.asarray(x, jnp.bfloat16)), quant.quantize(x))


BY_EXAMPLE = {
    "arithmetic": lambda q: abs(-q * 0.5 + q) ** 2 / 3,
    "apply": lambda q: quant.apply(lambda x: jnp.tanh(x).swapaxes(1, 2), q),
    "products": lambda q: quant.mean(quant.conv(q, ONES) @ ONES[0], 1),
    "joins": lambda q: quant.stack([quant.concatenate([q, -q], 1)] * 2, 1),
    "writes": lambda q: quant.pad(
        q.at[:, 0].set(300.0), [(0, 0), (1, 0), (0, 0)], constant_values=-500.0
    ),
}
ONES = QArray(np.ones((2, 4, 4), np.int8), QParams([1, 2, 3, 4], 0))


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_examples_stay_apart_under_vmap_on_a_mesh_and_in_an_export(rng, name):
    @jax.jit
    def f(x):
        return BY_EXAMPLE[name](quant.quantize(x, axis=0)).dequantize()

    x = np.float32(rng.normal(size=(4, 3, 4)) * SIZES[:, None, None])
    expected = f(x)
    helpers.assert_near(jax.vmap(f)(x.reshape(2, 2, 3, 4)).reshape(expected.shape), expected)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3, 4"), np.float32)
    helpers.assert_near(jax.export.export(f)(batch).call(x), expected)
    with jax.set_mesh(helpers.mesh(data=2)):
        split = jax.device_put(x, jax.P("data"))
        compiled = f.lower(split).compile()
        helpers.assert_near(compiled(split), expected)
    assert helpers.collectives(compiled) == []


def test_int4_beside_wider_codes_does_not_narrow_them(rng):
    zeros = quant.quantize(np.zeros((4, 16)), axis=0, dtype=jnp.int4)
    q = quant.quantize(rng.normal(size=(4, 16)), axis=0)
    for total in zeros + q, q + zeros:
        assert total.values.dtype == np.int8
        np.testing.assert_allclose(total, q, atol=1e-5)
