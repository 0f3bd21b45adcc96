"""Reports on a model: where its error enters, and what it needs of a small device."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from quant import _text_tables
from quant._graph.graph import Graph
from quant._graph.layers.base import Result
from quant._graph.tensor import byte_count
from quant._model import batches, execution, weights
from quant._model.batches import call_on_mesh
from quant._model.weights import Arrays
from quant._tensor.comparison import Comparison, compare

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report(_text_tables.Table[Comparison]):
    """The result of `quant.compare` for each tensor of a model, by name and in running order.

    It prints as a table, in a notebook too.
    """

    _labels = 2

    def __init__(self, comparisons: Mapping[str, Comparison], kinds: Mapping[str, str]):
        super().__init__(comparisons)
        self._kinds = dict(kinds)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_comparisons" in state:  # Format version 1.
            state = {"_entries": state["_comparisons"], "_kinds": state["_kinds"]}
        vars(self).update(state)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each layer's signal-to-noise ratio on Matplotlib axes, and return them."""
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError:
                raise ImportError(
                    "Report.plot: needs Matplotlib. Run `pip install matplotlib`, or install "
                    "the `plot` extra."
                ) from None
            _, ax = plt.subplots(figsize=(max(6, len(self) / 4), 4), layout="constrained")
        ax.plot([float(c.sqnr_db) for c in self.values()], marker="o")
        ax.set_xticks(range(len(self)), [self._kinds[name] for name in self], rotation=90)
        ax.set_ylabel("SQNR against float (dB)")
        ax.grid(axis="y", alpha=0.3)
        return ax

    def _rows(self) -> _text_tables.Rows:
        header = ["layer", "tensor", "SQNR dB", "max error", "max steps", "cosine", "clipped"]
        return [header] + [
            [
                self._kinds[name],
                name,
                f"{c.sqnr_db:.1f}",
                f"{c.max_error:.3g}",
                f"{c.max_steps:.1f}",
                f"{c.cosine:.5f}",
                f"{c.clipped:.1%}",
            ]
            for name, c in self.items()
        ]


@partial(jax.jit, static_argnames="graph")
def compare_with_float(
    graph: Graph, stored: Arrays, carriers: Arrays, inputs: Sequence[Result]
) -> list[Comparison]:
    """Compare each result of a layer with that of the same graph run in float."""

    def in_float(inputs: Sequence[Result], constants: Arrays) -> list[jax.Array]:
        return execution.in_float(graph, constants, inputs, graph.computed)

    expected = call_on_mesh(in_float, inputs, weights.decode(graph, stored, carriers))
    _, actual = execution.evaluate(graph, stored, carriers, None, inputs, graph.computed, False)
    return list(map(compare, map(_as_reals, actual), map(_as_reals, expected)))


def _as_reals(x: Result) -> Result:
    """`x`, with each complex number as a pair of reals."""
    if isinstance(x, jax.Array) and jnp.iscomplexobj(x):
        return jnp.stack([x.real, x.imag], axis=-1)
    return x


class Footprint(NamedTuple):
    """The cost of one example.

    Attributes:
        weight_bytes: Of all constants, in their stored dtypes. Sparse ones count as dense.
        macs: The products that convolutions, dense layers and other matrix products sum.
        peak_activation_bytes: The most that inputs, state and results hold at once, if layers run
            in order and each tensor is freed after its last reader.
    """

    weight_bytes: int
    macs: int
    peak_activation_bytes: int


def measure_footprint(graph: Graph) -> Footprint:
    """The footprint of a graph. What it computes from constants alone is not counted."""
    sizes = {name: byte_count(t.shape, t.dtype) for name, t in graph.tensors.items()}
    constants = sizes.keys() - {*graph.fed, *graph.computed}
    flowing = graph.downstream(graph.fed)
    nodes = [node for node in graph.nodes if flowing.issuperset(node.results)]

    first = dict.fromkeys(graph.fed, 0)
    last = dict(first)
    for position, node in enumerate(nodes):
        written = node.results[: len(node.results) - len(node.layer.variables)]  # Not in place.
        first |= dict.fromkeys(written, position)
        last |= dict.fromkeys([*node.operands.values(), *written], position)
    kept = [*graph.outputs, *(variable.name for variable in graph.state)]
    last |= dict.fromkeys(kept, len(nodes))
    changes = [0] * (len(nodes) + 2)
    for name, position in first.items():
        changes[position] += sizes[name]
        changes[last[name] + 1] -= sizes[name]

    examples = batches.own_size(graph) if batches.is_resizable(graph) else 1
    macs = sum(node.layer.macs(graph.operand_shapes(node)) for node in nodes)
    weight_bytes = sum({_contents(graph, name): sizes[name] for name in constants}.values())
    return Footprint(weight_bytes, macs // examples, max(accumulate(changes)) // examples)


def _contents(graph: Graph, name: str) -> object:
    """What is equal for two constants if a file holds them as one."""
    if (weight := graph.shared.get(name)) is None:
        return name
    tensor = graph.tensors[name]
    place = weight.holders[name]._replace(name=weight.name)
    return place, prod(tensor.shape), tensor.dtype, tensor.scale, tensor.zero_point
