"""From a float model and calibration data to an int8 model, with a warning if it is ruined."""

import warnings
from collections.abc import Iterable

from quant._convert import mending, quantizing
from quant._convert.building import FloatModel
from quant._convert.calibrating import calibrate_activations
from quant._convert.judging import AccuracyWarning, Judge
from quant._convert.sampling import Sample
from quant._convert.stream import Batch
from quant._graph.target import Target
from quant._model.model import Model, new_model


def finish(
    model: FloatModel, stream: Iterable[Batch], method: str, target: Target, batch_size: int
) -> Model:
    """Calibrate, mend, quantize and judge.

    The sample is run in batches of `batch_size`, for which a program has been compiled already.
    """
    sample = Sample()
    calibration = calibrate_activations(model, sample.drawn_from(stream), method, target)
    model, calibration = mending.unshare(model, calibration, target)
    mended, calibration = mending.cut_ranges(model, calibration, target)
    calibration = mending.scale_dead(mended, calibration, target)
    grids = quantizing.within_limits(mended, calibration.grids, target)
    graph, stored = quantizing.quantize_model(mended, grids)

    rounded = quantizing.real_values(graph, stored)
    calibration = calibration._replace(grids=grids)
    for complaint in Judge(
        model, rounded, calibration, sample.batches(batch_size), target
    ).complaints():
        warnings.warn(f"convert: {complaint}", AccuracyWarning, stacklevel=3)
    return new_model(graph, stored)
