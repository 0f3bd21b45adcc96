"""What a model changes in itself is no weight, and is kept as it is without `autoquant`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests import helpers
from tests.quant.autoquant.reference import draw, rounded

pytestmark = [pytest.mark.frameworks, pytest.mark.slow, pytest.mark.unoptimized]

X = draw(x=(6, 8))["x"]


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def call(model, x):
    return model(x)


def quantized_names(model):
    leaves = jax.tree.leaves_with_path(model, lambda x: isinstance(x, quant.QArray))
    return [path[0].name for path, x in leaves if isinstance(x, quant.QArray)]


@pytest.mark.parametrize("holder", ["Variable", "Param", "attribute"])
def test_state_that_is_multiplied_is_kept(nnx, holder):
    class Cell(nnx.Module):
        def __init__(self, rngs):
            self.i, self.r = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
            zeros = jnp.zeros((6, 8))
            self.h = nnx.data(zeros) if holder == "attribute" else getattr(nnx, holder)(zeros)

        def __call__(self, x):
            new = jnp.tanh(self.i(x) + self.r(self.h[...]))
            if holder == "attribute":
                self.h = new
            else:
                self.h[...] = new
            return new

    cell, h = Cell(nnx.Rngs(0)), np.zeros((6, 8), np.float32)
    stored = quant.quantize_weights(call, quant.Scheme(), cell, X)
    assert quantized_names(stored) == ["i", "r"]
    first, second = rounded(cell.i.kernel[...], 0), rounded(cell.r.kernel[...], 0)
    for _ in range(3):
        h = np.tanh(X @ first + h @ second)
        for model in (cell, stored):
            nnx.jit(quant.autoquant(call))(model, X)
            np.testing.assert_allclose(model.h[...], h, atol=1e-5)


def test_a_module_that_is_referred_to_twice_is_one(nnx):
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = self.second = nnx.Dropout(0.5, rngs=rngs)
            self.encode = self.decode = nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, x):
            return self.first(self.encode(x)), self.second(self.decode(x))

    def masks(f, model):
        return [np.asarray(y) == 0 for _ in range(2) for y in f(model, X)]

    stored = quant.quantize_weights(call, quant.Scheme(), Net(nnx.Rngs(0)), X)
    assert stored.first is stored.second and stored.encode is stored.decode
    assert isinstance(stored.decode.kernel.get_value(), quant.QArray)
    expected = masks(call, Net(nnx.Rngs(0)))
    assert (expected[0] != expected[1]).any()
    for model in (Net(nnx.Rngs(0)), stored):
        helpers.assert_same(masks(quant.autoquant(call), model), expected)


def test_a_generator_that_the_model_and_an_input_share_is_one(nnx):
    def f(model, x, rngs):
        return model.linear(x), jax.random.uniform(model.rngs()), jax.random.uniform(rngs())

    def draws(f):
        model, rngs = nnx.Module(), nnx.Rngs(0)
        model.linear, model.rngs = nnx.Linear(8, 8, rngs=rngs), rngs
        return [*f(model, X, rngs)[1:], jax.random.uniform(rngs())]

    helpers.assert_same(draws(quant.autoquant(f)), draws(f))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_what_is_sown_is_kept(nnx):
    def f(layer, x):
        layer.sow(nnx.Intermediate, "seen", 2 * x)
        return layer(x)

    layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    quant.autoquant(f)(layer, X)
    quant.autoquant(f)(layer, -X)
    helpers.assert_same(layer.seen.get_value(), [2 * X, -2 * X])


@pytest.mark.parametrize("name", ["scan", "vmap", "fori_loop", "while_loop", "cond"])
def test_weights_that_a_transform_hands_back_stay_weights(nnx, name):
    def step(state):
        layer, x, i = state
        return layer, layer(x), i + 1

    f = {
        "scan": lambda m, x: nnx.scan(lambda x, m: m(x), out_axes=nnx.Carry)(x, m),
        "vmap": nnx.vmap(call, in_axes=(0, None)),
        "fori_loop": lambda m, x: nnx.fori_loop(0, 2, lambda _, s: step(s), (m, x, 0))[1],
        "while_loop": lambda m, x: nnx.while_loop(lambda s: s[2] < 2, step, (m, x, 0))[1],
        "cond": lambda m, x: nnx.cond(x[0, 0] > 0, call, lambda m, x: -m(x), m, x),
    }[name]
    layer = nnx.Linear(8, 8, use_bias=False, rngs=nnx.Rngs(0))
    if name in ("scan", "vmap"):
        layer = jax.tree.map(lambda w: jnp.stack([w, w.T]), layer)
    stored = quant.quantize_weights(f, quant.Scheme(), layer, X)
    codes = stored.kernel.get_value().values
    expected = f(jax.tree.map(lambda w: rounded(w, -2), layer), X)
    np.testing.assert_allclose(quant.autoquant(f)(stored, X), expected, atol=1e-5)
    assert stored.kernel.get_value().values is codes


def test_a_mutable_collection_of_linen_is_no_weight():
    nn = pytest.importorskip("flax.linen")

    class Cell(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = self.variable("state", "h", jnp.zeros, x.shape)
            h.value = jnp.tanh(x + nn.Dense(8)(h.value))
            return h.value

    def f(variables, x):
        return Cell().apply(variables, x, mutable=["state"])

    stored = quant.quantize_weights(f, quant.Scheme(), Cell().init(jax.random.key(0), X), X)
    assert isinstance(stored["params"]["Dense_0"]["kernel"], quant.QArray)
    assert isinstance(stored["state"]["h"], jax.Array)
