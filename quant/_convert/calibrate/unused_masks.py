"""Ranges for what a mask lets through, where the calibration data never made it do so.

If no example was padded, `(1 - mask) * -1e9` is zero in all the data. Its range then follows from
those of its operands, and so does that of the sum which it goes into.
"""

import numpy as np

from quant._convert.calibrate.grids import Grid, free_groups
from quant._convert.calibrate.ranges import CROWDED, CalibratedModel, Range, hull, own_ranges
from quant._graph import layers
from quant._graph.graph import Node

_ARITHMETIC = {layers.Add: np.add, layers.Subtract: np.subtract, layers.Multiply: np.multiply}


def widen_for_unused_masks(calibrated: CalibratedModel) -> CalibratedModel:
    """Widen the tensors that a mask kept at zero, and the sums and products that read them."""
    model, seen = calibrated.model, own_ranges(calibrated)
    ranges, extremes = dict(seen), dict(calibrated.extremes)
    masks: set[str] = set()  # The tensors that depend on integers and truth values alone.
    unused: set[str] = set()  # Those whose readers have not seen their whole range.
    widened: set[str] = set()
    for node in model.graph.nodes:
        name, layer = node.results[0], node.layer
        operands = {x for x in node.operands.values() if x in seen and x not in model.constants}
        if name not in seen:
            continue
        if operands <= masks and not isinstance(layer, layers.Weighted):
            masks.add(name)
        is_dead = not seen[name].width and not masks.isdisjoint({name, *operands})
        if not is_dead and unused.isdisjoint(operands):
            continue
        if model.shares_params(node):
            ranges[name] = hull(ranges[x] for x in (name, *operands))
            unused.add(name)
        elif isinstance(layer, layers.Cast) or type(layer) in _ARITHMETIC:
            ranges[name] = hull([seen[name], _reach(calibrated, node, ranges)])
            low, high = extremes[name]
            extremes[name] = np.array(
                [low.clip(max=ranges[name].low), high.clip(ranges[name].high)]
            )
            widened.add(name)
            if ranges[name].width > CROWDED * seen[name].width:
                unused.add(name)
    if not widened:
        return calibrated
    calibrated = calibrated._replace(extremes=extremes)
    ranges, grids = own_ranges(calibrated), dict(calibrated.grids)
    for group in free_groups(model):
        span = hull(ranges[name] for name in group)
        if span.width and not widened.isdisjoint(group):
            grids |= dict.fromkeys(group, Grid.over(*span))
    return calibrated._replace(grids=grids)


def _reach(calibrated: CalibratedModel, node: Node, ranges: dict[str, Range]) -> Range:
    """The values that a cast of a mask, a sum or a product can take."""
    if not isinstance(node.layer, layers.Binary):
        return Range(0, 1)
    constants = calibrated.model.constants
    a, b = (
        [float(constants[x].min()), float(constants[x].max())] if x in constants else ranges[x]
        for x in (node.operands["a"], node.operands["b"])
    )
    largest = np.finfo(np.float32).max
    corners = _ARITHMETIC[type(node.layer)].outer(a, b)
    corners = corners.clip(0 if node.layer.activation in ("relu", "relu6") else -largest, largest)
    return Range(float(corners.min(initial=0)), float(corners.max(initial=0)))
