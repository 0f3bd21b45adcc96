"""Saved models keep within what CMSIS-NN's kernels take, and keep their bits."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from quant._model.model import assemble_model
from tests.quant.convert.checking import assert_faithful, batch, weights
from tests.quant.models import Builder, random_inputs, raw
from tests.quant.oracles import TFLITE_RUNTIMES, constant, run_tflite
from tests.quant.tflite.editing import schema, unpacked

LIMITED = ("MAXIMUM", "MINIMUM", "BATCH_MATMUL", "FULLY_CONNECTED", "TRANSPOSE", "PAD", "PADV2")


def operators(data):
    """The name, the most axes of any tensor, and the options of each operator in a file."""
    file, names = unpacked(data), {n: name for name, n in vars(schema().BuiltinOperator).items()}
    (graph,) = file.subgraphs
    for op in graph.operators:
        rank = max(len(graph.tensors[i].shape) for i in (*op.inputs, *op.outputs) if i >= 0)
        yield names[file.operatorCodes[op.opcodeIndex].builtinCode], rank, op.builtinOptions


def limited_ranks(data):
    return {(name, rank) for name, rank, _ in operators(data) if name in LIMITED}


def written_anew(data, runtime, path):
    """The file for a model that has the layers of `data`, as if `convert` had made it."""
    model = quant.tflite.load(data, runtime)
    graph = replace(model._graph, source=None)
    quant.tflite.save(assemble_model(graph, model._stored, {}, model._scales), path)
    return path.read_bytes(), random_inputs(model, 3)


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_layers_of_many_axes_give_the_same_codes_with_four(dtype, runtime, tmp_path):
    b = Builder(dtype)
    x = b.tensor((1, 2, 3, 2, 4))

    def stored(*shape):
        return replace(b.like(x, shape), data=b.values(shape).data)

    pairs = [
        (x, b.like(x, x.shape)),
        (stored(), x),
        (x, stored(2, 3, 1, 4)),
        (stored(1, 2, 1, 2, 1), x),
        (b.like(x, (1, 1, 3, 1, 23)), b.like(x, (1, 2, 1, 11, 1))),
    ]
    for i, pair in enumerate(pairs):
        shape = np.broadcast_shapes(*(operand.shape for operand in pair))
        b.add(LIMITED[i % 2], pair, b.like(x, shape))
    b.weighted("FULLY_CONNECTED", x, (5, 4), (1, 2, 3, 2, 5), keepNumDims=True)
    widths = constant([[0, 0], [1, 0], [0, 0], [0, 2], [0, 0]])
    b.add("PADV2", [x, widths, stored()], b.like(x, (1, 3, 3, 4, 4)))

    data, inputs = written_anew(b.build(), runtime, tmp_path / "model.tflite")
    assert max(rank for _, rank in limited_ranks(data)) == 4
    expected = run_tflite(b.build(), inputs, runtime, one_by_one=True)
    for got, want in zip(run_tflite(data, inputs, runtime), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("activation", "scale", "zero_point", "stays_fused"),
    [
        ("RELU", 0.05, -128, True),
        ("RELU6", 6 / 255, -128, True),
        ("RELU", 0.05, -20, False),
        ("RELU6", 0.03, -128, False),
    ],
)
def test_a_transposed_convolution_needs_no_fused_activation(
    activation, scale, zero_point, stays_fused, tmp_path
):
    b = Builder(np.int8)
    x, kernel = b.tensor((1, 4, 4, 8), 0.2), b.kernel((8, 2, 2, 8), 0)
    operands = [constant([1, 8, 8, 8]), kernel, x, b.bias(x, kernel, 0)]
    options = {"strideH": 2, "strideW": 2, "fusedActivationFunction": activation}
    b.add("TRANSPOSE_CONV", operands, b.tensor((1, 8, 8, 8), scale, zero_point), **options)

    data, inputs = written_anew(b.build(), "tflite_micro", tmp_path / "model.tflite")
    (_, _, written), *_ = operators(data)
    assert bool(written.fusedActivationFunction) == stays_fused
    expected = raw(quant.tflite.load(b.build(), "tflite_micro")(*inputs))
    np.testing.assert_array_equal(run_tflite(data, inputs, "tflite_micro")[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "runtime"), [("int8", "litert_xnnpack"), ("int16", "tflite_micro")]
)
def test_a_converted_model_has_four_axes_at_most_in_them(precision, runtime, tmp_path):
    def fn(x, y):
        images = lax.conv_transpose(x.reshape(-1, 3, 4, 4), weights(2, 2, 4, 2), (2, 2), "SAME")
        return (
            jnp.maximum(x, y),
            jnp.minimum(x, y[:, :, :1]),
            x @ weights(4, 3),
            jnp.einsum("bghik,bghjk->bghij", x, y),
            nn.relu(images),
        )

    inputs, path = (batch(2, 3, 2, 4), batch(2, 3, 2, 4, seed=2)), tmp_path / "model.tflite"
    model = quant.convert(fn, [inputs], runtime=runtime, precision=precision)
    assert_faithful(model, fn, inputs, path)
    ranks = limited_ranks(path.read_bytes())
    assert {name for name, _ in ranks} >= set(LIMITED[:4])
    assert max(rank for _, rank in ranks) == 4
