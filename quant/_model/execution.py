"""Running a graph.

Every value has the shape of its tensor after one extra leading axis, over separate runs of the
model. That is how a graph written for one batch size takes any other. A value that depends on
constants alone has size 1 there.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from quant._model.graph import Graph, Layer, is_8_bit
from quant._model.layers import LAYER_TYPES
from quant._ops import activate
from quant._tensor.gradient import finish
from quant._tensor.params import QParams, fit
from quant._tensor.qarray import QArray, assemble


def run(graph: Graph, values: Mapping[str, Any]) -> dict[str, Any]:
    """Every tensor, from the inputs and constants, in the dtypes that the graph declares."""
    return _run(graph, values, _as_declared)


def run_in_float(
    graph: Graph, values: Mapping[str, Array], after: Callable[[str, Array], Array] | None = None
) -> dict[str, Array]:
    """Every tensor, from real inputs and constants. `after(name, value)` may replace each."""

    def step(graph: Graph, layer: Layer, operands: Sequence[Array]) -> Array:
        value = _in_float(layer, operands)
        return after(layer.output, value) if after else value

    return _run(graph, values, step)


def _run(graph: Graph, given: Mapping[str, Any], step: Callable[..., Any]) -> dict[str, Any]:
    values = dict(given)
    for layer in graph.layers:
        values[layer.output] = step(graph, layer, [values[name] for name in layer.inputs])
    return values


def _in_float(layer: Layer, operands: Sequence[Any]) -> Any:
    options = dict(layer.options)
    activation = options.pop("activation", None)
    return activate(LAYER_TYPES[layer.kind].real(*operands, **options), activation)


def _as_declared(graph: Graph, layer: Layer, operands: Sequence[Any]) -> Any:
    kind, source, result = LAYER_TYPES[layer.kind], layer.inputs[0], graph.tensors[layer.output]
    if not is_8_bit(result):
        if kind.integer and isinstance(operands[0], QArray):
            return kind.integer(*operands, **layer.options)
        return _in_float(layer, operands).astype(jax.dtypes.canonicalize_dtype(result.dtype))
    out = graph.params(layer.output)
    if kind.output != "input's":
        return _known((kind.integer or kind.real)(*operands, out=out, **layer.options), out)
    before = graph.tensors[source]
    if (before.scale, before.zero_point) != (result.scale, result.zero_point):
        operands = [_relabel(operands[0], out, result.scale[0] / before.scale[0])]
    return _known((kind.integer or kind.real)(*operands, **layer.options), out)


def _known(q: QArray, params: QParams) -> QArray:
    """`q` with the graph's own parameters, in place of the traced copy that an op may return."""
    return assemble(q.values, fit("Model", params, q.shape), q._carrier)


def _relabel(q: QArray, out: QParams, ratio: float) -> QArray:
    """The same codes under other parameters, as a kernel that only moves codes leaves them."""
    return finish(q.values.astype(jnp.int32), out, lambda x: x * ratio, q)
