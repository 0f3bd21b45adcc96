"""`QArray` as an array."""

import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
from quant import QArray, QParams
from tests import helpers
from tests.helpers import assert_same
from tests.table.quant_tensors import real

SHAPE = (4, 4, 4)  # Equal sizes, so that a parameter on the wrong axis still broadcasts.


def example(*channel_axes, shape=SHAPE):
    """A `QArray` and its real values."""
    rng = np.random.default_rng(0)
    own = [n if i in channel_axes else 1 for i, n in enumerate(shape)]
    values = rng.integers(-128, 128, shape, np.int8)
    scale, zero_point = rng.uniform(0.1, 1, own), rng.integers(-128, 128, own)
    return QArray(values, QParams(scale, zero_point)), real(values, scale, zero_point)


def assert_holds(q, expected):
    assert type(q) is QArray
    assert np.ndim(q.scale) in (0, q.ndim)
    assert_same(real(*map(np.asarray, (q.values, q.scale, q.zero_point))), expected)


s_ = np.s_
MASK = np.array([True, False, True, True])
KEYS = [
    *[1, s_[:, -1], s_[..., 2], s_[1:3, ::-1], s_[None, 1, ..., None, 1:], s_[1, 2, 3], s_[:, 2:2]],
    *[[3, 0, 0], s_[:, [[1], [2]], [0, 3]], s_[[1, 2], :, [0, 3]], s_[0, :, [3, 1]]],
    *[s_[:, [1, 2], ..., [0, 3]], s_[:, MASK], s_[..., np.outer(MASK, MASK)], s_[True, :, 1]],
]


@pytest.mark.parametrize("axes", [(), (1,), (0, 2)], ids=str)
def test_indexing_and_transposing_keep_the_parameters_aligned(axes):
    q, x = example(*axes)
    orders = list(itertools.permutations(range(3)))

    def views(a):
        return [a[key] for key in KEYS] + [a.T, *map(a.transpose, orders), a.transpose(1, 2, 0), *a]

    for got, want in zip(jax.jit(views)(q), views(x), strict=True):
        assert_holds(got, want)


def test_indexing_by_a_traced_index_keeps_parameters_small():
    q, x = example(2)
    rows, channel = jax.jit(lambda i: (q[i, jnp.array([0, 1])], q[..., i]))(2)
    assert_holds(rows, x[2, :2])
    assert_holds(channel, x[..., 2])
    assert (rows.scale.shape, channel.scale.shape) == ((1, 4), ())


@pytest.mark.parametrize(
    "axes, shape, expected",
    [
        ((), (-1,), ()),
        ((2,), (-1, 4), (1, 4)),
        ((2,), (2, 8, 1, 2, 2, 1), (1, 1, 1, 2, 2, 1)),
        ((0,), (4, 16), (4, 1)),
        ((1,), (2, 2, 4, 2, 2), (1, 1, 4, 1, 1)),
        ((0, 1), (2, 8, 4), (2, 8, 1)),
        ((2,), (4, 16), (1, 16)),
        ((1,), (8, 8), (8, 8)),
        ((0,), (-1,), (64,)),
        ((0,), (16, 4), (16, 1)),
    ],
)
def test_reshape_keeps_channels(axes, shape, expected):
    q, x = example(*axes)
    assert_holds(q.reshape(*shape), x.reshape(shape))
    assert q.reshape(shape).scale.shape == expected


def test_rearranging_carries_the_gradient(rng):
    def view(a):
        return a.transpose(2, 0, 1).reshape(4, -1)[[1, 1, 3], 2:]

    x, weights = example()[1], rng.normal(size=(3, 14)).astype(np.float32)
    gradient = jax.jit(jax.grad(lambda x: jnp.vdot(view(quant.quantize(x, axis=2)), weights)))(x)
    assert_same(gradient, jax.grad(lambda x: jnp.vdot(view(x), weights))(x))


@pytest.mark.parametrize("axis", [0, -1])
def test_vmap_keeps_each_examples_parameters(axis):
    _, x = example()
    q = jax.vmap(quant.quantize, axis, axis)(x)
    assert_holds(q, np.asarray(quant.quantize(x, axis=axis)))


@pytest.mark.parametrize("axes", [(), (0,), (2,)], ids=str)
def test_batched_splits_under_vmap_scan_and_vectorized_map(axes):
    q, x = example(*axes)
    assert_same(jax.vmap(quant.dequantize, 1, 1)(q.batched(1)), x)
    assert_holds(jax.lax.scan(lambda _, row: (None, row.T), None, q.batched())[1], x.swapaxes(1, 2))
    assert_same(xops.vectorized_map(quant.dequantize, q.batched(), chunk_size=3), x)
    with pytest.raises(ValueError, match="batched: `axis`"):
        q.batched(3)


def test_float_functions_see_the_real_values():
    q, x = example(2, shape=(2, 2, 3))
    for f in [
        *[jnp.asarray, jax.nn.relu, xops.floor, np.asarray, np.abs, jnp.transpose, jnp.zeros_like],
        lambda a: jnp.reshape(a, -1),
        lambda a: jnp.array([a, a]),
        lambda a: jnp.where(a > 0, a, 0),
        lambda a: [a == x, a != 0, a <= a[0], x >= a, jnp.ones(3) < a],
    ]:
        assert_same(f(q), f(x))
    assert (len(q), q.shape, q.ndim, q.size, float(q[0, 0, 0])) == (2, x.shape, 3, 12, x[0, 0, 0])
    assert not QArray([5], QParams(1.0, 5))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "matmul"])
def test_operators_between_quantized_arrays_are_the_integer_ops(name):
    q, x = example(shape=(3, 3))
    result = getattr(operator, name)(q, q.T)
    assert_same(result, getattr(quant, name)(q, q.T))
    quant.assert_close(result, getattr(operator, name)(x, x.T))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "matmul", "truediv", "mod"])
def test_operators_take_floats_on_either_side(name):
    f, x = getattr(operator, name), np.float32([[1, -2.5], [3.25, 4]])
    q = quant.quantize(x, QParams(0.25, 100, np.uint8, runtime="onnxruntime"))
    others = [x.T, x.T.tolist()] + ([] if name == "matmul" else [3, np.float32(1.5)])
    cases = [(f(q, jnp.asarray(x.T)), f(x, x.T))]
    cases += [(f(q, y), f(x, y)) for y in others] + [(f(y, q), f(y, x)) for y in others]
    cases += (
        [(f(q, q.T), f(x, x.T))] if name in ("truediv", "mod") else [(-q, -x), (abs(q), abs(x))]
    )
    for result, expected in cases:
        assert (result.values.dtype, result.params.runtime) == (np.uint8, "onnxruntime")
        quant.assert_close(result, expected, steps=0.501)
    with pytest.raises(TypeError):
        f(q, None)


def test_repr_of_large_traced_and_abstract_arrays():
    q, _ = example(1, shape=(100, 100))
    assert "shape=(100, 100)" in repr(q) and len(repr(q)) < 700
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda: q))
    texts = []
    jax.eval_shape(lambda q: texts.append(repr(q)), q)
    assert "int8[100,100]" in texts[0]


def test_batched_parameters_are_split_like_the_values_on_an_explicit_mesh():
    def f(q):
        return jax.vmap(quant.dequantize)(q.batched())

    mesh, codes = helpers.mesh(batch=2), np.arange(8, dtype=np.int8).reshape(4, 2)
    split = jax.device_put(codes, jax.NamedSharding(mesh, jax.P("batch")))
    q = QArray(split, QParams([0.5, 2.0], 0))
    with jax.set_mesh(mesh):
        for result in f(q), jax.jit(f)(q):
            np.testing.assert_array_equal(result, codes * [0.5, 2.0])


def test_a_wide_python_integer_is_refused_by_name_where_jax_cannot_take_it():
    q = QArray([1, 2, 3], QParams(0.5, 0))
    with pytest.raises(ValueError, match="QArray: `index` must fit"):
        q[2**70]
    with pytest.raises(ValueError, match="apply: `args` must fit"):
        quant.apply(jnp.multiply, q, 2**70)
    assert q[: 2**70].shape == (3,)
    doubled = quant.apply(lambda x, n: x * (n / 2**69), q, 2**70, out=q.params)
    assert doubled.values.tolist() == [2, 4, 6]
