"""Checking operands, and keeping the known ones on the host."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quant._runtimes import RUNTIMES, Runtime
from quant._tensor import dispatch
from quant._tensor.params import QParams, common_runtime, fit, map_leaves
from quant._tensor.qarray import QArray
from xops import extend


def public(*operands: str) -> Callable[[dispatch.Function], dispatch.Function]:
    """`dispatch.public`, except that inside a `jit` the function runs on its own arguments.

    A nested `jit` would hide which of them are constants. In sight, their multipliers and sums
    are worked out on the host, and terms that are zero never enter the graph.
    """

    def decorate(f: dispatch.Function) -> dispatch.Function:
        jitted = dispatch.public(*operands)(f)

        @functools.wraps(f)
        def call(*args: Any) -> QArray:
            traced = [_is_traced(arg) for arg in args]
            if not any(traced[: len(operands)]) or any(traced[len(operands) :]) or not _in_jit():
                return jitted(*args)
            result = f(*args)
            return result if dispatch.carries_gradient(args) else result.detach()

        return cast(dispatch.Function, call)

    return decorate


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _in_jit() -> bool:
    """Whether even an operation without arguments is being recorded."""
    return _is_traced(lax.iota(jnp.int32, 1))


def on_host(x: Any) -> Any:
    """`x` as a NumPy array if it is known, and otherwise as it is."""
    value = extend.known(x)
    return x if value is None else value


def namespace(*arrays: Any) -> Any:
    """NumPy if these are all on the host, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def parameters(op: str, q: QArray) -> QParams:
    """The `frozen` parameters of `q`, at its rank."""
    return fit(op, frozen(q._params), q.shape)


def frozen(params: QParams) -> QParams:
    """`params` on the host if known, and passing no gradient."""
    return map_leaves(lambda x: lax.stop_gradient(x) if _is_traced(x) else on_host(x), params)


def check_types(op: str, out: Any, **operands: Any) -> None:
    """Raise a `TypeError` unless the operands are quantized and `out` is parameters or `None`."""
    for name, x in operands.items():
        if not isinstance(x, QArray):
            raise TypeError(
                f"{op}: `{name}` must be a QArray, got {type(x).__name__}. Quantize it with "
                "`quant.quantize`."
            )
    if not isinstance(out, QParams | None):
        raise TypeError(
            f"{op}: `out` must be a QParams, got {type(out).__name__}. Make one with "
            "`quant.QParams` or `quant.calibrate`."
        )


def rules(op: str, out: QParams | None, *operands: QArray) -> Runtime:
    """The arithmetic of the one runtime that all parameters name."""
    return RUNTIMES[common_runtime(op, out, *(q._params for q in operands))]
