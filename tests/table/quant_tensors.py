"""Quantizing, calibrating and comparing, against the formulas in NumPy."""

import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
from tests.table.spec import FLOATS, Case, Entry, Raises, draw

f32 = np.float32


def nearest(x, runtime):
    if runtime in ("litert_reference", "tflite_micro"):
        return np.copysign(np.floor(abs(x.astype(np.float64)) + 0.5), x)
    return np.rint(x)


def unclamped(x, scale, zero_point, runtime="litert_reference"):
    x, scale = np.asarray(x).astype(f32), np.asarray(scale, f32)
    with np.errstate(all="ignore"):
        ratio = x * (f32(1) / scale) if runtime == "litert_xnnpack" else x / scale
    return nearest(np.nan_to_num(ratio), runtime).astype(np.float64) + zero_point


def codes(x, scale, zero_point, dtype=np.int8, narrow=False, runtime="litert_reference"):
    info = np.iinfo(dtype)
    wide = unclamped(x, scale, zero_point, runtime)
    return np.clip(wide, info.min + narrow, info.max).astype(dtype)


def real(values, scale, zero_point):
    return (values.astype(np.int32) - zero_point).astype(f32) * np.asarray(scale, f32)


def fake(x, scale, zero_point, **static):
    rounded = real(codes(x, scale, zero_point, **static), scale, zero_point)
    return rounded.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else rounded


def learned_step(x, scale, zero_point, dtype=np.int8, narrow=False, **_):
    """Esser et al.'s quantizer: scale, round straight through, clip, scale back."""
    zero_point = jnp.asarray(zero_point)
    low, high = np.iinfo(dtype).min + narrow - zero_point, np.iinfo(dtype).max - zero_point
    ratio = x / scale
    rounded = lax.stop_gradient(jnp.round(ratio))
    inside = (rounded >= low) & (rounded <= high)
    clipped = lax.stop_gradient(jnp.clip(rounded, low, high))
    return jnp.where(inside, x + lax.stop_gradient(rounded - ratio) * scale, clipped * scale)


def calibrated(
    x, axis=None, symmetric=False, dtype=np.int8, runtime="litert_reference", **percentile_options
):
    def one(row):
        row = row[np.isfinite(row)].astype(np.float64)
        row = abs(row) if symmetric else row
        p = percentile_options.get("percentile", 100)
        low, high = np.percentile(row, [100 - p, p]).astype(f32) if row.size else (0, 0)
        if low == high == 0:
            low, high = row.min(initial=0), row.max(initial=0)
        low, high = f32(min(low, 0)), f32(max(high, 0))
        scale = (high - low) / f32(127 if symmetric else 255) or f32(1)
        return scale, np.iinfo(dtype).min + (
            128 if symmetric else -unclamped(low, scale, 0, runtime)
        )

    x = np.asarray(x).astype(f32)
    if axis is None:
        scale, zero_point = one(x.ravel())
        return f32(scale), np.int32(zero_point)
    shape = [n if i == axis % x.ndim else 1 for i, n in enumerate(x.shape)]
    scale, zero_point = np.array([one(row.ravel()) for row in np.moveaxis(x, axis, 0)]).T
    return scale.astype(f32).reshape(shape), zero_point.astype(np.int32).reshape(shape)


def quantize(x, scale, zero_point, **static):
    q = quant.quantize(x, quant.QParams(scale, zero_point, **static))
    return q.values, q.dequantize()


def quantized(x, scale, zero_point, **static):
    values = codes(x, scale, zero_point, **static)
    return values, real(values, scale, zero_point)


def fake_quantize(x, scale, zero_point, **static):
    return quant.fake_quantize(x, quant.QParams(scale, zero_point, **static))


def dequantize(values, scale, zero_point, paired=True):
    params = quant.QParams(scale, zero_point, values.dtype)
    return quant.dequantize(quant.QArray(values, params) if paired else values)


def negate(x, out=None):
    out = out or quant.QParams(0.03, 0)
    return quant.apply(
        jnp.negative, quant.quantize(x, quant.QParams(0.05, 3)), out=out
    ).dequantize()


def compared(expected, scale):
    got, want = real(CODES, scale, 0).astype(np.float64), expected.astype(np.float64)
    error = abs(got - want)
    return [
        f32(error.max()),
        f32(error.max() / scale),
        f32(10 * np.log10((want**2).sum() / (error**2).sum())),
        f32((got * want).sum() / np.linalg.norm(got) / np.linalg.norm(want)),
        f32(np.mean((want / scale < -128.5) | (want / scale > 127.5))),
    ]


def nvfp4(x):
    """NVFP4 in blocks of four, with a global scale for each matrix."""
    e4m3, x = jnp.float8_e4m3fn, np.asarray(x).astype(f32)
    runs = x.reshape(*x.shape[:-1], x.shape[-1] // 4, 4)
    divisor = f32(1) / abs(runs).max((-3, -2, -1), keepdims=True) * f32(448 * 6)
    scale = (abs(runs).max(-1, keepdims=True) / f32(6) * divisor).astype(e4m3).astype(f32) / divisor
    values = np.clip(runs / scale, -6, 6).astype(jnp.float4_e2m1fn)
    return (values.astype(f32) * scale).reshape(x.shape)


def through_nvfp4(x):
    options = {"dtype": jnp.float4_e2m1fn, "scale_dtype": jnp.float8_e4m3fn}
    return quant.quantize(x, block=(4,), **options).dequantize()


EDGES = [np.nan, np.inf, -np.inf, 3e38, -0.0, 0.25, -0.25, 0.75, 63.75, -64.25]
CHANNELS = [[0.03, 0.05, 0.5]], [[3, -100, 127]]
CODES = np.arange(-128, 128, 11, dtype=np.int8).reshape(8, 3)
QUANTIZING = [
    Case(draw(4, 3), CHANNELS[0], zero_point=(3, -100, 127)),
    Case(draw(2, 5), 0.05, 130, dtype=np.uint8, narrow=True, runtime="litert_xnnpack"),
    Case(EDGES, 0.5, -1),
    Case(draw(0, 3), [0.5, 1, 2], 0),
    Case(draw(), 0.1, 0, runtime="onnxruntime"),
]
BAD_QUANTIZING = [
    Raises(ValueError, "must broadcast", Case(draw(3, 2), *CHANNELS)),
    Raises(ValueError, "must broadcast", Case(draw(3), *CHANNELS)),
    Raises(TypeError, "must be real", Case(np.ones(2, np.complex64), 1.0, 0)),
]

ENTRIES = [
    Entry(
        "quant.quantize",
        quantized,
        QUANTIZING,
        BAD_QUANTIZING,
        dtypes=(f32, jnp.bfloat16, np.float64, np.int32),
        call=quantize,
        exact=True,
        twin=learned_step,
    ),
    Entry(
        "quant.quantize",
        nvfp4,
        [Case(draw(2, 3, 8)), Case(draw(0, 3, 8))],
        [Raises(TypeError, "real", Case(np.ones(8, np.complex64)))],
        dtypes=(f32, jnp.bfloat16),
        call=through_nvfp4,
        exact=True,
        twin=lambda x: x.astype(f32),
    ),
    Entry(
        "quant.fake_quantize",
        fake,
        QUANTIZING,
        BAD_QUANTIZING,
        dtypes=(*FLOATS, np.int8),
        call=fake_quantize,
        exact=True,
        twin=learned_step,
    ),
    Entry(
        "quant.dequantize",
        real,
        [
            Case(CODES, CHANNELS[0], zero_point=(3, -100, 127)),
            Case(CODES.view(np.uint8), 0.1, 255),
            Case(CODES[:0], 0.1, 0),
        ],
        [Raises(TypeError, "must be a QArray", Case(CODES, 0.1, 0, paired=False))],
        dtypes=(f32,),
        call=dequantize,
        exact=True,
        twin=lambda values, scale, zero_point: 0 * scale * values,
    ),
    Entry(
        "quant.calibrate",
        calibrated,
        [
            Case(draw(4, 3), axis=-1),
            Case(draw(5, low=1), dtype=np.uint8, runtime="onnxruntime"),
            Case(draw(2, 3, 4), axis=1, symmetric=True, dtype=np.uint8),
            Case([np.nan, -np.inf, -3.0]),
            Case(draw(0, 2), axis=1),
            Case(draw(9), method="percentile", percentile=87.5),
        ],
        [
            Raises(ValueError, "must be an axis", Case(draw(2), axis=1)),
            Raises(TypeError, "an integer, a tuple of them", Case(draw(2, 2), axis=0.5)),
            Raises(ValueError, "must not repeat", Case(draw(2, 2), axis=(0, -2))),
            Raises(ValueError, "every axis but that of the blocks", Case(draw(4, 4), block=2)),
            Raises(ValueError, "must be positive", Case(draw(4), block=0)),
            Raises(ValueError, "must be one of", Case(draw(2), method="entropy")),
            Raises(ValueError, "must be one of", Case(draw(2), runtime="tflite")),
            Raises(ValueError, "must lie in", Case(draw(2), percentile=0.999)),
            Raises(TypeError, "must be int4, int8", Case(draw(2), dtype=np.int32)),
        ],
        dtypes=(f32, jnp.bfloat16, np.float64),
        exact=True,
        batch=(),
    ),
    Entry(
        "quant.apply",
        lambda x: fake(-fake(x, 0.05, 3), 0.03, 0),
        [Case(draw(4, 3))],
        [Raises(TypeError, "must be a QParams", Case(draw(2), out=0.03))],
        dtypes=(f32,),
        call=negate,
        exact=True,
    ),
    Entry(
        "quant.compare",
        compared,
        [Case(draw(8, 3), scale=0.05)],
        [Raises(ValueError, "one shape", Case(draw(3), scale=0.05))],
        dtypes=(f32,),
        call=lambda x, scale: quant.compare(quant.QArray(CODES, quant.QParams(scale, 0)), x),
        batch=(),
    ),
]
