"""Mending the grids that plain calibration gets badly wrong. A healthy model keeps them all.

Each mend goes by all the calibration data and not by a sample, so every process finds the same.
"""

from collections import Counter
from dataclasses import replace
from itertools import count

import numpy as np

from quant._convert.calibrate.calibration import Calibration
from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import MASK_FACTOR, hull, needs, own_ranges
from quant._convert.float_model import FLOAT32, INT16, FloatModel
from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.graph import Node
from quant._graph.rewriter import ReadOnce, rule
from quant._graph.target import Target

# A tensor whose range is so many times narrower than the one it shares is worth a layer.
CROWDED = 8


@rule(layers.Add)
def subtract_before_scaling(operation: Operation[layers.Add], read_once: ReadOnce) -> Value | None:
    """Compute `c * mask - c` as `(mask - 1) * c`, whose zero is exact whatever `c` is."""
    scaled, offset = operation.operands["a"], operation.operands["b"].data
    product = scaled.made_by(layers.Multiply)
    if product is None or offset is None or product.layer.activation or not read_once(scaled):
        return None
    factor = product.operands["b"].data
    if factor is None or factor.size > 1 or offset.size > 1:
        return None
    if abs(factor.item()) < MASK_FACTOR or factor.item() != -offset.item():
        return None
    less_one = operation.but(
        layers.Add(), a=product.operands["a"], b=draft.constant(-np.ones_like(offset))
    )
    return product.but(layers.Multiply(activation=operation.layer.activation), a=less_one)


def unshare(
    model: FloatModel, calibration: Calibration, target: Target
) -> tuple[FloatModel, Calibration]:
    """Requantize a narrow tensor where it joins wide ones, if anything else reads it."""
    graph, ranges = model.graph, own_ranges(model, calibration, target)
    readers = Counter(name for node in graph.nodes for name in node.operands.values())
    readers.update([*graph.outputs, *model.feedback])
    # The tensors that others read, and those that take their parameters from such a one.
    wanted = {name for name in (*graph.inputs, *graph.computed) if readers[name] > 1}
    tensors, nodes, lines = dict(graph.tensors), [], dict(model.lines)
    grids, extremes, freed = dict(calibration.grids), dict(calibration.extremes), []
    names = (name for i in count() if (name := f"quantize_{i}") not in tensors)
    for node in graph.nodes:
        operands, (result, *_) = dict(node.operands), node.results
        shared = {
            r: x for r, x in operands.items() if x in grids and target.shares_params(node.layer)
        }
        for role, x in shared.items():
            is_crowded = 0 < ranges[x].width * CROWDED < 255 * grids[x].scale
            if len(shared) > 1 and x in wanted and is_crowded:
                operands[role] = copy = next(names)
                tensors[copy], grids[copy] = replace(tensors[x], name=copy), grids[x]
                extremes[copy], lines[copy] = np.reshape(ranges[x], (2, 1)), lines.get(result, "")
                nodes.append(Node(layers.Quantize(), {"x": x}, (copy,)))
                freed.append(x)
            elif x in wanted or len(node.results) > 1:
                wanted.update(node.results)
        nodes.append(replace(node, operands=operands))
    if not freed:
        return model, calibration
    model = model._replace(graph=replace(graph, tensors=tensors, nodes=tuple(nodes)), lines=lines)
    calibration = calibration._replace(grids=grids, extremes=extremes)
    ranges = own_ranges(model, calibration, target)
    for group in free_groups(model, target):
        if not set(group).isdisjoint(freed):
            grids |= dict.fromkeys(group, Grid.over(*hull(ranges[name] for name in group)))
    return model, calibration


def fit_int16(model: FloatModel, calibration: Calibration, target: Target) -> Calibration:
    """Give int16 tensors grids that span their extremes, since they have codes to spare."""
    ranges, grids = own_ranges(model, calibration, target), dict(calibration.grids)
    for group in free_groups(model, target):
        if model.dtype(group[0]) == INT16:
            span = hull(ranges[name] for name in group)
            grid = Grid.over(*span, INT16)
            grids |= dict.fromkeys(group, grid if span.width else grid._replace(scale=1.0))
    return calibration._replace(grids=grids)


def cut_ranges(
    model: FloatModel, calibration: Calibration, target: Target
) -> tuple[FloatModel, Calibration]:
    """Spend no codes on values that no reader tells apart, such as those of an additive mask."""
    ranges = own_ranges(model, calibration, target)
    needed = needs(model, ranges, calibration.least_peaks)
    cut = {name: needed[name].cut(x) if name in needed else x for name, x in ranges.items()}
    grids = dict(calibration.grids)
    for group in free_groups(model, target):
        if any(cut[name] != ranges[name] for name in group):
            grid = Grid.over(*hull(cut[name] for name in group), model.dtype(group[0]))
            if grid.scale < grids[group[0]].scale:
                grids |= dict.fromkeys(group, grid)
    constants = dict(model.constants)
    for name, value in model.constants.items():
        if cut.get(name) != ranges.get(name) and model.dtype(name) != FLOAT32:
            constants[name] = value.clip(*cut[name])
    return model._replace(constants=constants), calibration._replace(grids=grids)


def scale_dead(model: FloatModel, calibration: Calibration, target: Target) -> Calibration:
    """Give a tensor that was always zero a step that is fine enough for its readers."""
    graph, ranges = model.graph, own_ranges(model, calibration, target)
    dead = [g for g in free_groups(model, target) if not hull(ranges[x] for x in g).width]
    group_of = {name: group for group in dead for name in group}
    grids = dict(calibration.grids)
    for node in reversed(graph.nodes):
        if node.results[0] not in grids:
            continue
        step = grids[node.results[0]].scale
        if isinstance(node.layer, layers.Weighted):  # Its bias is held in steps of the products.
            step /= float(abs(model.constants[node.operands["weights"]]).max()) or 1
        for name in group_of.keys() & node.operands.values():
            if step < grids[name].scale:
                grids |= dict.fromkeys(group_of[name], Grid.over(0, 255 * step, model.dtype(name)))
    return calibration._replace(grids=grids)
