"""From a calibrated float model with dtypes to a quantized one, and what is wrong with it."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from quant._convert import ends
from quant._convert.accuracy.warnings import Judge
from quant._convert.calibrate import repairs
from quant._convert.calibrate.calibration import Calibration
from quant._convert.calibrate.grids import Grid
from quant._convert.data import Sample
from quant._convert.float_model import FLOAT32, FloatModel
from quant._convert.quantize import weights
from quant._convert.quantize.dtypes import Placement, place
from quant._convert.quantize.plan import Plan
from quant._graph.graph import Graph
from quant._graph.target import Target


class Finished(NamedTuple):
    """A quantized `graph` with its `stored` constants, and how they came about.

    Attributes:
        grids: Those of the quantized activations.
        mended: The float model, with constants that are cut to what their readers tell apart.
    """

    graph: Graph
    stored: dict[str, np.ndarray]
    grids: dict[str, Grid]
    mended: FloatModel


class Job(NamedTuple):
    """A float `model`, its `calibration`, the dtypes that some `ends` must have, and a `target`."""

    model: FloatModel
    calibration: Calibration
    ends: Mapping[str, np.dtype]
    target: Target

    def follow(self, plan: Plan) -> tuple[Placement, Finished]:
        """Quantize the model by a plan."""
        placement = place(self.model, self.calibration, plan, self.ends, self.target)
        return placement, finish(placement.model, placement.calibration, self.target)


def finish(
    model: FloatModel, calibration: Calibration, target: Target, one_scale: Container[str] = ()
) -> Finished:
    """Mend the grids and quantize. No layer is added or removed.

    `one_scale` names the weights that may not have a scale for each channel.
    """
    calibration = repairs.fit_int16(model, calibration, target)
    mended, calibration = repairs.cut_ranges(model, calibration, target)
    calibration = repairs.scale_dead(mended, calibration, target)
    grids = weights.within_limits(mended, calibration.grids, target)
    grids |= {end: grids[inner] for end, inner in ends.neighbours(model).items()}
    grids = {name: grid for name, grid in grids.items() if model.dtype(name) != FLOAT32}
    return Finished(*weights.quantize_model(mended, grids, one_scale), grids, mended)


def complaints(
    model: FloatModel, calibration: Calibration, finished: Finished, sample: Sample, target: Target
) -> list[str]:
    """A message for each fault that finishing a model left."""
    rounded = weights.real_values(finished.graph, finished.stored)
    judge = Judge(model, rounded, calibration, finished.grids, sample.batches(), target)
    return [*judge.beyond_limits(finished.mended), *judge.complaints()]
