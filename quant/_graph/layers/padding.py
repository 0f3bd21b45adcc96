"""Layers that add cells before and after each axis."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.layers.base import Layer, relabel, require
from quant._graph.layers.moving import Moving
from quant._graph.tensor import COMPUTED, Shape
from quant._ops.pad import pad
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

Widths = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Padding(Layer):
    """A layer that pads `x` by `widths`: the cells before and after each axis."""

    keeps_params = True
    kinds = COMPUTED

    widths: Widths

    def shape(self, x: Shape, value: Shape = ()) -> Shape:
        require(prod(value) == 1, "the value must be one number", value)
        return padded_shape(x, self.widths)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "x" and not any(self.widths[0])


@dataclass(frozen=True)
class Pad(Padding):
    """Pad with real zeros."""

    label = "PAD"

    def in_float(self, x: Array) -> Array:
        return jnp.pad(x, self.widths)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return pad(relabel(x, out), self.widths)


@dataclass(frozen=True)
class PadWith(Padding, Moving):
    """Pad with `value`."""

    label = "PADV2"

    def in_float(self, x: Array, value: Array) -> Array:
        # `lax.pad` cannot be transposed in its value alone.
        inside = jnp.pad(jnp.ones(x.shape, bool), self.widths)
        return jnp.where(inside, jnp.pad(x, self.widths), value.reshape(()))


@dataclass(frozen=True)
class MirrorPad(Padding, Moving):
    """Pad with a mirror image. It repeats the edge if `mode` is "symmetric" and not "reflect"."""

    label = "MIRROR_PAD"

    mode: str = "reflect"

    def shape(self, x: Shape, value: Shape = ()) -> Shape:
        shape, skipped = padded_shape(x, self.widths), int(self.mode == "reflect")
        fits = all(max(pair) <= max(n - skipped, 0) for n, pair in zip(x, self.widths, strict=True))
        require(fits, "the widths must fit in the mirrored axes", x, self.widths)
        return shape

    def in_float(self, x: Array) -> Array:
        return jnp.pad(x, self.widths, self.mode)


def padded_shape(x: Shape, widths: Widths) -> Shape:
    """`x` with `widths` added, or a `ValueError` if they do not fit it."""
    fits = np.shape(widths) == (len(x), 2) and np.min(widths) >= 0
    require(fits, "needs two non-negative widths for each axis", x, widths)
    return tuple(size + sum(pair) for size, pair in zip(x, widths, strict=True))
