"""Fusing relus into the layers before them."""

from dataclasses import replace

from quant._graph.draft import Operation, Value
from quant._graph.layers import Binary, MaxPool, Quantize, Relu, Relu6, Reshape, Transpose, Weighted
from quant._graph.rewriter import ReadOnce, rule


@rule(Relu, Relu6)
def fuse_relu(relu: Operation, read_once: ReadOnce) -> Value | None:
    """Make a relu the activation of a layer that rescales its result anyway."""
    earlier = relu.x.made_by(Weighted, Binary)
    if earlier is None or earlier.layer.activation or not read_once(relu.x):
        return None
    activation = "relu" if isinstance(relu.layer, Relu) else "relu6"
    return earlier.but(replace(earlier.layer, activation=activation))


@rule(Relu, Relu6)
def hoist_relu(relu: Operation, read_once: ReadOnce) -> Value | None:
    """Move a relu before a layer that it commutes with, toward one that can fuse it."""
    earlier = relu.x.made_by(Reshape, Transpose, MaxPool)
    if isinstance(relu.layer, Relu):  # Zero is a code of any parameters, and six may not be.
        earlier = earlier or relu.x.made_by(Quantize)
    if earlier is None or not read_once(relu.x):
        return None
    return earlier.but(x=relu.but(x=earlier.x))
