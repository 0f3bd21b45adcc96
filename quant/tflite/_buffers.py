"""Between the bytes that a file stores for a tensor and its array."""

from math import prod

import numpy as np

from quant._graph.tensor import byte_count
from quant.tflite import _sparsity
from quant.tflite._schema import Table
from quant.tflite._subgraph import Subgraph

_INT4 = np.dtype("int4")


def read(subgraph: Subgraph, tensor: int) -> np.ndarray:
    """The dense value of a stored tensor, or a `ValueError`."""
    name, shape, raw = subgraph.name(tensor), subgraph.shape(tensor), subgraph.data(tensor)
    dtype, sparsity = np.dtype(subgraph.dtype(tensor)), subgraph.entry(tensor).sparsity
    misfit = ValueError(
        f"tensor {name!r} claims to be {dtype}{list(shape[:9])}, but has {raw.size} bytes"
    )
    if len(shape) > 8 or min(shape, default=0) < 0:
        raise misfit
    try:
        places = None if sparsity is None else _sparsity.stored_places(sparsity, shape)
    except ValueError as error:
        raise ValueError(f"in the sparse tensor {name!r}, {error}") from None
    count = prod(shape) if places is None else len(places)
    if raw.size != byte_count((count,), dtype):
        raise misfit
    values = _from_bytes(raw, dtype)[:count]
    if places is None:
        return values.reshape(shape)
    dense = np.zeros(prod(shape), dtype)
    dense[places] = values
    return dense.reshape(shape)


def write(entry: Table, value: np.ndarray, stays_sparse: bool = False) -> np.ndarray:
    """The bytes for a tensor's new value.

    A sparse tensor keeps its pattern if that can hold the value. Otherwise `entry` becomes dense,
    or if it `stays_sparse` gets a pattern that leaves nothing out.
    """
    values = value.ravel()
    if entry.sparsity is not None:
        kept = values[_sparsity.stored_places(entry.sparsity, value.shape)]
        if np.count_nonzero(kept) == np.count_nonzero(values):
            values = kept
        else:
            entry.sparsity = _sparsity.storing_everything(value.shape) if stays_sparse else None
    return _to_bytes(values)


def _from_bytes(raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == _INT4:  # Two codes share a byte, and the first has its low half.
        halves = np.stack([raw << 4, raw], axis=1).view(np.int8) >> 4
        return halves.ravel().astype(dtype)
    return raw != 0 if dtype == np.bool else raw.view(dtype)


def _to_bytes(values: np.ndarray) -> np.ndarray:
    if values.dtype == _INT4:
        halves = np.pad(values.astype(np.int8), (0, len(values) % 2)).view(np.uint8) & 15
        return halves[::2] | halves[1::2] << 4
    return np.frombuffer(values.tobytes(), np.uint8)
