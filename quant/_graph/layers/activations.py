"""Activations as layers of their own, with softmax and log softmax."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from quant._graph.layers.base import Elementwise, Function, RowWise
from quant._ops.elementwise.activations import (
    clip_to_one,
    elu,
    float_clip_to_one,
    gelu,
    hard_swish,
    leaky_relu,
    logistic,
    relu,
    relu6,
    tanh,
)
from quant._ops.softmax import log_softmax, softmax_layer
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


class Relu(Function):
    """`max(x, 0)`."""

    label = "RELU"
    of_floats = jax.nn.relu
    of_codes = relu


class Relu6(Function):
    """`clip(x, 0, 6)`."""

    label = "RELU6"
    of_floats = jax.nn.relu6
    of_codes = relu6


class ReluMinusOneToOne(Elementwise):
    """`clip(x, -1, 1)`."""

    label = "RELU_N1_TO_1"

    def in_float(self, x: Array) -> Array:
        return float_clip_to_one(x, -1)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return clip_to_one(x, -1, out)


class ReluZeroToOne(Elementwise):
    """`clip(x, 0, 1)`."""

    label = "RELU_0_TO_1"

    def in_float(self, x: Array) -> Array:
        return float_clip_to_one(x, 0)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return clip_to_one(x, 0, out)


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    """`x`, or `alpha * x` below zero."""

    label = "LEAKY_RELU"

    alpha: float

    def in_float(self, x: Array) -> Array:
        return jax.nn.leaky_relu(x, self.alpha)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return leaky_relu(x, self.alpha, out)


class Elu(Function):
    """`x`, or `exp(x) - 1` below zero."""

    label = "ELU"
    of_floats = jax.nn.elu
    of_codes = elu


@dataclass(frozen=True)
class Gelu(Elementwise):
    """`x` times the normal distribution function, or its approximation by `tanh`."""

    label = "GELU"

    approximate: bool = False

    def in_float(self, x: Array) -> Array:
        return jax.nn.gelu(x, self.approximate)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return gelu(x, self.approximate, out)


class HardSwish(Function):
    """`x * relu6(x + 3) / 6`."""

    label = "HARD_SWISH"
    of_floats = jax.nn.hard_swish
    of_codes = hard_swish


class Logistic(Function):
    """`1 / (1 + exp(-x))`."""

    label = "LOGISTIC"
    of_floats = jax.nn.sigmoid
    of_codes = logistic


class Tanh(Function):
    """`tanh(x)`."""

    label = "TANH"
    of_floats = jnp.tanh
    of_codes = tanh


@dataclass(frozen=True)
class Softmax(RowWise):
    """The softmax of `beta * x`. That of 8-bit codes may have 16 bits."""

    label = "SOFTMAX"

    beta: float = 1.0

    def in_float(self, x: Array) -> Array:
        return jax.nn.softmax(self.beta * x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return softmax_layer(x, self.beta, out)


class LogSoftmax(RowWise):
    """`x - log(sum(exp(x)))`."""

    label = "LOG_SOFTMAX"

    def in_float(self, x: Array) -> Array:
        return jax.nn.log_softmax(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return log_softmax(x, out)
