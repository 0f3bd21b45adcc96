"""What a pickle or a serialized export holds of a model."""

import base64
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from quant._graph.graph import Graph
from quant._graph.plain import from_plain, to_plain
from quant._model import checkpoints
from quant._model.weights import Arrays
from quant._tensor.storage import Fields, check_format


def graph_fields(graph: Graph) -> Fields:
    """A graph as JSON values."""
    source = None if graph.source is None else base64.b64encode(graph.source).decode()
    return {"graph": to_plain(graph), "source": source}


def graph_from(fields: Fields) -> Graph:
    """The graph that `graph_fields` described."""
    source = None if fields["source"] is None else base64.b64decode(fields["source"])
    return from_plain(fields["graph"], source)


def parts_from(fields: Fields) -> tuple[Graph, Arrays, Arrays, Arrays]:
    """The graph, constants, carriers and record of scales in a pickle of any format version."""
    if "format" not in fields:  # Version 1 held the attributes, with a graph from `quant._compat`.
        graph, stored = fields["_graph"].graph, fields["_stored"]
        return graph, stored, fields["_carriers"], _record_like(graph, stored)
    check_format("Model", fields)
    with jax.ensure_compile_time_eval():
        stored, carriers, scales = jax.tree.map(_to_device, fields["leaves"])
    return graph_from(fields), stored, carriers, scales


def _to_device(leaf: object) -> object:
    is_array = isinstance(leaf, np.ndarray) and leaf.dtype != jax.dtypes.float0
    return jax.device_put(leaf) if is_array else leaf


def _record_like(graph: Graph, stored: Mapping[str, object]) -> Arrays:
    """A record for constants that a `tree.map` may have stacked, or replaced by `None`."""
    leaves = checkpoints.new_leaves(graph)
    for name, leaf in stored.items():
        if leaf is None:
            return jax.tree.map(lambda _: None, leaves)
        shape = getattr(leaf, "shape", ())
        if (extra := len(shape) - len(graph.tensors[name].shape)) > 0:
            return {key: jnp.tile(record, (*shape[:extra], 1)) for key, record in leaves.items()}
    return leaves
