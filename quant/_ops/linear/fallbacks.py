"""How LiteRT's optimized kernels rescale the sums of a layer that XNNPACK leaves to them.

They round whole vectors of sums with ties up, and the last few as the reference kernels do.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic.wide import Wide
from quant._arithmetic.wide_rescaling import rounded_twice, rounded_twice_up
from quant._numerics import AnyArray, at_rank


def by_8_channels(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """The `WideRule` of a kernel whose vectors hold eight channels of one cell."""
    return _in_vectors(x.low.shape[-1:], 8, x, a, b, c)


def by_16_codes(x: Wide, a: AnyArray, b: AnyArray, c: AnyArray) -> Array:
    """The `WideRule` of a kernel whose vectors run through the whole tensor."""
    return _in_vectors(x.low.shape, 16, x, a, b, c)


def _in_vectors(shape: tuple[int, ...], length: int, x: Wide, *scales: AnyArray) -> Array:
    count = int(np.prod(shape))
    in_vector = at_rank(jnp.arange(count).reshape(shape) < count - count % length, x.low.ndim)
    return jnp.where(in_vector, rounded_twice_up(x, *scales), rounded_twice(x, *scales))
