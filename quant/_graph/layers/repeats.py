"""Layers that repeat values."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._graph.layers.base import require
from quant._graph.layers.moving import Moving, require_sizes
from quant._graph.tensor import Shape


@dataclass(frozen=True)
class Fill(Moving):
    """A tensor of `new_shape` that holds the one number `x` everywhere."""

    label = "FILL"

    new_shape: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the shape", self.new_shape)
        require(prod(x) == 1, "the value must be one number", x)
        return self.new_shape

    def in_float(self, x: Array) -> Array:
        return lax.broadcast(x.reshape(()), self.new_shape)


@dataclass(frozen=True)
class BroadcastTo(Moving):
    """Broadcast to `new_shape`."""

    label = "BROADCAST_TO"

    new_shape: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the shape", self.new_shape)
        fits = np.broadcast_shapes(x, self.new_shape) == self.new_shape
        require(fits, "the input must broadcast to the shape", x, self.new_shape)
        return self.new_shape

    def in_float(self, x: Array) -> Array:
        return jnp.broadcast_to(x, self.new_shape)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) == len(self.new_shape)


@dataclass(frozen=True)
class Tile(Moving):
    """Repeat the whole of each axis, as often as `multiples` says."""

    label = "TILE"

    multiples: Shape

    def shape(self, x: Shape) -> Shape:
        require_sizes("the multiples", self.multiples, len(x))
        return tuple(n * times for n, times in zip(x, self.multiples, strict=True))

    def in_float(self, x: Array) -> Array:
        return jnp.tile(x, self.multiples)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return self.multiples[:1] == (1,)
