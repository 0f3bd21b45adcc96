"""The SVDF against the live runtimes, call after call, and its gradients through time."""

from functools import partial

import numpy as np
import pytest

from tests.quant.oracles import build_tflite, stream_tflite
from tests.quant.recurrent import references
from tests.quant.recurrent.checks import (
    MICRO,
    REFERENCE,
    XNNPACK,
    check_training,
    compare,
    real,
    refuses,
    slow,
)
from tests.quant.recurrent.files import frames, svdf


@pytest.mark.parametrize(
    ("runtime", "kind", "options"),
    [
        (REFERENCE, "int8", {}),
        (REFERENCE, "float32", {"fusedActivationFunction": "TANH", "bias": False}),
        slow(XNNPACK, "int8", {"rank": 1, "bias": False}),
        slow(MICRO, "int8", {"memory": np.int8, "rank": 3, "fusedActivationFunction": "NONE"}),
        slow(MICRO, "float32", {}),
        slow(XNNPACK, "hybrid", {"asymmetricQuantizeInputs": True}),
    ],
)
def test_calls_match_the_runtime(rng, runtime, kind, options):
    op = svdf(rng, kind, batch=200, **options)
    compare(rng, op, runtime, calls=12, atol=0 if kind == "int8" else 1e-5)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_it_trains_through_time_as_the_float_layer(rng, tmp_path):
    op, ranges = svdf(rng, "int8"), {}
    for name, x in ("memory_range", op.inputs[4]), ("output_range", op.outputs[0]):
        codes = np.iinfo(x.dtype)
        ranges[name] = real(x, np.array([codes.min - 0.5, codes.max + 0.5]))
    check_training(rng, op, REFERENCE, partial(references.svdf, **ranges), 0.001, tmp_path, calls=7)


@pytest.mark.parametrize(
    ("runtime", "kind", "options", "message"),
    [
        (XNNPACK, "int8", {"fusedActivationFunction": "NONE"}, "an activation other than relu"),
        (MICRO, "hybrid", {}, "hybrid weights"),
        (REFERENCE, "float32", {"rank": 4}, "its rank must divide its 6 filters"),
    ],
)
def test_load_refuses_what_the_runtime_does(rng, runtime, kind, options, message):
    op = svdf(rng, kind, **options)
    refuses(op, runtime, message)
    with pytest.raises(RuntimeError):
        stream_tflite(build_tflite([op]), frames(rng, op, 1), runtime)


def test_only_tflite_micro_has_a_kernel_for_an_int8_state(rng):
    refuses(svdf(rng, "int8", memory=np.int8), REFERENCE, "an int8 state")
