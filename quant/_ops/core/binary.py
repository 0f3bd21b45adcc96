"""What the elementwise ops share: addition, multiplication and requantization."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._numerics import AnyArray, at_rank, namespace
from quant._ops.core.operands import frozen_params
from quant._ops.core.results import produce, produce_by_groups
from quant._tensor.arguments import public
from quant._tensor.blocks import common_runs, runs_of
from quant._tensor.params import QParams, common_runtime, decode, steps
from quant._tensor.qarray import QArray, faults


class Operand(NamedTuple):
    """Codes, and parameters that are on the host if they are known."""

    codes: Array
    params: QParams

    @classmethod
    def of(cls, op: str, q: QArray) -> "Operand":
        return cls(q.values, frozen_params(op, q))

    @property
    def scale(self) -> AnyArray:
        return self.params.scale

    @property
    def zero_point(self) -> AnyArray:
        return self.params.zero_point

    @property
    def steps(self) -> Array:
        return steps(self.codes, self.params)

    @property
    def real(self) -> Array:
        return decode(self.codes, self.params)


def binary(
    op: str,
    rule: Callable[[Operand, Operand, QParams], Array],
    twin: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    activation: str | None,
    out: QParams | None,
) -> QArray:
    """The result of an op on two tensors that broadcast: `rule`'s codes, `twin`'s derivative."""
    shape = _broadcast_shape(op, a, b)
    encode = partial(rule, Operand.of(op, a), Operand.of(op, b))
    bad = [at_rank(faults(q), len(shape)) for q in (a, b)]
    return produce(op, encode, twin, (a, b), shape, activation, out, bad)


@public("a", "b", takes_blocks=True)
def binary_by_groups(
    op: str, twin: Callable[[Array, Array], Array], a: QArray, b: QArray, activation: str | None
) -> QArray:
    """`binary` in float, for a result that keeps the rows, channels and blocks of both sides."""
    _broadcast_shape(op, a, b)
    common_runtime(op, a._params, b._params)
    real = twin(a.dequantize(), b.dequantize())
    return produce_by_groups(op, real, common_runs([runs_of(a), runs_of(b)]), a, activation)


def _broadcast_shape(op: str, a: QArray, b: QArray) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(
            f"{op}: `a` and `b` must broadcast together, got shapes {a.shape} and {b.shape}."
        ) from None


def delegate(
    supported: AnyArray | np.bool_, kernel: Callable[[], Array], fallback: Callable[[], Array]
) -> Array:
    """A special `kernel`, such as XNNPACK's, where it supports the scales, else LiteRT's own."""
    if namespace(supported) is np and (supported.all() or not supported.any()):
        return kernel() if supported.all() else fallback()
    return jnp.where(supported, kernel(), fallback())
