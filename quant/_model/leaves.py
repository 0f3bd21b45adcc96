"""Between a constant as a runtime holds it and the leaf that a model holds.

They differ for int64, which JAX usually lacks. Plain integers are held as int32, and a bias as
pairs of int32 words, the low one first. They also differ for int4, which NumPy's files cannot hold:
its codes are held as int8.
"""

import numpy as np

from quant._graph.tensor import Shape, Tensor


def leaf_type(tensor: Tensor) -> tuple[Shape, np.dtype]:
    """The shape and dtype of a constant's leaf."""
    if tensor.dtype != np.int64:
        return tensor.shape, np.dtype(np.int8) if tensor.kind == "int4" else tensor.dtype
    return (*tensor.shape, 2) if tensor.scale else tensor.shape, np.dtype(np.int32)


def to_leaf(tensor: Tensor, value: np.ndarray) -> np.ndarray:
    """The leaf for a constant, or a `NotImplementedError` if it cannot hold it."""
    if tensor.dtype != np.int64:
        return value.astype(np.int8) if tensor.kind == "int4" else value
    if tensor.scale:
        return np.stack([value, value >> 32], axis=-1).astype(np.int32)
    if (value.astype(np.int32) != value).any():
        raise NotImplementedError(f"integers beyond int32, in tensor {tensor.name!r}")
    return value.astype(np.int32)


def from_leaf(tensor: Tensor, leaf: np.ndarray) -> np.ndarray:
    """The constant that `to_leaf` was given."""
    if tensor.dtype == np.int64 and tensor.scale:
        return leaf[..., 1].astype(np.int64) << 32 | leaf[..., 0].astype(np.uint32)
    return leaf.astype(tensor.dtype, copy=False)
