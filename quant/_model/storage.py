"""A model in a pickle, and its graph in a serialized export."""

import base64
import json
from typing import Any, TypeAlias

import jax
import numpy as np

from quant._graph.graph import Graph
from quant._graph.plain import from_plain, to_plain
from quant._model.weights import Arrays

FORMAT_VERSION = 2

State: TypeAlias = dict[str, Any]
"""What a pickle holds: Python's own types and NumPy arrays."""


def to_state(graph: Graph, stored: Arrays, carriers: Arrays) -> State:
    """The parts of a model, for a pickle."""
    constants = {"stored": dict(stored), "carriers": dict(carriers)}
    on_host = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, constants)
    return {"format": FORMAT_VERSION, "graph": to_plain(graph), "source": graph.source, **on_host}


def from_state(state: State) -> tuple[Graph, Arrays, Arrays]:
    """The graph, the stored constants and the carriers in a pickle of any format version."""
    if "format" not in state:  # Version 1 held the attributes, with a graph from `quant._compat`.
        return state["_graph"].upgraded(), state["_stored"], state["_carriers"]
    _check_version(state["format"])
    with jax.ensure_compile_time_eval():
        stored, carriers = jax.tree.map(
            lambda x: jax.device_put(x) if isinstance(x, np.ndarray) and x.dtype.kind != "V" else x,
            (state["stored"], state["carriers"]),
        )
    return from_plain(state["graph"], state["source"]), stored, carriers


def to_bytes(graph: Graph) -> bytes:
    """A graph, for `jax.export`."""
    source = None if graph.source is None else base64.b64encode(graph.source).decode()
    return json.dumps(
        {"format": FORMAT_VERSION, "graph": to_plain(graph), "source": source}
    ).encode()


def from_bytes(data: bytes) -> Graph:
    """The graph that `to_bytes` wrote."""
    state = json.loads(bytes(data))
    _check_version(state["format"])
    source = None if state["source"] is None else base64.b64decode(state["source"])
    return from_plain(state["graph"], source)


def _check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"Model: this release reads format versions up to {FORMAT_VERSION}, got {version}. "
            "Upgrade xops."
        )
