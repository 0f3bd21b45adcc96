"""Rules for resizes, which are recognized by the weights that they give each cell."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import xops
from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.resampling import Resample, resizes_with
from quant._convert.recognize.rules import idioms, sliding
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.views import View
from quant._convert.trace.primitives import Traced
from quant._graph import draft


@recognizes("xops_resize")
def _xops_resize(array: Traced, view_of: ViewOf) -> View:
    x, params = view_of(array.operands[0]), array.params
    axes = sliding.spatial_axes(array, len(params["size"]))
    # The axes that shrink come first, as in `xops.resize`.
    shrinking = [axis for axis in axes if array.shape[axis] <= x.shape[axis]]
    for axis in [*shrinking, *(axis for axis in reversed(axes) if axis not in shrinking)]:
        weights = _weights_of_resize(x.shape[axis], axes.index(axis), params)
        if np.array_equal(weights, np.eye(x.shape[axis])):
            continue
        if (resized := _resample(x, axis, weights)) is None:
            raise Unsupported("only nearest and linear resizes of images, as LiteRT samples them")
        x = resized
    return x


@recognizes("xops_sample_nearest")
def _nearest_layer(array: Traced, view_of: ViewOf) -> View | None:
    """The nearest resize of a loaded float model."""
    x: View | None = view_of(array.operands[0])
    for axis in array.params["grid"]:
        weights = np.eye(axis.size)[axis.nearest_by_multiplying()]
        x = x and _resample(x, len(array.vmaps) + axis.dim, weights)
    return x


@recognizes("dot_general", priority=Priority.IDIOM)
def _by_matrix(array: Traced, view_of: ViewOf) -> View | None:
    """How `jax.image.resize` interpolates."""
    product = idioms.product_with_constant(array)
    if product is None or product.matrix.ndim != 2 or len(product.summed) != 1:
        return None
    (axis,), (matrix_axis,) = product.summed, product.matrix_summed
    weights = np.moveaxis(np.asarray(product.matrix.value, np.float32), matrix_axis, 1)
    if not np.allclose(weights.sum(1), 1):
        return None
    if (x := _resample(view_of(product.x), axis, weights)) is None:
        return None
    others = [i for i in range(array.ndim) if i != axis]
    placed = [*others, axis] if product.x_is_left else [axis, *others]
    return x.renamed({old: new for new, old in enumerate(placed)}, array.shape)


@recognizes("gather", priority=Priority.IDIOM)
def _by_gather(array: Traced, view_of: ViewOf) -> View | None:
    """How `jax.image.resize` picks the nearest cells."""
    (operand, indices), numbers = array.operands, array.params["dimension_numbers"]
    if not indices.is_constant or indices.ndim != 2 or len(numbers.start_index_map) != 1:
        return None
    (axis,), cells = numbers.start_index_map, np.asarray(indices.value)[:, 0]
    others = tuple(i for i in range(operand.ndim) if i != axis)
    whole = all(array.params["slice_sizes"][i] == operand.shape[i] for i in others)
    if not whole or tuple(numbers.offset_dims) != others:
        return None
    return _resample(view_of(operand), axis, cells[:, None] == np.arange(operand.shape[axis]))


@recognizes("reshape", priority=Priority.IDIOM)
def _by_repeat(array: Traced, view_of: ViewOf) -> View | None:
    if (repeat := idioms.repeat(array)) is None:
        return None
    x: View | None = view_of(repeat.x)
    for axis, count in repeat.counts.items():
        x = x and _resample(x, axis, np.eye(x.shape[axis]).repeat(count, 0))
    return x


def _weights_of_resize(size: int, i: int, params: Mapping[str, Any]) -> np.ndarray:
    """The `(output, input)` weights along spatial axis `i`, found by resizing an identity."""
    options = {name: params[name] for name in ("method", "coordinates", "antialias")}
    extent = "size" if params["scale"] is None else "scale"
    options[extent] = (params[extent][i],)
    with jax.ensure_compile_time_eval():
        return np.asarray(xops.resize(np.eye(size, dtype=np.float32), **options))


def _resample(x: View, axis: int, weights: np.ndarray) -> View | None:
    """Resize one axis, if some layer gives its cells these `(output, input)` weights."""
    x, samplings = x.dense(), resizes_with(weights)
    if not samplings or not x.fits_images([axis]):
        return None
    order = x.as_images([axis])
    images = x.arranged(order)
    size = tuple(len(weights) if order[i] == axis else images.shape[i] for i in (1, 2))
    shape = (*x.shape[:axis], len(weights), *x.shape[axis + 1 :])
    return View(draft.apply(Resample(size, samplings), x=images), order, shape)
