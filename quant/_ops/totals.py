"""Sums and products over some axes."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._arithmetic import (
    LIMIT,
    known_multiplier,
    multiplier,
    nearest_away,
    nearest_even,
    rescale,
    wide,
)
from quant._ops.core.binary import Operand
from quant._ops.core.results import produce
from quant._ops.core.rules import RuleTable, with_stand_ins
from quant._tensor.arguments import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import exact_divide, exact_multiply


@public("x", "out", sees_constants=True)
def total(x: QArray, axes: tuple[int, ...], out: QParams) -> QArray:
    """SUM over `axes`, which stay with size 1. As in the runtimes, the int32 sum wraps around."""
    sums = x.values.sum(axes, jnp.int32, keepdims=True)
    count = jnp.int32(math.prod(x.shape[axis] for axis in axes))
    rule = partial(_SUM_RULES.find("total", x._params, out), sums, count, Operand.of("total", x))
    twin = partial(jnp.sum, axis=axes, keepdims=True)
    return produce("total", rule, twin, (x,), sums.shape, None, out)


def product(x: QArray, axes: tuple[int, ...], out: QParams) -> QArray:
    """REDUCE_PROD over `axes`, which stay with size 1. The scales must be known."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    codes = jnp.moveaxis(x.values, axes, range(len(axes))).reshape(-1, *shape)
    factors = Operand.of("product", QArray(codes, x.params))
    encode = partial(_PRODUCT_RULES.find("product", x._params, out), factors)
    twin = partial(jnp.prod, axis=axes, keepdims=True)
    return produce("product", encode, twin, (x,), shape, None, out)


def _fixed_point(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    by = multiplier(x.scale, 1.0, out.scale)
    return rescale(sums - count * x.zero_point, by) + out.zero_point


def _affine(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    """Both zero points go into one float32 offset."""
    slope = jnp.minimum(exact_divide(x.scale, out.scale), 2.0**64)
    offset = out.zero_point.astype(np.float32) - exact_multiply(count * x.zero_point, slope)
    return nearest_even(exact_multiply(sums, slope) + offset)


def _float32(sums: Array, count: Array, x: Operand, out: QParams) -> Array:
    """One float32 slope, and the result's zero point added after rounding."""
    slope = jnp.minimum(exact_divide(x.scale, out.scale), 2.0**64)
    offset = exact_multiply(exact_multiply(-x.zero_point, slope), count)
    return nearest_away(exact_multiply(sums, slope) + offset) + out.zero_point


_SUM_RULES: RuleTable[Callable[[Array, Array, Operand, QParams], Array]] = with_stand_ins(
    litert_reference=dict.fromkeys(["int8", "uint8", "int16"], _fixed_point),
    litert_xnnpack={"int8": _affine, "uint8": _affine, "int16": _float32},
    tflite_micro=dict.fromkeys(["int8", "int16"], _fixed_point),
)


def _step_by_step(x: Operand, out: QParams) -> Array:
    """Multiply along the first axis, with an equal share of the rescaling after each factor.

    The share has 15 bits, and each product is rounded with ties up and kept in int32.
    """
    factors, scale = x.steps, float(x.scale.item())
    by = known_multiplier(np.asarray(scale / out.scale.item() ** (1 / len(factors))))
    short = min((int(by.mantissa) + 2**15) >> 16, 2**15 - 1)
    shift = max(15 - int(by.exponent), 1)

    def times(product: Array, factor: Array) -> Array:
        exact = wide.multiply(wide.widen(product), abs(factor) * short)
        halves = wide.shift_right(wide.negate_where(factor < 0, exact), shift - 1)
        return wide.narrow(wide.shift_right(wide.add(halves, wide.widen(jnp.int32(1))), 1))

    rest = jnp.concatenate([factors[1:], jnp.ones_like(factors[:1])])
    result, _ = lax.scan(lambda product, factor: (times(product, factor), None), factors[0], rest)
    return jnp.clip(result, -LIMIT, LIMIT) + out.zero_point


def _copying_one(x: Operand, out: QParams) -> Array:
    """LiteRT's default kernel copies the code of a single factor, whatever its parameters are."""
    return x.codes[0].astype(jnp.int32) if len(x.codes) == 1 else _step_by_step(x, out)


_PRODUCT_RULES: RuleTable[Callable[[Operand, QParams], Array]] = with_stand_ins(
    litert_reference=dict.fromkeys(["int8", "int16"], _step_by_step),
    litert_xnnpack=dict.fromkeys(["int8", "int16"], _copying_one),
)
