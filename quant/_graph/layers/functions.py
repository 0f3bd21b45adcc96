"""Mathematical functions of each element."""

import jax.numpy as jnp
from jax import Array

from quant._arrays import slopes
from quant._graph.layers.base import Elementwise
from quant._ops.elementwise.functions import absolute, exp, log, negate, rsqrt, sqrt
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


class Negate(Elementwise):
    """`-x`."""

    label = "NEG"

    def in_float(self, x: Array) -> Array:
        return -x

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return negate(x, out)


class Absolute(Elementwise):
    """`abs(x)`."""

    label = "ABS"

    def in_float(self, x: Array) -> Array:
        return jnp.abs(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return absolute(x, out)


class Sign(Elementwise):
    """-1, 0 or 1."""

    label = "SIGN"

    def in_float(self, x: Array) -> Array:
        return jnp.sign(x)


class Square(Elementwise):
    """`x * x`."""

    label = "SQUARE"

    def in_float(self, x: Array) -> Array:
        return jnp.square(x)


class Sqrt(Elementwise):
    """`sqrt(x)`."""

    label = "SQRT"

    def in_float(self, x: Array) -> Array:
        return slopes.sqrt(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return sqrt(x, out)


class Rsqrt(Elementwise):
    """`1 / sqrt(x)`."""

    label = "RSQRT"

    def in_float(self, x: Array) -> Array:
        return slopes.rsqrt(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return rsqrt(x, out)


class Exp(Elementwise):
    """`exp(x)`."""

    label = "EXP"

    def in_float(self, x: Array) -> Array:
        return slopes.exp(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return exp(x, out)


class Log(Elementwise):
    """The natural logarithm."""

    label = "LOG"

    def in_float(self, x: Array) -> Array:
        return slopes.log(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return log(x, out)


class Sin(Elementwise):
    """`sin(x)`."""

    label = "SIN"

    def in_float(self, x: Array) -> Array:
        return jnp.sin(x)


class Cos(Elementwise):
    """`cos(x)`."""

    label = "COS"

    def in_float(self, x: Array) -> Array:
        return jnp.cos(x)


class Floor(Elementwise):
    """The next whole number down."""

    label = "FLOOR"

    def in_float(self, x: Array) -> Array:
        return jnp.floor(x)


class Ceil(Elementwise):
    """The next whole number up."""

    label = "CEIL"

    def in_float(self, x: Array) -> Array:
        return jnp.ceil(x)


class Round(Elementwise):
    """The nearest whole number, and the even one at a tie."""

    label = "ROUND"

    def in_float(self, x: Array) -> Array:
        return jnp.round(x)
