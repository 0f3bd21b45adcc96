"""Repairs to the grids that plain calibration gets badly wrong. A healthy int8 model needs none.

Each goes by all the calibration data and not by a sample.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import CalibratedModel, hull, needs, own_ranges
from quant._convert.float_model import FLOAT32, INT16, FloatModel
from quant._convert.quantize.weights import constant_factor
from quant._graph import layers
from quant._graph.graph import Node
from quant._ops.core.results import Activation


def repair_grids(calibrated: CalibratedModel) -> CalibratedModel:
    """Apply every repair, to a model whose tensors have their dtypes."""
    return _drop_far_bounds(_widen_to_limits(_scale_dead(_cut_ranges(_fit_int16(calibrated)))))


def _fit_int16(calibrated: CalibratedModel) -> CalibratedModel:
    """Give int16 tensors grids that span their extremes, since they have codes to spare."""
    model, ranges, grids = calibrated.model, own_ranges(calibrated), dict(calibrated.grids)
    for group in free_groups(model):
        if model.dtype(group[0]) == INT16:
            span = hull(ranges[name] for name in group)
            grid = Grid.over(*span, INT16)
            grids |= dict.fromkeys(group, grid if span.width else grid._replace(scale=1.0))
    return calibrated._replace(grids=grids)


def _cut_ranges(calibrated: CalibratedModel) -> CalibratedModel:
    """Spend no codes on values that no reader tells apart, such as those of an additive mask."""
    model, ranges = calibrated.model, own_ranges(calibrated)
    needed = needs(calibrated, ranges)
    cut = {name: needed[name].cut(x) if name in needed else x for name, x in ranges.items()}
    grids = dict(calibrated.grids)
    for group in free_groups(model):
        if any(cut[name] != ranges[name] for name in group):
            grid = Grid.over(*hull(cut[name] for name in group), model.dtype(group[0]))
            if grid.scale < grids[group[0]].scale:
                grids |= dict.fromkeys(group, grid)
    constants = dict(model.constants)
    for name, value in model.constants.items():
        if cut.get(name) != ranges.get(name) and model.dtype(name) != FLOAT32:
            constants[name] = value.clip(*cut[name])
    return calibrated._replace(model=model._replace(constants=constants), grids=grids)


def _scale_dead(calibrated: CalibratedModel) -> CalibratedModel:
    """Give a tensor that was always zero a step that is fine enough for its readers."""
    model, ranges = calibrated.model, own_ranges(calibrated)
    dead = [g for g in free_groups(model) if not hull(ranges[x] for x in g).width]
    group_of = {name: group for group in dead for name in group}
    grids = dict(calibrated.grids)
    for node in reversed(model.graph.nodes):
        if node.results[0] not in grids:
            continue
        step = grids[node.results[0]].scale
        if isinstance(node.layer, layers.Weighted):  # Its bias is held in steps of the products.
            step /= float(abs(model.constants[node.operands["weights"]]).max()) or 1
        for name in group_of.keys() & node.operands.values():
            if step < grids[name].scale:
                grids |= dict.fromkeys(group_of[name], Grid.over(0, 255 * step, model.dtype(name)))
    return calibrated._replace(grids=grids)


def _widen_to_limits(calibrated: CalibratedModel) -> CalibratedModel:
    """Widen the grids that are too fine for a kernel, unless training or the format fixed them."""
    model, grids = calibrated.model, dict(calibrated.grids)
    group_of = {name: group for group in free_groups(model) for name in group}
    for _ in model.graph.nodes:  # A wider grid may be shared with an earlier layer's operand.
        before = dict(grids)
        for _, name, least in too_fine(model, grids):
            wider = grids[name]._replace(scale=float(np.float32(least * 1.001)))
            grids |= dict.fromkeys(group_of.get(name, ()), wider)
        if grids == before:
            break
    return calibrated._replace(grids=grids)


def _drop_far_bounds(calibrated: CalibratedModel) -> CalibratedModel:
    """Drop each bound of a clip whose code would overflow int32. No value can reach it."""
    model, grids = calibrated.model, calibrated.grids

    def reachable(node: Node) -> Node:
        layer, name = node.layer, node.results[0]
        if name not in grids or model.dtype(name) == FLOAT32 or grids[name].scale > 6 * 2.0**-30:
            return node
        if isinstance(layer, layers.Fusing) and layer.activation:
            activation: Activation | None = None if layer.activation == "relu_n1_to_1" else "relu"
            return replace(node, layer=replace(layer, activation=activation))
        return replace(node, layer=layers.Relu()) if isinstance(layer, layers.Relu6) else node

    graph = replace(model.graph, nodes=tuple(map(reachable, model.graph.nodes)))
    return calibrated._replace(model=model._replace(graph=graph))


def too_fine(model: FloatModel, grids: Mapping[str, Grid]) -> Iterator[tuple[Node, str, float]]:
    """Each node whose kernel cannot take a tensor's scale, with that tensor and the least scale."""
    limits = model.limits

    def step(name: str) -> float:
        if name in grids:
            return grids[name].scale
        values = model.constants[name]
        return Grid.over(values.min(initial=0), values.max(initial=0), model.dtype(name)).scale

    for node in model.graph.nodes:
        layer, name, least = node.layer, node.results[0], 0.0
        operands = [x for role, x in node.operands.items() if role != "bias"]
        dtypes = {model.dtype(x) for x in (*operands, name)}
        ratio = (limits.int16_ratios if INT16 in dtypes else limits.ratios).get(type(layer))
        if FLOAT32 in dtypes or not model.graph.tensors[name].is_real:
            continue
        if isinstance(layer, layers.Softmax | layers.LogSoftmax):
            name, least = node.operands["x"], limits.logit_scale
        elif ratio and not constant_factor(model, node):
            steps = list(map(step, operands))
            multiplies = isinstance(layer, layers.Multiply | layers.BatchMatMul | layers.Weighted)
            least = (prod(steps) if multiplies else max(steps)) / ratio
        if name in grids and grids[name].scale < least:
            yield node, name, least
