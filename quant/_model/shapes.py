"""The output shape of each kind of layer. A rule raises a `ValueError` if its inputs misfit.

These are plain Python, so that a file is checked whole before anything is traced or allocated.
"""

from math import prod
from typing import Any

import numpy as np

from quant._model.graph import Shape
from xops import extend


def unchanged(x: Shape, **_: Any) -> Shape:
    return x


def softmax(x: Shape, **_: Any) -> Shape:
    _require(len(x) >= 1, "the input must have an axis", x)
    return x


def broadcast(a: Shape, b: Shape, **_: Any) -> Shape:
    return np.broadcast_shapes(a, b)


def conv(x: Shape, weights: Shape, bias: Shape | None = None, **options: Any) -> Shape:
    _require(len(x) == len(weights) == 4, "the input and weights must have 4 axes", x, weights)
    groups, rest = divmod(x[3], weights[3])
    _require(not rest and weights[0] % groups == 0, "the channels must match", x, weights)
    return _with_bias(_windows(x, weights[1:3], **options), weights[0], bias)


def depthwise_conv(x: Shape, weights: Shape, bias: Shape | None = None, **options: Any) -> Shape:
    _require(len(x) == len(weights) == 4, "the input and weights must have 4 axes", x, weights)
    _require(weights[0] == 1 and weights[3] % x[3] == 0, "the channels must match", x, weights)
    return _with_bias(_windows(x, weights[1:3], **options), weights[3], bias)


def dense(
    x: Shape, weights: Shape, bias: Shape | None = None, *, keep_num_dims: bool, **_: Any
) -> Shape:
    _require(len(weights) == 2, "the weights must have 2 axes", weights)
    fits = x[-1:] == weights[1:] if keep_num_dims else prod(x) % weights[1] == 0
    _require(fits, "the input must fit the weights", x, weights)
    return _with_bias(x[:-1] if keep_num_dims else (prod(x) // weights[1],), weights[0], bias)


def pool(x: Shape, **options: Any) -> Shape:
    _require(len(x) == 4, "the input must have 4 axes", x)
    return (*_windows(x, **options), x[3])


def resize(x: Shape, *, size: Any, **_: Any) -> Shape:
    _require(len(x) == 4 and np.shape(size) == (2,), "needs 4 axes and 2 sizes", x, size)
    return (x[0], *size, x[3])


def mean(x: Shape, *, axes: Any, keep_dims: bool) -> Shape:
    reduced = positive_axes(axes, len(x))
    return tuple(1 if i in reduced else n for i, n in enumerate(x) if keep_dims or i not in reduced)


def arg_max(x: Shape, *, axis: Any) -> Shape:
    _require(np.size(axis) == 1, "needs one axis", axis)
    return mean(x, axes=axis, keep_dims=False)


def reshape(x: Shape, *, new_shape: Any) -> Shape:
    _require(np.ndim(new_shape) == 1, "the new shape must be a vector", new_shape)
    sizes = () if new_shape == (0,) else new_shape  # How old files spell a scalar.
    given = prod(n for n in sizes if n != -1)
    shape = tuple(prod(x) // max(given, 1) if n == -1 else n for n in sizes)
    _require(prod(shape) == prod(x), "the size must not change", x, new_shape)
    return shape


def squeeze(x: Shape, *, squeeze_dims: Any) -> Shape:
    axes = positive_axes(squeeze_dims, len(x)) or [i for i, n in enumerate(x) if n == 1]
    _require(all(x[i] == 1 for i in axes), "the axes must have size 1", x, squeeze_dims)
    return tuple(n for i, n in enumerate(x) if i not in axes)


def expand_dims(x: Shape, *, axis: Any) -> Shape:
    _require(np.size(axis) == 1, "needs one axis", axis)
    (i,) = positive_axes(axis, len(x) + 1)
    return (*x[:i], 1, *x[i:])


def transpose(x: Shape, *, permutation: Any) -> Shape:
    whole = np.shape(permutation) == (len(x),) and len(positive_axes(permutation, len(x))) == len(x)
    _require(whole, "the permutation must name each axis once", x, permutation)
    return tuple(x[i] for i in permutation)


def pad(x: Shape, *, widths: Any) -> Shape:
    fits = np.shape(widths) == (len(x), 2) and np.min(widths) >= 0
    _require(fits, "needs two non-negative widths for each axis", x, widths)
    return tuple(n + sum(pair) for n, pair in zip(x, widths, strict=True))


def concatenation(*xs: Shape, axis: int, **_: Any) -> Shape:
    (i,) = positive_axes(axis, len(xs[0]))
    others = {(len(x), *x[:i], *x[i + 1 :]) for x in xs}
    _require(len(others) == 1, "the other axes must match", *xs)
    return (*xs[0][:i], sum(x[i] for x in xs), *xs[0][i + 1 :])


def positive_axes(axes: Any, rank: int) -> list[int]:
    """One axis or several, counted from the front, sorted and without repeats."""
    listed = np.ravel(axes).tolist()
    _require(all(-rank <= axis < rank for axis in listed), f"an axis must be one of {rank}", axes)
    return sorted({axis % rank for axis in listed})


def _windows(
    x: Shape, window: Any, strides: Any, padding: str, dilation: Any = 1, **_: Any
) -> Shape:
    _require(np.max([*window, *strides, *np.ravel(dilation)]) < 2**15, "absurd window", window)
    return (x[0], *extend.Window.over("its window", x, window, strides, padding, dilation).output)


def _with_bias(leading: Shape, channels: int, bias: Shape | None) -> Shape:
    _require(bias is None or prod(bias) == channels, f"the bias must have size {channels}", bias)
    return (*leading, channels)


def _require(holds: Any, requirement: str, *got: Any) -> None:
    if not holds:
        raise ValueError(f"{requirement}, got {' and '.join(str(v)[:80] for v in got)}")
