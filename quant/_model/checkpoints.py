"""The leaf that takes a model's scales through a checkpoint.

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

import json
import weakref
import zlib
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._graph.graph import Graph
from quant._graph.plain import to_plain
from quant._graph.tensor import Tensor
from xops import extend

_records: weakref.WeakKeyDictionary[Graph, bytes] = weakref.WeakKeyDictionary()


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
    structure = to_plain(graph)
    structure["tensors"] = {
        tensor.name: [tensor.dtype.name, tensor.shape, len(tensor.scale)]
        for tensor in graph.tensors.values()
    }
    return json.dumps(structure, sort_keys=True).encode()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
