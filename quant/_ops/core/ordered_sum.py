"""Float sums taken one term after another, since a runtime's roundings depend on that order."""

from functools import partial
from math import prod

import jax.numpy as jnp
from jax import Array, lax

from quant._compiler import thresholds
from xops import extend
from xops.extend import Window


def _sum(x: Array, window: Window, unroll: int) -> Array:
    padded, inner = window.pad(x)
    term, count = partial(inner.read, padded), prod(window.shape)
    if count <= unroll:
        return sum(map(term, range(1, count)), term(0))
    return lax.fori_loop(jnp.int32(1), jnp.int32(count), lambda i, total: total + term(i), term(0))


@extend.op("ordered_sum")
def ordered_sum(x: Array, *, window: Window) -> Array:
    """Sum each window of `(*batch, *spatial, channels)` in row-major order.

    No parallel sum has the same roundings, so a window of more than 1024 cells takes a loop.
    """
    return _sum(x, window, unroll=1024)


@ordered_sum.def_lowering("cpu")
def _ordered_sum_on_cpu(x: Array, *, window: Window) -> Array:
    return _sum(x, window, thresholds.ORDERED_SUM_UNROLL)


ordered_sum.def_shape(lambda x, *, window: window.read(x, 0))
