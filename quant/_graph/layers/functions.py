"""Mathematical functions of each element."""

import jax.numpy as jnp

from quant._arrays import slopes
from quant._graph.layers.base import Function
from quant._ops.elementwise.functions import absolute, exp, log, negate, rsqrt, sqrt


class Negate(Function):
    """`-x`."""

    label = "NEG"
    of_floats = jnp.negative
    of_codes = negate


class Absolute(Function):
    """`abs(x)`."""

    label = "ABS"
    of_floats = jnp.abs
    of_codes = absolute


class Sign(Function):
    """-1, 0 or 1."""

    label = "SIGN"
    of_floats = jnp.sign


class Square(Function):
    """`x * x`."""

    label = "SQUARE"
    of_floats = jnp.square


class Sqrt(Function):
    """`sqrt(x)`."""

    label = "SQRT"
    of_floats = slopes.sqrt
    of_codes = sqrt


class Rsqrt(Function):
    """`1 / sqrt(x)`."""

    label = "RSQRT"
    of_floats = slopes.rsqrt
    of_codes = rsqrt


class Exp(Function):
    """`exp(x)`."""

    label = "EXP"
    of_floats = slopes.exp
    of_codes = exp


class Log(Function):
    """The natural logarithm."""

    label = "LOG"
    of_floats = slopes.log
    of_codes = log


class Sin(Function):
    """`sin(x)`."""

    label = "SIN"
    of_floats = jnp.sin


class Cos(Function):
    """`cos(x)`."""

    label = "COS"
    of_floats = jnp.cos


class Floor(Function):
    """The next whole number down."""

    label = "FLOOR"
    of_floats = jnp.floor


class Ceil(Function):
    """The next whole number up."""

    label = "CEIL"
    of_floats = jnp.ceil


class Round(Function):
    """The nearest whole number, and the even one at a tie."""

    label = "ROUND"
    of_floats = jnp.round
