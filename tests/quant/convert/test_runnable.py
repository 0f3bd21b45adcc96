"""Whatever `convert` and `save` give, the runtime runs, to the same bits.

A runtime may abort, so it runs in a child process.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from quant._convert.quantize import quantization
from tests.quant.convert.checking import batch, layers, weights
from tests.quant.models import raw
from tests.quant.oracles import TFLITE_RUNTIMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::quant.AccuracyWarning")]

CHILD = """
import pickle, sys
from tests.quant.oracles import run_tflite
sys.stdout.buffer.write(pickle.dumps(run_tflite(*pickle.load(sys.stdin.buffer))))
"""


def assert_runs(model, inputs, path):
    pytest.importorskip("tflite_micro" if model.runtime == "tflite_micro" else "ai_edge_litert")
    quant.tflite.save(model, path)
    pairs = zip(inputs, model.inputs, strict=True)
    codes = [raw(quant.quantize(x, port.params)) if port.params else x for x, port in pairs]
    child = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=pickle.dumps((path.read_bytes(), list(map(np.asarray, codes)), model.runtime)),
        cwd=Path(__file__).parents[3],
        capture_output=True,
        timeout=120,
    )
    assert child.returncode == 0, child.stderr.decode()
    for i, (got, want) in enumerate(zip(model(*inputs), pickle.loads(child.stdout), strict=True)):
        np.testing.assert_array_equal(raw(got), want, f"output {i}", strict=True)


def operators(path):
    """The name, the version and the first input's rank of each operator in a file."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    file = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    (graph,) = file.subgraphs
    codes = [file.operatorCodes[op.opcodeIndex] for op in graph.operators]
    return {
        (names[code.builtinCode], code.version, len(graph.tensors[op.inputs[0]].shape))
        for code, op in zip(codes, graph.operators, strict=True)
    }


def random_network(seed, depth=4):
    """A function of two arrays of 4 features, with constants from 1e-9 to 1e9, or zero."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1e-9, 1e-4, 1, 1, 1, 1e4, 1e9], depth).astype(np.float32)
    matrix = weights(4, 4, seed=seed)
    steps = [
        lambda x, y, c: x @ (c * matrix) + matrix[0],
        lambda x, y, c: nn.relu(x @ matrix - c),
        lambda x, y, c: nn.relu(x - c * nn.relu(y)),
        lambda x, y, c: x + c * y,
        lambda x, y, c: nn.relu(x) * nn.relu(-x) + c,
        lambda x, y, c: x * y * c,
        lambda x, y, c: nn.softmax(c * x),
        lambda x, y, c: nn.leaky_relu(x * c),
        lambda x, y, c: jnp.tanh(x + c),
        lambda x, y, c: jnp.stack([x, c * y], 1).mean(1),
    ]
    chosen = rng.choice(len(steps), depth)

    def network(x, y):
        for step, size in zip(chosen, sizes, strict=True):
            x, y = steps[step](x, y, size), x
        return x

    return network


def degenerate(x, y):
    hidden = x @ weights(4, 4)
    return (
        nn.softmax(1e-7 * hidden),
        nn.relu(-nn.relu(x) - 1e6 * nn.sigmoid(y) + 1e-3),
        hidden - x @ (weights(4, 4) * np.float32(1 - 2**-8)),
        nn.relu(1e-9 * x - 1e3 * nn.relu(y)),
        nn.relu(x @ weights(4, 4, seed=1) + np.float32([0, 0, -1e9, -1e20])),
    )


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize(("start", "runtime"), list(enumerate(TFLITE_RUNTIMES)))
def test_degenerate_and_random_networks_run(start, runtime, precision, tmp_path):
    networks = [random_network(seed) for seed in range(start, 6, 3)]
    inputs = batch(4), batch(4, seed=2)
    model = quant.convert(
        lambda x, y: (*degenerate(x, y), *(f(x, y) for f in networks)),
        [inputs],
        runtime=runtime,
        precision=precision,
    )
    assert_runs(model, inputs, tmp_path / "model.tflite")


@pytest.mark.filterwarnings("error::quant.AccuracyWarning")
def test_floats_far_beyond_their_codes_and_flat_softmaxes_run(tmp_path):
    def fn(x):
        offsets = np.float32([0, 0, -1e12, 1e12])
        return jnp.tanh(x + offsets), nn.softmax(x @ weights(4, 1000) / 10)

    def precision(_, kind):
        return "float32" if kind == "ADD" else "int8"

    x = batch(4)
    model = quant.convert(fn, [x], precision=precision)
    assert [port.dtype for port in model.outputs] == [np.int8, np.int8]
    assert all(quant.compare(a, b).sqnr_db > 30 for a, b in zip(model(x), fn(x), strict=True))
    assert_runs(model, [x], tmp_path / "model.tflite")


def long_rows(x):
    scores = x @ weights(4, 600)
    return (
        nn.softmax(x @ weights(4, 511)),
        nn.softmax(x @ weights(4, 512)),
        nn.softmax(x @ weights(4, 4096)),
        nn.log_softmax(x @ weights(4, 5000)),
        jnp.einsum("bk,bkd->bd", nn.softmax(scores), jnp.stack([scores, -scores], 2)),
    )


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_a_blank_input_aborts_no_long_softmax(runtime, tmp_path):
    x = 3 * batch(4)
    model = quant.convert(long_rows, [x], runtime=runtime, precision="int8")
    assert {port.dtype.name for port in model.outputs} == {"int8"}
    for got, want in zip(model(x), long_rows(x), strict=True):
        assert quant.compare(got, want).sqnr_db > 12
    again = model.recalibrate([x / 100])
    assert layers(again) == layers(model)
    for either in model, again:
        assert_runs(either, [np.zeros((1, 4), np.float32)], tmp_path / "model.tflite")


def test_a_loaded_long_softmax_keeps_its_layers_and_gets_a_warning(tmp_path, monkeypatch):
    pytest.importorskip("ai_edge_litert")
    x, path = 3 * batch(4), tmp_path / "model.tflite"
    with monkeypatch.context() as patch:  # As other converters write it.
        patch.setattr(quantization, "add_guards", lambda model: model)
        plain = quant.convert(lambda x: (nn.softmax(x @ weights(4, 999)), x), [x], precision="int8")
    quant.tflite.save(plain, path)
    quant.tflite.save(quant.tflite.load(path), path)
    loaded = quant.tflite.load(path)
    assert layers(loaded) == layers(plain)
    with pytest.warns(quant.AccuracyWarning) as caught:
        assert layers(loaded.recalibrate([x])) == layers(plain)
    assert "nearly equal logits" in str(caught[0].message)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_negative_codes_fail_no_root(runtime, precision, tmp_path):
    def fn(x):
        roots = [lax.rsqrt] if runtime == "tflite_micro" else [lax.rsqrt, jnp.sqrt, jnp.log]
        return (*(root(x[:, :2]) for root in roots), 1 / abs(x[:, :2]), x[:, 2:] * 2)

    x = (1 + abs(batch(4))) * np.float32([1, 1, -1, -1])
    model = quant.convert(fn, [x], runtime=runtime, precision=precision)
    extremes = np.float32([[-9] * 4, [-0.1] * 4, [9] * 4])
    assert_runs(model, [extremes], tmp_path / "model.tflite")


def test_many_axes_are_split_and_versions_follow_the_operands(tmp_path):
    def fn(x):
        images = x.reshape(-1, 3, 4, 4)
        grouped = lax.conv_general_dilated(
            images, weights(1, 1, 2, 4), (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"), 2
        )
        return (
            jnp.pad(x, [(0, 0), (1, 0), (0, 0), (0, 2), (0, 0), (1, 1)]),
            x.transpose(0, 5, 2, 1, 4, 3),
            x.reshape(-1, 2, 3, 2, 4).transpose(0, 2, 1, 4, 3),
            nn.leaky_relu(grouped),
        )

    x, path = batch(2, 3, 2, 2, 2), tmp_path / "model.tflite"
    model = quant.convert(fn, [x])
    assert_runs(model, [x], path)
    assert {entry for entry in operators(path) if entry[0] != "RESHAPE"} == {
        ("PAD", 2, 3),
        ("TRANSPOSE", 2, 4),
        ("CONV_2D", 6, 4),
        ("LEAKY_RELU", 1, 4),
    }


def test_a_layer_with_more_axes_than_its_kernel_takes_is_not_saved(tmp_path):
    pytest.importorskip("ai_edge_litert")
    x = batch(*[2] * 6)
    model = quant.convert(lambda x: jnp.concatenate([x, x], 3), [x], runtime="tflite_micro")
    with pytest.raises(ValueError, match="CONCATENATION: tflite_micro takes at most 6 axes, got 7"):
        quant.tflite.save(model, tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def test_litert_overwrites_no_tensor_that_it_reads_again(tmp_path):
    def fn(x):
        total = x @ weights(4, 4) + x
        return nn.softmax(total.reshape(-1, 2, 2)).mean(1), total @ weights(4, 3)

    assert_runs(quant.convert(fn, [batch(4)]), [batch(4)], tmp_path / "model.tflite")
