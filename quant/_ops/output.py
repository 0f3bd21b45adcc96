"""The result of an op: its parameters, its fused activation and its derivative."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import ratio32
from quant._calibration.arrays import calibrate
from quant._ops.operands import frozen, namespace, on_host
from quant._runtimes import RUNTIMES
from quant._tensor import gradient
from quant._tensor.params import QParams, fit, map_leaves
from quant._tensor.qarray import QArray, reals
from xops import extend

ACTIVATIONS = {
    None: (None, None),
    "relu": (0.0, None),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
}


def produce(
    op: str,
    encode: Callable[[QParams], Array],
    twin: Callable[..., Array],
    inputs: tuple[Any, ...],
    shape: tuple[int, ...],
    activation: str | None,
    out: QParams | None,
) -> QArray:
    """Finish an op.

    Args:
        op: Its name.
        encode: Gives its unclamped int32 codes under the parameters of the result.
        twin: The float op without its activation, called on `inputs` dequantized.
        inputs: The first is a `QArray`, whose dtype and runtime a calibrated result takes.
        shape: The result's shape.
        activation: The fused activation.
        out: The result's parameters, or `None` to calibrate.
    """
    extend.check_choice(op, "activation", activation, ACTIVATIONS)

    def activated(*inputs: Any) -> Array:
        return activate(twin(*inputs), activation)

    calibrated = out is None
    if out is None:
        like = inputs[0].params
        out = calibrate(activated(*reals(inputs)), dtype=like.dtype.name, runtime=like.runtime)
    out = fit(op, map_leaves(on_host, out), shape)
    params = frozen(out)
    low, high = (None if v is None else _bound(v, params) for v in ACTIVATIONS[activation])
    codes = encode(params)
    if calibrated:  # Rounding can push an extreme one code too far. That is no clipping.
        codes = jnp.clip(codes, out.qmin, out.qmax)
    return gradient.finish(codes, out, activated, *inputs, low=low, high=high)


def clamp(q: QArray, activation: str | None) -> QArray:
    """Apply a fused activation to the result of an op that has none of its own."""
    if activation is None:
        return q
    codes = q.values.astype(jnp.int32)
    return produce("clamp", lambda _: codes, lambda x: x, (q,), q.shape, activation, q.params)


def activate(x: Array, activation: str | None) -> Array:
    """Clip, with derivative zero at the bounds as well, like `jax.nn.relu6`."""
    low, high = ACTIVATIONS[activation]
    x = x if low is None else jnp.where(x <= low, low, x)
    return x if high is None else jnp.where(x >= high, high, x)


def _bound(value: float, out: QParams) -> Any:
    """The code at which an activation clips."""
    xp = namespace(out.scale, out.zero_point)
    if value == 0:
        return xp.maximum(out.zero_point, out.qmin)
    ratio = xp.clip(ratio32(value, 1, out.scale), -1024, 1024)
    code = _BOUNDS[RUNTIMES[out.runtime].bound](xp, ratio, out.zero_point.astype(np.float32))
    return xp.clip(code, out.qmin, out.qmax).astype(np.int32)


def _away(xp: Any, x: Any) -> Any:
    whole = xp.trunc(x)
    return whole + xp.trunc(2 * (x - whole))


_BOUNDS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "half_away": lambda xp, ratio, zero_point: _away(xp, ratio) + zero_point,
    "half_even": lambda xp, ratio, zero_point: xp.rint(ratio) + zero_point,
    "offset": lambda xp, ratio, zero_point: xp.rint(ratio + zero_point),
}
