"""Where the elementwise layers and reductions do something that their names do not say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
from tests import helpers
from tests.quant.model.test_kinds import assert_as_in_runtime
from tests.quant.model.test_layer_table import run_once
from tests.quant.oracles import TFLITE_RUNTIMES, Op, Tensor, build_tflite, constant, run_tflite

ROW = (1, 8)


def plain(dtype=np.float32, shape=ROW):
    return Tensor(shape, dtype)


def coded(scale, zero_point=0, dtype=np.int8, shape=ROW):
    return Tensor(shape, dtype, scale, zero_point)


def load(*ops):
    return quant.tflite.load(build_tflite(ops))


def slopes(model, *inputs):
    """The gradient of the sum of all the real results, in each input."""

    def total(inputs):
        results = jax.tree.leaves(model(*inputs), is_leaf=lambda y: isinstance(y, quant.QArray))
        return sum(jnp.asarray(y, jnp.float32).sum() for y in results)

    return run_once(jax.grad(total), inputs)


def test_extreme_plain_values():
    floats = np.float32([[-1.7, 2.9, 300, -200, 4e4, 3e9, -3e9, np.nan]])
    large = np.int32([[2**31 - 1, 2**31 - 2, 2**30 + 1, 2**31 - 9, 7, -5, 2**24 + 1, 3]])
    zeros = np.float32([[-0.0, 0.0, -1, -0.0, 0.0, -2, -3, 0.0]])
    ints, three = (lambda: plain(np.int32)), (1, 3)
    cases = [
        *((Op("CAST", [plain()], [plain(t)]), floats) for t in ("i1", "u1", "i2", "i4", "?")),
        *(
            (Op("MEAN", [ints(), constant([1])], [plain(np.int32, (1,))]), sign * large)
            for sign in (1, -1)
        ),
        (Op("SUB", [ints(), constant(2)], [ints()], fusedActivationFunction="RELU"), large),
        (Op("TOPK_V2", [plain(), constant(3)], [plain(shape=three), plain("i2", three)]), zeros),
        (Op("FLOOR_DIV", [plain(), constant(0.1)], [plain()]), np.float32([range(-4, 4)])),
        (Op("L2_NORMALIZATION", [plain()], [plain()]), 1e-7 * zeros),
    ]
    assert_as_in_runtime(*zip(*cases, strict=True), "litert_reference")


def test_int64_has_all_its_bits_under_x64():
    ops = [Op("MUL", [plain(np.int64), constant(np.int64(2**20))], [plain(np.int64)])]
    with jax.enable_x64(True):
        x = np.int64([range(2**35, 2**35 + 8)])
        helpers.assert_same(load(*ops)(x), x << 20)


def test_float_roots_and_quotients_have_the_reference_s_bits(rng):
    x = plain(shape=(1, 4096))
    ops = [Op(name, [x], [plain(shape=x.shape)]) for name in ("SQRT", "RSQRT")]
    ops.append(Op("DIV", [x, constant(0.3)], [plain(shape=x.shape)]))
    values = np.float32(rng.uniform(0, 9, x.shape))
    helpers.assert_same(list(load(*ops)(values)), run_tflite(build_tflite(ops), [values]))


def test_a_large_floored_quotient_has_the_reference_s_bits(rng):
    x = plain(shape=(1, 4096))
    ops = [Op("FLOOR_DIV", [x, constant(0.3)], [plain(shape=x.shape)])]
    values = np.float32(rng.uniform(-5e6, 5e6, x.shape))
    helpers.assert_same([load(*ops)(values)], run_tflite(build_tflite(ops), [values]))


def test_a_scalar_is_its_own_sum():
    scalar = plain(shape=())
    model = load(
        Op("SUM", [plain(), constant([0, 1])], [scalar]),
        Op("SUM", [scalar, constant([0])], [plain(shape=())]),
    )
    assert model(np.ones(ROW, np.float32)) == 8


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_only_int16_shifts_where_scales_are_powers_of_two(runtime, rng):
    ops, inputs = [], []
    for name, dtype, shifts in ("ADD", "i2", True), ("SUB", "i2", True), ("SUB", "i2", False):
        a, b, result = (coded(scale, 0, dtype, (1, 64)) for scale in (0.5, 0.25, 0.5))
        ops.append(Op(name, [a, b], [result], potScaleInt16=shifts))
        inputs += list(rng.integers(-99, 99, (2, 1, 64), np.int16))
    assert_as_in_runtime(ops, inputs, runtime)
    (node,) = load(Op("ADD", [coded(0.5), coded(0.25)], [coded(0.5)]))._graph.nodes
    assert not node.layer.shifts


def test_layers_that_ignore_parameters_have_the_slopes_of_what_they_compute():
    model = load(
        Op("NEG", [coded(0.5, 3)], [coded(2.0, -9)]),
        Op("CAST", [coded(0.25, 3)], [plain()]),
    )
    x = np.float32([[-65.5, -3, -1, 0, 1, 2, 5, 9]])
    of_negation, of_cast = slopes(model, x, x / 2)
    assert of_negation.tolist() == [[0] + [-4] * 7]  # The lowest code wraps around.
    assert of_cast.tolist() == [[4] * 8]


def test_the_float_run_of_a_cast_reads_and_writes_codes():
    codes = coded(0.3, 100, np.uint8, (1, 256))
    floats = plain(shape=codes.shape)
    model = load(
        Op("CAST", [codes], [floats]), Op("CAST", [floats], [coded(0.7, 2, "i2", codes.shape)])
    )
    report = model.report(np.arange(256, dtype=np.uint8)[None])
    assert all(report[name].sqnr_db > 100 for name in model._graph.computed)


def test_steps_and_poles_have_no_slope():
    stepwise = ("FLOOR", "CEIL", "ROUND", "SIGN")
    x, truth, whole = plain(), plain(bool), plain(np.int32)
    model = load(
        *(Op(name, [x], [plain()]) for name in (*stepwise, "SQRT", "RSQRT", "LOG")),
        Op("FLOOR_DIV", [x, constant(0.5)], [plain()]),
        Op("DIV", [constant(1.0), x], [plain()]),
        Op("POW", [x, constant(0.5)], [plain()]),
        Op("LESS", [x, constant(1.0)], [truth]),
        Op("CAST", [truth], [plain()]),
        Op("CAST", [x], [whole]),
        Op("CAST", [whole], [plain()]),
    )
    assert not slopes(model, np.zeros(ROW, np.float32))[0].any()


def test_fine_tuning_moves_slopes_and_leaves_exponents(rng, tmp_path):
    x, y, real, exponent = coded(0.05), coded(0.05, 4), plain(), plain(shape=(1,))
    model = load(
        Op("PRELU", [x, constant(np.full(8, 20, np.int8), 0.01, name="slopes")], [y]),
        Op("DEQUANTIZE", [y], [real]),
        Op("DEQUANTIZE", [constant(np.float16([2]))], [exponent]),
        Op("POW", [real, exponent], [plain()]),
    )
    assert list(model.weights()) == ["slopes"]
    codes = rng.integers(-128, 128, (16, 8), np.int8)
    gradient = run_once(jax.grad(lambda w: model.with_weights(w)(codes).mean()), model.weights())
    tuned = model.with_weights({"slopes": model.weights()["slopes"] - gradient["slopes"]})
    quant.tflite.save(tuned, tmp_path / "tuned.tflite")
    (expected,) = run_tflite((tmp_path / "tuned.tflite").read_bytes(), [codes])
    helpers.assert_near(tuned(codes), expected)
    assert expected.mean() < model(codes).mean()


def _reduced(name, dtype):
    result = coded(0.3, 0, dtype, (1,))
    return Op(name, [coded(0.1, 0, dtype), constant([1])], [result])


def _widened(scale, zero_point):
    return Op("SOFTMAX", [coded(0.02)], [coded(scale, zero_point, np.int16)], beta=1.0)


RELU = {"fusedActivationFunction": "RELU"}
ALL, STRICT = TFLITE_RUNTIMES, ("litert_reference", "tflite_micro")
DOUBTFUL = {
    "norm with relu": (Op("L2_NORMALIZATION", [plain()], [plain()], **RELU), ALL),
    "norm's scale": (Op("L2_NORMALIZATION", [coded(0.1)], [coded(0.01)]), ALL),
    "norm's zero": (Op("L2_NORMALIZATION", [coded(0.1)], [coded(1 / 128, 9)]), ALL),
    "logarithm's zero": (Op("LOG_SOFTMAX", [coded(0.1)], [coded(1 / 16, 9)]), ALL),
    "wide tanh": (Op("TANH", [coded(0.01, 0, "i2")], [coded(2.0**-14, 0, "i2")]), ALL),
    "wide logistic": (Op("LOGISTIC", [coded(0.01, 0, "i2")], [coded(2.0**-15, 9, "i2")]), ALL),
    "wide root": (Op("RSQRT", [coded(0.01, -99, "i2")], [coded(0.001, 0, "i2")]), ALL),
    "widened": (_widened(2.0**-16, -(2**15)), ()),
    "widened otherwise": (_widened(2.0**-15, 0), STRICT),
    "int8 maximum": (_reduced("REDUCE_MAX", np.int8), STRICT),
    "int16 minimum": (_reduced("REDUCE_MIN", np.int16), ALL),
    "int32 relu": (Op("ADD", [plain("i4"), constant(1)], [plain("i4")], **RELU), ALL[2:]),
}
"""Layers, each with the runtimes that would refuse it or ignore a part of it."""


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_layer_has_the_runtime_s_values_or_is_refused(case, runtime):
    op, refusing = DOUBTFUL[case]
    data, x = build_tflite([op]), np.array([range(-70, 70, 18)], op.inputs[0].dtype)
    if runtime not in refusing:
        return assert_as_in_runtime([op], [x], runtime)
    with pytest.raises(ValueError, match=f"would ignore or refuse: {op.name} with"):
        quant.tflite.load(data, runtime)
    try:
        (actual,) = run_tflite(data, [x], runtime)
    except RuntimeError:
        return None
    # Then the runtime is far from what the file says.
    (result,) = op.outputs
    real = x * (op.inputs[0].scale or 1)
    as_written = {
        "L2_NORMALIZATION": real / np.linalg.norm(real),
        "SOFTMAX": np.exp(real) / np.exp(real).sum(),
        "ADD": np.maximum(real + 1, 0),
    }[op.name]
    assert abs(as_written / (result.scale or 1) + result.zero_point - actual).max() > 2


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Op("ATAN2", [plain(), constant([1.0])], [plain()]), "must have one shape"),
        (Op("ADD_N", [plain(), constant([1.0])], [plain()]), "must have one shape"),
        (Op("PRELU", [plain(shape=(1, 1)), plain()], [plain()]), "must broadcast to the input"),
        (Op("TOPK_V2", [plain(), constant(9)], [plain(), plain("i4")]), "k must be at most"),
        (Op("TOPK_V2", [plain(), constant([1, 2])], [plain(), plain("i4")]), "needs one k"),
        (Op("TOPK_V2", [plain(), constant(8)], [plain()]), "TOPK_V2 from float32 to float32"),
        (Op("LESS", [coded(0.5), coded(1.0)], [plain(bool)]), "LESS with an input of scale 1"),
        (Op("CUMSUM", [plain(), constant(2)], [plain()]), "an axis must be one of 2"),
        (Op("HARD_SWISH", [coded(0.1, 0, "i2")], [coded(0.1, 0, "i2")]), "from int16 to int16"),
        (Op("PRELU", [coded(0.1, 0, "i2")] * 2, [coded(0.1, 0, "i2")]), "from int16, int16 to"),
    ],
)
def test_a_layer_that_cannot_run_is_refused_at_load(op, message):
    with pytest.raises(ValueError, match=message):
        load(op)
