"""The stage that judges whether quantizing ruined a model, and which layer is to blame."""

from collections.abc import Iterator

import numpy as np

from quant._convert.accuracy import scores
from quant._convert.accuracy.drift import drifting_states
from quant._convert.accuracy.noise import Noise
from quant._convert.accuracy.scores import Part, Trial
from quant._convert.calibrate.grids import leaders_of
from quant._convert.calibrate.ranges import CROWDED, own_ranges
from quant._convert.float_model import FLOAT32, INT8
from quant._convert.quantize.guards import unguarded
from quant._convert.quantize.repairs import too_fine
from quant._graph import layers
from quant._graph.graph import Node
from quant._jaxpr import lines

# Below these, an output is ruined. At this SQNR, the error is a quarter of the signal.
_LEAST_SQNR_DB = 12
LEAST_AGREEMENT = 0.7

# A layer's kernel is to blame if rounding no tensor of it gives this share of its noise.
_LEAST_SHARE = 1 / 8

_MORE_BITS = "Or convert with `min_sqnr_db=20`, which gives more bits to the layers that need them."


class AccuracyWarning(UserWarning):
    """Some layers needed more than 8 bits, quantizing ruined a model, or a runtime may abort on it.

    The message names the layers. For a fault it gives the user's line, the cause and a remedy.
    """


AccuracyWarning.__module__ = "quant"


def accuracy_warnings(trial: Trial) -> list[str]:
    """A message for each way in which a quantized model is ruined, or may abort its runtime."""
    judge = _Judge(trial)
    return [
        *judge.too_fine_scales(),
        *judge.constant_inputs(),
        *judge.unguarded_layers(),
        *judge.unsteady_states(),
        *judge.ruined_outputs(),
    ]


class _Judge:
    """Words what is wrong with the quantized model of a trial."""

    def __init__(self, trial: Trial):
        self._trial, quantized = trial, trial.quantized
        self.calibrated, self.model = quantized.source, quantized.source.model
        self.grids, self._repaired = quantized.grids, quantized.repaired
        self._ranges = own_ranges(self.calibrated)

    def ruined_outputs(self) -> Iterator[str]:
        """A message for each output that has a part too far from float."""
        found = self._trial.scores
        for output in self.model.graph.outputs:
            parts = [part for part in found if part.output == output]
            logits = [part for part in parts if part.kind == "logits"]
            for part in parts:
                least = LEAST_AGREEMENT if part.kind == "integers" else _LEAST_SQNR_DB
                if found[part] < least and part not in logits:
                    damage = scores.describe(part, found[part])
                    yield f"{damage[0].upper()}{damage[1:]}. {self._explain(logits or [part])}"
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

    def constant_inputs(self) -> Iterator[str]:
        """A message for each quantized input that was one number in all the data, and no mask."""
        for i, name in enumerate(self.model.graph.inputs):
            node = self._reader(name)
            is_rounded = node is not None and (
                name in self.grids or isinstance(node.layer, layers.Quantize)
            )
            if not is_rounded or name not in self._ranges:
                continue
            value, *others = np.unique([batch[i] for batch in self.calibrated.sample])
            is_constant = not others and self._ranges[name] == (min(value, 0), max(value, 0))
            if is_constant and value != 1:
                yield self._with_layer(
                    node,
                    f"`{name}` is {f'{value:g}' if value else 'zero'} in all the calibration data, "
                    "so it has no range, and other values will be clipped. Calibrate on values "
                    "that it takes in use. If it is a recurrent state, name it in `feedback`.",
                )

    def unsteady_states(self) -> Iterator[str]:
        """A message for each state that has no bound, and for each that drifts from float."""
        if (course := self.calibrated.course) is None:
            return
        for name in sorted(course.unbounded) if self.grids else ():
            yield self._with_layer(
                self._maker(self.model.feedback[name]),
                f"The state `{name}` grows without bound when it is fed back. The ranges cover "
                f"{course.calls} calls after the calibration data, and later values may be "
                "clipped. Reset it by then, or calibrate on the greatest states that it reaches.",
            )
        for name, sqnr in drifting_states(self._trial.quantized).items():
            yield self._with_layer(
                self._maker(self.model.feedback[name]),
                f"The state `{name}` drifts from float as its rounding adds up: over "
                f"{course.calls} calls it has an SQNR of {sqnr:.1f} dB. It needs more bits, which "
                'it gets with precision="auto" unless `io` is "int8" or "uint8".',
            )

    def unguarded_layers(self) -> Iterator[str]:
        """A message for each layer of a loaded model that some input would make fail."""
        for node in unguarded(self.calibrated):
            is_root = isinstance(node.layer, self.model.limits.non_negative)
            cause = "a value below zero" if is_root else "so long a row of nearly equal logits"
            yield self._with_layer(
                node,
                f"`{node.operands['x']}` may hold {cause}, on which the runtime can abort. A "
                "loaded model keeps its layers, so convert the function again to rule that out.",
            )

    def _is_hybrid(self, node: Node) -> bool:
        roles = ("x", "weights") if isinstance(node.layer, layers.Weighted) else ()
        return [self.model.dtype(node.operands[role]) for role in roles] == [FLOAT32, INT8]

    def _explain(self, parts: list[Part]) -> str:
        """Blame the layer that sends the most noise to some parts, and in it a tensor."""
        noise = Noise(self._trial, parts)
        by_layer = noise.by_layer()
        node = self._maker(max(by_layer, key=by_layer.__getitem__, default=""))
        if node is None:
            return _MORE_BITS
        by_tensor = noise.by_tensor(node)
        name = max(by_tensor, key=by_tensor.__getitem__)
        if by_tensor[name] < _LEAST_SHARE * by_layer[node.results[0]]:
            return self._with_layer(node, f"{self._kernel_fault(node)} {_MORE_BITS}")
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

    def _kernel_fault(self, node: Node) -> str:
        if self._is_hybrid(node):
            return (
                f"`{node.operands['x']}` is rounded to 8 bits as it is read, and its outliers "
                "leave too few codes for the rest. Bring its channels to like sizes."
            )
        return f"The runtime's kernel for `{node.results[0]}` is too coarse for its values."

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
