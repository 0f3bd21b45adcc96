"""Parameters that no constructor checked: traced ones, and those put in leaf by leaf.

A traced value cannot raise, so real values and gradients under a bad scale are NaN instead. Codes
cannot be NaN, so an op passes the fault on in the scale of its result.
"""

from collections.abc import Iterable

import jax
import numpy as np

from quant._numerics import TINY, AnyArray, namespace, on_host
from quant._tensor.formats import code_type


def bad_scale(scale: AnyArray) -> AnyArray:
    """Where `scale` is not a positive, finite and normal number."""
    scale = on_host(scale)
    return ~((scale >= TINY) & (scale < np.inf))


def bad_zero_point(zero_point: AnyArray, dtype: np.dtype) -> AnyArray:
    """Where `zero_point` is not a code of this dtype."""
    zero_point, codes = on_host(zero_point), code_type(dtype)
    return (zero_point < codes.lowest) | (zero_point > codes.highest)


def known_false(mask: AnyArray) -> bool:
    """Whether `mask` is on the host and false everywhere."""
    return not isinstance(mask, jax.Array) and not mask.any()


def nan_where(bad: AnyArray, x: AnyArray) -> AnyArray:
    """Float32 `x` with NaN where `bad` holds, in its value and in its derivative."""
    if known_false(bad):
        return x
    return x * namespace(bad).where(bad, np.float32(np.nan), np.float32(1))


def spoil(scale: AnyArray, faults: Iterable[AnyArray]) -> AnyArray:
    """A result's `scale`, with NaN in each channel that one of the masks `faults` reaches.

    The scale keeps its shape, so one that covers many channels is spoiled by any of them.
    """
    for bad in faults:
        if known_false(bad):
            continue
        if bad.ndim != scale.ndim:
            bad = namespace(bad).any(bad)
        elif axes := tuple(i for i, n in enumerate(bad.shape) if n not in (1, scale.shape[i])):
            bad = namespace(bad).any(bad, axes, keepdims=True)
        scale = nan_where(bad, scale)
    return scale
