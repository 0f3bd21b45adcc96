"""Every op against the live runtimes, on inputs that sit on rounding boundaries."""

from functools import partial

import jax
import numpy as np
import pytest

import quant
from tests import helpers
from tests.onnx_cases import node_cases
from tests.quant import oracles
from tests.quant.ops import exact
from tests.quant.oracles import Op, Tensor

REFERENCE, XNNPACK, MICRO, ORT = *oracles.TFLITE_RUNTIMES, "onnxruntime"
# TFLite Micro has no uint8 arithmetic.
KERNELS = [(r, t) for r in (REFERENCE, XNNPACK, ORT) for t in ("int8", "uint8")] + [(MICRO, "int8")]
every_kernel = pytest.mark.parametrize(("runtime", "dtype"), KERNELS)


def all_codes(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)


def params(rng, scale, dtype, runtime):
    return quant.QParams(scale, rng.choice(all_codes(dtype)[30:-30]), dtype, runtime=runtime)


def tensor(p, shape):
    return Tensor(shape, p.dtype, p.scale, p.zero_point)


def onnx_inputs(*items):
    """Codes, scale and zero point of each `QArray`, and the last two of each `QParams`."""
    inputs = []
    for item in items:
        if isinstance(item, quant.QArray):
            inputs, item = [*inputs, np.asarray(item.values)], item.params
        inputs += [item.scale.squeeze(), item.zero_point.squeeze().astype(item.dtype)]
    return inputs


def assert_reproduces(op, trials, expected):
    """`op` gives the expected codes for each trial: operands of one shape, then `out`."""

    first, *rest = trials[0]

    def codes(*trial):
        return op(*trial[:-1], out=trial[-1]).values

    @jax.jit
    def traced_and_constant(values, *trial):
        return codes(*trial), codes(quant.QArray(values, first.params), *rest)

    traced, constant = zip(*(traced_and_constant(first.values, *t) for t in trials), strict=True)
    helpers.assert_same(traced, expected)
    helpers.assert_same(constant[0], expected[0])


def live_elementwise(name, a, b, out, activation=None):
    if out.runtime == ORT and name != "sub":
        inputs = onnx_inputs(a, b, out)
        return oracles.run_onnx(f"QLinear{name.title()}", inputs, domain="com.microsoft")
    if out.runtime == ORT:
        reals = [oracles.run_onnx("DequantizeLinear", onnx_inputs(q)) for q in (a, b)]
        difference = oracles.run_onnx("Sub", reals)
        return oracles.run_onnx("QuantizeLinear", [difference, *onnx_inputs(out)])
    inputs = [tensor(q.params, q.shape) for q in (a, b)]
    result = tensor(out, np.broadcast_shapes(a.shape, b.shape))
    op = Op(name.upper(), inputs, [result], fusedActivationFunction=activation or "NONE")
    return oracles.run_tflite(oracles.build_tflite([op]), [a.values, b.values], out.runtime)[0]


def pairs_of_codes(rng, name, runtime, dtype, shapes, count):
    """Operands whose scales are in small whole ratios, so that many results are near ties."""
    trials = []
    for i in range(count):
        sa, sb, scale = rng.integers(1, 13, 3) * rng.uniform(0.01, 0.1)
        if name == "mul":
            scale = sa * sb * 2 * rng.integers(1, 50)
        elif i == 1:
            sa /= 2**14  # Too small for XNNPACK, which hands the op back.
        pa, pb, out = (params(rng, s, dtype, runtime) for s in (sa, sb, scale))
        a, b = (np.resize(all_codes(dtype), shape) for shape in shapes)
        trials.append((quant.QArray(a.T.reshape(a.shape).copy(), pa), quant.QArray(b, pb), out))
    return trials


@every_kernel
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
@pytest.mark.slow
def test_elementwise_on_every_pair_of_codes(rng, name, runtime, dtype):
    trials = pairs_of_codes(rng, name, runtime, dtype, [(256, 256)] * 2, 30)
    expected = [live_elementwise(name, *trial) for trial in trials]
    assert_reproduces(getattr(quant, name), trials, expected)


@pytest.mark.parametrize(
    ("name", "runtime", "shapes"),
    [(name, r, [(256, 1), (256,)]) for name in ("sub", "mul") for r in (REFERENCE, XNNPACK, MICRO)]
    + [  # The shapes decide which operand ONNX Runtime adds first.
        ("add", ORT, shapes)
        for shapes in [
            [(256, 1), (256,)],
            [(), (256,)],
            [(256, 1), ()],
            [(256, 1), (1,)],
            [(256, 1, 1), (1, 256, 1)],
            [(1, 256, 1), (256, 1, 1)],
        ]
    ],
    ids=str,
)
@pytest.mark.slow
def test_elementwise_broadcasting(rng, name, runtime, shapes):
    for a, b, out in pairs_of_codes(rng, name, runtime, "int8", shapes, 30):
        result = getattr(quant, name)(a, b, out=out)
        helpers.assert_same(result.values, live_elementwise(name, a, b, out))


@pytest.mark.parametrize("runtime", oracles.TFLITE_RUNTIMES)
@pytest.mark.parametrize("activation", ["relu6", "relu_n1_to_1"])
def test_activation_bounds_on_ties(rng, activation, runtime):
    trials, top = [], 6 if activation == "relu6" else 1
    for steps in rng.integers(1, 100, 30) + 0.5:
        pa, out = (params(rng, s, "int8", runtime) for s in (0.1, top / steps))
        a, b = (
            quant.QArray(all_codes("int8"), pa),
            quant.QArray([1], quant.QParams(2, 0, runtime=runtime)),
        )
        trials.append((a, b, out))
    expected = [live_elementwise("mul", *trial, activation) for trial in trials]
    assert_reproduces(partial(quant.mul, activation=activation), trials, expected)


@pytest.mark.parametrize(
    ("runtime", "source", "target"),
    [(r, t, u) for r, t in KERNELS for u in ("int8", "uint8")] + [(MICRO, "uint8", "int8")],
)
def test_requantize(rng, source, target, runtime):
    ratios = [
        0.5,
        1 / 300,
        200,
        1,
        1 / 256,
        128,
        *(rng.integers(1, 13, 30) / rng.integers(1, 13, 30)),
    ]
    trials, expected = [], []
    for ratio in ratios:
        scale = rng.uniform(0.01, 0.1)
        x = quant.QArray(all_codes(source), params(rng, scale * ratio, source, runtime))
        out = params(rng, scale, target, runtime)
        trials.append((x, out))
        if runtime == ORT:
            real = oracles.run_onnx("DequantizeLinear", onnx_inputs(x))
            expected.append(oracles.run_onnx("QuantizeLinear", [real, *onnx_inputs(out)]))
        else:
            op = Op("QUANTIZE", [tensor(x.params, x.shape)], [tensor(out, x.shape)])
            expected += oracles.run_tflite(oracles.build_tflite([op]), [x.values], runtime)
    assert_reproduces(quant.requantize, trials, expected)


def layer(rng, runtime, dtype, x_shape, w_shape, channel_axes, product, per_channel):
    """A layer whose bias puts one output of each channel on a tie, and the others around it."""
    x_params = params(rng, rng.uniform(0.01, 0.1), dtype, runtime)
    scale = rng.uniform(0.001, 0.002, w_shape[-channel_axes:] if per_channel else ())
    # Only uint8 weights have a zero point in LiteRT.
    w_params = quant.QParams(scale, 0 if dtype == "int8" else 125, dtype, runtime=runtime)
    x, w = (
        quant.QArray((p.zero_point + rng.integers(-n, n, shape, endpoint=True)).astype(dtype), p)
        for p, n, shape in ((x_params, 3, x_shape), (w_params, 2, w_shape))
    )
    out = params(rng, x.scale * 0.001 * 2 ** rng.uniform(2, 23), dtype, runtime)
    total = product(exact.steps(x), exact.steps(w))
    channels = total.shape[-1]
    ties = (rng.integers(-100, 100, channels) + 0.5) * out.scale / x.scale / w.scale.ravel()
    return x, w, (np.rint(ties) - total.reshape(-1, channels)[0]).astype(np.int32), out


def live_tflite(name, x, w, bias, out, shape, weights, axis, **options):
    scale = w.scale.ravel()
    axis = axis if scale.size > 1 else 0
    weights = oracles.constant(weights, scale, w.zero_point.flat[0], axis)
    inputs = [tensor(x.params, x.shape), weights, oracles.constant(bias, x.scale * scale)]
    model = oracles.build_tflite([Op(name, inputs, [tensor(out, shape)], **options)])
    return oracles.run_tflite(model, [x.values], out.runtime)[0]


def live_onnx_conv(x, w, bias, out, weights, **attributes):
    inputs = [*onnx_inputs(x, w, out), bias]
    inputs[0], inputs[3] = np.moveaxis(inputs[0], -1, 1), np.moveaxis(weights, (-1, -2), (0, 1))
    inputs[4], inputs[5] = inputs[4].ravel(), inputs[5].ravel()
    y = oracles.run_onnx("QLinearConv", inputs, constants=range(1, 9), **attributes)
    return np.moveaxis(y, 1, -1)


# LiteRT has per-channel weights only in int8.
LAYERS = [(r, t, t == "int8" or r == ORT) for r, t in KERNELS]


@pytest.mark.parametrize(
    ("runtime", "dtype", "per_channel"),
    [*LAYERS, (REFERENCE, "int8", False), (MICRO, "int8", False)],
)
def test_matmul(rng, runtime, dtype, per_channel):
    make = partial(layer, rng, runtime, dtype, (40, 5), (5, 64), 1, np.matmul, per_channel)
    trials = [make() for _ in range(12)]
    if runtime == ORT:  # QLinearMatMul has no bias, so a small ratio makes the ties instead.
        trials = [
            (x, w, params(rng, x.scale * w.scale.flat[0] * 2 * (i % 3 + 1), dtype, runtime))
            for i, (x, w, _, _) in enumerate(trials)
        ]
        expected = [oracles.run_onnx("QLinearMatMul", onnx_inputs(*trial)) for trial in trials]
    else:
        expected = [
            live_tflite("FULLY_CONNECTED", x, w, *rest, (40, 64), np.asarray(w.values).T, 0)
            for x, w, *rest in trials
        ]
    assert_reproduces(quant.matmul, trials, expected)


@pytest.mark.parametrize(("runtime", "steps"), [(REFERENCE, 1), (XNNPACK, 0), (MICRO, 0), (ORT, 0)])
def test_matmul_against_the_batched_kernel(rng, runtime, steps):
    """LiteRT's BATCH_MATMUL rounds twice, unlike its FULLY_CONNECTED, which `matmul` follows."""
    for ratio in (6, 10, 96):
        pb = quant.QParams(0.02, 0, runtime=runtime)
        a = quant.QArray(
            rng.integers(-128, 128, (2, 64, 3), np.int8), params(rng, 0.3, "int8", runtime)
        )
        b = quant.QArray(rng.integers(-3, 4, (2, 3, 64), np.int8), pb)
        out = params(rng, 0.006 * ratio, "int8", runtime)
        if runtime == ORT:
            expected = oracles.run_onnx("QLinearMatMul", onnx_inputs(a, b, out))
        else:
            inputs = [tensor(q.params, q.shape) for q in (a, b)]
            model = oracles.build_tflite([Op("BATCH_MATMUL", inputs, [tensor(out, (2, 64, 64))])])
            (expected,) = oracles.run_tflite(model, [a.values, b.values], runtime)
        assert abs(np.int32(quant.matmul(a, b, out=out).values) - expected).max() <= steps


@pytest.mark.parametrize(("runtime", "dtype", "per_channel"), LAYERS)
@pytest.mark.parametrize("name", ["conv", "depthwise_conv"])
@pytest.mark.slow
def test_convolution(rng, name, runtime, dtype, per_channel):
    layout = {"strides": (2, 1), "padding": "same", "dilation": (1, 2)}
    dense = name == "conv"
    groups = 2 if dense and dtype == "int8" and runtime != MICRO else 1
    shape, options = (
        ((3, 2, 16 // groups, 64), {"groups": groups}) if dense else ((3, 2, 16, 4), {})
    )
    product = partial(getattr(exact, name), **layout, **options)
    make = partial(layer, rng, runtime, dtype, (2, 6, 7, 16), shape, 2 - dense, product)
    trials, expected = [make(per_channel) for _ in range(8)], []
    tflite = {"strideH": 2, "strideW": 1, "dilationWFactor": 2, "padding": "SAME"}
    onnx = {"strides": (2, 1), "dilations": (1, 2), "pads": (0, 1, 1, 1)}
    for trial in trials:
        weights = np.asarray(trial[1].values).reshape(3, 2, -1, 64)
        if runtime == ORT:
            y = live_onnx_conv(*trial, weights, group=groups if dense else 16, **onnx)
        elif dense:
            y = live_tflite(
                "CONV_2D", *trial, (2, 3, 7, 64), np.moveaxis(weights, 3, 0), 0, **tflite
            )
        else:
            weights, tflite["depthMultiplier"] = np.moveaxis(weights, 2, 0), 4
            y = live_tflite("DEPTHWISE_CONV_2D", *trial, (2, 3, 7, 64), weights, 3, **tflite)
        expected.append(y)
    assert_reproduces(partial(getattr(quant, name), **layout, **options), trials, expected)


def test_onnx_quantized_node_cases():
    cases = node_cases("QLinearMatMul", "QLinearConv")
    assert len(cases) >= 9
    for case in cases:
        x, *_, w = case.inputs[:4]
        px, pw, out = (
            quant.QParams(scale.squeeze(), zero.squeeze(), zero.dtype, runtime=ORT)
            for scale, zero in (case.inputs[i : i + 2] for i in (1, 4, 6))
        )
        if case.op_type == "QLinearMatMul":
            y = quant.matmul(quant.QArray(x, px), quant.QArray(w, pw), out=out).values
        else:
            x, w = (
                quant.QArray(x, px).transpose(0, 2, 3, 1),
                quant.QArray(w, pw).transpose(2, 3, 1, 0),
            )
            y = quant.conv(x, w, out=out).values.transpose(0, 3, 1, 2)
        helpers.assert_same(y, case.outputs[0])


def test_onnx_integer_node_cases():
    """These give the accumulator. A bias that cancels it leaves zero only if it is exact."""
    cases = node_cases("MatMulInteger", "ConvInteger")
    assert len(cases) >= 3
    unit = quant.QParams(1, 0, runtime=ORT)
    for case in cases:
        x, w, *zeros = case.inputs
        px, pw = (quant.QParams(1, z, x.dtype, runtime=ORT) for z in (*zeros, 0)[:2])
        if case.op_type == "MatMulInteger":
            y = quant.matmul(quant.QArray(x, px), quant.QArray(w, pw), -case.outputs[0], out=unit)
        else:
            x, w = (
                quant.QArray(x.transpose(0, 2, 3, 1), px),
                quant.QArray(w.transpose(2, 3, 1, 0), pw),
            )
            padding = np.reshape(case.attributes.get("pads", [0] * 4), (2, 2)).T.tolist()
            y = quant.conv(x, w, -case.outputs[0].transpose(0, 2, 3, 1), padding=padding, out=unit)
        assert y.size == case.outputs[0].size
        assert not y.values.any()
