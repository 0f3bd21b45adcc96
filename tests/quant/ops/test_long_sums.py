"""Sums of a million equal terms, which drift if float32 takes them one after another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant

pytestmark = pytest.mark.slow

COUNT = 2**21 + 3
TENTH = quant.QParams(0.1, 0)


def tenths(*shape):
    return quant.QArray(np.ones(shape, np.int8), TENTH)


def assert_all_terms_count(total):
    np.testing.assert_allclose(total, 0.1 * COUNT, rtol=1e-3)


@pytest.mark.parametrize(("terms", "columns"), [(2, 2), (3, 16), (8, 8)])
def test_a_product_with_floats_and_its_gradient(terms, columns):
    q = tenths(COUNT, terms)
    assert_all_terms_count(quant.einsum("nk,nm->km", q, jnp.ones((COUNT, columns))))
    gradient = jax.jit(jax.grad(lambda w, q: quant.einsum("nk,km->nm", q, w).sum()))
    assert_all_terms_count(gradient(jnp.ones((terms, columns)), q))


def test_a_thin_product_has_the_gradients_of_any_other(rng):
    a, b = rng.normal(size=(2, 3, 2, 5000)), rng.normal(size=(3, 2, 3))
    q, cotangent = quant.quantize(b), rng.normal(size=(2, 2, 5000, 3))
    pull = jax.vjp(lambda a: quant.einsum("ikbn,kbm->binm", a, q), jnp.asarray(a))[1]
    expected = np.einsum("binm,kbm->ikbn", cotangent, np.asarray(q))
    np.testing.assert_allclose(pull(jnp.asarray(cotangent))[0], expected, atol=1e-5)


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 2), (2, 5), (4, 4), (1, 9), (9, 1)])
def test_the_gradient_of_a_pointwise_kernel(inputs, outputs):
    def total(kernel, x):
        kernel = quant.quantize(kernel, quant.QParams(1.0, 0))
        return quant.conv(x, kernel, out=TENTH).dequantize().sum()

    kernel, images = jnp.ones((1, 1, inputs, outputs)), tenths(32, 256, 256, inputs)
    np.testing.assert_allclose(jax.jit(jax.grad(total))(kernel, images), 0.1 * 2**21, rtol=1e-3)
