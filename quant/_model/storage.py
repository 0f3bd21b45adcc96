"""What pickles, exports and checkpoints hold of a model.

Scales are static, so that multipliers can be worked out while tracing. A checkpoint holds only
leaves, and takes what is static from the model that it is restored into. So a quantized model has
one more leaf, which records its scales, and a model that is rebuilt around a record adopts them.

In format version 2 the record is a vector of bytes, which survive a trip through any float dtype.
They are little-endian words of 32 bits:

1. The CRC-32 of the rest, which tells a record from whatever else a `tree.map` puts in its place.
2. The CRC-32 of all that is static besides the scales and zero points.
3. For each tensor that has a scale, in order of name: its scales as float32, then its zero points
   as int32.
"""

import base64
import json
import weakref
import zlib
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.graph import Graph
from quant._graph.plain import describe_usage, from_plain, to_plain
from quant._graph.tensor import Tensor
from quant._model.weights import Arrays
from quant._tensor.storage import Fields, check_format
from xops import extend

_records: weakref.WeakKeyDictionary[Graph, bytes] = weakref.WeakKeyDictionary()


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


def new_leaves(graph: Graph) -> dict[str, Array]:
    """The leaves that a model has beside its constants: the record, unless it has no scales."""
    if not _scaled_tensors(graph):
        return {}
    with jax.ensure_compile_time_eval():
        return {"record": jax.device_put(np.frombuffer(_record(graph), np.uint8).copy())}


def with_recorded_scales(graph: Graph, leaf: object) -> Graph:
    """`graph` with the scales in `leaf`, or as it is if `leaf` is traced or is no record."""
    given = _as_record(leaf)
    if given is None or given == (own := _record(graph)):
        return graph
    if given[4:8] != own[4:8] or len(given) != len(own):
        raise ValueError(
            "Model: a checkpoint must be restored into a model with the layers, tensors and "
            "runtime of the one that was saved, got one with others. Build the template as the "
            "saved model was built."
        )
    tensors, words = dict(graph.tensors), np.frombuffer(given[8:], "<i4")
    for tensor in _scaled_tensors(graph):
        count = len(tensor.scale)
        scale, zero_point, words = np.split(words, [count, 2 * count])
        tensors[tensor.name] = replace(
            tensor, scale=tuple(scale.view("<f4").tolist()), zero_point=tuple(zero_point.tolist())
        )
    return replace(graph, tensors=tensors)


def _to_device(leaf: object) -> object:
    is_array = isinstance(leaf, np.ndarray) and leaf.dtype != jax.dtypes.float0
    return jax.device_put(leaf) if is_array else leaf


def _record_like(graph: Graph, stored: Mapping[str, object]) -> Arrays:
    """A record for constants that a `tree.map` may have stacked, or replaced by `None`."""
    leaves = new_leaves(graph)
    for name, leaf in stored.items():
        if leaf is None:
            return jax.tree.map(lambda _: None, leaves)
        shape = getattr(leaf, "shape", ())
        if (extra := len(shape) - len(graph.tensors[name].shape)) > 0:
            return {key: jnp.tile(record, (*shape[:extra], 1)) for key, record in leaves.items()}
    return leaves


def _record(graph: Graph) -> bytes:
    if graph not in _records:
        parts = [_checksum(_structure(graph))]
        for tensor in _scaled_tensors(graph):
            parts.append(np.array(tensor.scale, "<f4").tobytes())
            parts.append(np.array(tensor.zero_point, "<i4").tobytes())
        rest = b"".join(parts)
        _records[graph] = _checksum(rest) + rest
    return _records[graph]


def _as_record(leaf: object) -> bytes | None:
    """The bytes of a leaf, if it is known and is a record, or a stack of copies of one."""
    if not isinstance(leaf, np.ndarray | Array) or isinstance(leaf, jax.core.Tracer):
        return None
    is_real = jnp.issubdtype(leaf.dtype, jnp.integer) or jnp.issubdtype(leaf.dtype, jnp.floating)
    if not (is_real and leaf.ndim and leaf.size) or (isinstance(leaf, Array) and leaf.is_deleted()):
        return None
    if (values := extend.known(leaf)) is None:
        return None
    first_row = values.reshape(-1, values.shape[-1])[0].astype(np.float32)
    record = np.rint(np.nan_to_num(first_row).clip(0, 255)).astype(np.uint8).tobytes()
    return record if len(record) >= 8 and record[:4] == _checksum(record[4:]) else None


def _scaled_tensors(graph: Graph) -> list[Tensor]:
    return [tensor for _, tensor in sorted(graph.tensors.items()) if tensor.scale]


def _structure(graph: Graph) -> bytes:
    usage = describe_usage(graph)
    structure = {key: value for key, value in to_plain(graph).items() if key not in usage}
    structure["tensors"] = {
        tensor.name: [tensor.dtype.name, tensor.shape, len(tensor.scale)]
        for tensor in graph.tensors.values()
    }
    return json.dumps(structure, sort_keys=True).encode()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
