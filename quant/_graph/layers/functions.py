"""Mathematical functions of each element."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from quant._arrays import slopes
from quant._graph.layers.base import Elementwise
from quant._graph.tensor import FLOAT
from quant._ops.elementwise.functions import absolute, exp, log, negate, rsqrt, sqrt
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray

_FLOAT_OR_SIGNED_CODES = (*FLOAT, "int8", "int16")


@dataclass(frozen=True)
class Negate(Elementwise):
    """`-x`."""

    label = "NEG"
    kinds = (*_FLOAT_OR_SIGNED_CODES, "int32", "int64", "unscaled int8", "unscaled int16")

    def in_float(self, x: Array) -> Array:
        return -x

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return negate(x, out)


@dataclass(frozen=True)
class Absolute(Elementwise):
    """`abs(x)`."""

    label = "ABS"
    kinds = (*_FLOAT_OR_SIGNED_CODES, "int32", "unscaled int16")

    def in_float(self, x: Array) -> Array:
        return jnp.abs(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return absolute(x, out)


@dataclass(frozen=True)
class Sign(Elementwise):
    """-1, 0 or 1."""

    label = "SIGN"
    kinds = (*FLOAT, "int32")

    def in_float(self, x: Array) -> Array:
        return jnp.sign(x)


@dataclass(frozen=True)
class Square(Elementwise):
    """`x * x`."""

    label = "SQUARE"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.square(x)


@dataclass(frozen=True)
class Sqrt(Elementwise):
    """`sqrt(x)`."""

    label = "SQRT"
    kinds = _FLOAT_OR_SIGNED_CODES

    def in_float(self, x: Array) -> Array:
        return slopes.sqrt(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return sqrt(x, out)


@dataclass(frozen=True)
class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    label = "RSQRT"
    kinds = _FLOAT_OR_SIGNED_CODES

    def in_float(self, x: Array) -> Array:
        return slopes.rsqrt(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return rsqrt(x, out)


@dataclass(frozen=True)
class Exp(Elementwise):
    """`exp(x)`."""

    label = "EXP"
    kinds = _FLOAT_OR_SIGNED_CODES

    def in_float(self, x: Array) -> Array:
        return slopes.exp(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return exp(x, out)


@dataclass(frozen=True)
class Log(Elementwise):
    """The natural logarithm."""

    label = "LOG"
    kinds = _FLOAT_OR_SIGNED_CODES

    def in_float(self, x: Array) -> Array:
        return slopes.log(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return log(x, out)


@dataclass(frozen=True)
class Sin(Elementwise):
    """`sin(x)`."""

    label = "SIN"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.sin(x)


@dataclass(frozen=True)
class Cos(Elementwise):
    """`cos(x)`."""

    label = "COS"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.cos(x)


@dataclass(frozen=True)
class Floor(Elementwise):
    """The next whole number down."""

    label = "FLOOR"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.floor(x)


@dataclass(frozen=True)
class Ceil(Elementwise):
    """The next whole number up."""

    label = "CEIL"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.ceil(x)


@dataclass(frozen=True)
class Round(Elementwise):
    """The nearest whole number, and the even one at a tie."""

    label = "ROUND"
    kinds = FLOAT

    def in_float(self, x: Array) -> Array:
        return jnp.round(x)
