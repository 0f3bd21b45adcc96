"""Rounding in plain JAX, to write by hand what `autoquant` should compute."""

import jax.numpy as jnp
import numpy as np
from jax import lax


def rounded(x, summed, highest=127):
    """Symmetric rounding with one scale along the `summed` axes, and a derivative of 1."""
    fixed = lax.stop_gradient(x)
    scale = abs(fixed).max(summed, keepdims=True) / highest
    scale = jnp.where(scale > 0, scale, 1)
    return jnp.round(fixed / scale) * scale + (x - fixed)


def draw(**shapes):
    rng = np.random.default_rng(0)
    return {
        name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()
    }
