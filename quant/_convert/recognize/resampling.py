"""A resize whose type of layer is left open, since its other axis may yet rule some out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quant._graph import layers
from quant._graph.draft import Operation, Value
from quant._graph.rewriter import ReadOnce, rule
from quant._graph.tensor import Shape
from quant._ops.resize import Axis


class Sampling(NamedTuple):
    """A resize layer, but for its size."""

    layer: type[layers.ResizeBilinear | layers.ResizeNearest]
    align_corners: bool
    half_pixel_centers: bool


@dataclass(frozen=True)
class Resample(layers.Layer):
    """A resize of images to `size` that each of the `samplings` computes. Only drafts have it."""

    label = "RESAMPLE"

    size: tuple[int, ...]
    samplings: tuple[Sampling, ...]

    def shape(self, x: Shape) -> Shape:
        return (x[0], *self.size, x[3])


def resizes_with(weights: np.ndarray) -> tuple[Sampling, ...]:
    """The samplings that give the cells of an axis these `(output, input)` weights."""
    output, size = weights.shape
    cells, found = np.eye(size, dtype=np.float32), {}
    for flags in (False, True), (False, False), (True, False):
        axis = Axis(0, size, output, *flags)
        low, high, share = axis.float32_weights()
        linear = cells[low] + share[:, None] * (cells[high] - cells[low])
        found[Sampling(layers.ResizeNearest, *flags)] = cells[axis.nearest_by_multiplying()]
        found[Sampling(layers.ResizeBilinear, *flags)] = linear
    return tuple(key for key, own in found.items() if np.allclose(own, weights, rtol=0, atol=1e-4))


@rule(Resample)
def merge(second: Operation[Resample], read_once: ReadOnce) -> Value | None:
    """Resize the height and the width in one layer, if one sampling computes both."""
    if (first := second.x.made_by(Resample)) is None or not read_once(second.x):
        return None
    sizes = zip(first.x.shape, second.x.shape, second.result.shape, strict=True)
    resized_twice = any(before != between != after for before, between, after in sizes)
    shared = tuple(s for s in first.layer.samplings if s in second.layer.samplings)
    if resized_twice or not shared:
        return None
    return second.but(Resample(second.layer.size, shared), x=first.x)


@rule(Resample)
def settle(operation: Operation[Resample], _: ReadOnce) -> Value:
    """Choose a layer, and a nearest one if any will do, since that only copies."""
    samplings = operation.layer.samplings
    nearest = [sampling for sampling in samplings if sampling.layer is layers.ResizeNearest]
    layer, *flags = (nearest or samplings)[0]
    return operation.but(layer(operation.layer.size, *flags))
