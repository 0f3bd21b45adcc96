"""int4 weights with a scale for each block, against LiteRT."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests.quant.oracles import (
    Decomposition,
    Op,
    Tensor,
    build_tflite,
    composite,
    constant,
    run_tflite,
)
from tests.quant.tflite.editing import edited, named

# The reference kernels have no such dense layer, so the optimized one stands in.
ORACLES = {"litert_xnnpack": "litert_xnnpack", "litert_reference": "litert_optimized"}


def blockwise(rng, shape=(8, 64), block=32):
    scale = np.float16(rng.uniform(0.01, 0.1, (shape[0], shape[1] // block)))
    return Tensor(shape, jnp.int4, scale, data=rng.integers(-8, 8, shape), name="w", block=block)


def real(weights):
    return np.float32(weights.data) * np.repeat(weights.scale, weights.block, axis=1)


def dense(weights, bias=None, **options):
    x, y = (Tensor((1, 3, n), np.float32) for n in weights.shape[::-1])
    return Op("FULLY_CONNECTED", [x, weights, bias], [y], keepNumDims=True, **options)


def lookup(table):
    ids, rows = Tensor((1,), np.int32), Tensor((1, table.shape[1]), np.float32)
    return Op("EMBEDDING_LOOKUP", [ids, table], [rows])


def assert_runs_as_file(model, data, *inputs):
    (expected,) = run_tflite(data, inputs, ORACLES[model.runtime], one_by_one=True)
    np.testing.assert_allclose(model(*inputs), expected, atol=1e-5)


@pytest.mark.parametrize("runtime", ORACLES)
@pytest.mark.parametrize(("columns", "block"), [(128, 32), (64, 64), (64, 16)])
def test_a_dense_layer_matches_its_runtime(columns, block, runtime, rng):
    weights, bias = blockwise(rng, (16, columns), block), constant(rng.normal(size=16).tolist())
    data = build_tflite([dense(weights, bias, fusedActivationFunction="RELU")])
    x = np.float32(rng.normal(1, 1, (4, 3, columns)))
    x[0, 0] = 0
    assert_runs_as_file(quant.tflite.load(data, runtime), data, x)


def test_a_computed_bias_takes_the_layer_from_xnnpack(rng):
    data = build_tflite([dense(blockwise(rng), Tensor((1, 8), np.float32))])
    x, bias = np.float32(rng.normal(size=(2, 3, 64))), np.float32(rng.normal(size=(2, 8)))
    assert_runs_as_file(quant.tflite.load(data, "litert_xnnpack"), data, x, bias)


@pytest.mark.parametrize("block", [32, pytest.param(64, marks=pytest.mark.slow)])
def test_a_lookup_has_the_runtime_s_bits_and_trains_its_rows(block, rng):
    table = blockwise(rng, block=block)
    table.scale[1, 0] = 0  # As a quantizer leaves a block of zeros.
    data, ids = build_tflite([lookup(table)]), np.int32([7, 0, 7, 2])
    model = quant.tflite.load(data)
    np.testing.assert_array_equal(model(ids), run_tflite(data, [ids], one_by_one=True)[0])
    gradient = jax.grad(lambda weights: model.with_weights(weights)(ids).sum())(model.weights())
    counts = np.broadcast_to(np.bincount(ids)[:, None], (8, 64))
    np.testing.assert_array_equal(gradient["w"], counts)


def test_gradients_are_the_float_layer_s(rng):
    weights = blockwise(rng)
    model = quant.tflite.load(build_tflite([dense(weights)]), "litert_xnnpack")
    x, cotangent = np.float32(rng.normal(size=(2, 3, 64))), np.float32(rng.normal(size=(2, 3, 8)))
    np.testing.assert_array_equal(model.weights()["w"], real(weights))

    def loss(weights, x):
        return (jax.vmap(model.with_weights(weights))(x[:, None])[:, 0] * cotangent).sum()

    of_weights, of_x = jax.jit(jax.grad(loss, (0, 1)))(model.weights(), x)
    np.testing.assert_allclose(of_weights["w"], np.einsum("brn,brk->nk", cotangent, x), atol=1e-5)
    np.testing.assert_allclose(of_x, cotangent @ real(weights), atol=1e-5)


@pytest.mark.parametrize("in_composite", [False, True])
def test_new_weights_and_restored_scales_are_saved(in_composite, rng, tmp_path):
    def load(weights):
        op = dense(weights)
        if in_composite:
            ports = ([Tensor(x.shape, np.float32)] for x in (op.inputs[0], *op.outputs))
            op = composite(Decomposition([op], op.inputs[:1], op.outputs), *ports)
        return quant.tflite.load(build_tflite([op]), "litert_xnnpack")

    weights, path = blockwise(rng), tmp_path / "model.tflite"
    model = load(weights)
    weights.data = rng.integers(-8, 8, weights.shape)
    tuned = pickle.loads(pickle.dumps(model.with_weights({"w": 1.02 * real(weights)})))
    restored = jax.tree.unflatten(jax.tree.structure(load(blockwise(rng))), jax.tree.leaves(tuned))
    quant.tflite.save(restored, path)
    np.testing.assert_array_equal(quant.tflite.load(path).weights()["w"], real(weights))
    assert_runs_as_file(tuned, path.read_bytes(), np.float32(rng.normal(size=(2, 3, 64))))


def details(file):
    return named(file, "w").quantization.details


@pytest.mark.parametrize(
    ("target", "field", "value", "cause"),
    [
        (details, "blockSize", 0, "no matrix whose rows make 16 blocks of 0"),
        (details, "blockSize", 16, "no matrix whose rows make 16 blocks of 16"),
        (details, "scales", 99, "refers to tensor 99"),
        (details, "scales", 0, "not supported: blockwise scales of float32"),
        (details, "zeroPoints", 3, "not supported: blockwise zero points"),
        (details, "blockShape", [32, 1], "do not lie along the rows"),
        (lambda file: named(file, "w_scales"), "buffer", 0, "but has 0 bytes"),
        (lambda file: named(file, "w"), "type", 9, "anything but stored int4"),  # int8
    ],
)
def test_bad_blocks_are_refused(target, field, value, cause, rng):
    data = build_tflite([dense(blockwise(rng))])
    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(edited(data, lambda file: setattr(target(file), field, value)))


def test_bad_scales_and_other_readers_are_refused(rng):
    weights = blockwise(rng)
    with pytest.raises(ValueError, match="not supported: DEQUANTIZE with blockwise scales"):
        quant.tflite.load(build_tflite([Op("DEQUANTIZE", [weights], [Tensor((), np.float32)])]))
    weights.scale[0, 0] = np.nan
    with pytest.raises(ValueError, match="not positive and finite"):
        quant.tflite.load(build_tflite([dense(weights)]))
