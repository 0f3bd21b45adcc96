"""From a calibrated float model to an int8 model, and what is wrong with it."""

from collections.abc import Container, Mapping

import numpy as np

from quant._convert import ends, mending, quantizing
from quant._convert.building import FloatModel
from quant._convert.calibrating import Calibration
from quant._convert.judging import Judge
from quant._convert.sampling import Sample
from quant._graph.target import Target
from quant._model.model import Model, new_model


def finish(
    model: FloatModel,
    calibration: Calibration,
    sample: Sample,
    target: Target,
    dtypes: Mapping[str, np.dtype],
    one_scale: Container[str] = (),
) -> tuple[Model, list[str]]:
    """Mend the grids, quantize and judge. No layer is added or removed.

    Args:
        model: The float model.
        calibration: What it did on the data.
        sample: Some of that data.
        target: The format.
        dtypes: Of the real activations that are not to be int8.
        one_scale: The weights that may not have a scale for each channel.
    """
    mended, calibration = mending.cut_ranges(model, calibration, target)
    calibration = mending.scale_dead(mended, calibration, target)
    grids = quantizing.within_limits(mended, calibration.grids, target)
    grids |= {end: grids[inner] for end, inner in ends.neighbours(model.graph, dtypes).items()}
    grids = {name: grid for name, grid in grids.items() if dtypes.get(name, np.int8) != np.float32}
    graph, stored = quantizing.quantize_model(mended, grids, dtypes, one_scale)

    rounded = quantizing.real_values(graph, stored)
    judge = Judge(model, rounded, calibration, grids, sample.batches(), target)
    return new_model(graph, stored), [*judge.beyond_limits(mended), *judge.complaints()]
