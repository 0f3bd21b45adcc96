"""Which constants of a converted model train, and which of them are one weight."""

import pickle
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
import xops
from quant.tflite import _container
from tests.helpers import assert_same
from tests.quant.convert.checking import assert_faithful, batch, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quant.AccuracyWarning")]

T, D = 6, 4
X = batch(T, D)
W, U, B = weights(D, D), weights(D, D, seed=1), weights(D)
MIXER, KERNEL = weights(T, T), weights(3, D, D)
LOWER = np.tril(np.ones((T, T), np.float32))
ANGLES = np.arange(T)[:, None] * 0.5 ** np.arange(D)
FREQUENCIES = jnp.asarray(0.5 ** np.arange(D), jnp.float32)
EYE, SIGNS = jnp.eye(D), np.float32([1, -1] * 2)
ROTATE_HALF = np.kron(np.eye(2), [[0, 1], [-1, 0]])
FILTERS = np.maximum(0, 1 - abs(np.arange(T)[:, None] - np.array([1.3, 2.4, 4.1])) / 1.7)
MEAN = (0.4914, 0.4822, 0.4465, 0.5)
DISTANCES = np.float32(abs(np.arange(T)[:, None] - np.arange(T)))


def reloaded(model, folder):
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(model, folder / "model.tflite")
    return quant.tflite.load(folder / "model.tflite")


def shaken(model, size=0.3):
    """Weights that have all been decayed and moved."""
    rng = np.random.default_rng(0)
    return {
        name: 0.5 * w + size * rng.normal(size=w.shape).astype(np.float32)
        for name, w in model.weights().items()
    }


def sizes(model):
    return sorted(w.size for w in model.weights().values())


def attention(mask):
    def fn(x):
        return nn.softmax(mask(jnp.einsum("bqd,bkd->bqk", x @ W, x))) @ x

    return fn


def causal_conv(x):
    kernel = jnp.asarray(KERNEL) * np.float32([1, 1, 0])[:, None, None]
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))


CAUSAL = {
    "where": attention(lambda s: jnp.where(jnp.tril(jnp.ones((T, T), bool)), s, -1e9)),
    "added": attention(lambda s: s + np.triu(np.full((T, T), -1e9), 1)),
    "gently added": attention(lambda s: s + np.triu(np.full((T, T), -1000.0), 1)),
    "from ones": attention(lambda s: s + (1 - jnp.asarray(LOWER)) * -1e9),
    "with a bias": attention(lambda s: s + (jnp.asarray(MIXER) + (1 - LOWER) * -1e9)),
    "with a bias by NumPy": attention(lambda s: s + (MIXER + (1 - LOWER) * -1e9)),
    "after a bias": attention(lambda s: s + jnp.asarray(MIXER) + (1 - LOWER) * -1e9),
    "gently after a bias": attention(lambda s: s + jnp.asarray(MIXER) + (1 - LOWER) * -100),
    "before a bias": attention(lambda s: (s - (1 - LOWER) * 1e4) / 2 + jnp.asarray(MIXER)),
    "in a bias": attention(lambda s: s + jnp.where(LOWER > 0, MIXER, -jnp.inf)),
    "in distances": attention(lambda s: s + np.where(LOWER, -0.5 * DISTANCES, -np.inf)),
    "factor": lambda x: (jnp.einsum("bqd,bkd->bqk", x @ W, x) * LOWER) @ x,
    "matrix": lambda x: jnp.einsum("qk,bkd->bqd", jnp.asarray(MIXER) * LOWER, x),
    "matrix by NumPy": lambda x: jnp.einsum("qk,bkd->bqd", MIXER * LOWER, x),
    "matrix by tril": lambda x: jnp.einsum("qk,bkd->bqd", jnp.tril(MIXER), x),
    "cumsum": lambda x: jnp.cumsum(x @ W, 1),
    "conv": causal_conv,
}


@pytest.mark.parametrize("fn", CAUSAL.values(), ids=CAUSAL)
def test_no_weights_let_a_model_read_the_future(fn, tmp_path):
    model = reloaded(quant.convert(fn, [X]), tmp_path)
    other = np.concatenate([X[:, :-1], -X[:, -1:]], 1)
    grown = {name: 4 * w for name, w in shaken(model).items()}
    for tuned in model.with_weights(shaken(model)), model.recalibrate([X], grown):
        assert tuned(X).values.std() > 5
        np.testing.assert_array_equal(tuned(other).values[:, :-1], tuned(X).values[:, :-1])


@pytest.mark.parametrize("name", [x for x in CAUSAL if "bias" in x or "added" in x or "dist" in x])
def test_logits_at_the_ends_of_their_codes_stay_masked(name, tmp_path):
    model = quant.convert(CAUSAL[name], [X], precision="int8")
    assert_faithful(model, CAUSAL[name], [X], tmp_path / "model.tflite")
    assert (T * T in sizes(model)) == ("bias" in name)
    other = np.concatenate([X[:, :-1], -X[:, -1:]], 1)
    for end in -100, 100:
        tuned = model.with_weights({key: 0 * w + end for key, w in model.weights().items()})
        np.testing.assert_array_equal(tuned(other).values[:, :-1], tuned(X).values[:, :-1])


def normalized(x):
    return (x[..., :3] - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225])


def rms_norm(x):
    return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6)


FORMULAS = {
    "scalars": lambda x: nn.hard_sigmoid(x) * 3 + nn.gelu(x) / jnp.sqrt(8.0),
    "sinusoids": lambda x: x + jnp.sin(jnp.arange(T)[:, None] * 0.5 ** jnp.arange(D)),
    "rotary": lambda x: x * jnp.cos(jnp.arange(T)[:, None] * FREQUENCIES),
    "sinusoids by NumPy": lambda x: x * np.cos(ANGLES) + np.sin(ANGLES),
    "fourier": lambda x: np.cos(np.outer(np.arange(T), np.arange(T)) * 2 * np.pi / T) @ x,
    "distances": lambda x: (x @ x.mT) - 0.25 * DISTANCES,
    "running mean": lambda x: jnp.cumsum(x, 1) / np.arange(1.0, T + 1)[:, None],
    "averages": lambda x: (LOWER / LOWER.sum(1, keepdims=True)) @ x,
    "resize": lambda x: jax.image.resize(x, (len(x), 9, D), "cubic"),
    "norm": rms_norm,
    "padding": lambda x: jnp.concatenate([x, jnp.ones_like(x)], 1),
    "broadcast": lambda x: jnp.broadcast_to(x[:, :1], x.shape),
    "stopped": lambda x: x @ lax.stop_gradient(jnp.asarray(W)),
    "stopped afterwards": lambda x: lax.stop_gradient(jnp.tanh(x @ W + B)),
    "literals": normalized,
    "literals under jit": jax.jit(normalized),
    "equal literals": lambda x: x[..., :3] - np.array([0.5, 0.5, 0.5]),
    "a tuple": lambda x: x - jnp.array(MEAN),
    "signs": lambda x: x * SIGNS,
    "rotate half": lambda x: x @ ROTATE_HALF,
    "filter bank": lambda x: x.mT @ FILTERS,
    "identity by NumPy": lambda x: jnp.tanh(x @ np.eye(D)),
    "identity as a mask": lambda x: (x.mT @ x) * EYE + EYE,
}


@pytest.mark.parametrize("fn", FORMULAS.values(), ids=FORMULAS)
def test_a_formula_has_no_weights(fn, tmp_path):
    model = quant.convert(fn, [X])
    assert model.weights() == reloaded(model, tmp_path).weights() == {}
    assert model.recalibrate([X]).weights() == {}


def straight_through(h):
    return h + lax.stop_gradient(jnp.tanh(h @ KERNEL[0]) - h)


@jax.custom_jvp
def with_own_derivative(h):
    return lax.stop_gradient(h)


with_own_derivative.defjvps(lambda tangent, result, h: tangent)
STACKED = jnp.stack([W, U])
STOPS = {
    "backbone": (lambda x: lax.stop_gradient(jnp.tanh(x @ W + B)) @ U, [U]),
    "under jit": (lambda x: jax.jit(lax.stop_gradient)(jnp.tanh(x @ W)) @ U, [U]),
    "a slice": (lambda x: lax.stop_gradient(jnp.tanh(x @ STACKED[0])) @ STACKED[1], [U]),
    "tied": (lambda x: lax.stop_gradient(jnp.tanh(x @ W)) @ W.T, [W]),
    "straight through": (lambda x: jnp.tanh(straight_through(x @ W)) @ U, [W, U]),
    "own derivative": (lambda x: with_own_derivative(jnp.tanh(x @ W)) @ U, [W, U]),
    "softmax": (lambda x: nn.softmax(x @ W) @ U, [W, U]),
    "logsumexp": (lambda x: nn.logsumexp(x @ W, 1) @ U, [W, U]),
}


@pytest.mark.parametrize(("fn", "trained"), STOPS.values(), ids=STOPS)
def test_what_reaches_the_outputs_only_through_stop_gradient_is_no_weight(fn, trained):
    model = quant.convert(fn, [X], precision="float32")
    matrices = {name for name, w in model.weights().items() if w.ndim == 2}
    assert matrices == {name_of(model, parameter) for parameter in trained}
    assert len(model.weights()) <= 2 * len(trained)


HALVES, ONES, TYPED = W.astype("f2"), np.ones(D), np.array([0.5, 0.25, 2, 3])
PARAMETERS = {
    "identity": lambda x: x @ EYE,
    "cast": lambda x: x @ HALVES.astype("f4"),
    "cast ones": lambda x: x * ONES.astype("f4"),
    "float64": lambda x: x @ np.float64(W).T,
    "typed outside": lambda x: x * jnp.asarray(TYPED),
    "typed outside a jit": jax.jit(lambda x: x * TYPED),
}


@pytest.mark.parametrize("fn", PARAMETERS.values(), ids=PARAMETERS)
def test_every_entry_of_a_parameter_trains(fn):
    model = quant.convert(lambda x: jnp.tanh(fn(x)), [X], precision="float32")
    moved = model.with_weights({name: w + 1 for name, w in model.weights().items()}).weights()
    assert moved and all(np.all(moved[name] != w) for name, w in model.weights().items())


@pytest.mark.parametrize(
    ("zeros", "kept"), [(([3, 7], [5, 1]), 0), (4, 32), (np.diag_indices(32), 32)]
)
def test_scattered_zeros_train_and_a_row_or_a_diagonal_does_not(zeros, kept):
    w = weights(32, 32)
    w[zeros] = 0
    model = quant.convert(lambda x: x @ w, [batch(32)], precision="float32")
    tuned = model.with_weights(shaken(model)).weights()
    assert np.sum(tuned["fully_connected_0/weights"] == 0) == kept


def test_one_hot_has_no_weights():
    ids = np.arange(16).reshape(8, 2) % D
    assert quant.convert(lambda ids: nn.one_hot(ids, D), [ids]).weights() == {}


def test_fixed_constants_ignore_new_values():
    model = quant.convert(lambda x: x * LOWER[:, :D], [X])
    assert_same(model.with_weights({"constant_0": np.full((1, T, D), 0.5)})(X), model(X))


def test_a_table_beside_a_bias_stays_as_it_is():
    model = quant.convert(lambda x: x @ W + B + np.sin(ANGLES), [X])
    assert sizes(model) == [D, D * D]
    cleared = model.with_weights({name: 0 * w for name, w in model.weights().items()})
    quant.assert_close(cleared(X)[0], np.sin(ANGLES), steps=2)


def test_parameters_of_zeros_and_ones_train():
    gain, shift, gate = np.ones(D), np.zeros(D), np.float32([0, 0, 1, 1])
    model = quant.convert(lambda x: nn.relu(rms_norm(jnp.tanh(x) + gate) * gain + shift), [X])
    assert sizes(model) == [D, D, D]
    slopes = jax.grad(lambda w: model.with_weights(w)(X).dequantize().sum())(model.weights())
    assert all(np.all(slope != 0) for slope in slopes.values())
    lowered = model.with_weights({name: w - 0.1 for name, w in model.weights().items()})
    assert all(np.any(lowered.weights()[name] < w) for name, w in model.weights().items())


def test_a_class_token_trains_and_its_padding_does_not():
    token = np.zeros((1, 1, D))
    model = quant.convert(lambda x: jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1), [X])
    tuned = model.with_weights({name: w + 0.5 for name, w in model.weights().items()})
    assert_same(tuned(X).values[:, 1:], model(X).values[:, 1:])
    quant.assert_close(tuned(X)[:, 0], np.full((16, D), 0.5))


def test_a_transposed_convolution_trains_only_its_own_cells():
    model = quant.convert(lambda x: lax.conv_transpose(x, KERNEL, (2,), "SAME"), [X])
    tuned = model.with_weights(shaken(model)).weights()
    assert np.count_nonzero(tuned["conv_2d_0/weights"]) <= KERNEL.size
    assert tuned["conv_2d_0/weights"].size > KERNEL.size


@pytest.mark.parametrize(
    "rounded",
    [
        lambda: quant.fake_quantize(W, quant.QParams(0.2, 0)),
        quant.quantize(W, quant.QParams(0.02, 0)).dequantize,
        lambda: W + lax.stop_gradient(jnp.round(64 * W) / 64 - W),
        lambda: xops.round(jnp.asarray(W) * 64) / 64,
    ],
)
def test_rounded_parameters_train(rounded):
    assert sizes(quant.convert(lambda x: x @ rounded(), [X])) == [D, D * D]


def scanned(x, w=W, u=U, b=B):
    def step(h, x):
        h = jnp.tanh(x @ w + h @ u + b)
        return h, h

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def looped(x, w=W, u=U, b=B):
    for _ in range(3):
        x = jnp.tanh(jnp.tanh(0.5 * x @ w + b) @ u)
    return x


def tied(x, w=W, u=U, b=B):
    return jnp.tanh(jnp.tanh(2 * (x @ w)) @ u + b) @ w.T + x @ u


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("fn", [scanned, tied])
def test_a_shared_parameter_is_one_weight_with_the_summed_gradient(fn, precision, tmp_path):
    model = reloaded(quant.convert(fn, [X], precision=precision), tmp_path)
    assert sizes(model) == [D, D * D, D * D]
    slopes = jax.grad(lambda w: jnp.sum(jnp.sin(real(model.with_weights(w)(X)))))(model.weights())
    expected = jax.grad(lambda p: jnp.sum(jnp.sin(fn(X, *p))))((W, U, B))
    for parameter, slope in zip((W, U, B), expected, strict=True):
        name = name_of(model, parameter)
        assert quant.compare(slopes[name].ravel(), slope.T.ravel()).sqnr_db > 15


def real(y):
    return y.dequantize() if isinstance(y, quant.QArray) else y


def name_of(model, parameter):
    (name,) = (
        name
        for name, w in model.weights().items()
        if w.size == parameter.size and np.allclose(w.ravel(), parameter.T.ravel(), atol=0.02)
    )
    return name


def test_a_shared_weight_stays_one_wherever_the_model_goes(tmp_path):
    model = quant.convert(scanned, [X])
    new = {"w": -0.5 * W, "u": 0.5 * U, "b": 0.5 * B}
    names = [name_of(model, parameter) for parameter in (W, U, B)]
    given = {
        name: value.T.reshape(model.weights()[name].shape)
        for name, value in zip(names, new.values(), strict=True)
    }
    restored = jax.tree.unflatten(jax.tree.structure(model), jax.tree.leaves(model))
    for start in restored, pickle.loads(pickle.dumps(model)), reloaded(model, tmp_path):
        for tuned in start.with_weights(given), start.recalibrate([X], given):
            assert tuned.weights().keys() == model.weights().keys()
            assert_faithful(tuned, lambda x: scanned(x, **new), [X], tmp_path / "tuned.tflite")
            codes = np.asarray(tuned._stored[names[1]]).tobytes()
            assert (tmp_path / "tuned.tflite").read_bytes().count(codes) == 1


def test_a_step_on_the_leaves_of_a_float_model_keeps_masks_and_copies():
    def fn(x):
        return 3 * tied(x, w=W * LOWER[:D, :D]) + np.sin(ANGLES)

    model = quant.convert(fn, [X], precision="float32")
    slopes = jax.grad(lambda m: jnp.sin(m(X)).mean())(model)
    stepped = jax.tree.map(jnp.subtract, model, slopes)
    assert np.any(stepped(X) != model(X))
    assert_same(stepped, model.with_weights(stepped.weights()))


def test_a_copy_takes_no_values_of_its_own():
    model = quant.convert(lambda x: jnp.tanh(x @ W) @ W, [X])
    both = {f"fully_connected_{i}/weights": 0.5 * W.T for i in range(2)}
    assert_same(model.with_weights(both), model.with_weights({min(both): 0.5 * W.T}))
    for given in {max(both): W.T}, both | {max(both): W.T}:
        with pytest.raises(ValueError, match="shares the weight 'fully_connected_0/weights'"):
            model.with_weights(given)


def test_a_bias_that_the_first_step_adds_in_parts_is_one_weight(tmp_path):
    wide, bias = weights(D, 2 * D), weights(2 * D)

    def fn(x, bias=bias):
        def step(h, x):
            gate, update = jnp.split(h @ wide + bias, 2, 1)
            return (h := nn.sigmoid(x + gate) * jnp.tanh(2 * x + update)), h

        return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1)[:3])[1].swapaxes(0, 1)

    model = reloaded(quant.convert(fn, [X]), tmp_path)
    assert sizes(model) == [2 * D, wide.size]
    tuned = model.recalibrate([X], {name_of(model, bias): -2 * bias})
    assert quant.compare(tuned(X), fn(X, -2 * bias)).sqnr_db > 25


@pytest.mark.parametrize("steps", [2, T])
def test_the_vectors_of_a_loop_are_one_weight_each(steps):
    decay = 0.6 + 0.1 * weights(D, seed=3)

    def fn(x, decay=decay, b=B):
        xs = x.swapaxes(0, 1)[:steps]
        return lax.scan(lambda h, x: (h * decay + x * b, None), jnp.zeros((len(x), D)), xs)[0]

    model = quant.convert(fn, [X], precision="float32")
    assert sizes(model) == [D, D]
    tuned = model.with_weights({name: 0.5 * w for name, w in model.weights().items()})
    np.testing.assert_allclose(tuned(X), fn(X, 0.5 * decay, 0.5 * B), atol=1e-5)


def test_a_layer_that_a_python_loop_reuses_is_one_weight():
    assert sizes(quant.convert(looped, [X])) == [D, D * D, D * D]


def test_an_embedding_and_its_transpose_are_one_weight():
    table, gain = weights(10, D), 1 + weights(D, seed=2)

    def fn(ids, table=table):
        return (rms_norm(jnp.asarray(table)[ids]) * gain) @ table.T

    ids = np.arange(32).reshape(16, 2) % 10
    model = quant.convert(fn, [ids])
    assert sizes(model) == [D, table.size]
    (name,) = (name for name, w in model.weights().items() if w.shape == table.shape)
    other = weights(10, D, seed=5)
    assert quant.compare(model.recalibrate([ids], {name: other})(ids), fn(ids, other)).sqnr_db > 25


def test_layers_with_equal_values_stay_separate():
    stacked, copy = np.stack([W] * 3), W.copy()

    def fn(x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stacked)[0] @ copy

    assert sizes(quant.convert(fn, [X])) == [D] * 4 + [D * D] * 4


def with_record(model, folder, change):
    """The file of a model, with other bytes for its record of weights, or with none."""
    reloaded(model, folder)
    file = _container.unpack((folder / "model.tflite").read_bytes())
    buffer = file.buffers[file.metadata[0].buffer]
    if change is None:
        file.metadata = []
    else:
        buffer.data = np.frombuffer(change(buffer.data.tobytes()), np.uint8)
    return _container.pack(file, None)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-2],
        lambda data: bytes(len(data)),
        lambda data: data[:20] + bytes([data[20] ^ 4]) + data[21:],
        lambda data: zlib.compress(b"[]"),
        lambda data: zlib.compress(zlib.decompress(data).replace(b"/bias", b"/none")),
    ],
)
def test_a_damaged_record_in_a_file_is_refused(damage, tmp_path):
    data = with_record(quant.convert(lambda x: x @ W, [X]), tmp_path, damage)
    with pytest.raises(ValueError, match="which constants train, is damaged"):
        quant.tflite.load(data)


@pytest.mark.parametrize("name", ["where", "added", "gently added", "factor"])
def test_masks_and_scalars_are_told_in_a_file_without_a_record(name, tmp_path):
    model = quant.convert(lambda x: jnp.tanh(CAUSAL[name](x)) * 3, [X])
    assert sizes(quant.tflite.load(with_record(model, tmp_path, None))) == [D, D * D]
