"""LiteRT's reference arithmetic in NumPy's int64 and float64, written from its definition."""

import numpy as np


def away(x):
    return (np.sign(x) * np.floor(np.abs(x) + 0.5)).astype(np.int64)


def round_twice(x, ratio):
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    high = ((x << np.maximum(exponent, 0)) * away(fraction * 2**31) + 2**30) >> 31
    return away(high / 2.0 ** np.maximum(-exponent, 0))


def steps(q):
    return np.asarray(q.values, np.int64) - q.zero_point


def pads(size, window, strides, padding, dilation):
    """Strides, dilation and padding, each for every axis."""
    strides, dilation = (np.broadcast_to(v, len(window)).tolist() for v in (strides, dilation))
    if padding == "same":
        totals = [
            max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0)
            for n, k, s, d in zip(size, window, strides, dilation, strict=True)
        ]
        padding = [(total // 2, total - total // 2) for total in totals]
    padding = np.broadcast_to(0 if padding == "valid" else padding, (len(window), 2))
    return strides, dilation, padding.tolist()


def conv(x, kernel, strides=1, padding="valid", dilation=1, groups=1, xp=np):
    """A sum over the cells of the window. With `xp=jax.numpy` it is differentiable."""
    *window, inputs, outputs = kernel.shape
    first = x.ndim - len(window) - 1
    strides, dilation, padding = pads(x.shape[first:-1], window, strides, padding, dilation)
    x, total = xp.pad(x, [(0, 0)] * first + padding + [(0, 0)]), 0
    for cell in np.ndindex(*window):
        axes = zip(cell, window, strides, dilation, x.shape[first:-1], strict=True)
        part = x[..., *(slice(i * d, n - (k - 1 - i) * d, s) for i, k, s, d, n in axes), :]
        part = part.reshape(*part.shape[:-1], groups, inputs, 1)
        total = total + (part * kernel[cell].reshape(inputs, groups, -1).swapaxes(0, 1)).sum(-2)
    return total.reshape(*total.shape[:-2], outputs)


def depthwise_conv(x, kernel, **layout):
    return conv(x, kernel.reshape(*kernel.shape[:-2], 1, -1), groups=x.shape[-1], **layout)


def add(a, a_scale, b, b_scale, scale, combine=np.add):
    twice = 2 * np.maximum(a_scale, b_scale).astype(np.float64)
    total = combine(round_twice(a << 20, a_scale / twice), round_twice(b << 20, b_scale / twice))
    return round_twice(total, twice / 2**20 / scale)
