"""A graph as dicts, lists, strings and numbers, which is how it is stored.

This is part of format version 2. What it writes must stay readable for good.
"""

import base64
import dataclasses
from typing import Any, TypeAlias

import numpy as np

from quant._graph.graph import Calibration, Graph, Holder, Node, Variable, Weight
from quant._graph.layers import LAYERS
from quant._graph.signature import Signature
from quant._graph.tensor import Tensor
from xops.extend import Window

Plain: TypeAlias = dict[str, Any]
"""What `json.dumps` takes, and `json.loads` gives back unchanged."""

_NO_FALLBACK = "delegated"


def to_plain(graph: Graph) -> Plain:
    """Describe all of a graph but its `source`."""
    rare = {
        "part": graph.part,
        "state": [dataclasses.asdict(v) for v in graph.state],
        "feedback": _as_lists(graph.feedback),
    }
    return {
        "runtime": graph.runtime,
        "inputs": list(graph.inputs),
        "outputs": list(graph.outputs),
        "tensors": [_describe_tensor(tensor) for tensor in graph.tensors.values()],
        "nodes": [_describe_node(node) for node in graph.nodes],
        **{key: value for key, value in rare.items() if value},
        **describe_usage(graph),
    }


def from_plain(plain: Plain, source: bytes | None) -> Graph:
    """The graph that `to_plain` described."""
    tensors = {entry["name"]: _tensor(entry) for entry in plain["tensors"]}
    nodes = tuple(map(_node, plain["nodes"]))
    inputs, outputs = tuple(plain["inputs"]), tuple(plain["outputs"])
    part, state = plain.get("part", 0), tuple(Variable(**v) for v in plain.get("state", []))
    feedback = _as_tuples(plain.get("feedback", []))
    graph = Graph(tensors, nodes, inputs, outputs, plain["runtime"], source, part, state, feedback)
    return with_usage(graph, plain)


def describe_usage(graph: Graph) -> Plain:
    """Describe how a graph is trained, called and calibrated. That changes none of its results."""
    usage: Plain = {}
    if graph.weights is not None:
        usage["weights"] = list(map(_describe_weight, graph.weights))
    for key, part in ("signature", graph.signature), ("calibration", graph.calibration):
        if part is not None:
            usage[key] = {name: _as_lists(value) for name, value in vars(part).items()}
    return usage


def with_usage(graph: Graph, plain: Plain) -> Graph:
    """A graph with what `describe_usage` described."""
    usage: Plain = {}
    if "weights" in plain:
        usage["weights"] = tuple(map(_weight, plain["weights"]))
    if entry := plain.get("signature"):
        names = tuple(entry["output_names"])
        usage["signature"] = Signature(entry["arguments"], entry["result"], names)
    if entry := plain.get("calibration"):
        usage["calibration"] = Calibration(**{name: _as_tuples(x) for name, x in entry.items()})
    return dataclasses.replace(graph, **usage)


def _describe_weight(weight: Weight) -> Plain:
    rare = {"masked": base64.b64encode(weight.masked).decode(), "copies": _as_lists(weight.copies)}
    return {"name": weight.name, **{key: value for key, value in rare.items() if value}}


def _weight(entry: Plain) -> Weight:
    masked = base64.b64decode(entry.get("masked", ""))
    return Weight(entry["name"], masked, tuple(Holder(*copy) for copy in entry.get("copies", [])))


def _describe_tensor(tensor: Tensor) -> Plain:
    return {
        "name": tensor.name,
        "shape": _as_lists(tensor.shape),
        "dtype": tensor.dtype.name,
        "scale": list(tensor.scale),
        "zero_point": list(tensor.zero_point),
        "axis": tensor.axis,
        "batched": tensor.batched,
        **({"fixed": True} if tensor.fixed else {}),
        **({"block": tensor.block} if tensor.block else {}),
    }


def _tensor(entry: Plain) -> Tensor:
    fields = {name: _as_tuples(value) for name, value in entry.items()}
    fields["dtype"] = np.dtype(entry["dtype"])
    return Tensor(**fields)


def _describe_node(node: Node) -> Plain:
    # Defaults are left out, so that a layer can gain an option and keep its description.
    options = {
        field.name: _as_lists(value)
        for field in dataclasses.fields(node.layer)
        if (value := getattr(node.layer, field.name)) != field.default
    }
    if node.fallback:  # The format has it among the options, and checkpoints hold a CRC of that.
        options[_NO_FALLBACK] = False
    return {
        "layer": node.layer.label,
        "options": options,
        "operands": [list(pair) for pair in node.operands.items()],
        "results": list(node.results),
    }


def _node(entry: Plain) -> Node:
    if entry["layer"] not in LAYERS:
        raise ValueError(
            f"Model: it was stored with a layer that this release lacks, {entry['layer']!r}. "
            "Upgrade xops."
        )
    options = {name: _as_tuples(value) for name, value in entry["options"].items()}
    fallback = not options.pop(_NO_FALLBACK, True)
    layer = LAYERS[entry["layer"]](**options)
    return Node(layer, dict(entry["operands"]), tuple(entry["results"]), fallback)


def _as_lists(value: Any) -> Any:
    """An option as plain data. An object becomes a dict whose one key says what it is."""
    if isinstance(value, Window):
        return {"window": {name: _as_lists(v) for name, v in dataclasses.asdict(value).items()}}
    if isinstance(value, tuple):
        return [_as_lists(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return Window(**{name: _as_tuples(field) for name, field in value["window"].items()})
    if isinstance(value, list):
        return tuple(_as_tuples(item) for item in value)
    return value
