"""Checking operands, and keeping the known ones on the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quant._runtimes import RUNTIMES, Runtime
from quant._tensor.dispatch import is_traced
from quant._tensor.params import QParams, check_params, common_runtime, fit, map_leaves
from quant._tensor.qarray import QArray, check_quantized
from xops import extend


def on_host(x: Any) -> Any:
    """`x` as a NumPy array if it is known, and otherwise as it is."""
    value = extend.known(x)
    return x if value is None else value


def namespace(*arrays: Any) -> Any:
    """NumPy if these are all on the host, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def at_rank(x: Any, rank: int) -> Any:
    """`x` with leading axes of size 1, on the host if it was."""
    return x[(None,) * (rank - x.ndim)]


def parameters(op: str, q: QArray) -> QParams:
    """The `frozen` parameters of `q`, at its rank."""
    return fit(op, frozen(q._params), q.shape)


def frozen(params: QParams) -> QParams:
    """`params` on the host if known, and passing no gradient."""
    return map_leaves(lambda x: lax.stop_gradient(x) if is_traced(x) else on_host(x), params)


def check_types(op: str, out: Any, **operands: Any) -> None:
    """Raise a `TypeError` unless the operands are quantized and `out` is parameters or `None`."""
    for name, x in operands.items():
        check_quantized(op, name, x)
    if out is not None:
        check_params(op, "out", out)


def rules(op: str, out: QParams | None, *operands: QArray) -> Runtime:
    """The arithmetic of the one runtime that all parameters name."""
    return RUNTIMES[common_runtime(op, out, *(q._params for q in operands))]
