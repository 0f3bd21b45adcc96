"""Keeping known values in NumPy, so that what is computed from them adds nothing to a graph."""

from types import ModuleType
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend

AnyArray: TypeAlias = Array | np.ndarray
"""A NumPy array where the value is known, and otherwise a JAX array."""


def on_host(x: AnyArray) -> AnyArray:
    """`x` as a NumPy array if it is known, and otherwise as it is."""
    value = x if type(x) is np.ndarray else extend.known(x)
    return x if value is None else value


def namespace(*arrays: object) -> ModuleType:
    """NumPy if these are all on the host, and otherwise `jax.numpy`."""
    return jnp if any(isinstance(x, Array) for x in arrays) else np


def at_rank(x: AnyArray, rank: int) -> AnyArray:
    """`x` with leading axes of size 1, on the host if it was."""
    return x[(None,) * (rank - x.ndim)]
