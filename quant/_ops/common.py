"""What the kernels share: argument checks and tables."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._ops.operands import frozen
from quant._tensor.params import QParams, check_params, common_runtime, fit
from quant._tensor.qarray import QArray, check_quantized
from xops import extend
from xops.extend import materialize


def params_of(op: str, x: Any, name: str = "x") -> QParams:
    """The parameters of the argument `name`, at its rank. Those of a stored one are frozen."""
    check_quantized(op, name, x)
    return fit(op, frozen(x.params) if x._carrier is None else x.params, x.shape)


def fit_output(op: str, params: QParams, out: Any, shape: tuple[int, ...]) -> QParams:
    """`out` at the rank of the result, checked against the input's parameters."""
    check_params(op, "out", out)
    common_runtime(op, params, out)
    return fit(op, out, shape)


def axis_index(op: str, axis: Any, rank: int) -> int:
    """`axis`, counted from the front."""
    if not isinstance(axis, int) or isinstance(axis, bool):
        raise TypeError(f"{op}: `axis` must be an integer, got {axis!r}.")
    if not -rank <= axis < rank:
        raise ValueError(f"{op}: `axis` must be one of the {rank} axes of the input, got {axis}.")
    return axis % rank


def spatial_axes(ndim: int, rank: int, channels_first: bool) -> range:
    """Where the `rank` spatial axes of an image are."""
    end = ndim if channels_first else ndim - 1
    return range(end - rank, end)


def lowest(params: QParams) -> int:
    """The lowest code of the dtype, narrow or not."""
    return int(np.iinfo(params.dtype).min)


def steps(codes: Array, params: QParams) -> Array:
    """How far each code is from the zero point, in int32."""
    return codes.astype(jnp.int32) - params.zero_point


def tabulate(f: Callable[..., Array], index: Array, start: int, *params: Any) -> Array:
    """`f(index, *params)`, for an elementwise `f` and int32 indices in `[start, start + 256)`.

    Unless the parameters vary by channel, `f` runs once for each possible index.
    """
    if any(n != 1 for leaf in jax.tree.leaves(params) for n in leaf.shape):
        return f(index, *params)
    scalars = jax.tree.map(operator.methodcaller("reshape", ()), params)
    table = materialize(f(lax.iota(jnp.int32, 256) + start, *scalars))
    # XLA sees that a broadcast reads each entry many times, but not that a gather does.
    table = jnp.broadcast_to(table, (2, 256)).reshape(-1)
    return table.at[index - start].get(mode="promise_in_bounds", wrap_negative_indices=False)


def elementwise(rule: Callable[..., Array], x: QArray, out: QParams, *options: Any) -> Array:
    """The unclamped codes `rule(int32 codes of x, its parameters, out, *options)`."""
    leaves, tree = jax.tree.flatten((fit("quant", x.params, x.shape), out))
    return _elementwise(x.values, *leaves, rule=rule, tree=tree, options=options)


@extend.op("lookup")
def _elementwise(values: Array, *leaves: Array, rule: Any, tree: Any, options: Any) -> Array:
    params, out = tree.unflatten(leaves)
    index = values.astype(jnp.int32)
    return tabulate(lambda *args: rule(*args, *options), index, lowest(params), params, out)


_elementwise.def_shape(lambda values, *_, **__: values.astype(jnp.int32))
