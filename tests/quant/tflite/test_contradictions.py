"""A file that says what its runtime ignores or refuses gives that runtime's values, or no model."""

from functools import partial

import numpy as np
import pytest

import quant
from tests.quant.models import Builder, raw
from tests.quant.oracles import TFLITE_RUNTIMES, constant, run_tflite

WEIGHTED = {
    "CONV_2D": ((3, 2, 2, 4), (1, 5, 4, 3), {}),
    "DEPTHWISE_CONV_2D": ((1, 2, 2, 8), (1, 5, 4, 8), {"depthMultiplier": 2}),
    "FULLY_CONNECTED": ((3, 80), (1, 3), {}),
}


def weights_with(b, x, kind, zero_point, per_channel):
    kernel, shape, options = WEIGHTED[kind]
    b.weighted(kind, x, kernel, shape, **options)
    _, weights, bias = b.ops[-1].inputs
    weights.zero_point = zero_point
    weights.scale = weights.scale[0] * np.linspace(1, 2, shape[-1] if per_channel else 1)
    bias.scale = weights.scale * x.scale


def multiplier(b, x, value):
    b.weighted("DEPTHWISE_CONV_2D", x, (1, 2, 2, 8), (1, 5, 4, 8), depthMultiplier=value)


def joined_with_relu(b, x):
    b.add("CONCATENATION", [x, x], b.like(x, (1, 10, 4, 4)), axis=1, fusedActivationFunction="RELU")


def joined_and_rescaled(b, x):
    b.add("CONCATENATION", [x, x], b.tensor((1, 10, 4, 4)), axis=1)


def other_probabilities(b, x, kind, **options):
    b.add(kind, [x], b.tensor(x.shape, 0.01, -20), **options)


def both_samplings(b, x):
    result = b.like(x, (1, 7, 6, 4))
    b.add(
        "RESIZE_BILINEAR", [x, constant([7, 6])], result, alignCorners=True, halfPixelCenters=True
    )


POOL = {"filterHeight": 2, "filterWidth": 2, "strideH": 1, "strideW": 1}
MOVING = {
    "MAX_POOL_2D": ([], (1, 5, 4, 4), POOL),
    "AVERAGE_POOL_2D": ([], (1, 5, 4, 4), POOL),
    "PAD": ([[[0, 0], [1, 0], [0, 0], [0, 0]]], (1, 6, 4, 4), {}),
    "TRANSPOSE": ([[0, 2, 1, 3]], (1, 4, 5, 4), {}),
    "RESIZE_BILINEAR": ([[7, 6]], (1, 7, 6, 4), {}),
}


def relabelled(b, x, kind):
    settings, shape, options = MOVING[kind]
    b.add(kind, [x, *map(constant, settings)], b.tensor(shape), **options)


CASES = {
    **{
        f"{kind} of {np.dtype(dtype)} to other parameters": (dtype, partial(relabelled, kind=kind))
        for kind in MOVING
        for dtype in (np.int8, np.uint8)
    },
    **{
        f"{kind} with a zero point, {per_channel=}": (
            np.int8,
            partial(weights_with, kind=kind, zero_point=20, per_channel=per_channel),
        )
        for kind in WEIGHTED
        for per_channel in (False, True)
    },
    **{
        f"{kind} of uint8 per channel": (
            np.uint8,
            partial(weights_with, kind=kind, zero_point=128, per_channel=True),
        )
        for kind in WEIGHTED
    },
    **{
        f"multiplier {value} in {np.dtype(dtype)}": (dtype, partial(multiplier, value=value))
        for value in (0, 1)
        for dtype in (np.int8, np.uint8, np.float32)
    },
    **{f"joined with relu in {np.dtype(t)}": (t, joined_with_relu) for t in (np.int8, np.float32)},
    "joined and rescaled": (np.int8, joined_and_rescaled),
    "softmax": (np.int8, partial(other_probabilities, kind="SOFTMAX", beta=1.0)),
    "logistic": (np.int8, partial(other_probabilities, kind="LOGISTIC")),
    "both samplings": (np.float32, both_samplings),
}


@pytest.mark.parametrize(
    ("case", "runtime"),
    [
        (case, runtime)
        for case, (dtype, _) in CASES.items()
        for runtime in TFLITE_RUNTIMES
        if (dtype, runtime) != (np.uint8, "tflite_micro")  # It has no uint8 kernels to match.
    ],
)
def test_load_refuses_just_what_the_runtime_does_not_compute_as_written(case, runtime):
    dtype, add_layer = CASES[case]
    b = Builder(dtype)
    add_layer(b, b.tensor((1, 5, 4, 4)))
    data = b.build()
    x = np.random.default_rng(0).integers(-128, 128, (1, 5, 4, 4)).astype(dtype)
    try:
        (expected,) = run_tflite(data, [x], runtime)
    except RuntimeError:
        expected = None

    try:
        model = quant.tflite.load(data, runtime)
    except ValueError as error:
        assert f"has what {runtime} would ignore or refuse: {b.ops[0].name} with" in str(error)
        if expected is not None:  # Then the runtime is far from what the file says.
            as_written = raw(quant.tflite.load(data, "onnxruntime")(x))
            assert not np.allclose(as_written.astype(float), expected, atol=2)
    else:
        assert expected is not None
        np.testing.assert_allclose(raw(model(x)), expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "option"), [("SOFTMAX", "beta"), ("LEAKY_RELU", "alpha")])
def test_an_option_that_no_integer_kernel_takes_is_refused_at_load(kind, option):
    b = Builder(np.int8)
    b.add(kind, [b.tensor((1, 4))], b.tensor((1, 4), 1 / 256, -128), **{option: -np.inf})
    with pytest.raises(ValueError, match=f"{kind} with an? {option} of -inf"):
        quant.tflite.load(b.build())


def test_both_samplings_of_codes_are_refused_at_load():
    b = Builder(np.int8)
    both_samplings(b, b.tensor((1, 5, 4, 4)))
    with pytest.raises(ValueError, match="RESIZE_BILINEAR with both align_corners and"):
        quant.tflite.load(b.build(), "litert_xnnpack")
