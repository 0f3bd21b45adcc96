"""Whatever has `__jax_array__` is an array, in every array argument."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
import xops_grad
from tests import helpers
from tests.table import ENTRIES
from xops import extend

pytestmark = pytest.mark.unoptimized


class Variable:
    """Like a Keras variable: no pytree, and with a name for its dtype."""

    def __init__(self, value):
        self.value, self.shape, self.dtype = value, value.shape, str(value.dtype)

    def __jax_array__(self):
        return self.value

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)


@jax.tree_util.register_pytree_node_class
class Node:
    """Like an NNX variable: a pytree around its value."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value

    def __mul__(self, other):
        return self.value * jnp.asarray(other)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


each_wrapper = pytest.mark.parametrize("wrap", [Variable, Node])
OPS = [entry for entry in ENTRIES if not entry.name.startswith("quant.")]


def staged(f, *args):
    """The program of `f` with its constants. To compare these, nothing has to be compiled."""
    jaxpr = jax.make_jaxpr(f)(*args)
    return str(jaxpr), [np.asarray(x).tobytes() for x in jaxpr.consts]


@pytest.mark.parametrize("entry", OPS, ids=lambda entry: entry.name)
def test_every_op_traces_wrapped_arrays_as_it_does_plain_ones(entry):
    for case in entry.cases:
        f, arrays = entry.bind(case), [jnp.asarray(x) for x in case.arrays(entry.dtypes[0])]
        for wrap in Variable, Node:

            def wrapped(*xs, f=f, wrap=wrap):
                return f(*map(wrap, xs))

            assert staged(wrapped, *arrays) == staged(f, *arrays)
            assert staged(partial(wrapped, *arrays)) == staged(partial(f, *arrays))


@pytest.mark.slow
@pytest.mark.parametrize("entry", OPS, ids=lambda entry: entry.name)
def test_every_op_takes_wrapped_arrays_eagerly(entry):
    case = entry.cases[0]
    arrays = case.arrays(entry.dtypes[0])
    expected = entry.reference(*arrays, **case.kwargs)
    for wrap in Variable, Node:
        helpers.assert_near(entry.bind(case)(*[wrap(jnp.asarray(x)) for x in arrays]), expected)


X, IDS = np.float32([0.5, 2.0]), np.int32([1, 0])
BOXES = np.float32([[0, 0, 2, 2], [0, 0, 2, 1.5]])
WINDOW = extend.Window.over("test", (2, 1), (3,), 1, "same")

# The arguments and functions that the table does not pass as arrays. `w` wraps a value.
OTHERS = {
    "fill_value": lambda w: [
        xops.gather_nd(w(X), w([[5]]), fill_value=w(X[1])),
        xops.segment_reduce(w(X), w(IDS), 3, reduce="max", fill_value=w(X[1])),
    ],
    "weights": lambda w: xops.histogram(w(X), w([0.0, 1, 3]), w(IDS)),
    "thresholds": lambda w: xops.non_max_suppression(
        w(BOXES), w(X), 2, iou_threshold=w(0.5), score_threshold=w(0.1)
    ),
    "temperature": lambda w: xops_grad.soft_histogram(w(X), w([0.0, 1]), temperature=w(0.5)),
    "key": lambda w: xops_grad.stochastic_round(w(jax.random.key(0)), w(X)),
    "list": lambda w: [xops.digitize(X, [w(0.0), w(1.0)]), xops.gather_nd(X, [[w(1)], [0]])],
    "beside a number": lambda w: [xops.remainder(w(IDS), 2), xops.floor_divide(7, w(IDS))],
    "map": lambda w: xops.map(jnp.sin, w(X)),
    "vectorized_map": lambda w: xops.vectorized_map(jnp.sin, w(X), chunk_size=1),
    "output_spec": lambda w: jnp.zeros(xops.output_spec(jnp.sin, w(X)).shape),
    "straight_through": lambda w: xops_grad.straight_through(jnp.sign)(w(X)),
    "surrogate": lambda w: xops_grad.surrogate(jnp.sign, lambda x: x)(w(X)),
    "promote": lambda w: extend.promote(w(X), w(IDS)),
    "materialize": lambda w: extend.materialize(w(X)),
    "evenly": lambda w: extend.evenly(w(X)),
    "Window": lambda w: [WINDOW.read(w(X[:, None]), w(0), w(7.0)), WINDOW.pad(X[:, None], w(7))[0]],
}


@each_wrapper
@pytest.mark.parametrize("call", OTHERS.values(), ids=OTHERS)
def test_other_arguments_may_be_wrapped(call, wrap):
    def traced(x):
        return jax.lax.optimization_barrier(jnp.asarray(x))

    expected = call(jnp.asarray)
    helpers.assert_same(call(lambda x: wrap(jnp.asarray(x))), expected)
    assert staged(lambda: call(lambda x: wrap(traced(x)))) == staged(lambda: call(traced))


@each_wrapper
def test_known_values_are_still_checked(wrap):
    with pytest.raises(ValueError, match="digitize: `bins` must be monotonic"):
        xops.digitize(X, wrap(jnp.array([0.0, 2, 1])))
    with pytest.raises(ValueError, match="floor: `x` must fit in int32"):
        xops.floor(wrap(np.array([2**32])))
    assert xops.round(1.25, wrap(jnp.array(1))) == np.float32(1.2)


@pytest.mark.parametrize("wrap", [Variable, Node, quant.quantize])
@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (xops_grad.straight_through(jnp.sign), 1),
        (xops_grad.surrogate(jnp.sign, lambda x: x), 1),
        (partial(xops_grad.scale_gradient, factor=3), 3),
        (partial(xops_grad.clip_gradient, limit=0.25), 0.25),
    ],
)
def test_a_chosen_gradient_reaches_the_wrapped_array(f, slope, wrap):
    x = np.float32([0, 0.5, 1.5, 2])
    assert jax.jit(jax.grad(lambda x: f(wrap(x)).sum()))(x)[1:3].tolist() == [slope] * 2


def test_a_qarray_is_its_real_values():
    q, x = quant.quantize(np.float32([0, 100, 255])), np.float32([50, 101])
    assert jax.jit(lambda x: xops.digitize(x, q))(x).tolist() == [1, 2]
    assert jax.jit(xops.digitize)(x, q).tolist() == [1, 2]
    assert xops.map(jnp.negative, q).tolist() == [0, -100, -255]


def test_the_checkers_vary_a_wrapped_argument():
    with pytest.raises(AssertionError, match=r"differences in args\[0\]"):
        xops_grad.check_gradients(lambda x: xops_grad.round(x), Variable(jnp.array([0.25])))


@each_wrapper
def test_quant_takes_them_too(wrap):
    x, ids = jnp.array([[1.0, -2.0], [0.5, 4.0]]), jnp.array([1, 1, 0])
    q = quant.quantize(x, axis=0)
    model = quant.convert(jnp.tanh, [x])

    def calls(wrap, x, ids):
        return [
            quant.quantize(wrap(x), quant.QParams(wrap(abs(x)), 0)),
            quant.einsum("ij,jk", wrap(x), Node(q)),
            quant.apply(jnp.add, q, wrap(x)),
            quant.Observer().update(wrap(x)),
            (q + wrap(x), q @ wrap(x), q < wrap(x)),
            q[wrap(ids)],
            q.at[wrap(ids[1:])].set(wrap(x)),
            model(wrap(x)),
        ]

    assert staged(partial(calls, wrap), x, ids)[0] == staged(partial(calls, lambda x: x), x, ids)[0]
