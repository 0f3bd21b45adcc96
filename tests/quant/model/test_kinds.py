"""The elementwise layers and reductions, in every kind of tensor that each runtime has them for.

The layers of one kind run side by side in one model, on a batch, and each has its own inputs.
"""

import itertools
import pickle
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import quant
from quant.tflite import _container
from quant.tflite._write.builder import build
from tests import helpers
from tests.quant.model.table import mathematics
from tests.quant.model.test_layer_table import Trial, check_inputs_and_constants, run_once
from tests.quant.models import raw
from tests.quant.ops.test_activations import needs_checked_libm
from tests.quant.ops.test_math_layers import KERNELS
from tests.quant.oracles import TFLITE_RUNTIMES, Op, Tensor, build_tflite, constant, run_tflite

KINDS = {
    "f": np.float32,
    "q8": np.int8,
    "qu8": np.uint8,
    "q16": np.int16,
    "i8": np.int8,
    "u8": np.uint8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "b": np.bool_,
}
"""Those that start with "q" have a scale."""

ALL = " ".join(KINDS)
NUMBERS = ALL.removesuffix(" b")
WIDE = "f q8 qu8 q16 i32 i64"
SHAPE, BATCH = (1, 3, 4, 16), 3


class Layer(NamedTuple):
    """A layer, and the kinds that LiteRT and TFLite Micro have it for.

    Attributes:
        operands: A role in `_draw` for each input, then a list or a number for each setting.
        result: The span of its range, "same" for the first operand's parameters, or a kind.
    """

    name: str
    in_litert: str
    in_micro: str
    operands: tuple = ("x",)
    result: float | str = 9
    shape: tuple = SHAPE
    options: dict | None = None


def binary(name, in_litert, in_micro, second="y", result=9, **options):
    return Layer(name, in_litert, in_micro, ("x", second), result, options=options)


def reduction(name, in_litert, in_micro, result=9, first="x"):
    return Layer(name, in_litert, in_micro, (first, [-1, 1, 1]), result, (1, 4))


def index(name):
    options = {"outputType": "INT32"}
    return Layer(name, "f q8 qu8 i8 u8 i32 b", "f q8", ("x", -2), "i32", (1, 3, 16), options)


RELU6 = {"fusedActivationFunction": "RELU6"}
LAYERS = [
    binary("ADD", f"{WIDE} i16", "f q8 q16 i32"),
    binary("SUB", WIDE, "f q8 q16 i32", **RELU6),
    binary("MUL", f"{WIDE} i16", "f q8 q16 i32", fusedActivationFunction="RELU"),
    binary("DIV", "f q8 qu8 q16 i32", "f q8 i32", "divisor"),
    binary("FLOOR_DIV", "f i8 i16 i32", "f", "divisor"),
    binary("FLOOR_MOD", "f i8 i16 i32 i64", "f", "divisor"),
    Layer("POW", "f i32", "", ("small", "exponent")),
    binary("ATAN2", "f", "", "x"),
    binary("SQUARED_DIFFERENCE", "f q8 i32", "f q8 q16 i32", result=60),
    binary("MAXIMUM", NUMBERS, "f q8 q16 i8 i16 i32 i64"),
    binary("MINIMUM", NUMBERS, "f q8 q16 i8 i16 i32 i64"),
    binary("PRELU", "f q8 qu8 q16", "f q8 q16", "slopes"),
    Layer("ADD_N", "f i32", "f", ("x", "x", "x")),
    Layer("NEG", "f q8 q16 i8 i16 i32 i64", "f"),
    Layer("ABS", "f q8 q16 i16 i32", "f q8 q16"),
    Layer("SIGN", "f i32", ""),
    *(Layer(name, "f", "f") for name in ("SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND")),
    *(Layer(name, "f q8 q16", "f", ("positive",), 4) for name in ("SQRT", "LOG")),
    Layer("RSQRT", "f q8 q16", "f q8 q16", ("positive",), 4),
    Layer("EXP", "f q8 q16", "f"),
    binary("EQUAL", f"{WIDE} i16 b", "f q8 i32 i64 b", result="b"),
    binary("NOT_EQUAL", f"{WIDE} b", "f q8 i32 i64 b", result="b"),
    *(
        binary(name, f"{WIDE} i16", "f q8 i32 i64", result="b")
        for name in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    binary("LOGICAL_AND", "b", "b"),
    binary("LOGICAL_OR", "b", "b"),
    Layer("LOGICAL_NOT", "b", "b"),
    reduction("MEAN", WIDE, "f q8 q16", 2),
    reduction("SUM", WIDE, "f q8 q16", 200),
    Layer("REDUCE_PROD", "f q8 q16 i32 i64", "", ("small", 1), 30, (1, 4, 16)),
    reduction("REDUCE_MAX", NUMBERS, "f q8", "same"),
    reduction("REDUCE_MIN", NUMBERS, "f q8", "same"),
    Layer("REDUCE_ANY", "b", "", ("x", 1), shape=(1, 4, 16)),
    Layer("REDUCE_ALL", "b", "b", ("x", 1), shape=(1, 4, 16)),
    index("ARG_MAX"),
    index("ARG_MIN"),
    Layer("SOFTMAX", "q16", "q16", options={"beta": 0.7}),
    Layer("LOG_SOFTMAX", "f q8 qu8", "f q8"),
    Layer("L2_NORMALIZATION", "f q8 qu8", "f q8"),
    Layer("TOPK_V2", NUMBERS, "", ("x", 5), "same", (1, 3, 4, 5)),
    Layer("CUMSUM", "f i32 i64", "f", ("x", 2)),
    Layer("CUMSUM", "f i32", "f", ("x", -1), options={"exclusive": True}),
    *(Layer(name, "q16", "q16") for name in ("LOGISTIC", "TANH", "RELU")),
    Layer("RELU6", "q16", "q16", result="same"),
    Layer("LEAKY_RELU", "q16", "q16", options={"alpha": 0.3}),
    Layer("RELU_N1_TO_1", "f q8 qu8", "", result=3),
    Layer("RELU_0_TO_1", "f q8 qu8", "", result=3),
    Layer("ELU", "f q8", "f q8"),
    Layer("GELU", "f q8 qu8 q16", ""),
    Layer("GELU", "f q8 qu8 q16", "", options={"approximate": True}),
    Layer("QUANTIZE", "f q8 qu8 q16", "f q8 q16", result="q16"),
    Layer("QUANTIZE", "q16", "q16", result="q8"),
    Layer("DEQUANTIZE", "q16", "q16", result="f"),
    *(Layer("CAST", ALL, "f q8 i8 i16 i32 b", result=kind) for kind in ("f", "q8", "i32", "b")),
    *(Layer("CAST", "f qu8 i32", "", result=kind) for kind in ("i8", "u8", "i16", "i64")),
]

FIXED_PARAMS = {
    "LOG_SOFTMAX": (1 / 16, 127),
    "L2_NORMALIZATION": (1 / 128, 0),
    **dict.fromkeys(["SOFTMAX", "LOGISTIC", "TANH"], (2.0**-15, 0)),
}


def tensor(rng, kind, shape=SHAPE, span=9, lowest=False):
    """A tensor whose codes, if it has any, span about so much. Zero may be near the `lowest`."""
    dtype = KINDS[kind]
    if not kind.startswith("q"):
        return Tensor(shape, dtype)
    scale = np.float32(span * rng.uniform(0.8, 1.2) / 2 ** np.iinfo(dtype).bits)
    above_lowest = 2**15 if kind == "q16" else 9 if lowest else rng.integers(100, 156)
    return Tensor(shape, dtype, scale, np.iinfo(dtype).min + int(above_lowest))


def _draw(rng, kind, role):
    """An input and a batch for it. Plain numbers repeat, so that there are ties."""
    kind = "q8" if (role, kind) == ("slopes", "q16") else kind
    shape = {"y": (1, 3, 1, 16), "divisor": (1, 1, 4, 16), "slopes": (1, 1, 16)}.get(role, SHAPE)
    x, size = tensor(rng, kind, shape, lowest=role == "positive"), (BATCH, *shape[1:])
    if kind == "b":
        return x, rng.random(size) < 0.5
    if kind == "f":
        values = np.where(
            rng.random(size) < 0.5, rng.integers(-8, 9, size) / 2, rng.normal(0, 3, size)
        )
    elif x.scale is not None:
        values = rng.integers(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, size, endpoint=True)
    else:  # A product wraps around in int16, and needs more bits than a float32 has in int32.
        values = rng.integers(-20000, 20000, size) >> rng.choice([0, 9, 13], size)
        values = values % 9 - 4 if role == "small" else values
    values = values.astype(x.dtype)
    if role == "positive":
        values = np.maximum(values, x.zero_point) if x.scale else abs(values) + 1e-3
    if role == "divisor":
        values[values == x.zero_point] += 1
    return x, rng.integers(0, 9, size).astype(x.dtype) if role == "exponent" else values


def _results(rng, layer, kind, x):
    if layer.result == "same":
        result = Tensor(layer.shape, x.dtype, x.scale, x.zero_point)
    elif isinstance(layer.result, str):
        result = tensor(rng, layer.result, layer.shape)
    else:
        result = tensor(rng, kind, layer.shape, layer.result)
    if layer.name in FIXED_PARAMS and result.scale:
        result.scale, zero_point = FIXED_PARAMS[layer.name]
        result.zero_point = zero_point + 128 * (kind == "qu8")
    return [result, Tensor(layer.shape, np.int32)] if layer.name == "TOPK_V2" else [result]


def make(rng, layer, kind):
    """A layer's `Op`, and a batch for each of its inputs."""
    drawn = [_draw(rng, kind, role) for role in layer.operands if isinstance(role, str)]
    operands = [x for x, _ in drawn] + [constant(s) for s in layer.operands[len(drawn) :]]
    results = _results(rng, layer, kind, operands[0])
    return Op(layer.name, operands, results, **layer.options or {}), [batch for _, batch in drawn]


def side_by_side(rng, kind, runtime, without=()):
    """The layers that a runtime has for a kind, and a batch for each of their inputs."""
    ops, inputs = [], []
    for layer in LAYERS:
        kinds = layer.in_micro if runtime == "tflite_micro" else layer.in_litert
        if kind in kinds.split() and layer.name not in without:
            op, batches = make(rng, layer, kind)
            ops.append(op)
            inputs += batches
    return ops, inputs


def assert_as_in_runtime(ops, inputs, runtime):
    data = build_tflite(ops)
    model = quant.tflite.load(data, runtime)
    actual = jax.tree.leaves(
        run_once(model, *inputs), is_leaf=lambda y: isinstance(y, quant.QArray)
    )
    expected = run_tflite(data, inputs, runtime, one_by_one=True)
    names, faults = [op.name for op in ops for _ in op.outputs], []
    for name, got, want in zip(names, map(raw, actual), expected, strict=True):
        assert got.shape == want.shape, name
        assert got.dtype == jax.dtypes.canonicalize_dtype(want.dtype), name
        tolerance = 2e-5 * (want.dtype == np.float32)
        wrong = ~np.isclose(got, want, tolerance, tolerance, equal_nan=True)
        if wrong.any():
            faults.append(
                f"{name}: {got[wrong][:5]}, not {want[wrong][:5]}, in {wrong.sum()} cells"
            )
    assert not faults, "\n".join(faults)


def kinds_and_runtimes():
    for kind, runtime in itertools.product(KINDS, TFLITE_RUNTIMES):
        if runtime != "tflite_micro" or "u8" not in kind:
            quick = runtime == "litert_reference" and kind in ("f", "q8", "i32", "b")
            marks = [pytest.mark.slow] * (not quick) + [needs_checked_libm] * kind.startswith("q")
            yield pytest.param(kind, runtime, marks=marks)


@pytest.mark.parametrize(("kind", "runtime"), list(kinds_and_runtimes()))
def test_results_are_those_of_the_runtime(kind, runtime, rng):
    ops, inputs = side_by_side(rng, kind, runtime)
    if kind.startswith("q") and (kind, runtime) != ("q8", "litert_reference"):
        quant.tflite.load(build_tflite(ops), runtime)
        kernels = {kernel.name for kernel in KERNELS.values()}  # These have tests of their own.
        ops, inputs = side_by_side(rng, kind, runtime, without=kernels)
    assert_as_in_runtime(ops, inputs, runtime)


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_that_no_runtime_has_are_refused_by_name(kind, rng):
    for name in "SQUARE", "POW", "SQRT", "DIV", "FLOOR_MOD", "LOGICAL_OR", "ELU", "REDUCE_PROD":
        (layer,) = (layer for layer in LAYERS if layer.name == name)
        if kind not in layer.in_litert.split():
            with pytest.raises(ValueError, match=f"not supported: {name} from"):
                quant.tflite.load(build_tflite([make(rng, layer, kind)[0]]))


@pytest.mark.slow
def test_gradients_of_codes():
    names = "DIV SQUARED_DIFFERENCE MINIMUM ABS SQRT RSQRT EXP LOG SUM REDUCE_MAX REDUCE_MIN "
    names += "LOG_SOFTMAX L2_NORMALIZATION TOPK_V2 RELU_N1_TO_1 RELU_0_TO_1 ELU GELU REDUCE_PROD"
    operators = {name: mathematics.OPERATORS[name] for name in names.split()}
    check_inputs_and_constants(
        [Trial(name, entry, entry.cases[0], np.int8, batch=2) for name, entry in operators.items()]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["f", "q8", "i32"])
def test_every_layer_lowers_for_a_tpu_without_promoting_ranks(kind, rng):
    ops, inputs = side_by_side(rng, kind, "litert_reference")
    model = quant.tflite.load(build_tflite(ops))
    with jax.numpy_rank_promotion("raise"):
        exported = helpers.exported(
            lambda *xs: [getattr(y, "values", y) for y in model(*xs)], "tpu", *inputs
        )
    helpers.assert_fits_accelerators(exported, loops=kind == "q8")  # REDUCE_PROD takes one.


@pytest.mark.parametrize("kind", ["f", "q16", "i32", "b"])
def test_a_model_is_the_same_after_pickling_and_after_being_written_anew(kind, rng, tmp_path):
    ops, inputs = side_by_side(rng, kind, "litert_reference")
    data = build_tflite(ops)
    model = quant.tflite.load(data)
    assert pickle.loads(pickle.dumps(model))._graph == model._graph
    anew = _container.pack(build(model._graph), None)
    results = (run_tflite(file, inputs, one_by_one=True) for file in (anew, data))
    helpers.assert_same(*results)


def cells_of(name):
    """The codes and the plain dtypes of a layer in LiteRT and in TFLite Micro."""
    layer, cells = next(layer for layer in LAYERS if layer.name == name), []
    for coded, kinds in itertools.product([True, False], [layer.in_litert, layer.in_micro]):
        own = [kind for kind in KINDS if kind in kinds.split() and kind.startswith("q") == coded]
        cells.append(", ".join(np.dtype(KINDS[kind]).name for kind in own) or "none")
    return cells


def test_the_manual_lists_the_kinds_that_are_tested():
    manual = (Path(__file__).parents[3] / "docs" / "runtimes.md").read_text()
    section = manual.split("## Mathematical layers")[1].split("\n## ")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:3] == "| `"]
    listed = {name: row[1:] for row in rows for name in re.findall(r"`(\w+)`", row[0])}
    with_int16 = "SOFTMAX LOGISTIC TANH RELU RELU6 LEAKY_RELU QUANTIZE DEQUANTIZE"
    names = {layer.name for layer in LAYERS} - set(with_int16.split())
    assert listed == {name: cells_of(name) for name in names}
