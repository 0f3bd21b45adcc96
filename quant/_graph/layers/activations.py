"""Activations as layers of their own, and softmax."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from quant import _ops
from quant._graph.layers.base import Elementwise, Layer, require
from quant._graph.tensor import Shape
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@dataclass(frozen=True)
class Relu(Elementwise):
    """`max(x, 0)`."""

    label = "RELU"

    def in_float(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.relu(x, out)


@dataclass(frozen=True)
class Relu6(Elementwise):
    """`clip(x, 0, 6)`."""

    label = "RELU6"

    def in_float(self, x: Array) -> Array:
        return jax.nn.relu6(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.relu6(x, out)


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    """`x`, or `alpha * x` below zero."""

    label = "LEAKY_RELU"

    alpha: float

    def in_float(self, x: Array) -> Array:
        return jax.nn.leaky_relu(x, self.alpha)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.leaky_relu(x, self.alpha, out)


@dataclass(frozen=True)
class HardSwish(Elementwise):
    """`x * relu6(x + 3) / 6`."""

    label = "HARD_SWISH"

    def in_float(self, x: Array) -> Array:
        return jax.nn.hard_swish(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.hard_swish(x, out)


@dataclass(frozen=True)
class Logistic(Elementwise):
    """`1 / (1 + exp(-x))`."""

    label = "LOGISTIC"

    def in_float(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.logistic(x, out)


@dataclass(frozen=True)
class Tanh(Elementwise):
    """`tanh(x)`."""

    label = "TANH"

    def in_float(self, x: Array) -> Array:
        return jnp.tanh(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.tanh(x, out)


@dataclass(frozen=True)
class Softmax(Layer):
    """The softmax of `beta * x` along the last axis."""

    label = "SOFTMAX"

    beta: float = 1.0

    def shape(self, x: Shape) -> Shape:
        require(len(x) >= 1, "the input must have an axis", x)
        return x

    def in_float(self, x: Array) -> Array:
        return jax.nn.softmax(self.beta * x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return _ops.softmax_layer(x, self.beta, out)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) > 1
