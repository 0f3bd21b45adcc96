"""Opening old pickles, which name modules that no longer exist.

`pickle` imports a module by name before it looks a class up, so each old name is registered as a
module that holds just what those pickles need.
"""

import sys
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from quant._calibration.observer import Observer
from quant._calibration.ranges import Options
from quant._graph.graph import Graph, Node
from quant._graph.tensor import Shape, Tensor
from quant._model.report import Footprint
from quant._tensor.params import Runtime
from quant._tensor.storage import Extras
from quant.tflite._operators import OPERATORS


class _Tensor:
    """A tensor of version 1."""

    name: str
    shape: Shape
    dtype: np.dtype
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]
    axis: int
    batched: bool


class _Layer:
    """A layer of version 1: a LiteRT operator with its options, and its operands in order."""

    kind: str
    inputs: tuple[str, ...]
    output: str
    options: dict[str, Any]


class _Graph:
    """A graph of version 1. It was also the static part of a model's pytree."""

    was_traced = False

    tensors: dict[str, _Tensor]
    layers: tuple[_Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    runtime: Runtime
    source: bytes | None

    @cached_property
    def graph(self) -> Graph:
        """The same graph, as a model holds it now."""
        tensors = {name: Tensor(**vars(old)) for name, old in self.tensors.items()}
        nodes = []
        for old in self.layers:
            operator = OPERATORS[old.kind]
            operands, _ = operator.name_inputs(old.inputs)
            shapes = {role: tensors[name].shape for role, name in operands.items()}
            nodes.append(Node(operator.to_layer(old.options, shapes), operands, (old.output,)))
        return Graph(tensors, tuple(nodes), self.inputs, self.outputs, self.runtime, self.source)


_OLD_MODULES: dict[str, dict[str, type]] = {
    "quant._model.footprint": {"Footprint": Footprint},
    "quant._model.graph": {"Graph": _Graph, "Layer": _Layer, "Tensor": _Tensor},
    "quant._tensor.observer": {"Observer": Observer},
    "quant._tensor.ranges": {"Options": Options},
    "quant._tensor.statics": {"Extras": Extras},  # In a pickled tree structure, of version 2.
}

for _name, _members in _OLD_MODULES.items():
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
