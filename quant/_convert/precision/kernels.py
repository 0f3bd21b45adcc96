"""Finding the layers whose kernels are too coarse for the values that they get.

An int16 kernel of a curved function reads between the entries of a table, which are 128 codes
apart. It does worse than int8 where the function bends sharply within its operand's range.
"""

from collections.abc import Collection, Iterator

import jax.numpy as jnp
import numpy as np

from quant._convert.accuracy import layerwise
from quant._convert.accuracy.layerwise import Examples, FloatRunner, KernelRunner
from quant._convert.accuracy.scores import sqnr_db
from quant._convert.calibrate.ranges import CalibratedModel, Range, own_ranges
from quant._convert.float_model import INT16
from quant._convert.quantize.dtypes import Plan, assign_dtypes
from quant._convert.quantize.quantization import quantize_tensors
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._tensor.qarray import QArray

_CURVED = (
    *(layers.Exp, layers.Log, layers.Rsqrt, layers.Sqrt),
    *(layers.Gelu, layers.Logistic, layers.Softmax, layers.Tanh),
)

# An int16 kernel must have this SQNR on the sample, and nowhere in its operand's range be wrong by
# more than this share of its greatest result.
_LEAST_SQNR_DB = 35
_MOST_ERROR = 2**-9

# The operand at whose zero each layer has no finite result.
_POLES = {layers.Divide: "b", layers.Log: "x", layers.Power: "a", layers.Rsqrt: "x"}


def coarse_in_int16(
    calibrated: CalibratedModel, plan: Plan, names: Collection[str], examples: Examples
) -> list[str]:
    """Those of some layers that a plan runs in int16, although their kernels are too coarse."""
    curved = [n.results[0] for n in calibrated.model.graph.nodes if isinstance(n.layer, _CURVED)]
    if not (suspects := [x for x in curved if x in names and plan.precisions[x] == "int16"]):
        return []
    typed = assign_dtypes(calibrated, plan)
    quantized = quantize_tensors(typed.calibrated)
    model, ranges = quantized.source.model, own_ranges(quantized.source)
    kernels = KernelRunner(quantized.graph, quantized.stored)
    makers = {node.results[0]: node for node in model.graph.nodes}
    nodes = {
        x: makers[typed.written[x]] for x in suspects if model.dtype(typed.written[x]) == INT16
    }
    nodes = {x: node for x, node in nodes.items() if isinstance(node.layer, _CURVED)}
    batch = next(layerwise.in_batches(model.graph, examples))
    reals = FloatRunner(model).activations(batch, [node.operands["x"] for node in nodes.values()])

    def is_coarse(node: Node) -> bool:
        x, (y,) = node.operands["x"], node.results
        codes = kernels.encoded_operands(node, reals)
        (got,) = kernels.apply(node, codes)
        (want,) = layerwise.in_float(node, {x: jnp.asarray(kernels.decode(x, codes[x]))}, {})
        if sqnr_db(kernels.decode(y, got), np.asarray(want)) < _LEAST_SQNR_DB:
            return True
        is_elementwise = not isinstance(node.layer, layers.Softmax)
        return is_elementwise and _worst_error(kernels, node, ranges[x], ranges[y]) > _MOST_ERROR

    return [name for name, node in nodes.items() if is_coarse(node)]


def coarse_in_int8(calibrated: CalibratedModel, names: Collection[str]) -> Iterator[str]:
    """Those of some layers whose least operand is less than one int8 step from their pole."""
    model, ranges = calibrated.model, own_ranges(calibrated)
    for node in model.graph.nodes:
        if (name := node.results[0]) in names and isinstance(node.layer, layers.Log | layers.Rsqrt):
            x, least = node.operands["x"], _least_operand(node, ranges[name])
            is_known = isinstance(node.layer, layers.Rsqrt) or ranges[name].low < 0
            if is_known and x not in model.pinned and least < calibrated.grids[x].scale:
                yield name


def before_poles(graph: Graph, names: Collection[str]) -> Iterator[Node]:
    """The nodes that make and move the operands which some layers must not get a zero in.

    If one of them rounded, a layer in float32 after it could give infinity.
    """
    makers = {name: node for node in graph.nodes for name in node.results}
    for node in graph.nodes:
        if node.results[0] in names and (role := _POLES.get(type(node.layer))):
            maker = makers.get(node.operands[role])
            while maker is not None:
                yield maker
                is_passed_on = maker.layer.keeps_params or isinstance(maker.layer, layers.Relu)
                maker = makers.get(next(iter(maker.operands.values()))) if is_passed_on else None


def _worst_error(kernels: KernelRunner, node: Node, operands: Range, results: Range) -> float:
    """The greatest error at any code within the calibrated range, over the greatest result."""
    graph, x, (y,) = kernels.graph, node.operands["x"], node.results
    (scale,) = graph.tensors[x].scale
    low = max(operands.low, _least_operand(node, results))
    # There are always as many codes, so that all layers of a type share a program.
    codes = np.arange(-(2**15), 2**15).clip(np.ceil(low / scale), operands.high / scale)
    operand = QArray(jnp.asarray(codes.astype(INT16)), graph.params(x))
    got = node.layer.in_integers(operand, out=graph.params(y))
    assert isinstance(got, QArray)
    (want,) = layerwise.in_float(
        node, {x: jnp.asarray(kernels.decode(x, operand.values)[None])}, {}
    )
    errors = abs(kernels.decode(y, got.values) - np.asarray(want))
    return float(errors.max()) / (max(-results.low, results.high) or 1)


def _least_operand(node: Node, results: Range) -> float:
    """How near a layer came to its pole. Its operand's range cannot tell, as it always holds 0."""
    if isinstance(node.layer, layers.Log):
        return float(np.exp(results.low))
    return results.high**-2 if isinstance(node.layer, layers.Rsqrt) and results.high else -np.inf
