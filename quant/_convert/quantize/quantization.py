"""The stage that turns a calibrated float model into a quantized graph, by a plan."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quant._convert.calibrate.grids import Grid
from quant._convert.calibrate.ranges import CalibratedModel
from quant._convert.float_model import FLOAT32, INT8, UINT8, FloatModel
from quant._convert.quantize.dtypes import Plan, assign_dtypes
from quant._convert.quantize.guards import add_guards
from quant._convert.quantize.repairs import repair_grids
from quant._convert.quantize.weights import quantize_constants
from quant._graph import layers
from quant._graph.constant import hidden_entries
from quant._graph.graph import Calibration, Graph


class QuantizedModel(NamedTuple):
    """A quantized `graph` with its `stored` constants, and what they were made from.

    Attributes:
        grids: Those of the quantized activations.
        source: The float model with the same layers and tensors.
        repaired: That model, with constants that are cut to what their readers tell apart.
    """

    graph: Graph
    stored: dict[str, np.ndarray]
    grids: dict[str, Grid]
    source: CalibratedModel
    repaired: FloatModel


def quantize_model(calibrated: CalibratedModel, plan: Plan) -> QuantizedModel:
    """Give each tensor the dtype that a plan calls for, and then its parameters and codes."""
    return quantize_tensors(assign_dtypes(calibrated, plan).calibrated)


def quantize_tensors(source: CalibratedModel, one_scale: Container[str] = ()) -> QuantizedModel:
    """Quantize a model whose tensors have their dtypes. It gains no layers but guards.

    `one_scale` names the weights that may not have a scale for each channel.
    """
    source = add_guards(source)
    repaired = repair_grids(source)
    model = repaired.model
    borrowed = {end: repaired.grids[inner] for end, inner in _uint8_neighbours(model).items()}
    grids = {
        x: grid for x, grid in (repaired.grids | borrowed).items() if model.dtype(x) != FLOAT32
    }
    graph, stored = quantize_constants(model, grids, one_scale)
    graph = replace(graph, calibration=_calibration(source.model, model))
    return QuantizedModel(graph, stored, grids, source, model)


def _calibration(source: FloatModel, repaired: FloatModel) -> Calibration:
    """What `recalibrate` must know to find the scales of a model as they were found now."""
    cut_masks = [
        name
        for name, values in source.constants.items()
        if values is not repaired.constants[name] and hidden_entries(values).any()
    ]
    learned = sorted([*source.pinned, *source.learned_scales])
    known = source.graph.calibration or Calibration()
    return replace(known, learned=tuple(learned), cut_masks=tuple(cut_masks))


def _uint8_neighbours(model: FloatModel) -> dict[str, str]:
    """For each uint8 input or output, the int8 tensor beside it, whose grid it takes."""
    found = {}
    for node in model.graph.nodes:
        if isinstance(node.layer, layers.Quantize):
            x, (y,) = node.operands["x"], node.results
            for end, inner in (x, y), (y, x):
                if (model.dtype(end), model.dtype(inner)) == (UINT8, INT8):
                    found[end] = inner
    # An output that is fed back and its input must be alike, whatever is beside them.
    fed_back = {*model.feedback, *model.feedback.values()}
    return {end: inner for end, inner in found.items() if end not in fed_back}
