"""Conversion between degrees and radians."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops import extend
from xops.extend import ArrayLike


@extend.public("x")
def deg2rad(x: ArrayLike) -> Array:
    """Convert degrees to radians: `x * (pi / 180)`. Integers give floats.

    Args:
        x: Real array of angles in degrees.

    Examples:
        >>> xops.deg2rad([90, 180])
        Array([1.5707964, 3.1415927], dtype=float32)
    """
    return _deg2rad(_as_float("deg2rad", x))


@extend.public("x")
def rad2deg(x: ArrayLike) -> Array:
    """Convert radians to degrees: `x * (180 / pi)`. Integers give floats.

    Args:
        x: Real array of angles in radians.

    Examples:
        >>> xops.rad2deg([np.pi / 2, np.pi])
        Array([ 90., 180.], dtype=float32)
    """
    return _rad2deg(_as_float("rad2deg", x))


def _as_float(op: str, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    extend.check_real(op, "x", x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x * 1.0 if x.weak_type else x.astype(jnp.float64 if x.itemsize == 8 else jnp.float32)


def _scaling(name: str, numerator: float, denominator: float) -> extend.Op:
    @extend.op(name)
    def scale(x: Array) -> Array:
        # NumPy divides the two constants in the working precision, which changes the last bit.
        wide = np.float64 if x.dtype == np.float64 else np.float32
        factor = wide(numerator) / wide(denominator)
        return extend.exact_multiply(x.astype(wide), factor).astype(x.dtype)

    scale.def_shape(lambda x: x)
    scale.def_transpose(0)(lambda cotangent, x: scale(cotangent))
    return scale


_deg2rad = _scaling("deg2rad", np.pi, 180)
_rad2deg = _scaling("rad2deg", 180, np.pi)
