"""The checks and the dtypes that the sampling ops share."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops.extend._precision import accumulator, float_dtype


def working_dtype(*arrays: Array) -> np.dtype:
    """The float dtype of at least 32 bits that positions and weights are computed in."""
    return np.result_type(*[accumulator(float_dtype(x)) for x in arrays])


def check_size(op: str, size: object, ranks: Sequence[int]) -> None:
    """Raise unless `size` is that of an image with one of these numbers of axes."""
    is_sized = isinstance(size, tuple) and all(type(n) is int and n > 0 for n in size)
    if not (isinstance(size, tuple) and is_sized and len(size) in ranks):
        raise ValueError(
            f"{op}: `size` must be a tuple of {' or '.join(map(str, ranks))} positive integers, "
            f"got {size!r}. Leave out the batch and the channels: (7, 7) for a 7x7 result."
        )


def check_image(op: str, size: Sequence[int], dtype: np.dtype) -> None:
    """Raise unless positions of this dtype can name each cell of an image of this size."""
    bits = jnp.finfo(dtype).nmant + 1
    if not all(0 < n <= 2**bits for n in size):
        raise ValueError(
            f"{op}: each spatial axis of `x` must have 1 to 2**{bits} cells, for {dtype} positions "
            f"to tell them apart, got size {tuple(size)}."
        )


def check_boxes(op: str, boxes: Array) -> None:
    extend.check_real(op, "boxes", boxes)
    if boxes.shape[-1:] != (4,):
        raise ValueError(
            f"{op}: the last axis of `boxes` must hold (x1, y1, x2, y2), got "
            f"boxes.shape={boxes.shape}."
        )
