"""LiteRT's operators from their definitions, in NumPy float64. Nothing here uses JAX or `quant`.

Each takes the operands of one run in the file's order, and the options under the schema's names
with the schema's defaults. A fused activation is left to the caller.
"""

import itertools
import math

import numpy as np


def _axis_taps(size, window, stride, dilation, padding):
    """For each output position along an axis, its `(tap, cell)` pairs that are not padding."""
    reach = (window - 1) * dilation + 1
    count = math.ceil(size / stride) if padding == "SAME" else (size - reach) // stride + 1
    before = max((count - 1) * stride + reach - size, 0) // 2
    positions = []
    for position in range(count):
        cells = [position * stride - before + tap * dilation for tap in range(window)]
        positions.append([(tap, cell) for tap, cell in enumerate(cells) if 0 <= cell < size])
    return positions


def _slide(f, x, window, strideH, strideW, padding="SAME", dilationHFactor=1, dilationWFactor=1):
    """`f(cells, tap_rows, tap_columns)` of each window. `cells` is `(batch, taps, channels)`."""

    def at(rows, columns):
        pairs = [(*row, *column) for row in rows for column in columns]
        tap_rows, cell_rows, tap_columns, cell_columns = np.array(pairs).T
        return f(x[:, cell_rows, cell_columns], tap_rows, tap_columns)

    down = _axis_taps(x.shape[1], window[0], strideH, dilationHFactor, padding)
    across = _axis_taps(x.shape[2], window[1], strideW, dilationWFactor, padding)
    return np.array([[at(rows, columns) for columns in across] for rows in down]).transpose(
        2, 0, 1, 3
    )


def _plus(y, bias):
    return y if bias is None else y + bias


def conv(x, kernel, bias=None, **geometry):
    outputs, depth = kernel.shape[0], kernel.shape[3]
    groups = x.shape[3] // depth
    group = np.arange(outputs) // (outputs // groups)
    sources = group[:, None] * depth + np.arange(depth)

    def window(cells, rows, columns):
        return np.einsum("btoi,oti->bo", cells[:, :, sources], kernel[:, rows, columns])

    return _plus(_slide(window, x, kernel.shape[1:3], **geometry), bias)


def depthwise_conv(x, kernel, bias=None, *, depthMultiplier, **geometry):
    sources = np.arange(kernel.shape[3]) // depthMultiplier

    def window(cells, rows, columns):
        return (cells[:, :, sources] * kernel[0, rows, columns]).sum(1)

    return _plus(_slide(window, x, kernel.shape[1:3], **geometry), bias)


def transpose_conv(shape, kernel, x, bias=None, *, strideH, strideW, padding="SAME"):
    """Each cell of `x` adds a weighted kernel to the cells that a convolution would read for it."""
    y = np.zeros((len(x), *shape[1:]))
    down = _axis_taps(shape[1], kernel.shape[1], strideH, 1, padding)
    across = _axis_taps(shape[2], kernel.shape[2], strideW, 1, padding)
    for i, j in np.ndindex(x.shape[1:3]):
        for (tap_row, row), (tap_column, column) in itertools.product(down[i], across[j]):
            y[:, row, column] += x[:, i, j] @ kernel[:, tap_row, tap_column].T
    return _plus(y, bias)


def batch_matmul(a, b, adjX=False, adjY=False):
    return (a.swapaxes(-1, -2) if adjX else a) @ (b.swapaxes(-1, -2) if adjY else b)


def fully_connected(x, weights, bias=None, keepNumDims=False):
    rows = x if keepNumDims else x.reshape(-1, weights.shape[1])
    return _plus(rows @ weights.T, bias)


def average_pool(x, filterHeight, filterWidth, **geometry):
    return _slide(lambda cells, *_: cells.mean(1), x, (filterHeight, filterWidth), **geometry)


def max_pool(x, filterHeight, filterWidth, **geometry):
    return _slide(lambda cells, *_: cells.max(1), x, (filterHeight, filterWidth), **geometry)


def mean(x, axes, keepDims=False):
    return x.mean(tuple(axes.ravel()), keepdims=keepDims)


def arg_max(x, axis, outputType):
    return x.argmax(axis.item())


def softmax(x, beta):
    powers = np.exp(beta * x)
    return powers / powers.sum(-1, keepdims=True)


def logistic(x):
    return 1 / (1 + np.exp(-x))


def hard_swish(x):
    return x * np.clip(x + 3, 0, 6) / 6


def leaky_relu(x, alpha):
    return np.where(x < 0, alpha * x, x)


def reshape(x, shape=None, newShape=None):
    return x.reshape(newShape if shape is None else shape)


def _resize_step(size, count, alignCorners):
    """How many input cells lie between two output cells."""
    return (size - 1) / (count - 1) if alignCorners and count > 1 else size / count


def resize_bilinear(x, sizes, alignCorners=False, halfPixelCenters=False):
    offset = 0.5 if halfPixelCenters else 0

    def shares(size, count):
        """How much of each input cell goes into each output cell."""
        centres = (np.arange(count) + offset) * _resize_step(size, count, alignCorners) - offset
        distances = abs(np.clip(centres, 0, size - 1)[:, None] - np.arange(size))
        return np.maximum(1 - distances, 0)

    down, across = shares(x.shape[1], sizes[0]), shares(x.shape[2], sizes[1])
    return np.einsum("ih,jw,bhwc->bijc", down, across, x)


def resize_nearest(x, sizes, alignCorners=False, halfPixelCenters=False):
    offset = 0.5 if halfPixelCenters else 0

    def cells(size, count):
        centres = (np.arange(count) + offset) * _resize_step(size, count, alignCorners)
        nearest = np.floor(centres + 0.5) if alignCorners else np.floor(centres)
        return np.minimum(nearest, size - 1).astype(int)

    return x[:, cells(x.shape[1], sizes[0])][:, :, cells(x.shape[2], sizes[1])]
