"""Ranges for what a mask can let through, where the calibration data never made it do so.

`x * mask` can take any value of `x`. And if no example was padded, `(1 - mask) * -1e9` is zero in
all the data. Its range then follows from those of its operands, as does that of the sum it is in.
"""

from collections.abc import Mapping

import numpy as np

from quant._convert.calibrate.ranges import (
    CROWDED,
    MASK_FACTOR,
    CalibratedModel,
    Range,
    hull,
    own_ranges,
    widen,
)
from quant._graph import layers
from quant._graph.graph import Node

_ARITHMETIC = {layers.Add: np.add, layers.Subtract: np.subtract, layers.Multiply: np.multiply}


def widen_for_unused_masks(calibrated: CalibratedModel) -> CalibratedModel:
    """Widen the tensors that a mask kept narrow, and the sums and products that read them."""
    seen = own_ranges(calibrated)
    return widen(calibrated, _unseen_reaches(calibrated, seen))


def _unseen_reaches(calibrated: CalibratedModel, seen: Mapping[str, Range]) -> dict[str, Range]:
    """The range of each tensor that masks can take beyond what was `seen` of it."""
    model, ranges, reaches = calibrated.model, dict(seen), dict[str, Range]()
    masks = _float_masks(calibrated, seen)  # The tensors that depend on masks and integers alone.
    widened = {x for x in masks if not seen[x].width}  # Far wider than their readers have seen.
    reaches |= dict.fromkeys(widened, Range(0, 1))
    ranges |= reaches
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


def _float_masks(calibrated: CalibratedModel, seen: Mapping[str, Range]) -> set[str]:
    """The float inputs that hold only zeros and ones.

    Zeros alone count if they multiply a fill, or are subtracted from 1.
    """
    model = calibrated.model
    filling: set[str] = set()
    beside_one: set[str] = set()  # The tensors that 1 is added to.
    for node in reversed(model.graph.nodes):
        b, result = model.constants.get(node.operands.get("b", ""), np.zeros(1)), node.results[0]
        if isinstance(node.layer, layers.Add) and (b == 1).all():
            beside_one.add(node.operands["a"])
        fills = isinstance(node.layer, layers.Multiply) and (
            abs(b).max() >= MASK_FACTOR or (result in beside_one and (b == -1).all())
        )
        if fills or (model.shares_params(node) and result in filling):
            filling.update(node.operands.values())
    return {
        name
        for i, name in enumerate(model.graph.inputs)
        if (seen.get(name) == (0, 1) or (seen.get(name) == (0, 0) and name in filling))
        and all(np.isin(batch[i], (0, 1)).all() for batch in calibrated.sample)
    }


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
