"""`FloatModel`: the float graph that each stage of a conversion hands to the next."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from quant._graph.graph import Graph, Node
from quant._graph.target import Limits, Target
from quant._tensor.params import QParams

INT8, UINT8, INT16, FLOAT32 = map(np.dtype, ["int8", "uint8", "int16", "float32"])


class FloatModel(NamedTuple):
    """A float graph with its constants, and what `fake_quantize` learned.

    Attributes:
        graph: The graph.
        target: The format that it is converted for.
        constants: The value of each constant.
        pinned: The learned parameters of some activations.
        learned_scales: The learned scales of some weights, one for each output channel.
        lines: The user's line that each result of a layer came from.
        dtypes: What real tensors are to be held in, where that is settled. The default is int8.
    """

    graph: Graph
    target: Target
    constants: dict[str, np.ndarray]
    pinned: dict[str, QParams]
    learned_scales: dict[str, np.ndarray]
    lines: dict[str, str]
    dtypes: Mapping[str, np.dtype] = MappingProxyType({})

    @property
    def limits(self) -> Limits:
        """What the kernels of the graph's runtime can do."""
        return self.target.limits(self.graph.runtime)

    @property
    def feedback(self) -> dict[str, str]:
        """From some inputs to the outputs that are fed back to them."""
        return dict(self.graph.feedback)

    def shares_params(self, node: Node) -> bool:
        """Whether a node's results must have the parameters of its operands."""
        return self.target.shares_params(node.layer)

    def dtype(self, name: str) -> np.dtype:
        """The dtype that a real tensor will be stored in."""
        return self.dtypes.get(name, INT8)
