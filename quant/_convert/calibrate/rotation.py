"""Rotation: the outliers of a transformer's residual stream are spread over all its channels.

A few channels of such a stream are often a hundred times the size of the rest, which then get
hardly any codes. The norms that read the stream keep `equalization` from rescaling them. But a
norm only takes means and lengths of rows, and a rotation that leaves a row of ones alone changes
neither. So the layers that write the stream can turn it, and those that read it can turn it back.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np
from jax import Array

from quant._convert.accuracy.layerwise import Examples, FloatRunner, in_batches
from quant._convert.calibrate.grids import leaders_among
from quant._convert.float_model import FloatModel
from quant._graph import layers
from quant._graph.graph import Graph, Node

# A stream is rotated if that would make the noise of rounding it so many times smaller.
_LEAST_GAIN = 4

# The greatest value of a rotated stream is about so many times the root mean square of its row.
_PEAK = 3.5


def rotate_streams(model: FloatModel, examples: Examples) -> FloatModel:
    """The same function, with the streams rotated that have outliers on the first examples."""
    streams = _streams(model)
    squared = dict.fromkeys(n.operands["a"] for n in model.graph.nodes if _is_sum_of_squares(n))
    normed = [name for name in squared if name in streams]
    if not normed:
        return model
    batch = next(in_batches(model.graph, examples))
    gains = np.array(list(map(_gain, FloatRunner(model).activations(batch, normed).values())))
    leaders = [streams[name] for name in normed]
    matrices = {
        leader: _rotation(model.graph.tensors[leader].shape[-1], seed)
        for seed, leader in enumerate(dict.fromkeys(leaders))
        if gains[np.equal(leaders, leader)].mean() > _LEAST_GAIN
    }
    return _rotated(model, {x: matrices[y] for x, y in streams.items() if y in matrices})


def _gain(values: Array) -> float:
    """How many times smaller a rotation would make the square of a tensor's step."""
    x = np.asarray(values, float)
    return np.ptp(x) ** 2 / ((2 * _PEAK) ** 2 * (x**2).mean(-1).max() or 1)


def _rotation(size: int, seed: int) -> np.ndarray:
    """An orthogonal matrix whose entries are all small, and which maps ones to ones."""
    angles = 2 * np.pi / size * (np.outer(np.arange(size), np.arange(size)) % size)
    signs = np.random.default_rng(seed).choice([-1, 1], (size, 1))
    hartley = signs * (np.cos(angles) + np.sin(angles)) / np.sqrt(size)
    normal = hartley.sum(0) - 1  # Of the mirror that takes the image of ones back to ones.
    return (hartley - np.outer(hartley @ normal, 2 * normal / (normal @ normal))).astype(np.float32)


def _streams(model: FloatModel) -> dict[str, str]:
    """For each tensor that can be rotated, one name for all that must be rotated with it."""
    graph = model.graph
    readers = Counter(name for node in graph.nodes for name in node.operands.values())
    blocked = {*graph.inputs, *graph.outputs, *model.pinned, *model.learned_scales}
    blocked |= {*graph.shared, *(name for name in model.constants if readers[name] > 1)}
    masks = {w.name: w.mask(graph.tensors[w.name].shape) for w in graph.weights or () if w.masked}
    blocked |= {name for name, mask in masks.items() if (mask != mask[..., :1]).any()}
    together = []
    for node in graph.nodes:
        names = [*node.operands.values(), *node.results]
        if carriers := _carriers(model, node):
            together.append(carriers)
        elif _is_gain(model, node) or _is_full_product(graph, node):
            if any(x in blocked or x in masks for x in names if x in model.constants):
                blocked.update(names)
            elif isinstance(node.layer, layers.Fusing) and node.layer.activation:
                blocked.update(node.results)
        elif _is_sum_of_squares(node) or _is_mean_of_rows(graph, node):
            blocked.update(node.results)
        else:
            blocked.update(names)
    leaders = leaders_among(graph.computed, together)
    unfit = {leaders[name] for name in blocked if name in leaders}
    return {name: leader for name, leader in leaders.items() if leader not in unfit}


def _carriers(model: FloatModel, node: Node) -> list[str]:
    """A node's result and some operands, if rotating those operands rotates the result."""
    layer, tensors, result = node.layer, model.graph.tensors, node.results[0]
    shape = tensors[result].shape
    if len(shape) < 2 or (isinstance(layer, layers.Fusing) and layer.activation):
        return []
    operands = [x for role, x in node.operands.items() if role != "indices"]
    wide = [x for x in operands if tensors[x].shape[-1:] == shape[-1:]]
    last = len(tensors[operands[0]].shape) - 1
    match layer:
        case layers.Add() | layers.Subtract() | layers.Reshape() | layers.Quantize():
            passes = True
        case layers.Multiply():  # By one number for each row.
            passes = len(wide) == 1 and operands[0] != operands[1]
        case layers.Concatenate() | layers.Gather():
            passes = layer.axis not in (last, -1)
        case layers.Mean():
            passes = {last, -1}.isdisjoint(layer.axes)
        case layers.Transpose():
            passes = layer.permutation[-1] == last
        case layers.Pad():
            passes = not any(layer.widths[-1])
        case layers.StridedSlice():
            passes = range(*layer.ranges[-1]) == range(shape[-1])
        case _:
            passes = False
    return [result, *wide] if passes and wide and shape[-1] > 2 else []


def _is_gain(model: FloatModel, node: Node) -> bool:
    """Whether a node only multiplies each channel by a constant, perhaps with a bias."""
    layer, shapes = node.layer, model.graph.operand_shapes(node)
    shape = model.graph.tensors[node.results[0]].shape
    if isinstance(layer, layers.DepthwiseConv):
        return shapes["x"] == shape and layer.window.shape == layer.window.strides == (1, 1)
    if not isinstance(layer, layers.Multiply) or node.operands["b"] not in model.constants:
        return False
    return shapes["a"] == shape and prod(shapes["b"]) == shapes["b"][-1] == shape[-1]


def _is_full_product(graph: Graph, node: Node) -> bool:
    """Whether a node has a weight from each channel of its operand to each of its result."""
    shapes = graph.operand_shapes(node)
    is_weighted = isinstance(node.layer, layers.Dense | layers.Conv)
    return is_weighted and shapes["x"][-1] == shapes["weights"][-1]


def _is_sum_of_squares(node: Node) -> bool:
    is_product = node.layer == layers.BatchMatMul(transpose_b=True)
    return is_product and node.operands["a"] == node.operands["b"]


def _is_mean_of_rows(graph: Graph, node: Node) -> bool:
    if not isinstance(node.layer, layers.Mean):
        return False
    return not {len(graph.operand_shapes(node)["x"]) - 1, -1}.isdisjoint(node.layer.axes)


def _rotated(model: FloatModel, matrices: Mapping[str, np.ndarray]) -> FloatModel:
    """The model in which each of some tensors is multiplied by its matrix."""
    graph = model.graph
    tensors, nodes = dict(graph.tensors), []
    constants = {x: v @ matrices[x] if x in matrices else v for x, v in model.constants.items()}
    for node in graph.nodes:
        x, result = node.operands.get("x", node.operands.get("a", "")), node.results[0]
        if (x in matrices or result in matrices) and _is_gain(model, node):
            # A gain mixes rotated channels, so it takes a whole matrix.
            gain, bias = node.operands.get("weights") or node.operands["b"], f"{result}/bias"
            bias, size = node.operands.get("bias", bias), constants[gain].size
            constants[gain] = np.diag(constants[gain].ravel())
            constants.setdefault(bias, np.zeros(size, np.float32))
            tensors[bias] = replace(tensors.get(bias, tensors[gain]), name=bias, shape=(size,))
            tensors[gain] = replace(tensors[gain], shape=(size, size))
            assert isinstance(node.layer, layers.Fusing)
            dense = layers.Dense(keep_num_dims=True, activation=node.layer.activation)
            node = Node(dense, {"x": x, "weights": gain, "bias": bias}, node.results)
        nodes.append(node)
        if not isinstance(node.layer, layers.Weighted) or matrices.keys().isdisjoint([x, result]):
            continue
        weights, bias = node.operands["weights"], node.operands["bias"]
        if x in matrices:
            constants[weights] = constants[weights] @ matrices[x]
        if result in matrices:
            constants[weights] = np.tensordot(matrices[result], constants[weights], (0, 0))
            constants[bias] = constants[bias] @ matrices[result]
    graph = replace(graph, tensors=tensors, nodes=tuple(nodes))
    return model._replace(graph=graph, constants=constants)
