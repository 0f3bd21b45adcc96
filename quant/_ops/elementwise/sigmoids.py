"""The rules of LOGISTIC and TANH for int16 codes. They assume a result of scale `2**-15`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import gemmlowp16, logistic_curve, multiplier
from quant._arithmetic.ratios import nearest_power
from quant._numerics import AnyArray
from quant._tensor.params import QParams, steps


class Sigmoid(NamedTuple):
    """The kernels of one function.

    Attributes:
        on_curve: The function in `logistic_curve`.
        table: Its table in `gemmlowp16`, for an input with so many integer bits.
        integer_bits: Those of the inputs that the kernels take as plain fixed point.
    """

    on_curve: Callable[[AnyArray], AnyArray]
    table: Callable[[int], np.ndarray]
    integer_bits: tuple[int, ...]

    def reference(self, codes: Array, params: QParams, out: QParams) -> Array:
        scale = params.scale
        for bits in self.integer_bits:
            scale = jnp.where(_has_integer_bits(params, bits), 2.0 ** (bits - 15), scale)
        return jnp.asarray(self.on_curve(_position(steps(codes, params), scale))) + out.zero_point

    def optimized(self, codes: Array, params: QParams, out: QParams) -> Array:
        """LiteRT's default kernel, which leaves plain fixed point to gemmlowp."""
        result = self.reference(codes, params, out)
        index = jnp.clip(steps(codes, params) + 2**15, 0, 2**16 - 1)
        for bits in self.integer_bits:
            entries = jnp.asarray(self.table(bits))[index].astype(jnp.int32) + out.zero_point
            result = jnp.where(_has_integer_bits(params, bits), entries, result)
        return result


LOGISTIC = Sigmoid(logistic_curve.logistic, gemmlowp16.logistic_table, (3,))
TANH = Sigmoid(logistic_curve.tanh, gemmlowp16.tanh_table, (3, 4))


def _has_integer_bits(params: QParams, bits: int) -> AnyArray:
    exponent, is_power = nearest_power(params.scale)
    return is_power & (exponent == bits - 15)


def _position(x: Array, scale: AnyArray) -> Array:
    """`3 * 2**12 * scale * x`, by a multiplier cut to 15 bits and a shift that sends ties up."""
    mantissa, exponent = multiplier(scale, 3 * 2.0**12, 1)
    shift = jnp.clip(15 - exponent - (mantissa > 32767 << 16).astype(np.int32), 0, 31)
    factor = mantissa >> jnp.clip(31 - exponent - shift, 12, 31)
    # With no shift, 16 steps already lead past the end of the curve.
    unshifted = jnp.clip(x, -16, 16) * factor
    return jnp.where(shift > 0, ((x * factor >> jnp.maximum(shift - 1, 0)) + 1) >> 1, unshifted)
