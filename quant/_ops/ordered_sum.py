"""Float sums taken one term after another, since a runtime's roundings depend on that order."""

import math

import jax.numpy as jnp
from jax import Array, lax

from xops import extend
from xops.extend import Window


def _sum(x: Array, window: Window, unroll: int) -> Array:
    spans = [(n - 1) * stride + 1 for n, stride in zip(window.output, window.strides, strict=True)]
    first = x.ndim - 1 - len(spans)
    x = jnp.pad(x, [(0, 0)] * first + padding_to_fit(window) + [(0, 0)])

    def term(index: Array | int) -> Array:
        cells = x
        for i in reversed(range(len(spans))):
            index, offset = divmod(index, window.shape[i])
            start = jnp.int32(offset * window.dilation[i])
            cells = lax.dynamic_slice_in_dim(cells, start, spans[i], first + i)
        return lax.slice(cells, [0] * x.ndim, cells.shape, (1,) * first + (*window.strides, 1))

    count = math.prod(window.shape)
    if count <= unroll:
        return sum(map(term, range(1, count)), term(0))
    bounds = jnp.int32(1), jnp.int32(count)
    return lax.fori_loop(*bounds, lambda index, total: total + term(index), term(0))


def padding_to_fit(window: Window) -> list[tuple[int, int]]:
    """The window's padding, and whatever its last position overhangs that by."""
    ends = [
        (count - 1) * stride + (cells - 1) * dilation + 1
        for count, stride, cells, dilation in zip(
            window.output, window.strides, window.shape, window.dilation, strict=True
        )
    ]
    return [
        (before, max(after, end - before - size))
        for (before, after), end, size in zip(window.padding, ends, window.size, strict=True)
    ]


@extend.op("ordered_sum")
def ordered_sum(x: Array, *, window: Window) -> Array:
    """Sum each window of `(*batch, *spatial, channels)` in row-major order.

    No parallel sum has the same roundings, so a window of more than 1024 cells takes a loop.
    """
    return _sum(x, window, unroll=1024)


@ordered_sum.def_lowering("cpu")
def _ordered_sum_on_cpu(x: Array, *, window: Window) -> Array:
    return _sum(x, window, unroll=16)


ordered_sum.def_shape(lambda x, *, window: _sum(x, window, unroll=1))
