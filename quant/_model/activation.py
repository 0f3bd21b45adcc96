"""Fused activations, for float layers and for integer layers that only select or average codes."""

import jax.numpy as jnp
from jax import Array

from quant._scaled.output import ACTIVATIONS, produce
from quant._tensor.qarray import QArray


def activate(x: Array, activation: str | None) -> Array:
    """Clip, with derivative zero at the bounds as well, like `jax.nn.relu6`."""
    low, high = ACTIVATIONS[activation]
    x = x if low is None else jnp.where(x <= low, low, x)
    return x if high is None else jnp.where(x >= high, high, x)


def clamp(q: QArray, activation: str | None) -> QArray:
    if activation is None:
        return q
    codes = q.values.astype(jnp.int32)
    return produce("Model", lambda _: codes, lambda x: x, (q,), q.shape, activation, q.params)
