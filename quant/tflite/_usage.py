"""What a file says of how its model is called, trained and calibrated. Runtimes ignore it.

A file that `save` wrote has it in its metadata, as JSON that zlib has compressed and checksummed.
In any other file, only what is surely a mask or a formula's scalar is kept from training.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from quant._graph import layers, plain
from quant._graph.constant import hidden_entries, is_additive_mask, is_multiplicative_mask
from quant._graph.graph import Graph, Node, Weight
from quant._graph.layers.arithmetic import Broadcasting
from quant._graph.signature import indices
from quant._graph.tensor import Tensor
from quant._model.weights import real_constants
from quant.tflite._schema import Table, schema, text

_FORMAT = 1
_MOST_BYTES = 2**28


def write_usage(file: Table, graph: Graph) -> None:
    """Record the usage of a graph that was converted or recalibrated, in a file that holds it."""
    if graph.calibration is None:
        return
    record = {"format": _FORMAT, "feedback": graph.feedback, **plain.describe_usage(graph)}
    buffer = schema().BufferT(np.frombuffer(zlib.compress(json.dumps(record).encode()), np.uint8))
    if entry := _entry(file, graph):
        file.buffers[entry.buffer] = buffer
    else:
        file.buffers.append(buffer)
        entry = schema().MetadataT(_name(graph), len(file.buffers) - 1)
        file.metadata = [*(file.metadata or []), entry]


def read_usage(file: Table, graph: Graph, constants: Mapping[str, np.ndarray]) -> Graph:
    """A graph with the usage that its file records, or else with what its constants show."""
    if (entry := _entry(file, graph)) is None:
        return replace(graph, weights=_guess_weights(graph, constants))
    try:
        reader = zlib.decompressobj()
        record = json.loads(reader.decompress(bytes(file.buffers[entry.buffer].data), _MOST_BYTES))
        if not reader.eof:
            raise ValueError("it is cut short")
        if record["format"] != _FORMAT:
            raise NotImplementedError(f"a record of format {record['format']}. Upgrade xops")
        feedback = tuple((x, y) for x, y in record["feedback"])
        graph = replace(plain.with_usage(graph, record), feedback=feedback)
        if not all(_checks(graph, constants)):
            raise ValueError("it does not fit the tensors")
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(
            f"its metadata {_name(graph)!r}, which says which constants train, is damaged ({error})"
        ) from None
    return graph


def _name(graph: Graph) -> str:
    return f"xops_usage_{graph.part}"


def _entry(file: Table, graph: Graph) -> Table | None:
    return next((entry for entry in file.metadata or [] if text(entry.name) == _name(graph)), None)


def _checks(graph: Graph, constants: Mapping[str, np.ndarray]) -> Iterator[bool]:
    """Whether each part of a graph's usage fits its tensors."""
    for weight in graph.weights or ():
        size = constants[weight.name].size
        yield all(0 <= x.start <= size - constants[x.name].size for x in weight.copies)
        yield not weight.masked or weight.mask(constants[weight.name].shape).any().item()
    yield all(x in graph.inputs and y in graph.outputs for x, y in graph.feedback)
    if (calibration := graph.calibration) is not None:
        yield graph.tensors.keys() >= {*calibration.learned, *calibration.cut_masks}
    if (signature := graph.signature) is not None:
        yield len(signature.output_names) == len(graph.outputs)
        for nest, names in (signature.arguments, graph.inputs), (signature.result, graph.outputs):
            yield nest is None or sorted(indices(nest)) == list(range(len(names)))


def _guess_weights(graph: Graph, constants: Mapping[str, np.ndarray]) -> tuple[Weight, ...] | None:
    """The real constants but for masks and scalars, or `None` if there are none of those."""
    names = real_constants(graph, constants)
    # Some files hold a constant in a narrow dtype, and a layer widens it.
    origins = {name: name for name in names}
    masked: dict[str, np.ndarray] = {}
    for node in graph.nodes:
        for role, operand in node.operands.items():
            if (name := origins.get(operand)) is None:
                continue
            if isinstance(node.layer, layers.Quantize | layers.Dequantize):
                origins[node.results[0]] = name
                continue
            values = _real_values(graph.tensors[name], constants[name])
            if (entries := _fixed_entries(graph, node, role, values)).any():
                masked[name] = entries | masked.get(name, False)
    if not masked:
        return None
    weights = (Weight.of(x, masked[x]) if x in masked else Weight(x) for x in sorted(names))
    return tuple(x for x in weights if x.name not in masked or not masked[x.name].all())


def _fixed_entries(graph: Graph, node: Node, role: str, values: np.ndarray) -> np.ndarray:
    """Where a node's constant operand is surely a mask, or a number in a formula."""
    layer = node.layer
    is_arithmetic = isinstance(layer, Broadcasting) and not isinstance(layer, layers.Prelu)
    if is_arithmetic and values.size == 1 and not _has_one_channel(graph, node):
        return np.ones(values.shape, bool)
    if isinstance(layer, layers.Add) or (isinstance(layer, layers.Weighted) and role == "bias"):
        return hidden_entries(values) | is_additive_mask(values)
    is_factor = isinstance(layer, layers.Multiply | layers.BatchMatMul | layers.Weighted)
    return np.full(values.shape, is_factor and is_multiplicative_mask(values))


def _has_one_channel(graph: Graph, node: Node) -> bool:
    """Whether a node's bias or gain would be a single number. A row's statistic has neither."""
    if graph.tensors[node.results[0]].shape[-1:] > (1,):
        return False
    statistics = (
        x for x in graph.nodes if isinstance(x.layer, layers.Min | layers.Max | layers.Mean)
    )
    return not any(x.results[0] in node.operands.values() for x in statistics)


def _real_values(tensor: Tensor, stored: np.ndarray) -> np.ndarray:
    if not tensor.scale:
        return stored
    if tensor.block:  # It has no zero points.
        return stored.astype(np.float32) * tensor.along_channels(tensor.scale).repeat(
            tensor.block, 1
        )
    steps = stored.astype(np.float32) - tensor.along_channels(tensor.zero_point)
    return np.asarray(steps * tensor.along_channels(tensor.scale))
