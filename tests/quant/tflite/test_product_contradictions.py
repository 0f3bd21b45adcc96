"""What runtimes ignore or refuse in layers with int16 codes, or with hybrid or int4 weights."""

import numpy as np
import pytest

import quant
from tests.quant.model.product_cases import CONV, DENSE, DEPTHWISE, MATMUL, TRANSPOSED, Product
from tests.quant.models import raw
from tests.quant.oracles import TFLITE_RUNTIMES, Op, Tensor, build_tflite, constant, run_tflite
from tests.quant.tflite.editing import edited

REFERENCE, XNNPACK, MICRO = TFLITE_RUNTIMES
LITERT = REFERENCE, XNNPACK
SHAPE = (1, 4, 4, 8)
POOL = {"filterHeight": 3, "filterWidth": 2, "strideH": 1, "strideW": 1}


def wide(scale=0.001, zero_point=0, shape=SHAPE):
    return Tensor(shape, np.int16, scale, zero_point)


def shifted(kind, *settings, inputs=1, shape=SHAPE, **options):
    """An int16 layer whose tensors all have a zero point."""
    operands = [wide(zero_point=70) for _ in range(inputs)] + [*map(constant, settings)]
    return [Op(kind, operands, [wide(zero_point=70, shape=shape)], **options)]


def shifted_product(kind, bias="int64"):
    product = Product(kind, "int16", "int8", bias, per_channel=False)
    product.input.zero_point, product.output.zero_point = 70, -9
    return product.ops


def relabelled(kind, *settings, shape=SHAPE, **options):
    return [Op(kind, [wide(), *map(constant, settings)], [wide(0.002, shape=shape)], **options)]


def powers(kind, a, b, result):
    return [Op(kind, [wide(2.0**a), wide(2.0**b)], [wide(2.0**result)])]


def one_scale(*kinds, **others):
    return Product(*kinds, per_channel=False, **others).ops


def cases():
    """Layers, with the runtimes that refuse them and those that compute them as written."""
    everywhere, only_micro = (TFLITE_RUNTIMES, ()), (LITERT, [MICRO])
    only_litert, as_int32 = ([MICRO], LITERT), {"quantizedBiasType": "INT32"}
    padded, resized = (1, 5, 4, 8), (1, 7, 5, 8)
    return [
        (shifted("ADD", inputs=2), *only_micro),
        (shifted("SUB", inputs=2), *only_micro),
        (shifted("MEAN", [1, 2], shape=(1, 8)), *only_micro),
        (shifted("LEAKY_RELU", alpha=0.2), *only_micro),
        (shifted("RELU6"), *only_micro),
        (shifted("QUANTIZE"), *only_micro),
        ([Op("DEQUANTIZE", [wide(zero_point=70)], [Tensor(SHAPE, np.float32)])], *only_micro),
        (shifted_product(DENSE), *only_micro),
        (shifted("MUL", inputs=2), *everywhere),
        (shifted("RELU"), *everywhere),
        (shifted("CONCATENATION", inputs=2, shape=(1, 8, 4, 8), axis=1), *everywhere),
        ([Op("TANH", [wide(zero_point=70)], [wide(2.0**-15)])], *everywhere),
        *((shifted_product(kind), *everywhere) for kind in (CONV, DEPTHWISE, TRANSPOSED)),
        (shifted_product(MATMUL, bias=None), *everywhere),
        (shifted("PAD", [[0, 0], [1, 0], [0, 0], [0, 0]], shape=padded), *only_litert),
        (shifted("MAX_POOL_2D", **POOL), (), TFLITE_RUNTIMES),
        (shifted("AVERAGE_POOL_2D", **POOL), (), TFLITE_RUNTIMES),
        (shifted("RESIZE_NEAREST_NEIGHBOR", [7, 5], shape=resized), (), TFLITE_RUNTIMES),
        (relabelled("RESIZE_BILINEAR", [7, 5], shape=resized), (), LITERT),
        (relabelled("MAX_POOL_2D", **POOL), *only_litert),
        ([Op("CONCATENATION", [wide(), wide(0.002)], [wide(shape=(2, 4, 4, 8))])], *everywhere),
        (powers("ADD", -9, -9, -8), *only_micro),
        (powers("SUB", -8, -9, -9), *only_micro),
        (powers("ADD", -8, -9, -8), (), TFLITE_RUNTIMES),
        (one_scale(DENSE, "int16", "int8", "int64", options=as_int32), *only_micro),
        (one_scale(TRANSPOSED, "int16", "int8", "int32"), *only_litert),
        (one_scale(TRANSPOSED, "int8", "int8", zero_point=5), *everywhere),
        (one_scale(DENSE, "int8", "int4", zero_point=-1), LITERT, ()),
        (one_scale(MATMUL, "float32", "int8", computed=("weights",)), [XNNPACK], [REFERENCE]),
        (Product(MATMUL, "int8", "int8").ops, *everywhere),
    ]


def draw(rng, ops):
    written = [tensor for op in ops for tensor in op.outputs]
    fed = [t for op in ops for t in op.inputs if t and t.data is None and t not in written]
    spreads = {"float32": 1, "int8": 8, "int16": 900}
    return [rng.normal(0, spreads[np.dtype(t.dtype).name], t.shape).astype(t.dtype) for t in fed]


def run(data, inputs, runtime):
    try:
        return run_tflite(data, inputs, runtime)[0]
    except RuntimeError:
        return None


def test_each_refusal_names_its_layer():
    for ops, refusing, _ in cases():
        data, kind = build_tflite(ops), ops[-1].name
        for runtime in refusing:
            with pytest.raises(ValueError, match=f"would ignore or refuse: {kind} with"):
                quant.tflite.load(data, runtime)


@pytest.mark.slow
def test_a_runtime_that_runs_a_refused_layer_is_far_from_what_it_says(rng):
    for ops, refusing, _ in cases():
        data, inputs = build_tflite(ops), draw(rng, ops)
        results = [y for runtime in refusing if (y := run(data, inputs, runtime)) is not None]
        if results:
            written = np.float64(raw(quant.tflite.load(data, "onnxruntime")(*inputs)))
            steps = 0.1 if results[0].dtype == np.float32 else 2
            assert all(abs(y - written).max() > steps for y in results), ops[-1].name


@pytest.mark.parametrize(
    "runtime", [REFERENCE, *(pytest.param(r, marks=pytest.mark.slow) for r in (XNNPACK, MICRO))]
)
def test_the_rest_have_the_runtimes_bits(runtime, rng):
    layers = [ops for ops, _, computing in cases() if runtime in computing]
    ops = [op for some in layers for op in some]
    data, inputs = build_tflite(ops), draw(rng, ops)
    found, expected = quant.tflite.load(data, runtime)(*inputs), run_tflite(data, inputs, runtime)
    for some, got, want in zip(layers, found, expected, strict=True):
        np.testing.assert_array_equal(raw(got), want, some[-1].name, strict=True)


@pytest.mark.parametrize(
    ("kind", "zero_point"), [(DENSE, 9), (CONV, 9), (TRANSPOSED, 9), (MATMUL, 9), (DEPTHWISE, 0)]
)
def test_hybrid_weights_that_no_kernel_reads_are_refused_everywhere(kind, zero_point, rng):
    bias = None if kind == MATMUL else "float32"
    product = Product(kind, "float32", "int8", bias, per_channel=False, zero_point=zero_point)
    if kind == DEPTHWISE:
        product.kernel.axis = 3  # With any other, LiteRT reads past the end of the scales.
    data, x = build_tflite(product.ops), product.draw(rng, 1)
    if (y := run(data, [x], REFERENCE)) is not None:
        product.kernel.zero_point = 0
        np.testing.assert_array_equal(y, run(build_tflite(product.ops), [x], REFERENCE))
    for runtime in (*TFLITE_RUNTIMES, "onnxruntime"):
        with pytest.raises(ValueError, match=f"{kind} with hybrid weights with"):
            quant.tflite.load(data, runtime)


def test_a_sum_without_a_table_of_options_does_not_shift(rng):
    def drop_options(file):
        (operator,) = file.subgraphs[0].operators
        operator.builtinOptionsType, operator.builtinOptions = 0, None

    ops = powers("ADD", -8, -9, -8)
    data, inputs = edited(build_tflite(ops), drop_options), draw(rng, ops)
    (expected,) = run_tflite(data, inputs)
    assert (expected != run_tflite(build_tflite(ops), inputs)[0]).any()
    np.testing.assert_array_equal(raw(quant.tflite.load(data)(*inputs)), expected)


def test_xnnpack_takes_uint8_weights_only_if_they_name_axis_0(rng):
    products = [Product(DEPTHWISE, "uint8", "uint8", "int32", per_channel=False) for _ in "ab"]
    products[1].kernel.axis = 3
    data, x = build_tflite(products[0].ops + products[1].ops), products[0].draw(rng, 1)
    expected = run_tflite(data, [x, x], XNNPACK)
    assert (expected[0] != expected[1]).any()
    np.testing.assert_array_equal([*map(raw, quant.tflite.load(data, XNNPACK)(x, x))], expected)


def test_the_kernel_that_litert_keeps_for_4_bits_is_refused():
    ops = Product(DENSE, "float32", "int4", "float32", computed=("bias",)).ops
    with pytest.raises(ValueError, match="hybrid int4 weights and a computed bias"):
        quant.tflite.load(build_tflite(ops), XNNPACK)
