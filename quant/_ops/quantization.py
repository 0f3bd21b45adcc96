"""Quantizing real values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from quant._calibration.arrays import calibrate
from quant._calibration.ranges import Options
from quant._tensor.dispatch import public
from quant._tensor.encoding import encode, real_array
from quant._tensor.gradient import finish, step_size_slope
from quant._tensor.params import QParams, check_fit, check_params, common_runtime, fit
from quant._tensor.qarray import QArray, decode, is_qarray, reals
from xops import extend
from xops.extend import ArrayLike


def quantize(
    x: ArrayLike | QArray, params: QParams | None = None, **calibrate_options: Any
) -> QArray:
    """Quantize: `clip(round(x / scale) + zero_point, qmin, qmax)`, in float32.

    The runtime of `params` says how to divide and where ties go. NaN gives the zero point, and
    anything out of range saturates. The derivative of the real result is 1 in `x`, or 0 where
    `x` was clipped or NaN; the scale gets the learned-step-size gradient.

    Args:
        x: Real array.
        params: Parameters that broadcast to `x`, or `None` to calibrate on `x`.
        **calibrate_options: Passed to `calibrate`, if `params` is `None`.

    Examples:
        >>> quant.quantize([[0, 1, 2], [3, 4, 5]]).values
        Array([[-128,  -77,  -26],
               [  25,   76,  127]], dtype=int8)
    """
    if params is not None and calibrate_options:
        raise TypeError(
            "quantize: calibration options need `params=None`, got both `params` and "
            f"{', '.join(calibrate_options)}. Drop one or the other."
        )
    if unknown := calibrate_options.keys() - Options._fields:
        raise TypeError(
            f"quantize: the calibration options are {', '.join(Options._fields)}, got "
            f"{', '.join(sorted(unknown))}."
        )
    return _quantize(x, params, tuple(calibrate_options.items()))


@public("params", reals=["x"])
def _quantize(x: Any, params: QParams | None, options: Any) -> QArray:
    x, options = real_array("quantize", x).astype(jnp.float32), dict(options)
    covers = params is None and options.get("method", "minmax") == "minmax"
    params = fit("quantize", calibrate(x, **options) if params is None else params, x.shape)
    codes = encode(x, params)
    if covers:  # Rounding the zero point can push the maximum a code too far. That is no clipping.
        codes = jnp.where(jnp.isfinite(x), jnp.clip(codes, params.qmin, params.qmax), codes)
    return finish(codes, params, _drop_nan, x)


def _drop_nan(x: Array) -> Array:
    return jnp.where(x == x, x, 0)


@public("params", reals=["x"])
def fake_quantize(x: ArrayLike | QArray, params: QParams) -> Array:
    """`dequantize(quantize(x, params))` as one float op, which keeps a float dtype.

    The derivative in `x` is 1, or 0 where `x` was clipped or NaN. With `n = code - zero_point`,
    the derivative in the scale is `n - x / scale`, or `n` where `x` was clipped.

    Examples:
        >>> quant.fake_quantize([0.3, 100.0], quant.QParams(0.25, 0))
        Array([ 0.25, 31.75], dtype=float32)
    """
    x = real_array("fake_quantize", x)
    check_fit("fake_quantize", params, x.shape)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
    return xops_surrogate(x.astype(dtype), params)


@jax.jit
def xops_surrogate(x: Array, params: QParams) -> Array:
    """Binds the primitive under the name by which `check_op` knows a chosen gradient."""
    static = {"dtype": params.dtype, "narrow": params.narrow, "runtime": params.runtime}
    return _fake_quantize(x, params.scale, params.zero_point, **static)


def _params(*leaves: Array, dtype: Any, narrow: bool, runtime: str) -> QParams:
    return QParams.tree_unflatten((dtype, narrow, runtime), leaves)


@extend.op("fake_quantize")
def _fake_quantize(x: Array, scale: Array, zero_point: Array, **static: Any) -> Array:
    params = _params(scale, zero_point, **static)
    return decode(jnp.clip(encode(x, params), params.qmin, params.qmax), params).astype(x.dtype)


_fake_quantize.def_shape(lambda x, *_, **__: x)


@_fake_quantize.def_jvp
def _fake_quantize_jvp(operands: Sequence[Array], tangents: Sequence[Any], **static: Any) -> Any:
    (x, scale, zero_point), (dx, dscale, _) = operands, tangents
    params = _params(scale, zero_point, **static)
    codes = encode(x, params)
    clamped = jnp.clip(codes, params.qmin, params.qmax)
    inside = (codes == clamped) & (x == x)
    tangent = None if dx is None else jnp.where(inside, dx, 0)
    if dscale is not None:
        steps = (clamped - zero_point).astype(jnp.float32)
        term = step_size_slope(steps, x.astype(jnp.float32), scale, inside) * dscale
        tangent = term if tangent is None else tangent + term
    return _fake_quantize(*operands, **static), tangent


def apply(f: Callable[..., Any], *args: Any, out: QParams | None = None) -> Any:
    """Run any float function on quantized tensors: dequantize, call `f`, quantize.

    The derivative is that of `f`, and zero where its result was clipped.

    Args:
        f: Returns an array, or a pytree of arrays that are each quantized.
        *args: Its arguments. Every `QArray` in them is dequantized.
        out: The result's parameters, or `None` to calibrate on the result, with the dtype and
            the runtime of the first `QArray`.

    Examples:
        >>> q = quant.quantize([0.0, 1.0, 2.0], quant.QParams(0.5, 0))
        >>> quant.apply(jnp.exp, q, out=quant.QParams(0.25, 0)).dequantize()
        Array([1.  , 2.75, 7.5 ], dtype=float32)
    """
    if out is not None:
        check_params("apply", "out", out)
    given = [x._params for x in jax.tree.leaves(args, is_leaf=is_qarray) if is_qarray(x)]
    options = {"runtime": common_runtime("apply", *given, out)}
    if given:
        options |= {"dtype": given[0].dtype.name}
    encode_result = partial(quantize, params=out, **(options if out is None else {}))
    return jax.tree.map(encode_result, f(*reals(args)), is_leaf=is_qarray)
