"""Filters over images and signals."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

import xops
from benchmarks.harness import Race, jitted, normal, peer
from benchmarks.windows import with_gradient

# Butterworth low-pass filters at a tenth and a fifth of the Nyquist rate, as `b` and `a`.
SECOND_ORDER = [0.02008337, 0.04016673, 0.02008337], [1.0, -1.56101808, 0.64135154]
FOURTH_ORDER = (
    [0.00482434, 0.01929737, 0.02894606, 0.01929737, 0.00482434],
    [1.0, -2.36951301, 2.31398841, -1.05466541, 0.18737949],
)


def stock_blur(x, sigma):
    radius, channels = int(4 * sigma + 0.5), x.shape[-1]
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / sigma) ** 2)
    x = jnp.pad(x, [(0, 0), (radius, radius), (radius, radius), (0, 0)], "symmetric")
    for shape in (-1, 1, 1, 1), (1, -1, 1, 1):
        kernel = np.tile((weights / weights.sum()).reshape(shape), channels)
        layout = ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout, channels)
    return x


def blur_race(shape, sigma, gradient=False):
    x, wrap = normal(*shape), with_gradient if gradient else lambda f: f
    args = [normal(*shape, seed=1)] * gradient + [x]
    contenders = {
        "xops": jitted(wrap(partial(xops.gaussian_filter, sigma=(sigma, sigma))), *args),
        "JAX": jitted(wrap(partial(stock_blur, sigma=sigma)), *args),
    }
    if not gradient and (ndimage := peer("scipy.ndimage")):
        contenders["SciPy"] = partial(ndimage.gaussian_filter, x, sigma, axes=(1, 2))
    name = f"gaussian_filter, {'x'.join(map(str, shape))}, sigma {sigma}"
    return Race(name + ", value and gradient" * gradient, contenders, 1e-5)


def stock_filter(x, b, a):
    b, a = b / a[0], a / a[0]

    def step(state, x):
        y = b[0] * x + state[0]
        return jnp.pad(state[1:], [(0, 1), (0, 0)]) + b[1:, None] * x - a[1:, None] * y, y

    return lax.scan(step, jnp.zeros((len(a) - 1, len(x))), x.T)[1].T


def filter_race(shape, coefficients, gradient=False):
    x, (b, a) = normal(*shape), map(np.float32, coefficients)
    wrap, args = (with_gradient, [normal(*shape, seed=1)]) if gradient else (lambda f: f, [])
    contenders = {
        "xops": jitted(wrap(xops.linear_filter), *args, x, b, a),
        "JAX": jitted(wrap(stock_filter), *args, x, b, a),
    }
    if not gradient and (signal := peer("scipy.signal")):
        contenders["SciPy"] = partial(signal.lfilter, b, a, x)
    name = f"linear_filter, {shape[0]}x{shape[1]:,}, order {len(a) - 1}"
    return Race(name + ", value and gradients" * gradient, contenders, 1e-3)


def races():
    yield blur_race((8, 256, 256, 3), 2)
    yield blur_race((8, 256, 256, 3), 8)
    yield blur_race((8, 256, 256, 3), 2, gradient=True)
    yield blur_race((1, 50, 70, 32), 1)
    yield filter_race((64, 48_000), SECOND_ORDER, gradient=True)
    yield filter_race((64, 48_000), FOURTH_ORDER, gradient=True)
    yield filter_race((64, 48_000), SECOND_ORDER)
    yield filter_race((1, 1_000_000), SECOND_ORDER)
    yield filter_race((3, 500), FOURTH_ORDER)
