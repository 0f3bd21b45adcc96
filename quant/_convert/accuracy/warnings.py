"""The stage that judges whether quantizing ruined a model, and which layer is to blame."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

import numpy as np

from quant._convert.accuracy import scores, simulation
from quant._convert.calibrate.grids import Grid, leaders_of
from quant._convert.calibrate.ranges import CROWDED, own_ranges
from quant._convert.float_model import FLOAT32, INT8
from quant._convert.quantize.quantization import QuantizedModel
from quant._convert.quantize.repairs import too_fine
from quant._convert.quantize.weights import real_values
from quant._graph import layers
from quant._graph.graph import Node
from quant._jaxpr import lines

_MORE_BITS = "Or convert with `min_sqnr_db=20`, which gives more bits to the layers that need them."


class AccuracyWarning(UserWarning):
    """Quantizing ruined a model, or its runtime may abort on it.

    The message names the layer, the line that it came from, the cause and a remedy.
    """


AccuracyWarning.__module__ = "quant"


def accuracy_warnings(quantized: QuantizedModel) -> list[str]:
    """A message for each way in which a quantized model is ruined, or may abort its runtime."""
    judge = _Judge(quantized)
    return [
        *judge.too_fine_scales(),
        *judge.zero_inputs(),
        *judge.flat_softmaxes(),
        *judge.ruined_outputs(),
    ]


class _Judge:
    """Compares a quantized model with the float one on the sample, and words what it finds."""

    def __init__(self, quantized: QuantizedModel):
        self.calibrated, self.model = quantized.source, quantized.source.model
        self.grids, self._repaired = quantized.grids, quantized.repaired
        self.rounded = real_values(quantized.graph, quantized.stored)
        self._ranges = own_ranges(self.calibrated)
        hybrids = [node for node in self.model.graph.nodes if self._is_hybrid(node)]
        self._probed, probes = simulation.with_probes(self.model, hybrids)
        self._hybrids = {probes[node.results[0], "x"]: node for node in hybrids}
        self._expected, graph = self._simulate(self.model.constants, {}), self._probed.graph
        # Every tensor in running order, with a layer's constants just before its results.
        used = (x for node in graph.nodes for x in (*node.operands.values(), *node.results))
        self._order = list(dict.fromkeys((*graph.inputs, *used)))

    def ruined_outputs(self) -> Iterator[str]:
        """A message for each output that has a part too far from float."""
        actual = self._rounding_first(len(self._order))
        for output in self.model.graph.outputs:
            for part in scores.parts(self.model, output, self._expected):
                if damage := scores.describe_damage(part, actual, self._expected):
                    yield f"{part.title} {damage}. {self._explain(part)}"
                    break

    def too_fine_scales(self) -> Iterator[str]:
        """A message for each scale that a kernel cannot take."""
        runtime = self.model.graph.runtime
        for node, name, least in too_fine(self._repaired, self.grids):
            yield self._with_layer(
                node,
                f"`{name}` has the fixed scale {self.grids[name].scale:.3g}, and below {least:.3g} "
                f"{runtime} may overflow or abort. Give `fake_quantize` a larger one.",
            )

    def zero_inputs(self) -> Iterator[str]:
        """A message for each quantized input that was zero in all the data."""
        for name in self.model.graph.inputs:
            node = self._reader(name)
            is_rounded = node is not None and (
                name in self.grids or isinstance(node.layer, layers.Quantize)
            )
            if is_rounded and not self._ranges[name].width:
                yield self._with_layer(
                    node,
                    f"`{name}` is zero in all the calibration data, so it has no range, and other "
                    "values will be clipped. Calibrate on values that it takes in use. If it is a "
                    "recurrent state, name it in `feedback`.",
                )

    def flat_softmaxes(self) -> Iterator[str]:
        """A message for each int8 softmax that may abort."""
        runtime = self.model.graph.runtime
        for node in self.calibrated.flat_softmaxes():
            if self.model.dtype(name := node.results[0]) == INT8:
                yield self._with_layer(
                    node,
                    f"The exponentials of a row of `{name}` add up to "
                    f"{self.calibrated.largest_sums[name]:.0f} times the greatest, and the int8 "
                    f"kernel of {runtime} aborts at {self.model.limits.softmax_sum:.0f}. "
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
        return simulation.simulate(model, grids, self.calibrated.sample, hybrids)

    def _is_hybrid(self, node: Node) -> bool:
        roles = ("x", "weights") if isinstance(node.layer, layers.Weighted) else ()
        return [self.model.dtype(node.operands[role]) for role in roles] == [FLOAT32, INT8]

    def _explain(self, part: scores.Part) -> str:
        """Blame the first tensor whose rounding, with that of all before it, ruins a part."""

        def is_ruined(last: int) -> bool:
            return bool(
                scores.describe_damage(part, self._rounding_first(last + 1), self._expected)
            )

        name = self._order[bisect_left(range(len(self._order) - 1), True, key=is_ruined)]
        if node := self._hybrids.get(name):
            return self._with_layer(
                node,
                f"`{node.operands['x']}` is rounded to 8 bits as it is read, and its outliers "
                f"leave too few codes for the rest. Bring its channels to like sizes. {_MORE_BITS}",
            )
        if join := self._crowding_join(name):
            return self._with_layer(
                join,
                f"`{name}` spans {self._span(name)}, but is joined to wider values and shares "
                f"their step of {self.grids[name].scale:.3g}. Return the parts as "
                "separate outputs, or scale them to like ranges. If the join is an output, "
                f'`io="float32"` makes it in floats. {_MORE_BITS}',
            )
        return self._with_layer(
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
        if scores.has_fixed_grid(self.model, name):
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
        grids, leaders = self.grids, leaders_of(self.model)
        if name not in grids or self._ranges[name].width * CROWDED >= np.ptp(grids[name].ends):
            return None
        for node in self.model.graph.nodes:
            joins = self.model.shares_params(node) and len(node.operands) > 1
            if joins and leaders.get(node.results[0]) == leaders[name]:
                return node
        return None

    def _span(self, name: str) -> str:
        return "[{:.3g}, {:.3g}]".format(*self._ranges[name])

    def _maker(self, name: str) -> Node | None:
        return next((node for node in self.model.graph.nodes if name in node.results), None)

    def _reader(self, name: str) -> Node | None:
        return next((n for n in self.model.graph.nodes if name in n.operands.values()), None)

    def _with_layer(self, node: Node | None, message: str) -> str:
        """A message, and then the layer and the user's line."""
        if node is None:
            return message
        line = self.model.lines.get(node.results[0], "")
        place = f"`{node.results[0]}` ({node.layer.label}){f' at {line}' if line else ''}"
        return f"{message}\nThe layer is {place}.\n    {lines.source(line)}".rstrip()
