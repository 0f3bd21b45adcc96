"""From a window over some axes of a traced array to one over a draft's images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.views import Order, pick
from quant._convert.trace.primitives import Traced
from quant._graph.draft import Value
from xops.extend import Window


def over_images(window: Window, axes: Sequence[int], images: Value, order: Order) -> Window:
    """A window along `axes` of an array, as one over the height and width of its `images`."""
    places = [axes.index(axis) if axis in axes else None for axis in order[1:3]]
    padding = pick(window.padding, places, (0, 0))
    if np.min(padding) < 0:
        raise Unsupported("negative padding has no int8 layer")
    shape, strides = pick(window.shape, places, 1), pick(window.strides, places, 1)
    dilation = pick(window.dilation, places, 1)
    return Window.over("convert", images.shape, shape, strides, padding, dilation)


def xops_window(array: Traced) -> tuple[Window, list[int]]:
    """The window of one of xops's primitives, padded as far as it reaches, and its axes."""
    window: Window = array.params["window"]
    padding = tuple((before, max(after, 0)) for before, after in window.reach)
    return replace(window, padding=padding), spatial_axes(array, len(window.shape))


def spatial_axes(array: Traced, rank: int) -> list[int]:
    """The axes that one of xops's window primitives works along."""
    end = array.ndim if array.params["channels_first"] else array.ndim - 1
    return list(range(end - rank, end))
