"""What the LSTM and the SVDF share on real values."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from quant._ops.core import results
from quant._ops.linear.hybrid import hybrid_matmul
from quant._tensor.qarray import QArray

ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    **{name: partial(results.activate, activation=name) for name in results.ACTIVATIONS},
    "tanh": jnp.tanh,
}


def float_dense(x: Array, weights: Array | QArray, asymmetric: bool) -> Array:
    """`x @ weights.T`. Hybrid weights quantize each row, with a zero point if `asymmetric`."""
    if isinstance(weights, QArray):
        return hybrid_matmul(x, weights.T, asymmetric=asymmetric)
    return jnp.matmul(x, weights.T, precision=lax.Precision.HIGHEST)
