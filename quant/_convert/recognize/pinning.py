"""Keeping the parameters that activations learned through `fake_quantize`."""

from dataclasses import dataclass

from quant._graph import layers
from quant._graph.draft import Operation, Value, in_order
from quant._graph.rewriter import ReadOnce, rewrite, rule
from quant._graph.target import Target
from quant._tensor.params import QParams

# Rounding before one of these layers gives what rounding after it does.
_COMMUTE_WITH_ROUNDING = layers.Reshape, layers.Transpose, layers.MaxPool, layers.Pad


@dataclass(frozen=True)
class Pinned(layers.Quantize):
    """Rounding to learned `params`. Only drafts have this layer."""

    params: QParams


def pin(outputs: list[Value], target: Target) -> tuple[list[Value], dict[Value, QParams]]:
    """The draft's new outputs without any `Pinned` layer, and the parameters of pinned values.

    Where it can, this gives the parameters to the layer that makes the values, which spares a
    requantization.
    """
    pinned: dict[Value, QParams] = {}

    @rule(Pinned)
    def move_to_maker(operation: Operation[Pinned], read_once: ReadOnce) -> Value | None:
        value = operation.x
        while read_once(value) and (maker := value.made_by(*_COMMUTE_WITH_ROUNDING)):
            value = maker.x
        if not read_once(value) or value in pinned or value.made_by(Pinned):
            return None
        if value.maker is not None and not target.has_free_params(value.maker.layer):
            return None
        pinned[value] = operation.layer.params
        return operation.x

    outputs = rewrite(outputs, [move_to_maker])
    for operation in in_order(outputs):
        if isinstance(operation.layer, Pinned):
            pinned[operation.result] = operation.layer.params
            operation.layer = layers.Quantize()
    return outputs, pinned
