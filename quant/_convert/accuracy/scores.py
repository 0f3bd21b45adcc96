"""The parts of a model's outputs that a user reads, and how close each is to float."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from quant._convert.accuracy.simulation import parts_of
from quant._convert.calibrate.grids import fixed_grids, leaders_of
from quant._convert.float_model import FloatModel
from quant._graph import layers

# Healthy networks keep 20 dB and more. At this, the error is a quarter of the signal.
_LEAST_SQNR_DB = 12
_LEAST_AGREEMENT = 0.7

# An output's channels are judged in two sets if one is so many times smaller than the other.
_GAP = 32

_KEEP_CODES = layers.Dequantize, layers.Quantize, layers.Reshape, layers.Transpose

Results = Mapping[str, np.ndarray]


class Part(NamedTuple):
    """Some `channels` of a `tensor` that a user reads, under a `title`."""

    title: str
    tensor: str
    channels: slice | np.ndarray = slice(None)


def parts(model: FloatModel, output: str, expected: Results) -> Iterator[Part]:
    """An output, what is joined into it, and its channels that are far smaller than the rest."""
    yield Part(f"`{output}`", output)
    for name in parts_of(model.graph, output):
        yield Part(f"The part `{name}` of `{output}`", name)
    values = expected[output]
    # Small probabilities beside large ones are no fault.
    if values.dtype.kind != "f" or values.ndim < 2 or has_fixed_grid(model, output):
        return
    if (small := _small_channels(values)).size:
        listed = np.array2string(small, separator=", ", threshold=8)
        yield Part(f"`{output}[..., {listed}]`", output, small)


def describe_damage(part: Part, actual: Results, expected: Results) -> str:
    """Say in words how far a part is from float if it is ruined, or else return ""."""
    got, want = (x[part.tensor][..., part.channels] for x in (actual, expected))
    if want.dtype.kind != "f":
        share = np.mean(got == want)
        return f"agrees with float only {share:.0%} of the time" if share < _LEAST_AGREEMENT else ""
    errors, _ = _powers(got, want)
    # The worst few examples may be outliers that calibration was asked to clip.
    kept = np.argsort(errors)[: len(errors) - len(errors) // 16]
    if (ratio := sqnr_db(got[kept], want[kept])) >= _LEAST_SQNR_DB:
        return ""
    if ratio == -np.inf:
        return "is zero in float, and not once it is quantized"
    return f"has an SQNR of {ratio:.1f} dB against float"


def sqnr_db(got: np.ndarray, want: np.ndarray) -> float:
    """The signal over the error, where `want` is finite."""
    noise, signal = (powers.sum() for powers in _powers(got, want))
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(signal / noise)) if noise else np.inf


def has_fixed_grid(model: FloatModel, name: str) -> bool:
    """Whether a tensor holds the results of a layer whose grid the format fixes."""
    makers = {node.results[0]: node for node in model.graph.nodes}
    while (maker := makers.get(name)) and isinstance(maker.layer, _KEEP_CODES):
        name = maker.operands["x"]
    leaders = leaders_of(model)
    return leaders.get(name) in {leaders[fixed] for fixed in fixed_grids(model)}


def _powers(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each example's sum of squared errors, and of squared values."""
    finite = np.isfinite(want)
    got, want = (np.where(finite, x, 0).reshape(len(x), -1).astype(float) for x in (got, want))
    return np.sum((got - want) ** 2, 1), np.sum(want**2, 1)


def _small_channels(values: np.ndarray) -> np.ndarray:
    """The channels that are far smaller than all others, if they are more than a stray few."""
    peaks = abs(values).reshape(-1, values.shape[-1]).max(0)
    sizes = np.sort(peaks[peaks > 0])
    gaps = np.flatnonzero(sizes[1:] / _GAP > sizes[:-1])
    if not gaps.size or 8 * (gaps[-1] + 1) < len(sizes) or values.size < 8 * len(peaks):
        return np.zeros(0, int)
    return np.flatnonzero((peaks > 0) & (peaks <= sizes[gaps[-1]]))
