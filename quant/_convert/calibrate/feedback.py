"""State that an output hands to an input on the next call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quant._convert.accuracy.simulation import simulate
from quant._convert.calibrate.calibration import Calibration, in_parts
from quant._convert.calibrate.ranges import hull, own_ranges
from quant._convert.data import Batch, on_host
from quant._convert.float_model import FloatModel
from quant._convert.trace.primitives import Traced
from quant._graph.target import Target
from quant._graph.tensor import Tensor

# How many further calls a batch whose state is all zeros is followed for.
_CALLS_FROM_ZERO = 32


def checked(
    op: str, given: Any, inputs: Sequence[Traced | Tensor], outputs: Sequence[Traced | Tensor]
) -> dict[int, int]:
    """The argument `feedback`, as places among the inputs and the outputs."""
    if given is None:
        return {}
    places = [*given, *given.values()] if isinstance(given, Mapping) else [None]
    if not all(isinstance(i, int | np.integer) and not isinstance(i, bool) for i in places):
        raise TypeError(
            f"{op}: `feedback` must be a dict from an input's index to an output's, got {given!r}."
        )
    for i, j in given.items():
        if not (-len(inputs) <= i < len(inputs) and -len(outputs) <= j < len(outputs)):
            raise ValueError(
                f"{op}: `feedback` must pair one of the {len(inputs)} inputs with one of the "
                f"{len(outputs)} outputs, got {i}: {j}."
            )
        x, y = inputs[i], outputs[j]
        if x.shape != y.shape or x.dtype != np.float32 or y.dtype.kind in "iub":
            raise ValueError(
                f"{op}: an input and the output that is fed back to it must be floats of one "
                f"shape, got {x.dtype}{list(x.shape[1:])} in input {i} and "
                f"{y.dtype}{list(y.shape[1:])} in output {j}."
            )
    return {int(i) % len(inputs): int(j) % len(outputs) for i, j in given.items()}


def with_later_calls(model: FloatModel, stream: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, and after each whose state is all zeros, the calls that might follow it.

    In those, the other inputs are dealt out anew among the examples.
    """
    graph = model.graph
    fed = {graph.inputs.index(x): y for x, y in model.feedback.items()}
    rng = np.random.default_rng(0)
    for batch in stream:
        yield batch
        if not fed or any(batch[i].any() for i in fed):
            continue
        for part in in_parts(graph, [list(map(on_host, batch))]):
            inputs = list(map(np.asarray, part))
            for _ in range(_CALLS_FROM_ZERO):
                outputs, dealt = simulate(model, {}, [inputs]), rng.permutation(len(inputs[0]))
                inputs = [outputs[fed[i]] if i in fed else x[dealt] for i, x in enumerate(inputs)]
                if not all(np.isfinite(inputs[i]).all() for i in fed):
                    raise ValueError(
                        "convert: the state must stay finite when it is fed back, got NaN or "
                        "infinity. Calibrate on states that occur in use, and not on zeros."
                    )
                yield list(inputs)


def widen_inputs(model: FloatModel, calibration: Calibration, target: Target) -> Calibration:
    """Count whatever an output took among the values of the input that it is fed to."""
    ranges = own_ranges(model, calibration, target)
    extremes = {
        x: np.reshape(hull([ranges[x], ranges[y]]), (2, 1)) for x, y in model.feedback.items()
    }
    return calibration._replace(extremes=calibration.extremes | extremes)
