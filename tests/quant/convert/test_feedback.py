"""State that an output hands to an input."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import batch, weights
from tests.quant.models import raw
from tests.quant.oracles import run_tflite

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, ZEROS = batch(4), np.zeros((16, 6), np.float32)
FRAMES = X[np.random.default_rng(1).integers(0, 16, (20, 16))]
WIDE = np.random.default_rng(1).standard_normal(ZEROS.shape, np.float32)


def cell(x, state):
    """Its state has the fixed parameters of a tanh, and is joined to a wider input."""
    state = jnp.tanh(jnp.concatenate([x, state], 1) @ weights(10, 6))
    return state @ weights(6, 3), state


def leaky_sum(x, state):
    """Its state grows far past that of the first call."""
    state = 0.8 * state + nn.relu(x @ weights(4, 6))
    return state @ weights(6, 3), state


def streamed(step, state):
    def one_frame(state, x):
        y, state = step(x, state)
        return state, y.dequantize() if isinstance(y, quant.QArray) else y

    return jax.jit(lambda: lax.scan(one_frame, state, FRAMES)[1])()


@pytest.mark.parametrize(
    ("fn", "options", "dtype"),
    [
        (cell, {}, "int8"),
        (leaky_sum, {"io": "uint8"}, "uint8"),
        (cell, {"precision": lambda _, kind: "int16" if kind == "TANH" else "int8"}, "int16"),
    ],
)
def test_a_state_of_zeros_is_followed_and_shares_its_parameters(fn, options, dtype, tmp_path):
    model = quant.convert(fn, [(X, ZEROS)], feedback={1: 1}, **options)
    fed, given = model.inputs[1], model.outputs[1]
    assert fed.params == given.params and fed.dtype == given.dtype == dtype
    state = quant.quantize(ZEROS, fed.params)
    assert quant.compare(streamed(model, state.attach()), streamed(fn, ZEROS)).sqnr_db > 27

    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(model, path := tmp_path / "model.tflite")
    codes = raw(state)
    for x in FRAMES[:3]:
        x = quant.quantize(x, model.inputs[0].params)
        (_, state), (_, codes) = model(x, state), run_tflite(path.read_bytes(), [raw(x), codes])
    np.testing.assert_array_equal(raw(state), codes, strict=True)


def after_calls(step, x, state, calls):
    """The states after so many calls on the same `x`."""

    def one_call(_, state):
        return tuple(y.dequantize() if isinstance(y, quant.QArray) else y for y in step(x, *state))

    return jax.jit(lambda state: lax.fori_loop(0, calls, one_call, state))(tuple(state))


def averages(*decays):
    def fn(x, *states):
        return tuple(a * s + (1 - a) * x for a, s in zip(decays, states, strict=True))

    return fn


@pytest.mark.parametrize(
    ("decays", "start", "dtypes"),
    [
        ((0.5, 0.99), 0, ["int16"]),
        ((0.999,), 0.01, ["float32"]),
        ((np.float32([0.5, 0.9, 0.99, 0.995]),), 0, ["int16", "float32"]),
    ],
)
def test_a_slow_state_gets_its_range_and_the_bits_that_it_needs(decays, start, dtypes):
    fn, states = averages(*decays), [start + 0 * X] * len(decays)
    pairs = {i + 1: i for i in range(len(decays))}
    with pytest.warns(quant.AccuracyWarning, match="a state drifts") as caught:
        model = quant.convert(fn, [(X, *states)], feedback=pairs)
    assert len(caught) == 1 and "It needs more bits" not in str(caught[0].message)
    assert model.inputs[-1].dtype.name in dtypes and model.inputs[1].dtype == model.outputs[0].dtype

    def step(*inputs):
        results = model(*inputs)
        return results if isinstance(results, tuple) else (results,)

    got, want = (after_calls(f, X, states, 5000) for f in (step, fn))
    assert all(quant.compare(a, b).sqnr_db > 28 for a, b in zip(got, want, strict=True))


def test_a_slow_state_in_int8_has_its_range_and_a_warning():
    with pytest.warns(quant.AccuracyWarning) as caught:
        model = quant.convert(averages(0.99), [(X, 0 * X)], feedback={1: 0}, precision="int8")
    assert "The state `input_1` drifts" in str(caught[0].message)
    assert model.inputs[1].params.scale == pytest.approx(np.ptp(X) / 255, rel=0.02)


def test_a_state_without_bound_is_said_to_be_and_holds_for_a_while():
    def fn(x, total, count, mean):
        return total + x, count + 1, 0.998 * mean + 0.002 * x

    states = [0 * X, 0 * X[:, :1], 0 * X]
    with pytest.warns(quant.AccuracyWarning) as caught:
        model = quant.convert(fn, [(X, *states)], feedback={1: 0, 2: 1, 3: 2})
    text = " ".join(str(warning.message) for warning in caught)
    assert [f"`input_{i}` grows without bound" in text for i in (1, 2, 3)] == [True, True, False]
    for calls, i in (250, 0), (250, 1), (3000, 2):
        got, want = (after_calls(f, X, states, calls)[i] for f in (model, fn))
        assert quant.compare(got, want).sqnr_db > 24


def test_recalibrating_keeps_them_alike():
    model = quant.convert(leaky_sum, [(X, ZEROS)], feedback={1: 1})
    again = model.recalibrate([(3 * X, ZEROS)])
    assert again.inputs[1].params == again.outputs[1].params
    assert again.inputs[1].params.scale == pytest.approx(3 * model.inputs[1].params.scale, rel=0.05)


def test_recalibrating_knows_the_pairs_from_a_pickle_a_file_or_an_argument(tmp_path):
    def fn(x, a, b):
        return jax.nn.relu6(a / 2 + x), jax.nn.relu6(b / 2 - 3 * x)

    pytest.importorskip("ai_edge_litert")
    model = quant.convert(fn, [(9 * WIDE, ZEROS, ZEROS)], feedback={1: 0, 2: 1})
    assert model.inputs[1].params == model.inputs[2].params
    quant.tflite.save(model, path := tmp_path / "model.tflite")
    quiet = [(WIDE / 20, ZEROS, ZEROS)]
    for again in (
        pickle.loads(pickle.dumps(model)).recalibrate(quiet),
        quant.tflite.load(path).recalibrate(quiet),
        quant.tflite.load(path).recalibrate(quiet, feedback={"input_1": 0, 2: "output_1"}),
    ):
        a, b = (port.params for port in again.inputs[1:])
        assert [a, b] == [port.params for port in again.outputs] and b.scale > 2 * a.scale


@pytest.mark.filterwarnings("error::quant.AccuracyWarning")
def test_recalibrating_follows_a_state_of_floats():
    model = quant.convert(leaky_sum, [(X, ZEROS)], feedback={1: 1}, io="float32")
    again = model.recalibrate([(X, ZEROS)])
    assert quant.compare(streamed(again, ZEROS), streamed(leaky_sum, ZEROS)).sqnr_db > 27


def test_parameters_that_are_alike_by_chance_are_no_feedback():
    x = np.linspace(0, 255 / 256, 64, dtype=np.float32).reshape(8, 8)
    model = quant.convert(jax.nn.sigmoid, [x])
    assert model.inputs[0].params == model.outputs[0].params
    assert model.recalibrate([2 * x]).inputs[0].params.scale == pytest.approx(2 / 256)


@pytest.mark.parametrize(
    ("feedback", "error", "match"),
    [
        ([(1, 1)], TypeError, "must be a dict from an input's index"),
        ({"state": 1}, ValueError, "must name one of the inputs"),
        ({1.0: 1}, TypeError, "must be a dict from an input's index"),
        ({2: 1}, ValueError, "one of the 2 inputs with one of the 2 outputs, got 2: 1"),
        ({1: 0}, ValueError, r"float32\[6\] in input 1 and float32\[3\] in output 0"),
    ],
)
def test_bad_feedback(feedback, error, match):
    with pytest.raises(error, match=match):
        quant.convert(cell, [(X, ZEROS)], feedback=feedback)
