"""The leaf that takes a model's scales through a checkpoint.

Scales are static, so that multipliers can be worked out while tracing. A checkpoint holds only
leaves, and takes what is static from the model that it is restored into. So a quantized model has
one more leaf, which records its scales, and a model that is rebuilt around a record adopts them.

In format version 2 the record is a vector of uint32:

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
import numpy as np
from jax import Array

from quant._graph.graph import Graph
from quant._graph.plain import to_plain
from quant._graph.tensor import Tensor
from xops import extend

_records: weakref.WeakKeyDictionary[Graph, np.ndarray] = weakref.WeakKeyDictionary()


def leaves(graph: Graph) -> tuple[np.ndarray, ...]:
    """The leaves that a model has beside its constants: the record, unless it has no scales."""
    return (_record(graph),) if _scaled_tensors(graph) else ()


def with_recorded_scales(graph: Graph, leaf: object) -> Graph:
    """`graph` with the scales in `leaf`, or as it is if `leaf` is traced or is no record."""
    own = _record(graph)
    given = None if leaf is own else _as_record(leaf)
    if given is None or np.array_equal(given, own):
        return graph
    if given[1] != own[1] or len(given) != len(own):
        raise ValueError(
            "Model: a checkpoint must be restored into a model with the layers, tensors and "
            "runtime of the one that was saved, got one with others. Build the template as the "
            "saved model was built."
        )
    tensors, rest = dict(graph.tensors), given[2:]
    for tensor in _scaled_tensors(graph):
        count = len(tensor.scale)
        scale, zero_point, rest = np.split(rest, [count, 2 * count])
        tensors[tensor.name] = replace(
            tensor,
            scale=tuple(scale.view(np.float32).tolist()),
            zero_point=tuple(zero_point.view(np.int32).tolist()),
        )
    return replace(graph, tensors=tensors)


def _record(graph: Graph) -> np.ndarray:
    if graph not in _records:
        words = [np.array([_structure_checksum(graph)], np.uint32)]
        for tensor in _scaled_tensors(graph):
            words.append(np.array(tensor.scale, np.float32).view(np.uint32))
            words.append(np.array(tensor.zero_point, np.int32).view(np.uint32))
        rest = np.concatenate(words)
        record = np.insert(rest, 0, _checksum(rest))
        record.flags.writeable = False  # Every model with this graph shares it.
        _records[graph] = record
    return _records[graph]


def _as_record(leaf: object) -> np.ndarray | None:
    """The value of a leaf, if it is known and is a record."""
    if not isinstance(leaf, np.ndarray | Array) or leaf.dtype != np.uint32 or leaf.ndim != 1:
        return None
    if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, Array) and leaf.is_deleted()):
        return None
    words = extend.known(leaf)
    if words is None or len(words) < 2 or words[0] != _checksum(words[1:]):
        return None
    return np.ascontiguousarray(words)


def _scaled_tensors(graph: Graph) -> list[Tensor]:
    return [tensor for _, tensor in sorted(graph.tensors.items()) if tensor.scale]


def _structure_checksum(graph: Graph) -> int:
    structure = to_plain(graph)
    structure["tensors"] = {
        tensor.name: [tensor.dtype.name, tensor.shape, len(tensor.scale)]
        for tensor in graph.tensors.values()
    }
    return zlib.crc32(json.dumps(structure, sort_keys=True).encode())


def _checksum(words: np.ndarray) -> int:
    return zlib.crc32(words.astype("<u4").tobytes())
