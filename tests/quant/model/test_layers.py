"""Every layer type and option, against LiteRT's reference kernels."""

import jax
import numpy as np
import pytest

import quant
from tests import helpers
from tests.quant.models import every_layer, random_inputs, raw
from tests.quant.oracles import Op, Tensor, build_tflite, constant, run_tflite, trace_tflite


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float32])
@pytest.mark.slow
def test_every_tensor_matches_litert(dtype):
    data = every_layer(dtype).build()
    model = quant.tflite.load(data)
    inputs = random_inputs(model, batch=12)
    actual, expected = model.trace(*inputs), trace_tflite(data, inputs, one_by_one=True)
    assert actual.keys() == {*expected, *(port.name for port in model.inputs)}
    for name, want in expected.items():
        assert actual[name].shape == want.shape, name
        if dtype == np.float32 and want.dtype == np.float32:
            np.testing.assert_allclose(actual[name], want, rtol=1e-5, atol=1e-5, err_msg=name)
        else:
            np.testing.assert_array_equal(raw(actual[name]), want, err_msg=name)


@pytest.mark.slow
def test_every_layer_and_its_gradient_lower_for_accelerators():
    model = quant.tflite.load(every_layer(np.int8).build())
    inputs = [x.astype(np.float32) / 30 for x in random_inputs(model, batch=2)]

    def codes(*inputs):
        return [getattr(y, "values", y) for y in model(*inputs)]

    def loss(weights, *inputs):
        outputs = model.with_weights(weights)(*inputs)
        return sum(y.dequantize().sum() for y in outputs if isinstance(y, quant.QArray))

    helpers.assert_same(helpers.run_lowering(codes, "tpu", *inputs), codes(*inputs))
    for platform in helpers.ACCELERATORS:
        step = helpers.exported(
            jax.value_and_grad(loss, (0, 1)), platform, model.weights(), *inputs
        )
        helpers.assert_fits_accelerators(step)


def test_weights_may_be_dequantized_constants(rng):
    codes = constant(rng.integers(-127, 128, (3, 4), np.int8), 0.01)
    x, weights, y = (Tensor(shape, np.float32) for shape in [(1, 4), (3, 4), (1, 3)])
    data = build_tflite(
        [Op("DEQUANTIZE", [codes], [weights]), Op("FULLY_CONNECTED", [x, weights], [y])]
    )
    inputs = rng.normal(size=(5, 4)).astype(np.float32)
    helpers.assert_near(quant.tflite.load(data)(inputs), run_tflite(data, [inputs]))
