"""Images of ordinary sizes, on which a CPU takes other routes than on the op table's small ones."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.table import windows as oracle

each_layout = pytest.mark.parametrize("channels_first", [False, True], ids=["last", "first"])


def images(values, channels_first):
    return np.moveaxis(values, -1, 1) if channels_first else values


def whole_numbers(rng, shape):
    """Floats whose sums are exact, with many ties."""
    return rng.integers(-8, 8, shape).astype(np.float32)


@each_layout
@pytest.mark.parametrize(("shape", "size"), [((3, 23, 61, 20), (5, 3)), ((4, 150, 24), (4,))])
def test_adaptive_pools_of_many_windows(rng, shape, size, channels_first):
    options = {"size": size, "channels_first": channels_first}
    codes = images(rng.integers(-128, 128, shape, np.int8), channels_first)
    helpers.assert_same(
        xops.adaptive_avg_pool(codes, **options), oracle.adaptive_avg_pool(codes, **options)
    )
    x = np.where(codes == 0, np.nan, codes).astype(np.float32)
    options["return_indices"] = True
    helpers.assert_same(
        list(xops.adaptive_max_pool(x, **options)), oracle.adaptive_max_pool(x, **options)
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((13, 14), {"window": (5, 5), "strides": 1, "padding": "same"}),
        ((31, 28), {"window": (5, 4), "strides": (2, 1), "padding": [(6, 0), (1, 7)]}),
        ((19, 21), {"window": (4, 3), "strides": 1, "dilation": (1, 2)}),
        ((7, 8, 9), {"window": (3, 3, 3), "strides": 1, "padding": 1}),
    ],
    ids=str,
)
def test_the_gradient_of_overlapping_maxima_goes_to_the_first_of_each(rng, shape, options):
    x = whole_numbers(rng, (*shape, 3))
    maxima, winners = oracle.max_pool(x, return_indices=True, **options)
    cotangent = whole_numbers(rng, maxima.shape)
    expected = np.zeros((np.prod(shape) + 1, 3), np.float32)  # The last row takes the index -1.
    np.add.at(expected, (winners, np.arange(3)), cotangent)

    with jax.numpy_dtype_promotion("strict"):
        y, pull = jax.vjp(partial(xops.max_pool, **options), x)
        (gradient,) = pull(cotangent)
    helpers.assert_same([y, gradient], [maxima, expected[:-1].reshape(x.shape)])


@each_layout
def test_no_index_of_an_unpool_reaches_another_image(rng, channels_first):
    x = images(whole_numbers(rng, (3, 6, 5, 4)), channels_first)
    indices = rng.integers(-50, 100, x.shape, np.int32)
    indices.flat[:2] = np.iinfo(np.int32).min, np.iinfo(np.int32).max
    arguments = x, indices, (7, 6)
    helpers.assert_same(
        xops.max_unpool(*arguments, channels_first=channels_first),
        oracle.max_unpool(*arguments, channels_first),
    )


@each_layout
@pytest.mark.parametrize("name", ["depthwise_conv", "resize"])
def test_a_large_image_after_an_activation_under_vmap(rng, name, channels_first):
    x = np.stack([images(whole_numbers(rng, (2, 20, 18, 24)), channels_first) for _ in range(2)])
    kernel = whole_numbers(rng, (3, 3, 24, 1))
    options = {"size": (40, 36)} if name == "resize" else {"kernel": kernel, "strides": 2}
    ours, theirs = (
        partial(getattr(module, name), channels_first=channels_first, **options)
        for module in (xops, oracle)
    )
    y = jax.jit(jax.vmap(lambda x: ours(jnp.square(x))))(x)
    helpers.assert_near(y, np.stack([theirs(image**2) for image in x]))


def test_the_gradient_of_shrinking_a_large_image(rng):
    x, cotangent = np.zeros((40, 36, 64), np.float32), whole_numbers(rng, (20, 18, 64))
    (gradient,) = jax.vjp(partial(xops.resize, size=(20, 18)), x)[1](cotangent)
    helpers.assert_same(gradient, cotangent.repeat(2, 0).repeat(2, 1) / 4)
