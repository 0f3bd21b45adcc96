"""Ranges for what a mask can let through, where the calibration data never made it do so.

`x * mask` can take any value of `x`. And if no example was padded, `(1 - mask) * -1e9` is zero in
all the data. Its range then follows from those of its operands, as does that of the sum it is in.
"""

from collections.abc import Mapping

import numpy as np

from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import CROWDED, CalibratedModel, Range, hull, own_ranges
from quant._graph import layers
from quant._graph.graph import Node

_ARITHMETIC = {layers.Add: np.add, layers.Subtract: np.subtract, layers.Multiply: np.multiply}


def widen_for_unused_masks(calibrated: CalibratedModel) -> CalibratedModel:
    """Widen the tensors that a mask kept narrow, and the sums and products that read them."""
    seen = own_ranges(calibrated)
    reaches = _unseen_reaches(calibrated, seen)
    extremes, grids = dict(calibrated.extremes), dict(calibrated.grids)
    for name, (low, high) in reaches.items():
        lows, highs = extremes[name]
        extremes[name] = np.array([np.minimum(lows, low), np.maximum(highs, high)])
    for group in free_groups(calibrated.model):
        if wider := [reaches[name] for name in group if name in reaches]:
            chosen = [Range(*grids[group[0]].ends)] if any(seen[x].width for x in group) else []
            grids |= dict.fromkeys(group, Grid.over(*hull(wider + chosen)))
    return calibrated._replace(extremes=extremes, grids=grids)


def _unseen_reaches(calibrated: CalibratedModel, seen: Mapping[str, Range]) -> dict[str, Range]:
    """The range of each tensor that masks can take beyond what was `seen` of it."""
    model, ranges, reaches = calibrated.model, dict(seen), {}
    masks: set[str] = set()  # The tensors that depend on integers and truth values alone.
    widened: set[str] = set()  # Those that are far wider than their readers have seen.
    for node in model.graph.nodes:
        name, layer = node.results[0], node.layer
        operands = {x for x in node.operands.values() if x in seen and x not in model.constants}
        if name not in seen:
            continue
        if operands <= masks and not isinstance(layer, layers.Weighted):
            masks.add(name)
        is_dead = not seen[name].width and not masks.isdisjoint({name, *operands})
        is_unseen = is_dead or not widened.isdisjoint(operands)
        gates = {x for x in operands & masks if ranges[x] == (0, 1)}
        if is_unseen and model.shares_params(node):
            ranges[name] = hull(ranges[x] for x in (name, *operands))
            widened.add(name)
            continue
        if is_unseen and isinstance(layer, layers.Cast):
            reach = Range(0, 1)
        elif is_unseen and type(layer) in _ARITHMETIC:
            reach = _reach(calibrated, node, ranges)
        elif gates and isinstance(layer, layers.Multiply):
            # What `method` clipped in an operand stays clipped.
            kept = {x: np.clip(ranges[x], *calibrated.grids[x].ends) for x in operands - gates}
            reach = _reach(calibrated, node, ranges | {x: Range(*kept[x]) for x in kept})
        else:
            continue
        ranges[name] = hull([seen[name], reach])
        if ranges[name] != seen[name]:
            reaches[name] = reach
        if ranges[name].width > CROWDED * seen[name].width:
            widened.add(name)
    return reaches


def _reach(calibrated: CalibratedModel, node: Node, ranges: Mapping[str, Range]) -> Range:
    """The values that a sum or a product can take."""
    assert isinstance(node.layer, layers.Binary)
    constants = calibrated.model.constants
    a, b = (
        [float(constants[x].min()), float(constants[x].max())] if x in constants else ranges[x]
        for x in (node.operands["a"], node.operands["b"])
    )
    largest = np.finfo(np.float32).max
    corners = _ARITHMETIC[type(node.layer)].outer(a, b)
    corners = corners.clip(0 if node.layer.activation in ("relu", "relu6") else -largest, largest)
    return Range(float(corners.min(initial=0)), float(corners.max(initial=0)))
