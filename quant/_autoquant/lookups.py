"""Gathering from a quantized array, without dequantizing it."""

from collections.abc import Sequence
from math import copysign, isnan

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from quant._autoquant.axes import sliced_axes
from quant._autoquant.control import bind, type_of
from quant._numerics import AnyArray
from quant._tensor import placement
from quant._tensor.params import QParams, with_leaves
from quant._tensor.qarray import QArray, assemble, without_blocks


def gather(equation: JaxprEqn, q: QArray, ids: Array) -> QArray:
    """The codes and the parameters at `ids`. Out of range, they stand for the gather's filler."""
    params = with_whole_blocks(q, equation.params["slice_sizes"])
    filler_code, filler_scale = _as_code_and_scale(equation.params["fill_value"])
    codes = _take(equation, q.values, ids, filler_code)
    scale = _take(equation, params.scale, ids, filler_scale)
    zero_point = _take(equation, params.zero_point, ids, 0)
    carrier = None if q._carrier is None else _take(equation, q._carrier, ids, 0.0)
    return assemble(codes, with_leaves(params, scale, zero_point), carrier)


def with_whole_blocks(q: QArray, sizes: Sequence[int]) -> QParams:
    """The parameters, by blocks only if slices of these sizes take the whole of their axis."""
    block = q._params.block or (1,) * q.ndim
    whole = all(
        length == 1 or size == n for length, size, n in zip(block, sizes, q.shape, strict=True)
    )
    return (q if whole else without_blocks("autoquant", q))._params


def _as_code_and_scale(filler: float | None) -> tuple[int, float]:
    """A code and a scale whose product is a gather's filler, which is NaN by default."""
    value = float("nan") if filler is None else float(filler)
    if isnan(value):
        return 0, value
    return (0, 1.0) if value == 0 else (int(copysign(1, value)), abs(value))


def _take(equation: JaxprEqn, leaf: AnyArray, ids: Array, filler: float) -> Array:
    """The gather of a leaf, which may be shorter than the operand where parameters are shared."""
    numbers, whole = equation.params["dimension_numbers"], type_of(equation.invars[0]).shape
    shape, sizes = list(leaf.shape), []
    for axis, size in enumerate(equation.params["slice_sizes"]):
        is_indexed = axis in numbers.start_index_map and size != whole[axis]
        if is_indexed or axis in numbers.operand_batching_dims:
            shape[axis] = whole[axis]  # Every id must find an entry.
        sizes.append(shape[axis] if size == whole[axis] else min(size, shape[axis]))

    changes: dict[str, object] = {"slice_sizes": tuple(sizes), "fill_value": filler}
    if (sharding := equation.params.get("out_sharding")) is not None:
        result = list(type_of(equation.outvars[0]).shape)
        for axis, source in sliced_axes(equation).items():
            result[axis] = sizes[source]
        changes["out_sharding"] = placement.for_parameter(result, sharding)
    return bind(equation, jnp.broadcast_to(leaf, shape), ids, **changes)[0]
