"""Weights that are float16, int4 or sparse: read, fine-tuned and saved."""

import pickle

import jax
import numpy as np
import pytest

import quant
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite
from tests.quant.tflite.editing import edited, named, unpacked
from tests.quant.tflite.small_files import WEIGHTS, dense_layer

EYE = np.eye(4, dtype=np.float32)


@pytest.mark.parametrize(
    ("dtype", "sparse"),
    [
        ("float16", None),
        ("int4", None),
        ("int8", None),
        ("float32", "rows"),
        ("float16", "blocks"),
    ],
)
def test_they_match_litert_before_and_after_training(dtype, sparse, tmp_path):
    data, path = dense_layer(dtype, sparse), tmp_path / "tuned.tflite"
    model = pickle.loads(pickle.dumps(quant.tflite.load(data)))
    (expected,) = run_tflite(data, [EYE])
    np.testing.assert_array_equal(model(EYE), expected)
    np.testing.assert_array_equal(model.weights()["weights"], expected.T)

    # The gradient is far too small for float16, and must not pass through it.
    gradient = jax.grad(lambda w: 1e-12 * model.with_weights(w)(EYE).sum())(model.weights())
    np.testing.assert_allclose(gradient["weights"], np.full((4, 4), 1e-12), rtol=1e-6)

    for change in (-0.4001 * (WEIGHTS != 0), np.full((4, 4), -1.1001)):
        tuned = model.with_weights({"weights": np.float32(expected.T + change)})
        quant.tflite.save(tuned, path)
        (saved,) = run_tflite(path.read_bytes(), [EYE])
        assert not np.array_equal(saved, expected)
        np.testing.assert_array_equal(tuned(EYE), saved)
        np.testing.assert_array_equal(quant.tflite.load(path)(EYE), saved)


def test_equinox_restores_int4_weights(tmp_path):
    eqx, model = pytest.importorskip("equinox"), quant.tflite.load(dense_layer("int4"))
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", model)
    restored = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", model)
    np.testing.assert_array_equal(restored(EYE), model(EYE))


def test_float16_weights_round_under_jit_and_stay_finite():
    model = quant.tflite.load(dense_layer("float16"))
    weights = np.tile(np.float32([0.1, 1e5, -1e5, 3e-7]), (4, 1))
    held = jax.jit(lambda w: model.with_weights({"weights": w})(EYE).T)(weights)
    np.testing.assert_array_equal(held, np.float16(weights.clip(-65504, 65504)))


def test_a_constant_that_holds_an_infinity_is_among_the_weights():
    x, y = Tensor((1, 2), np.float32), Tensor((1, 2), np.float32)
    model = quant.tflite.load(
        build_tflite([Op("ADD", [x, constant([0.5, -np.inf], name="mask")], [y])])
    )
    np.testing.assert_array_equal(model.weights()["mask"], [0.5, -np.inf])
    tuned = model.with_weights({"mask": np.float32([1, 1])})
    np.testing.assert_array_equal(tuned.weights()["mask"], [1, -np.inf])


@pytest.mark.parametrize("guard", ["ADD", "MAXIMUM"])
def test_the_epsilon_of_a_norm_does_not_train(guard):
    x, shifted, guarded, root, y = (Tensor((1, 2), np.float32) for _ in range(5))
    ops = [
        Op("ADD", [x, constant([0.5, 1.0], name="shift")], [shifted]),
        Op("DEQUANTIZE", [constant(np.float16(1e-6))], [epsilon := Tensor((), np.float32)]),
        Op(guard, [shifted, epsilon], [guarded]),
        Op("RSQRT", [guarded], [root]),
        Op("MUL", [root, constant([2.0, 3.0], name="gain")], [y]),
    ]
    assert set(quant.tflite.load(build_tflite(ops)).weights()) == {"shift", "gain"}


def test_a_sparse_tensor_keeps_its_pattern_while_that_holds_its_values(tmp_path):
    model = quant.tflite.load(dense_layer("float32", "rows"))
    quant.tflite.save(model.with_weights({"weights": 2.0 * WEIGHTS}), tmp_path / "tuned.tflite")
    file = unpacked((tmp_path / "tuned.tflite").read_bytes())
    assert len(file.buffers[named(file, "weights").buffer].data) == 4 * np.count_nonzero(WEIGHTS)


@pytest.mark.parametrize(
    ("target", "field", "value", "cause"),
    [
        (lambda t: t, "shape", [2**15, 2**15], "past its limit"),
        (lambda t: t.sparsity, "traversalOrder", [0, 0, 2, 3], "name each axis once"),
        (lambda t: t.sparsity, "blockMap", [0, 5], "blocks must lie along its axes"),
        (lambda t: t.sparsity.dimMetadata[2], "denseSize", 3, "a block must divide 4"),
        (lambda t: t.sparsity.dimMetadata[1].arraySegments, "values", [0, 3, 2], "segments"),
        (lambda t: t.sparsity.dimMetadata[1].arrayIndices, "values", [1, 2], "must be below 2"),
    ],
)
def test_damaged_sparsity_is_named(target, field, value, cause):
    def damage(file):
        setattr(target(named(file, "weights")), field, value)

    with pytest.raises(ValueError, match=cause):
        quant.tflite.load(edited(dense_layer("float16", "blocks"), damage))
