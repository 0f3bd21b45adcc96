"""`quantize`, `dequantize` and `fake_quantize`."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._calibration.calibrate import calibrate
from quant._calibration.groups import calibrate_groups, options_like
from quant._calibration.ranges import CalibrateOptions, Options, chosen_method
from quant._numerics import AnyArray
from quant._tensor.arguments import is_traced, public, qarrays, real_array
from quant._tensor.blocks import Runs, storable
from quant._tensor.formats import format_of
from quant._tensor.gradient import finish, gate, step_size_slope
from quant._tensor.layout import check_fit, fit, fit_blocks, for_each_element
from quant._tensor.params import (
    QParams,
    Runtime,
    arithmetic,
    decode,
    encode,
    encode_covered,
    is_compact,
    mark_calibrated,
    unchecked_params,
    with_float32_scale,
    with_scale,
)
from quant._tensor.qarray import QArray, assemble, check_quantized, faults, with_wide_params
from quant._tensor.validity import bad_scale, nan_where, spoil
from xops import extend
from xops.extend import ArrayLike


def quantize(
    x: ArrayLike | QArray,
    params: QParams | None = None,
    **calibrate_options: Unpack[CalibrateOptions],
) -> QArray:
    """Quantize: `clip(round(x / scale) + zero_point, qmin, qmax)`, in float32.

    The runtime of `params` says how to divide and where ties go. Float and NF4 codes take the
    nearest value that they have. NaN gives the code of zero, and anything out of range saturates.
    The derivative of the real result is 1 in `x`, or 0 where `x` was clipped or NaN; the scale
    gets the learned-step-size gradient.

    Args:
        x: Real array. Its float dtype becomes the result's `real_dtype`.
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
    q = _quantize(x, params, tuple(calibrate_options.items()))
    kept = q._params
    if isinstance(q.values, jax.core.Tracer) and not is_traced((x, params)) and not qarrays(x):
        # A constant under `jit` has come back with traced parameters, which later ops would check.
        kept = mark_calibrated(kept) if params is None else fit_blocks("quantize", params, q.shape)
    return assemble(q.values, kept, q._carrier, _real_dtype(x))


def dequantize(q: QArray) -> Array:
    """The real values of `q`: `float32(values - zero_point) * scale`, rounded once.

    A product past the largest float32 saturates. The gradient goes to whatever `q` was computed
    from. A stored `QArray` gets none.

    Args:
        q: A quantized array.

    Examples:
        >>> quant.dequantize(quant.QArray([-1, 0, 3], quant.QParams(0.5, -1)))
        Array([0. , 0.5, 2. ], dtype=float32)
    """
    check_quantized("dequantize", "q", q)
    return q.dequantize()


@public("params", reals=["x"], takes_any_format=True)
def fake_quantize(x: ArrayLike | QArray, params: QParams) -> Array:
    """`dequantize(quantize(x, params))` as one float op, which keeps a float dtype.

    The derivative in `x` is 1, or 0 where `x` was clipped or NaN. With `n = code - zero_point`,
    the derivative in the scale is `n - x / scale`, or `n` where `x` was clipped. A result past
    the largest number of the dtype saturates.

    Args:
        x: Real array.
        params: Parameters that broadcast to `x`.

    Examples:
        >>> quant.fake_quantize([0.3, 100.0], quant.QParams(0.25, 0))
        Array([ 0.25, 31.75], dtype=float32)
    """
    quantized, x = qarrays(x), real_array("fake_quantize", x)
    check_fit("fake_quantize", params, x.shape)
    rounding, params = arithmetic(params.runtime, params.scale.dtype), with_float32_scale(params)
    if params.block is not None:
        params = fit("fake_quantize", params, x.shape)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32
    static = {"dtype": params.dtype, "narrow": params.narrow, "runtime": rounding}
    result = _fake_quantize(x.astype(dtype), params.scale, params.zero_point, **static)
    if quantized:  # Quantizing has turned the NaN of a bad scale into zero.
        return jnp.where(x == x, result, x)
    return result


def _real_dtype(x: ArrayLike | QArray) -> str:
    """The float dtype of `x`. Integers, lists and Python numbers have none, and get float32."""
    if isinstance(x, QArray):
        return x._extras.real_dtype
    dtype = getattr(x, "dtype", None)
    if dtype is None or getattr(x, "weak_type", False) or not jnp.issubdtype(dtype, jnp.floating):
        return "float32"
    return jax.dtypes.canonicalize_dtype(dtype).name


@public("params", reals=["x"], sees_constants=True, takes_any_format=True)
def _quantize(
    x: ArrayLike | QArray, params: QParams | None, items: Sequence[tuple[str, Any]]
) -> QArray:
    bad, options = [faults(q) for q in qarrays(x)], dict(items)
    x = real_array("quantize", x).astype(jnp.float32)
    method = chosen_method(options.get("method"), options.get("percentile"))
    covers = params is None and method == "minmax"
    return encode_array(x, calibrate(x, **options) if params is None else params, covers, bad)


def quantize_groups(
    x: ArrayLike | QArray,
    runs: Runs,
    like: QArray,
    symmetric: bool,
    global_scale: AnyArray | None = None,
) -> QArray:
    """`x` with parameters calibrated for each group, and the dtypes and the runtime of `like`."""
    options = options_like(like._params, symmetric)
    q = _quantize_groups(x, global_scale, storable(runs), tuple(options))
    if like._params.block is not None and not is_compact(like._params):
        q = with_wide_params(q)  # As an older checkpoint has them. It may be a loop's carry.
    return assemble(q.values, q._params, q._carrier, like._extras.real_dtype)


@public(reals=["x", "global_scale"])
def _quantize_groups(
    x: ArrayLike | QArray,
    global_scale: AnyArray | None,
    runs: Sequence[int],
    options: Sequence[Any],
) -> QArray:
    x = real_array("quantize", x).astype(jnp.float32)
    return encode_array(x, calibrate_groups(x, runs, Options(*options), global_scale), covers=True)


def encode_array(x: Array, params: QParams, covers: bool, bad: Sequence[AnyArray] = ()) -> QArray:
    """`quantize` of float32. With `covers`, no finite value counts as clipped."""
    given = fit_blocks("quantize", params, x.shape)
    params = given if given.block is None else for_each_element("quantize", given, x)
    codes = (encode_covered if covers else encode)(x, params)
    if given.block is None:
        return finish(codes, params, drop_nan, x, bad=bad)
    if given.scale.dtype != np.float32:  # Or its gradient would be summed in its own dtype.
        params = for_each_element("quantize", with_float32_scale(given), x)
    q = finish(codes, params, drop_nan, x, bad=bad)
    return assemble(q.values, with_scale(given, spoil(given.scale, bad)), q._carrier)


def drop_nan(x: Array) -> Array:
    """`x` with zero for each NaN, which is the float twin of quantizing."""
    return jnp.where(x == x, x, 0)


@extend.op("fake_quantize")
def _fake_quantize(
    x: Array, scale: Array, zero_point: Array, *, dtype: np.dtype, narrow: bool, runtime: Runtime
) -> Array:
    params = unchecked_params(scale, zero_point, dtype, narrow, runtime)
    codes = jnp.clip(encode(x, params), params.qmin, params.qmax)
    checked = with_scale(params, nan_where(bad_scale(scale), scale))
    return extend.evenly(decode(codes, checked, x.dtype))


_fake_quantize.def_shape(lambda x, *_, **__: x)


@_fake_quantize.def_jvp
def _fake_quantize_jvp(
    operands: Sequence[Array],
    tangents: Sequence[Array | None],
    *,
    dtype: np.dtype,
    narrow: bool,
    runtime: Runtime,
) -> tuple[Array, Array | None]:
    (x, scale, zero_point), (dx, dscale, _) = operands, tangents
    params = unchecked_params(scale, zero_point, dtype, narrow, runtime)
    codes = encode(x, params)
    clamped = jnp.clip(codes, params.qmin, params.qmax)
    inside = (codes == clamped) & (x == x)
    wide = np.float64 if x.dtype == np.float64 else np.float32
    tangent = None if dx is None else gate(dx.astype(wide), inside, scale)
    if dscale is not None:
        steps = format_of(dtype).steps(clamped, zero_point)
        slope = step_size_slope(steps, x.astype(jnp.float32), scale, inside)
        term = (dscale * nan_where(bad_scale(scale), slope)).astype(wide)
        tangent = term if tangent is None else tangent + term
    return _fake_quantize(*operands, dtype=dtype, narrow=narrow, runtime=runtime), tangent
