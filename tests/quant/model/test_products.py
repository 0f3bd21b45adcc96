"""Hybrid, int4 and computed weights, int16 activations, and the shapes of transposed convolutions.

The layers of a test run side by side in one model, against the live runtimes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import quant
from tests import helpers
from tests.quant.model.layer_cases import real
from tests.quant.model.product_cases import CONV, DENSE, DEPTHWISE, MATMUL, TRANSPOSED, Product
from tests.quant.models import raw
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite

REFERENCE, XNNPACK, MICRO = "litert_reference", "litert_xnnpack", "tflite_micro"
slow = partial(pytest.param, marks=pytest.mark.slow)
one_scale = partial(Product, per_channel=False)

ASYMMETRIC = {"asymmetricQuantizeInputs": True}
RELU6 = {"fusedActivationFunction": "RELU6"}
ODD = (1, 40, 7), (11, 7), (40, 11)
POINTWISE = (1, 9, 8, 4), (11, 1, 1, 4), (1, 9, 8, 11)
GROUPED = (1, 9, 8, 4), (10, 3, 2, 2), (1, 5, 8, 10)


def hybrids():
    return [
        Product(DENSE, "float32", "int8", "float32", options=ASYMMETRIC | RELU6),
        one_scale(DENSE, "float32", "int4"),
        Product(CONV, "float32", "int8", "float32"),
        Product(DEPTHWISE, "float32", "int8", "float32"),
        Product(TRANSPOSED, "float32", "int8", "float32"),
        Product(MATMUL, "float32", "int8"),
    ]


def rare_hybrids():
    return [
        Product(DENSE, "float32", "int4", "float32", shapes=ODD),
        one_scale(DENSE, "float32", "uint8", "float32"),
        one_scale(DENSE, "float32", "int8", computed=("weights",)),
        one_scale(CONV, "float32", "int8", "float32"),
        one_scale(CONV, "float32", "uint8", "float32"),
        Product(CONV, "float32", "int4", "float32", shapes=GROUPED),
        Product(CONV, "float32", "int8", "float32", computed=("bias",)),
        Product(CONV, "float32", "int8", "float32", shapes=POINTWISE, options={"strideH": 1}),
        Product(CONV, "float32", "int8", "float32", shapes=GROUPED),
        one_scale(MATMUL, "float32", "int8", options=ASYMMETRIC),
    ]


def eight_bits():
    """Those that TFLite Micro has too."""
    return [
        one_scale(DENSE, "int8", "int4", "int32"),
        one_scale(DENSE, "int8", "int8", "int32", zero_point=5),
        one_scale(DENSE, "int8", "int8", computed=("weights",)),
        Product(CONV, "int8", "int4", "int32"),
        Product(DEPTHWISE, "int8", "int4", "int32"),
        Product(TRANSPOSED, "int8", "int8", "int32", options=RELU6),
        one_scale(TRANSPOSED, "int8", "int8", computed=("weights",)),
        one_scale(MATMUL, "int8", "int8", computed=("weights",)),
        one_scale(MATMUL, "int8", "int8", zero_point=5),
    ]


def rare_bytes():
    return [
        Product(DENSE, "int8", "int4", "int32", shapes=ODD),
        one_scale(DENSE, "uint8", "uint8", "int32", "int16"),
        one_scale(CONV, "uint8", "uint8", "int32", computed=("weights",)),
        Product(CONV, "int8", "int4", "int32", shapes=GROUPED),
        one_scale(DEPTHWISE, "uint8", "uint8", "int32", computed=("weights",)),
        one_scale(TRANSPOSED, "uint8", "uint8", "int32"),
        one_scale(TRANSPOSED, "uint8", "uint8", computed=("shape",)),
    ]


def sixteen_bits():
    """Those that TFLite Micro has too."""
    return [
        Product(DENSE, "int16", "int8", "int64", options=RELU6),
        Product(DENSE, "int16", "int8", options={"quantizedBiasType": "INT32"}),
        Product(DENSE, "int16", "int8", options={"quantizedBiasType": "INT64"}),
        Product(CONV, "int16", "int8", "int32"),
        Product(DEPTHWISE, "int16", "int8", "int64"),
        Product(TRANSPOSED, "int16", "int8", "int64"),
        Product(TRANSPOSED, "int16", "int8", options={"quantizedBiasType": "INT32"}),
        one_scale(MATMUL, "int16", "int16", computed=("weights",)),
    ]


def rare_sixteen_bits():
    return [
        Product(DENSE, "int16", "int16", "int64"),
        Product(CONV, "int16", "int4", "int64"),
        one_scale(MATMUL, "int16", "int8"),
    ]


def build(products):
    return build_tflite([op for product in products for op in product.ops])


def assert_matches(products, model, data, inputs, runtime):
    expected = run_tflite(data, inputs, runtime, one_by_one=True)
    for product, got, want in zip(products, model(*inputs), expected, strict=True):
        got = raw(got).reshape(want.shape)
        if (product.kind, product.x, runtime) == (TRANSPOSED, "float32", REFERENCE):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=product.name)
        else:
            np.testing.assert_array_equal(got, want, product.name, strict=True)
        assert len(np.unique(want)) > 50, f"{product.name} shows too little"


@pytest.mark.parametrize(
    ("cases", "runtime"),
    [
        (hybrids, REFERENCE),
        (hybrids, XNNPACK),
        slow(rare_hybrids, REFERENCE),
        slow(rare_hybrids, XNNPACK),
        (eight_bits, REFERENCE),
        slow(eight_bits, XNNPACK),
        slow(eight_bits, MICRO),
        slow(rare_bytes, REFERENCE),
        slow(rare_bytes, XNNPACK),
        slow(sixteen_bits, REFERENCE),
        slow(sixteen_bits, XNNPACK),
        slow(sixteen_bits, MICRO),
        slow(rare_sixteen_bits, REFERENCE),
    ],
)
def test_a_batch_has_the_runtimes_bits(cases, runtime, rng):
    products = cases()
    data, inputs = build(products), [product.draw(rng, 24) for product in products]
    assert_matches(products, quant.tflite.load(data, runtime), data, inputs, runtime)


def trained():
    return [
        Product(DENSE, "float32", "int4", "float32"),
        one_scale(CONV, "float32", "uint8", "float32"),
        Product(DEPTHWISE, "float32", "int8", "float32"),
        Product(TRANSPOSED, "float32", "int8"),
        Product(MATMUL, "float32", "int8"),
        one_scale(DENSE, "int16", "int8", "int64", computed=("weights",)),
        Product(TRANSPOSED, "int16", "int8", "int64"),
    ]


def as_floats(y):
    return y.dequantize() if isinstance(y, quant.QArray) else y


def real_weights(product):
    codes = product.kernel.data.astype(np.int8)  # Hybrid weights are signed, whatever a file says.
    return real(product.kernel, codes)


@pytest.mark.slow
def test_gradients_are_the_float_layers(rng):
    products = trained()
    model = quant.tflite.load(build(products))
    inputs = [np.float32(real(p.input, p.draw(rng, 2))) for p in products]
    shapes = [y.shape for y in jax.eval_shape(model, *inputs)]
    cotangents = [np.float32(rng.normal(size=shape)) for shape in shapes]

    def loss(weights, inputs):
        results = model.with_weights(weights)(*inputs)
        return sum(jnp.vdot(as_floats(y), c) for y, c in zip(results, cotangents, strict=True))

    of_weights, of_inputs = jax.jit(jax.grad(loss, (0, 1)))(model.weights(), inputs)
    for product, x, of_x, cotangent in zip(products, inputs, of_inputs, cotangents, strict=True):
        w = real_weights(product)
        dx, dw = rng.normal(size=x.shape), rng.normal(size=w.shape)
        slopes = product.reference(dx, w), product.reference(np.float64(x), dw)
        found = np.vdot(of_x, dx), np.vdot(of_weights[product.kernel.name], dw)
        for got, slope in zip(found, slopes, strict=True):
            terms = cotangent.ravel() * slope.ravel()
            assert abs(got - terms.sum()) < 1e-4 * np.linalg.norm(terms), product.name
        if product.bias:
            sums = cotangent.reshape(-1, cotangent.shape[-1]).sum(0)
            np.testing.assert_allclose(of_weights[f"bias {product.name}"], sums, atol=1e-3)


@pytest.mark.slow
def test_litert_runs_new_weights_to_the_same_result(tmp_path, rng):
    products = trained()
    model = quant.tflite.load(build(products))
    weights = model.weights()
    for product in products:
        np.testing.assert_allclose(weights[product.kernel.name], real_weights(product), rtol=1e-6)
    tuned = model.with_weights({name: -0.8 * np.asarray(w) for name, w in weights.items()})
    quant.tflite.save(tuned, tmp_path / "tuned.tflite")
    data, inputs = (tmp_path / "tuned.tflite").read_bytes(), [p.draw(rng, 2) for p in products]
    assert data != build(products)
    assert_matches(products, tuned, data, inputs, REFERENCE)


@pytest.mark.parametrize(("padding", "runtime"), [("SAME", XNNPACK), slow("VALID", REFERENCE)])
def test_transposed_windows_that_overlap_leave_gaps_or_are_cut(padding, runtime, rng):
    products = []
    for size, cells, strides in [
        ((12, 11), (5, 4), (2, 3)),
        ((10, 14), (2, 1), (4, 3)),
        ((3, 20), (3, 4), (5, 1)),
    ]:
        unpadded = np.subtract(size, cells) + 1 if padding == "VALID" else np.array(size)
        shapes = (1, *-(-unpadded // strides), 2), (3, *cells, 2), (1, *size, 3)
        options = {"strideH": strides[0], "strideW": strides[1], "padding": padding}
        products.append(
            Product(TRANSPOSED, "int8", "int8", "int32", shapes=shapes, options=options)
        )
    data, inputs = build(products), [product.draw(rng, 8) for product in products]
    assert_matches(products, quant.tflite.load(data, runtime), data, inputs, runtime)


@pytest.mark.slow
def test_gradients_can_be_traced_on_an_explicit_mesh_with_strict_dtypes(rng):
    products = trained()[3:]
    model = quant.tflite.load(build(products))

    def loss(weights, inputs):
        return sum(as_floats(y).sum() for y in model.with_weights(weights)(*inputs))

    inputs = [np.float32(real(p.input, p.draw(rng, 2))) for p in products]
    with jax.set_mesh(helpers.mesh(AxisType.Explicit, data=2)), jax.numpy_dtype_promotion("strict"):
        split = jax.device_put(inputs, PartitionSpec("data"))
        gradients = jax.eval_shape(jax.grad(loss, 1), model.weights(), split)
    assert [g.sharding.spec[0] for g in gradients] == ["data"] * len(products)


def test_plain_bytes_multiply_to_int32(rng):
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in [(3, 4, 300), (300, 5)])
    op = Op(MATMUL, [Tensor((1, 4, 300)), constant(b)], [Tensor((1, 4, 5), np.int32)])
    data = build_tflite([op])
    np.testing.assert_array_equal(quant.tflite.load(data)(a), run_tflite(data, [a])[0], strict=True)


def test_footprint_counts_the_products():
    model = quant.tflite.load(build(trained()[3:5]))
    assert model.footprint().macs == 5 * 7 * 4 * 3 * 2 * 11 + 2 * 20 * 6 * 11


@pytest.mark.parametrize(
    ("kind", "shapes", "message"),
    [
        (TRANSPOSED, ((1, 5, 7, 4), (3, 3, 2, 4), (1, 20, 7, 3)), r"images of size \(10, 7\)"),
        (TRANSPOSED, ((1, 5, 7, 4), (3, 3, 2, 5), (1, 9, 7, 3)), "the channels must match"),
        (TRANSPOSED, ((1, 5, 7, 4), (3, 3, 2, 4), (2, 9, 7, 3)), "the input's batch"),
        (TRANSPOSED, ((1, 5, 7, 4), (3, 3, 2, 4), (1, 9, 7)), "4 positive sizes"),
        (TRANSPOSED, ((1, 5, 7, 4), (3, 3, 2, 4), (1, -9, 7, 3)), "4 positive sizes"),
        (MATMUL, ((1, 5, 7), (1, 6, 3), (1, 5, 3)), "the matrices must fit together"),
        (MATMUL, ((7,), (1, 7, 3), (1, 3)), "at least 2 axes"),
    ],
)
def test_shapes_that_misfit_are_refused(kind, shapes, message):
    with pytest.raises(ValueError, match=f"{kind}: .*{message}"):
        quant.tflite.load(build([one_scale(kind, "int8", "int8", shapes=shapes)]))


@pytest.mark.parametrize(
    "kinds",
    [
        (DENSE, "int8", "int8", "int32", "int16"),
        (CONV, "int16", "int16", "int64"),
        (CONV, "int8", "int8", "int64"),
        (CONV, "float32", "uint8", "float32"),
        (DEPTHWISE, "int16", "int4", "int64"),
        (DEPTHWISE, "int16", "int8", "int32"),
        (TRANSPOSED, "int8", "int4"),
        (MATMUL, "uint8", "uint8"),
    ],
    ids=str,
)
def test_kinds_that_litert_does_not_compute_are_refused(kinds):
    with pytest.raises(ValueError, match=f"not supported: {kinds[0]} from"):
        quant.tflite.load(build([Product(*kinds)]))
