"""Finding out whether quantizing ruined a model, and which layer is to blame."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quant._convert.building import FloatModel
from quant._convert.calibrating import Calibration, Grid, leaders_of
from quant._convert.mending import CROWDED
from quant._convert.quantizing import too_fine
from quant._convert.ranges import own_ranges
from quant._convert.simulating import parts_of, simulate
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.target import Target
from quant._jaxpr import lines

# Healthy networks keep 20 dB and more. At this, the error is a quarter of the signal.
_LEAST_SQNR_DB = 12
_LEAST_AGREEMENT = 0.7

# An output's channels are judged in two sets if one is so many times smaller than the other.
_GAP = 32

_KEEP_CODES = layers.Dequantize, layers.Quantize, layers.Reshape, layers.Transpose


class AccuracyWarning(UserWarning):
    """Quantizing ruined a model, or its runtime may abort on it.

    The message names the layer, the line that it came from, the cause and a remedy.
    """


AccuracyWarning.__module__ = "quant"


class _Part(NamedTuple):
    """Some `channels` of a `tensor` that a user reads, under a `title`."""

    title: str
    tensor: str
    channels: slice | np.ndarray = slice(None)


@dataclass
class Judge:
    """Compares a quantized model with the float one on a sample.

    Attributes:
        model: The float model.
        rounded: The real values of the quantized model's constants.
        calibration: What the float model did on all the data.
        grids: Those of the quantized model.
        batches: The sample.
        target: The format.
    """

    model: FloatModel
    rounded: Mapping[str, np.ndarray]
    calibration: Calibration
    grids: Mapping[str, Grid]
    batches: Sequence[Sequence[np.ndarray]]
    target: Target

    def __post_init__(self) -> None:
        graph = self.model.graph
        self._ranges = own_ranges(self.model, self.calibration, self.target)
        self._expected = simulate(self.model, {}, self.batches)
        # Every tensor in running order, with a layer's constants just before its results.
        used = (x for node in graph.nodes for x in (*node.operands.values(), *node.results))
        self._order = list(dict.fromkeys((*graph.inputs, *used)))

    def complaints(self) -> Iterator[str]:
        """A message for each fault."""
        yield from self._of_inputs()
        yield from self._of_softmaxes()
        actual = self._rounding_first(len(self._order))
        for output in self.model.graph.outputs:
            for part in self._parts(output):
                if loss := self._loss(part, actual):
                    yield f"{part.title} {loss}. {self._explain(part)}"
                    break

    def beyond_limits(self, mended: FloatModel) -> Iterator[str]:
        """A message for each scale that a kernel cannot take, given the `mended` constants."""
        for node, name, least in too_fine(mended, self.grids, self.target):
            yield self._at(
                node,
                f"`{name}` has the fixed scale {self.grids[name].scale:.3g}, and below {least:.3g} "
                f"{mended.graph.runtime} may overflow or abort. Give `fake_quantize` a larger one.",
            )

    def _of_inputs(self) -> Iterator[str]:
        for name in self.model.graph.inputs:
            if (
                name in self._ranges
                and not self._ranges[name].width
                and (node := self._reader(name))
            ):
                yield self._at(
                    node,
                    f"`{name}` is zero in all the calibration data, so it has no range, and other "
                    "values will be clipped. Calibrate on values that it takes in use: for a "
                    "recurrent state, those that the float function reaches.",
                )

    def _of_softmaxes(self) -> Iterator[str]:
        runtime = self.model.graph.runtime
        limit = self.target.limits(runtime).softmax_sum
        for name, total in self.calibration.largest_sums.items():
            if total > 0.9 * limit:
                yield self._at(
                    self._maker(name),
                    f"The exponentials of a row of `{name}` add up to {total:.0f} times the "
                    f"greatest, and the kernel of {runtime} aborts at {limit:.0f}. "
                    "Return the logits, and take their softmax outside the model.",
                )

    def _parts(self, output: str) -> Iterator[_Part]:
        yield _Part(f"`{output}`", output)
        for name in parts_of(self.model.graph, output):
            yield _Part(f"The part `{name}` of `{output}`", name)
        values = self._expected[output]
        # Small probabilities beside large ones are no fault.
        if output not in self._ranges or values.ndim < 2 or self._has_fixed_grid(output):
            return
        if (small := _small_channels(values)).size:
            listed = np.array2string(small, separator=", ", threshold=8)
            yield _Part(f"`{output}[..., {listed}]`", output, small)

    def _rounding_first(self, count: int) -> dict[str, np.ndarray]:
        """The outputs and their parts, if only the first so many tensors are quantized."""
        names, grids = self._order[:count], self.grids
        constants = self.model.constants | {x: self.rounded[x] for x in names if x in self.rounded}
        some_grids = {name: grids[name] for name in names if name in grids}
        return simulate(self.model._replace(constants=constants), some_grids, self.batches)

    def _loss(self, part: _Part, actual: Mapping[str, np.ndarray]) -> str:
        """How bad a part is, in words, or nothing if it will do."""
        got, want = (x[part.tensor][..., part.channels] for x in (actual, self._expected))
        if want.dtype.kind != "f":
            share = np.mean(got == want)
            return f"agrees with float only {share:.0%} of the time" * int(share < _LEAST_AGREEMENT)
        finite = np.isfinite(want)
        got, want = (np.where(finite, x, 0).reshape(len(x), -1).astype(float) for x in (got, want))
        errors = np.sum((got - want) ** 2, 1)
        # The worst few examples may be outliers that calibration was asked to clip.
        kept = np.argsort(errors)[: len(errors) - len(errors) // 16]
        signal, noise = np.sum(want[kept] ** 2), np.sum(errors[kept])
        if noise <= signal * 10 ** (-_LEAST_SQNR_DB / 10):
            return ""
        if not signal:
            return "is zero in float, and not in int8"
        return f"has an SQNR of {10 * np.log10(signal / noise):.1f} dB against float"

    def _explain(self, part: _Part) -> str:
        """Blame the first tensor whose rounding, with that of all before it, ruins a part."""

        def is_ruined(last: int) -> bool:
            return bool(self._loss(part, self._rounding_first(last + 1)))

        name = self._order[bisect_left(range(len(self._order) - 1), True, key=is_ruined)]
        if join := self._crowding_join(name):
            return self._at(
                join,
                f"`{name}` spans {self._span(name)}, but is joined to wider values and shares "
                f"their step of {self.grids[name].scale:.3g}. Return the parts as "
                "separate outputs, or scale them to like ranges. If the join is an output, "
                '`io="float32"` makes it in floats.',
            )
        return self._at(self._maker(name) or self._reader(name), self._cause(name))

    def _cause(self, name: str) -> str:
        if name in self.model.constants:
            return (
                f"The constant `{name}` spans {self._span(name)}, and rounding it loses values "
                "that matter. Scale what it is applied to, so that its values are of like sizes."
            )
        step = self.grids[name].scale
        if self._has_fixed_grid(name):
            return (
                f"The format fixes the step of `{name}` at {step:.3g}, which is too coarse for its "
                "values. End the model before this layer, and apply it outside."
            )
        return (
            f"`{name}` spans {self._span(name)} in steps of {step:.3g}, which lose what matters in "
            'it. If a few outliers set that range, pass method="percentile". If channels or an '
            "offset do, bring them to like sizes around zero, or keep them in separate arrays."
        )

    def _crowding_join(self, name: str) -> Node | None:
        """The layer that makes a tensor share a far coarser grid than it needs, if one does."""
        grids, leaders = self.grids, leaders_of(self.model.graph, self.target)
        if name not in grids or self._ranges[name].width * CROWDED >= 255 * grids[name].scale:
            return None
        for node in self.model.graph.nodes:
            joins = self.target.shares_params(node.layer) and len(node.operands) > 1
            if joins and leaders.get(node.results[0]) == leaders[name]:
                return node
        return None

    def _has_fixed_grid(self, name: str) -> bool:
        """Whether a tensor holds the codes of a layer whose grid the format fixes."""
        while (maker := self._maker(name)) and isinstance(maker.layer, _KEEP_CODES):
            name = maker.operands["x"]
        return self.grids.get(name) in self.target.fixed_params.values()

    def _span(self, name: str) -> str:
        return "[{:.3g}, {:.3g}]".format(*self._ranges[name])

    def _maker(self, name: str) -> Node | None:
        return next((node for node in self.model.graph.nodes if name in node.results), None)

    def _reader(self, name: str) -> Node | None:
        return next(
            (node for node in self.model.graph.nodes if name in node.operands.values()), None
        )

    def _at(self, node: Node | None, message: str) -> str:
        """A message, and then the layer and the user's line."""
        if node is None:
            return message
        line = self.model.lines.get(node.results[0], "")
        place = f"`{node.results[0]}` ({node.layer.label}){f' at {line}' if line else ''}"
        return f"{message}\nThe layer is {place}.\n    {lines.source(line)}".rstrip()


def _small_channels(values: np.ndarray) -> np.ndarray:
    """The channels that are far smaller than all others, if they are more than a stray few."""
    peaks = abs(values).reshape(-1, values.shape[-1]).max(0)
    sizes = np.sort(peaks[peaks > 0])
    gaps = np.flatnonzero(sizes[1:] / _GAP > sizes[:-1])
    if not gaps.size or 8 * (gaps[-1] + 1) < len(sizes) or values.size < 8 * len(peaks):
        return np.zeros(0, int)
    return np.flatnonzero((peaks > 0) & (peaks <= sizes[gaps[-1]]))
