"""How far apart two tensors are, and which is the greater."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array

from quant._arithmetic import high_multiply, multiplier, rescale, round_twice, unchecked_shift
from quant._numerics import namespace
from quant._ops.core.binary import Operand, binary
from quant._ops.core.rules import RuleTable, in_litert
from quant._tensor.arguments import public
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


@public("a", "b", "out", sees_constants=True)
def squared_difference(a: QArray, b: QArray, out: QParams) -> QArray:
    """SQUARED_DIFFERENCE: `(a - b)**2`."""
    rule = _RULES.find("squared_difference", a._params, b._params, out)
    return binary("squared_difference", rule, lambda a, b: jnp.square(a - b), a, b, None, out)


def comparable(x: QArray) -> Array:
    """The real values in 256ths, as int32, which is all of them that a comparison sees.

    At a scale above 1 the kernel shifts by a negative count, which leaves only the signs.
    """
    operand = Operand.of("compare", x)
    mantissa, exponent = multiplier(operand.scale, 1.0, 1.0)
    return unchecked_shift(high_multiply(operand.steps << 8, mantissa), -exponent)


def _squared(bits: int, a: Operand, b: Operand, out: QParams) -> Array:
    """Bring both to so many fractional `bits` of twice the larger scale, and square."""
    larger = namespace(a.scale, b.scale).maximum(a.scale, b.scale)
    first, second = (round_twice(x.steps << bits, multiplier(x.scale, 0.5, larger)) for x in (a, b))
    unit = larger * 2.0 ** (1 - bits)
    return rescale(jnp.square(first - second), multiplier(unit, unit, out.scale)) + out.zero_point


_RULES: RuleTable[Callable[[Operand, Operand, QParams], Array]] = in_litert(
    {"int8": partial(_squared, 7)},
    tflite_micro={"int8": partial(_squared, 7), "int16": partial(_squared, 0)},
)
