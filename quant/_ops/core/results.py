"""The result of an op: its parameters, its fused activation and its derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic.ratios import ratio32
from quant._arrays.apply import quantize_result
from quant._calibration.calibrate import calibrate
from quant._numerics import AnyArray, at_rank, namespace, on_host, saturate
from quant._ops.core.operands import Operand
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, sixteen_bit
from quant._tensor import gradient
from quant._tensor.arguments import Tree, public, reals
from quant._tensor.blocks import Runs, common_runs, is_per_tensor, runs_of
from quant._tensor.formats import integer_format
from quant._tensor.gradient import frozen
from quant._tensor.layout import fit
from quant._tensor.params import QParams, check_params, common_runtime, map_leaves
from quant._tensor.qarray import QArray, faults
from xops import extend

BinaryRule: TypeAlias = Callable[[Operand, Operand, QParams], Array]
"""Gives the unclamped int32 codes of an op on two tensors, under the parameters of its result."""

Activation: TypeAlias = Literal["relu", "relu6", "relu_n1_to_1"]
"""An activation that an op can apply to its result."""

ACTIVATIONS: dict[Activation | None, tuple[float | None, float | None]] = {
    None: (None, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}


def fit_output(op: str, params: QParams, out: QParams, shape: tuple[int, ...]) -> QParams:
    """`out` at the rank of the result, checked against the input's parameters."""
    check_params(op, "out", out)
    common_runtime(op, params, out)
    return fit(op, out, shape)


def calibrate_like(real: Array, like: QParams) -> QParams:
    """Parameters for a result, in the dtype and runtime of `like`. An overflow counts as huge.

    int16 gets a zero point of 0, which is all that LiteRT takes.
    """
    symmetric = like.dtype == np.int16
    return calibrate(
        saturate(real), dtype=like.dtype.name, symmetric=symmetric, runtime=like.runtime
    )


def produce(
    op: str,
    encode: Callable[[QParams], Array],
    twin: Callable[..., Array],
    inputs: tuple[Tree, ...],
    shape: tuple[int, ...],
    activation: Activation | None,
    out: QParams | None,
    bad: Sequence[AnyArray] | None = None,
) -> QArray:
    """Make an op's result: choose its parameters, clamp its codes and attach its derivative.

    Args:
        op: Its name.
        encode: Gives its unclamped int32 codes under the parameters of the result.
        twin: The float op without its activation, called on `inputs` dequantized.
        inputs: The first is a `QArray`, whose dtype and runtime a calibrated result takes.
        shape: The result's shape.
        activation: The fused activation.
        out: The result's parameters, or `None` to calibrate.
        bad: See `finish`.
    """
    extend.check_choice(op, "activation", activation, ACTIVATIONS)

    def activated(*inputs: Tree) -> Array:
        return activate(twin(*inputs), activation)

    calibrated = out is None
    if out is None:
        out = calibrate_like(activated(*reals(inputs)), inputs[0].params)
    out = fit(op, map_leaves(on_host, out), shape)
    params = frozen(out)
    low, high = (None if v is None else _bound(op, v, params) for v in ACTIVATIONS[activation])
    codes = encode(params)
    if calibrated:  # Rounding can push an extreme one code too far. That is no clipping.
        codes = jnp.clip(codes, out.qmin, out.qmax)
    return gradient.finish(codes, out, activated, *inputs, low=low, high=high, bad=bad)


def keeps_groups(out: QParams | None, *operands: QArray) -> bool:
    """Whether a result keeps the rows, channels and blocks of its operands.

    No runtime has such a result, so it comes from the float op, which takes any parameters.
    """
    return out is None and not is_per_tensor(*operands)


def produce_by_groups(
    op: str, real: Array, runs: Runs, like: QArray, activation: Activation | None = None
) -> QArray:
    """Make a result that `keeps_groups` from that of the float op. An overflow counts as huge."""
    extend.check_choice(op, "activation", activation, ACTIVATIONS)
    real = activate(real, activation)
    return quantize_result(jnp.where(jnp.isinf(real), saturate(real), real), runs, like)


def binary(
    op: str,
    rule: BinaryRule,
    twin: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    activation: Activation | None,
    out: QParams | None,
) -> QArray:
    """The result of an op on two tensors that broadcast: `rule`'s codes, `twin`'s derivative."""
    shape = _broadcast_shape(op, a, b)
    encode = partial(rule, Operand.of(op, a), Operand.of(op, b))
    bad = [at_rank(faults(q), len(shape)) for q in (a, b)]
    return produce(op, encode, twin, (a, b), shape, activation, out, bad)


@public("a", "b", takes_blocks=True)
def binary_by_groups(
    op: str,
    twin: Callable[[Array, Array], Array],
    a: QArray,
    b: QArray,
    activation: Activation | None,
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


def clamp(q: QArray, activation: Activation | None) -> QArray:
    """Apply a fused activation to the result of an op that has none of its own."""
    if activation is None:
        return q
    codes = q.values.astype(jnp.int32)
    return produce("clamp", lambda _: codes, lambda x: x, (q,), q.shape, activation, q.params)


def activate(x: Array, activation: Activation | None) -> Array:
    """Clip, with derivative zero at the bounds as well, like `jax.nn.relu6`. Integers stay so."""
    low, high = ACTIVATIONS[activation]
    x = x if low is None else jnp.where(x <= int(low), int(low), x)
    return x if high is None else jnp.where(x >= int(high), int(high), x)


def _bound(op: str, value: float, out: QParams) -> AnyArray:
    """The code at which an activation clips."""
    rule, xp = _BOUND_RULES.find(op, out), namespace(out.scale, out.zero_point)
    if value == 0:
        return xp.maximum(out.zero_point, out.qmin)
    cutoff = integer_format(out.dtype).cutoff
    steps = xp.clip(ratio32(value, 1, out.scale), -cutoff, cutoff)
    code = rule(xp, steps, out.zero_point.astype(np.float32))
    return xp.clip(code, out.qmin, out.qmax).astype(np.int32)


def _half_away(xp: ModuleType, steps: AnyArray, zero_point: AnyArray) -> AnyArray:
    whole = xp.trunc(steps)
    return whole + xp.trunc(2 * (steps - whole)) + zero_point


def _half_even(xp: ModuleType, steps: AnyArray, zero_point: AnyArray) -> AnyArray:
    return xp.rint(steps) + zero_point


def _shift_then_round(xp: ModuleType, steps: AnyArray, zero_point: AnyArray) -> AnyArray:
    return xp.rint(steps + zero_point)


_BOUND_RULES: RuleTable[Callable[[ModuleType, AnyArray, AnyArray], AnyArray]] = RuleTable(
    litert_reference=eight_bit(_half_away),
    litert_xnnpack=eight_bit(_shift_then_round),
    tflite_micro=int8_only(_half_away),
    onnxruntime=eight_bit(_half_even),
    int16=sixteen_bit(_half_away, onnxruntime=StandIn(_half_away)),
)
