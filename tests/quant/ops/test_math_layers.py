"""The bits of the mathematical layers, against every runtime that has a kernel for them."""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pytest

from quant._arithmetic import libm
from quant._ops.elementwise.activations import clip_to_one, elu, gelu, prelu
from quant._ops.elementwise.add import comparable, squared_difference
from quant._ops.elementwise.functions import absolute, exp, log, rsqrt, sqrt
from quant._ops.elementwise.mul import div
from quant._ops.reductions import l2_normalize, product, total
from quant._ops.softmax import log_softmax
from tests import helpers
from tests.quant.ops.live import LITERT, TFLITE, Grid, every_code, qarray, random_codes
from tests.quant.ops.test_activations import needs_checked_libm
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite

TRIALS = 60


def grid(rng, dtype, span, zero=None):
    """Codes that span so much. The zero point of int16 is 0, and any other is random."""
    if dtype == "int16":
        return Grid(np.float32(span / 2**16), 2**15)
    return Grid(np.float32(span / 2**8), rng.integers(256) if zero is None else zero)


def around(rng, value, factor=3):
    return value * factor ** rng.uniform(-1, 1)


def ratio(rng):
    """Two in three are simple, which makes ties common."""
    return rng.choice([1, 2, 1 / 2, 2 / 3, 2 / 5, 6, *around(rng, np.ones(1)).repeat(3)])


def spread(rng, dtype, shape=(1, 1024)):
    """Random codes. Those of int16 have every magnitude."""
    codes = random_codes(rng, shape, dtype)
    return codes >> rng.integers(0, 12, shape).astype(dtype) if dtype == "int16" else codes


def unary(span, out_span, positive=False):
    def draw(rng, dtype):
        size = around(rng, span)
        zero = rng.integers(40) if positive else None
        x, codes = grid(rng, dtype, size, zero), spread(rng, dtype)
        if positive:
            codes = np.maximum(codes, x.zero_point(dtype))
        return [(codes, x)], grid(rng, dtype, out_span(size) * ratio(rng))

    return draw


def binary(out_span):
    def draw(rng, dtype):
        size = around(rng, 6)
        a, b = grid(rng, dtype, size), grid(rng, dtype, size * ratio(rng))
        codes = spread(rng, dtype, (1, 32, 128)), spread(rng, dtype, (1, 1, 128))
        codes[1][codes[1] == b.zero_point(dtype)] ^= 1
        return list(zip(codes, [a, b], strict=True)), grid(rng, dtype, out_span(size) * ratio(rng))

    return draw


def slopes(rng, dtype):
    (x, _), out = binary(abs)(rng, dtype)
    narrow = "int8" if dtype == "int16" else dtype
    alpha = grid(rng, narrow, rng.choice([2, 3, around(rng, 2)]))
    return [x, (random_codes(rng, (1, 1, 128), narrow), alpha)], out


def rows(length, out):
    def draw(rng, dtype):
        x, shape = grid(rng, dtype, around(rng, 12, 8)), (1, 64, length)
        steps = spread(rng, "int8", shape) >> rng.integers(0, 9, (1, 64, 1))
        codes = np.clip(int(x.zero_point(dtype)) + steps, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return [(codes.astype(dtype), x)], out

    return draw


def reduction(shape, out_span):
    def draw(rng, dtype):
        size = around(rng, 3)
        x, out = grid(rng, dtype, size), grid(rng, dtype, out_span(size) * ratio(rng))
        return [(random_codes(rng, shape, dtype), x)], out

    return draw


class Kernel(NamedTuple):
    """An operator, its op in `quant`, a source of operands, and the dtypes that it has."""

    name: str
    op: Callable
    draw: Callable
    in_litert: str
    in_micro: str = ""
    options: dict | None = None
    axes: tuple = ()


KERNELS = {
    "abs": Kernel("ABS", absolute, unary(8, abs), "int8 int16", "int8 int16"),
    "sqrt": Kernel("SQRT", sqrt, unary(8, math.sqrt, True), "int8 int16"),
    "rsqrt": Kernel("RSQRT", rsqrt, unary(8, lambda _: 6, True), "int8 int16", "int8 int16"),
    "exp": Kernel("EXP", exp, unary(3, lambda _: 16), "int8 int16"),
    "log": Kernel("LOG", log, unary(8, lambda _: 8), "int8 int16"),
    "elu": Kernel("ELU", elu, unary(8, lambda size: size / 2), "int8", "int8"),
    "gelu": Kernel(
        "GELU", lambda x, out: gelu(x, False, out), unary(8, math.sqrt), "int8 uint8 int16"
    ),
    "tanh gelu": Kernel(
        "GELU",
        lambda x, out: gelu(x, True, out),
        unary(8, math.sqrt),
        "int8 uint8 int16",
        options={"approximate": True},
    ),
    "relu_n1_to_1": Kernel(
        "RELU_N1_TO_1", lambda x, out: clip_to_one(x, -1, out), unary(3, abs), "int8 uint8"
    ),
    "relu_0_to_1": Kernel(
        "RELU_0_TO_1", lambda x, out: clip_to_one(x, 0, out), unary(3, abs), "int8 uint8"
    ),
    "prelu": Kernel("PRELU", prelu, slopes, "int8 uint8 int16", "int8 int16"),
    "div": Kernel(
        "DIV",
        lambda a, b, out: div(a, b, "relu6", out),
        binary(lambda _: 16),
        "int8 uint8 int16",
        "int8",
        {"fusedActivationFunction": "RELU6"},
    ),
    "squared_difference": Kernel(
        "SQUARED_DIFFERENCE",
        squared_difference,
        binary(lambda size: size**2),
        "int8",
        "int8 int16",
    ),
    "sum": Kernel(
        "SUM",
        lambda x, out: total(x, (1, 3), out),
        reduction((1, 3, 256, 2), lambda size: 4 * size),
        "int8 uint8 int16",
        "int8 int16",
        {"keepDims": True},
        (1, 3),
    ),
    "l2_normalization": Kernel(
        "L2_NORMALIZATION", l2_normalize, rows(5, Grid(1 / 128, 128)), "int8 uint8", "int8"
    ),
    "log_softmax": Kernel(
        "LOG_SOFTMAX", log_softmax, rows(20, Grid(1 / 16, 255)), "int8 uint8", "int8"
    ),
}

OWN_IN_XNNPACK = ("ELU", "SUM", "LOG_SOFTMAX", "REDUCE_PROD")
"""The others have one rule in both of LiteRT's interpreters, so one result is taken to both."""


def kernels():
    for key, kernel in KERNELS.items():
        runtimes = LITERT if kernel.name in OWN_IN_XNNPACK else ["litert_reference"]
        pairs = [(runtime, dtype) for runtime in runtimes for dtype in kernel.in_litert.split()]
        pairs += [("tflite_micro", dtype) for dtype in kernel.in_micro.split()]
        for runtime, dtype in pairs:
            quick = (runtime, dtype) == ("litert_reference", "int8")
            marks = [] if quick else [pytest.mark.slow]
            marks += [needs_checked_libm] * (kernel.name in ("EXP", "LOG", "ELU", "GELU"))
            yield pytest.param(kernel, runtime, dtype, id=f"{key}-{runtime}-{dtype}", marks=marks)


def in_haste(f):
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})


def assert_exact(kernel, function, runtime, dtype, trials):
    """Run all the trials side by side in one model, and one after another through `function`."""
    ops, actual = [], []
    for operands, out in trials:
        arrays = [qarray(runtime, *operand) for operand in operands]
        actual.append(np.asarray(function(*arrays, out.params(runtime, dtype)).values))
        inputs = [x.tensor(codes.shape, codes.dtype) for codes, x in operands]
        inputs += [constant(kernel.axes)] if kernel.axes else []
        result = out.tensor(actual[-1].shape, dtype)
        ops.append(Op(kernel.name, inputs, [result], **kernel.options or {}))
    codes = [codes for operands, _ in trials for codes, _ in operands]
    shared = runtime in LITERT and kernel.name not in OWN_IN_XNNPACK
    for oracle in LITERT if shared else [runtime]:
        expected = np.stack(run_tflite(build_tflite(ops), codes, oracle))
        assert len(np.unique(expected)) > 100
        helpers.assert_same(np.stack(actual), expected)


@pytest.mark.parametrize(("kernel", "runtime", "dtype"), list(kernels()))
def test_the_codes_are_those_of_the_runtime(kernel, runtime, dtype, rng):
    trials = [kernel.draw(rng, dtype) for _ in range(TRIALS)]
    needs_known_scales = kernel.name in ("DIV", "RSQRT")
    assert_exact(
        kernel, kernel.op if needs_known_scales else in_haste(kernel.op), runtime, dtype, trials
    )


@pytest.mark.parametrize("runtime", TFLITE)
def test_rsqrt_combines_its_scales_in_float64(runtime):
    """At these scales, a float32 root or product would change a code."""
    scales = [(0.03205332, 0.011846412), (0.043439973, 0.023763973), (0.040163364, 0.012022011)]
    trials = [([(every_code("int8"), Grid(x, 0))], Grid(out, 0)) for x, out in scales]
    assert_exact(KERNELS["rsqrt"], rsqrt, runtime, "int8", trials)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", LITERT)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_products_are_those_of_the_runtime(runtime, dtype, rng):
    draw = reduction((1, 2, 512, 2), lambda size: size**4 / 16)
    kernel = Kernel("REDUCE_PROD", product, draw, dtype, "", {"keepDims": True}, (1, 3))
    trials = [draw(rng, dtype) for _ in range(3)]
    trials[0] = reduction((1, 1, 512, 1), abs)(rng, dtype)
    assert_exact(kernel, lambda x, out: product(x, (1, 3), out), runtime, dtype, trials)


@pytest.mark.parametrize(
    ("runtime", "dtype"),
    [*((r, d) for r in LITERT for d in ("int8", "uint8", "int16")), ("tflite_micro", "int8")],
)
def test_comparisons_see_what_the_runtime_does(runtime, dtype, rng):
    name, compare = ("EQUAL", operator.eq) if dtype == "int16" else ("LESS", operator.lt)
    function = in_haste(lambda a, b: compare(comparable(a), comparable(b)))
    for trial in range(10):
        operands, _ = binary(abs)(rng, dtype)
        if trial < 3 and runtime in LITERT:  # TFLite Micro aborts at these scales.
            operands = [(codes, Grid(np.float32(1.1 * 3**trial), x.zero)) for codes, x in operands]
        inputs = [x.tensor(codes.shape, dtype) for codes, x in operands]
        model = build_tflite([Op(name, inputs, [Tensor(inputs[0].shape, np.bool_)])])
        (expected,) = run_tflite(model, [codes for codes, _ in operands], runtime)
        helpers.assert_same(function(*(qarray(runtime, *x) for x in operands)), expected)


@needs_checked_libm
@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (libm.sqrtf, 0, 1e6),
        (libm.logf, 0, 1e6),
        (libm.erfcf, -7, 7),
        (libm.expm1f, -20, 0),
    ],
)
def test_float_functions_have_the_bits_of_the_c_library(function, low, high, rng):
    oracle = getattr(ctypes.CDLL("libm.so.6"), function.__name__)
    oracle.restype, oracle.argtypes = ctypes.c_float, [ctypes.c_float]
    x = np.float32(rng.uniform(low, high, 60000) * np.geomspace(1e-4, 1, 60000) ** 2)
    x = np.concatenate([x, np.float32(rng.uniform(low, high, 20000))])
    expected = np.float32([oracle(value) for value in x.tolist()])
    helpers.assert_same(jax.jit(function)(x), expected)
