"""Finding out whether quantizing ruined a model, and which layer is to blame."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quant._convert.accuracy import scores, simulation
from quant._convert.calibrate.calibration import Calibration
from quant._convert.calibrate.grids import Grid, leaders_of
from quant._convert.calibrate.ranges import own_ranges
from quant._convert.calibrate.repairs import CROWDED
from quant._convert.float_model import FLOAT32, INT8, FloatModel
from quant._convert.quantize.plan import flat_softmaxes
from quant._convert.quantize.weights import too_fine
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.target import Target
from quant._jaxpr import lines

_MORE_BITS = "Or convert with `min_sqnr_db=20`, which gives more bits to the layers that need them."


class AccuracyWarning(UserWarning):
    """Quantizing ruined a model, or its runtime may abort on it.

    The message names the layer, the line that it came from, the cause and a remedy.
    """


AccuracyWarning.__module__ = "quant"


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
        self._ranges = own_ranges(self.model, self.calibration, self.target)
        hybrids = [node for node in self.model.graph.nodes if self._is_hybrid(node)]
        self._probed, probes = simulation.with_probes(self.model, hybrids)
        self._hybrids = {probes[node.results[0], "x"]: node for node in hybrids}
        self._expected, graph = self._simulate(self.model.constants, {}), self._probed.graph
        # Every tensor in running order, with a layer's constants just before its results.
        used = (x for node in graph.nodes for x in (*node.operands.values(), *node.results))
        self._order = list(dict.fromkeys((*graph.inputs, *used)))

    def complaints(self) -> Iterator[str]:
        """A message for each fault."""
        yield from self._of_inputs()
        yield from self._of_softmaxes()
        actual = self._rounding_first(len(self._order))
        for output in self.model.graph.outputs:
            for part in scores.parts(self.model, output, self._expected, self.target):
                if loss := scores.ruin(part, actual, self._expected):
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
            node = self._reader(name)
            is_rounded = node is not None and (
                name in self.grids or isinstance(node.layer, layers.Quantize)
            )
            if is_rounded and not self._ranges[name].width:
                yield self._at(
                    node,
                    f"`{name}` is zero in all the calibration data, so it has no range, and other "
                    "values will be clipped. Calibrate on values that it takes in use. If it is a "
                    "recurrent state, name it in `feedback`.",
                )

    def _of_softmaxes(self) -> Iterator[str]:
        runtime = self.model.graph.runtime
        for node in flat_softmaxes(self.model, self.calibration, self.target):
            if self.model.dtype(name := node.results[0]) == INT8:
                yield self._at(
                    node,
                    f"The exponentials of a row of `{name}` add up to "
                    f"{self.calibration.largest_sums[name]:.0f} times the greatest, and the int8 "
                    f"kernel of {runtime} aborts at {self.target.limits(runtime).softmax_sum:.0f}. "
                    "Convert the function again, which gives this layer 16 bits.",
                )

    def _rounding_first(self, count: int) -> dict[str, np.ndarray]:
        """The outputs and their parts, if only the first so many tensors are quantized."""
        names, grids = self._order[:count], dict(self.grids)
        grids |= dict.fromkeys(self._hybrids, simulation.BY_ROW)
        constants = self.model.constants | {x: self.rounded[x] for x in names if x in self.rounded}
        return self._simulate(constants, {name: grids[name] for name in names if name in grids})

    def _simulate(
        self, constants: dict[str, np.ndarray], grids: Mapping[str, Grid]
    ) -> dict[str, np.ndarray]:
        hybrids = {probe: node.layer for probe, node in self._hybrids.items()}
        model = self._probed._replace(constants=constants)
        return simulation.simulate(model, grids, self.batches, hybrids)

    def _is_hybrid(self, node: Node) -> bool:
        roles = ("x", "weights") if isinstance(node.layer, layers.Weighted) else ()
        return [self.model.dtype(node.operands[role]) for role in roles] == [FLOAT32, INT8]

    def _explain(self, part: scores.Part) -> str:
        """Blame the first tensor whose rounding, with that of all before it, ruins a part."""

        def is_ruined(last: int) -> bool:
            return bool(scores.ruin(part, self._rounding_first(last + 1), self._expected))

        name = self._order[bisect_left(range(len(self._order) - 1), True, key=is_ruined)]
        if node := self._hybrids.get(name):
            return self._at(
                node,
                f"`{node.operands['x']}` is rounded to 8 bits as it is read, and its outliers "
                f"leave too few codes for the rest. Bring its channels to like sizes. {_MORE_BITS}",
            )
        if join := self._crowding_join(name):
            return self._at(
                join,
                f"`{name}` spans {self._span(name)}, but is joined to wider values and shares "
                f"their step of {self.grids[name].scale:.3g}. Return the parts as "
                "separate outputs, or scale them to like ranges. If the join is an output, "
                f'`io="float32"` makes it in floats. {_MORE_BITS}',
            )
        return self._at(
            self._maker(name) or self._reader(name), f"{self._cause(name)} {_MORE_BITS}"
        )

    def _cause(self, name: str) -> str:
        if name in self.model.constants:
            return (
                f"The constant `{name}` spans {self._span(name)}, and rounding it loses values "
                "that matter. Scale what it is applied to, so that its values are of like sizes."
            )
        if name not in self.grids:
            return f"`{name}` differs from float."
        step = self.grids[name].scale
        if scores.has_fixed_grid(self.model, name, self.target):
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
        grids, leaders = self.grids, leaders_of(self.model, self.target)
        if name not in grids or self._ranges[name].width * CROWDED >= np.ptp(grids[name].ends):
            return None
        for node in self.model.graph.nodes:
            joins = self.target.shares_params(node.layer) and len(node.operands) > 1
            if joins and leaders.get(node.results[0]) == leaders[name]:
                return node
        return None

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
