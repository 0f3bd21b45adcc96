"""Guards: the layers that are added so that no input can make a kernel abort or fail.

1. A softmax over more classes than its kernel can sum gives int16, or computes in floats.
2. A root or a logarithm that might get a code below that of zero gets a relu before it.
"""

from dataclasses import replace
from math import ceil, log2

import numpy as np

from quant._convert.calibrate.grids import Grid, fixed_grids, leaders_of
from quant._convert.calibrate.ranges import CalibratedModel, own_ranges
from quant._convert.float_model import FLOAT32, INT8, INT16, FloatModel
from quant._graph import layers
from quant._graph.graph import Node

_NEVER_NEGATIVE = (
    *(layers.Absolute, layers.Exp, layers.Logistic, layers.Relu, layers.Relu6),
    *(layers.Rsqrt, layers.Softmax, layers.Sqrt),
)
_KEEP_SIGN = layers.Dequantize, layers.Mean, layers.Quantize, layers.Reshape, layers.Transpose


def unguarded(calibrated: CalibratedModel) -> list[Node]:
    """The nodes that some input would make fail, in a model whose tensors have their dtypes."""
    model, found, non_negative = calibrated.model, [], set[str]()
    for node in model.graph.nodes:
        layer, x = node.layer, node.operands.get("x", "")
        if isinstance(layer, model.limits.non_negative) and x not in non_negative:
            dtype = model.dtype(x)
            if dtype == INT16 or (dtype == INT8 and calibrated.grids[x].steps[0] < 0):
                found.append(node)
        elif isinstance(layer, layers.Softmax | layers.LogSoftmax):
            found += [] if _can_sum(model, node, model.dtype(node.results[0])) else [node]
        if _rectifies(layer) or (isinstance(layer, _KEEP_SIGN) and x in non_negative):
            non_negative.update(node.results)
    return found


def add_guards(calibrated: CalibratedModel) -> CalibratedModel:
    """Guard the nodes that need it. A model that was read from a file keeps its layers."""
    model, exposed = calibrated.model, unguarded(calibrated)
    if not exposed or model.graph.source is not None:
        return calibrated
    tensors, dtypes, lines = dict(model.graph.tensors), dict(model.dtypes), dict(model.lines)
    grids, extremes = dict(calibrated.grids), dict(calibrated.extremes)
    ranges, peaks, nodes = own_ranges(calibrated), dict(calibrated.least_peaks), []

    def add(layer: layers.Layer, x: str, like: str, dtype: np.dtype) -> str:
        name = f"{like}/{dtype}"
        while name in tensors:
            name += "'"
        tensors[name], dtypes[name] = replace(tensors[like], name=name), dtype
        grids[name], extremes[name] = grids[like], np.reshape(ranges[like], (2, 1))
        lines[name] = lines.get(like, "")
        nodes.append(Node(layer, {"x": x}, (name,)))
        return name

    for node in model.graph.nodes:
        layer, x, result = node.layer, node.operands.get("x", ""), node.results[0]
        if node not in exposed:
            nodes.append(node)
        elif isinstance(layer, model.limits.non_negative):
            nodes.append(replace(node, operands={"x": add(layers.Relu(), x, x, model.dtype(x))}))
        else:
            dtype = INT16 if _can_sum(model, node, INT16) else FLOAT32
            x = x if dtype == INT16 else add(layers.Dequantize(), x, x, FLOAT32)
            shares = add(layer, x, result, dtype)
            nodes.append(Node(layers.Quantize(), {"x": shares}, node.results))
            if isinstance(layer, layers.Softmax):
                peaks[shares] = peaks.pop(result)
                grids |= _finer_probabilities(calibrated, result)
    graph = replace(model.graph, tensors=tensors, nodes=tuple(nodes))
    model = model._replace(graph=graph, dtypes=dtypes, lines=lines)
    grids |= {name: grid for name, grid in fixed_grids(model).items() if name not in ranges}
    return calibrated._replace(model=model, grids=grids, extremes=extremes, least_peaks=peaks)


def _can_sum(model: FloatModel, node: Node, result: np.dtype) -> bool:
    """Whether the kernel of a softmax with this dtype of result can sum a row of equal logits."""
    given, classes = model.dtype(node.operands["x"]), model.graph.tensors[node.results[0]].shape[-1]
    most = model.limits.longest_rows.get((type(node.layer), given, result), 0)
    return given == FLOAT32 or classes <= most


def _finer_probabilities(calibrated: CalibratedModel, name: str) -> dict[str, Grid]:
    """The grids for a softmax's result and all that share it, now that the format fixes none.

    Probabilities over so many classes may all be small, so they reach up to a power of two.
    """
    model, extremes = calibrated.model, calibrated.extremes
    leaders = leaders_of(model)
    group = [x for x, leader in leaders.items() if leader == leaders[name]]
    is_joined = any(len(n.operands) > 1 and n.results[0] in group for n in model.graph.nodes)
    if is_joined or not model.pinned.keys().isdisjoint(group):
        return {}
    peak = np.clip(extremes[name].max(), 2.0**-16, 1)
    return dict.fromkeys(group, Grid(2.0 ** ceil(log2(peak)) / 256, -128))


def _rectifies(layer: layers.Layer) -> bool:
    has_relu = isinstance(layer, layers.Fusing) and layer.activation in ("relu", "relu6")
    return has_relu or isinstance(layer, _NEVER_NEGATIVE)
