"""The integer ops with a kernel of their own, against NumPy and exact fractions.

Each entry quantizes its input, runs the op as LiteRT's reference kernels do, and dequantizes.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np

import quant
import xops
from tests.table.spec import Case, Entry, Raises, draw

SCALE, ZERO_POINT = 0.0625, -7
PARAMS = quant.QParams(SCALE, ZERO_POINT)
PER_ROW = quant.QParams([[0.5], [0.25]], 0)
OUT = quant.QParams(0.046875, 3)


def _draw(*shape):
    return draw(*shape, low=-4.0, high=4.0)


def _codes(x):
    return np.trunc(x / SCALE + np.copysign(0.5, x)).astype(np.int64) + ZERO_POINT


def _real(codes, params=PARAMS):
    return (codes - params.zero_point).astype(np.float32) * params.scale


def _away(fraction):
    return int(math.copysign(math.floor(abs(fraction) + Fraction(1, 2)), fraction))


def _entry(name, reference, twin, cases, errors, op=None):
    op = op or getattr(quant, name)

    def call(x, params=PARAMS, **options):
        return op(x if params is None else quant.quantize(x, params), **options).dequantize()

    def straight_through(x, **options):
        rounded = jnp.trunc(x / SCALE + jnp.copysign(0.5, x)) * SCALE
        return twin(jax.lax.stop_gradient(rounded) + (x - jax.lax.stop_gradient(x)), **options)

    unquantized = Case(_draw(2, 2), params=None, **cases[0].kwargs)
    return Entry(
        f"quant.{name}",
        lambda x, **options: reference(_codes(x), **options),
        cases,
        [Raises(TypeError, "must be a QArray", unquantized), *errors],
        (np.float32,),
        call,
        exact=True,
        twin=straight_through,
    )


def _mean(codes, axis=None, keepdims=False):
    sums = np.asarray((codes - ZERO_POINT).sum(axis, keepdims=keepdims))
    count = max(codes.size // max(sums.size, 1), 1)
    fraction, exponent = math.frexp(SCALE / float(OUT.scale))
    shift = count.bit_length() - 1
    mantissa, exponent = (_away(fraction * 2**31) << shift) // count, exponent - shift

    def rescale(total):
        high = ((int(total) << max(exponent, 0)) * mantissa + 2**30) >> 31
        return _away(Fraction(high, 2 ** max(-exponent, 0)))

    return _real(np.vectorize(rescale, [int])(sums) + OUT.zero_point, OUT)


def _softmax(codes, axis=-1):
    powers = np.exp(SCALE * codes)
    return np.float32(np.rint(256 * powers / powers.sum(axis, keepdims=True)).clip(0, 255) / 256)


def _pool(reduce):
    """Pooling along one spatial axis, with the zero point as padding if that counts."""

    def reference(codes, window, strides, padding=0, count_include_pad=False):
        if count_include_pad:
            widths = [(0, 0), (padding, padding), (0, 0)]
            codes, padding = np.pad(codes, widths, constant_values=ZERO_POINT), 0
        starts = range(-padding, codes.shape[1] + padding - window[0] + 1, strides)
        cells = [codes[:, max(start, 0) : start + window[0]] for start in starts]
        return _real(np.stack([reduce(each) for each in cells], 1))

    return reference


def _average(cells):
    return np.vectorize(lambda total: _away(Fraction(total, cells.shape[1])), [int])(cells.sum(1))


def _resize(codes, size, method="linear"):
    """Along one axis, by steps that fixed point holds exactly."""
    count, step = codes.shape[1], codes.shape[1] / size[0]
    if method == "nearest":
        return _real(codes[:, (np.arange(size[0]) * step).astype(int)])
    positions = (np.arange(size[0]) + 0.5) * step - 0.5
    mixed = np.apply_along_axis(lambda row: np.interp(positions, np.arange(count), row), 1, codes)
    return _real(np.trunc(mixed + np.copysign(0.5, mixed)))


def _with_coarse_copy(join):
    def op(x, **options):
        coarse = quant.QParams(2 * SCALE, 0)
        other = quant.requantize(x, coarse) if isinstance(x, quant.QArray) else x
        return join([x, other], **options)

    return op


def _joined(join):
    def reference(codes, axis, out=None):
        halved = np.floor((codes - ZERO_POINT) / 2 + 0.5)
        return _real(join([codes, 2 * halved + ZERO_POINT], axis))

    return reference


def _varying(**options):
    return Raises(ValueError, "not vary along axis 0", Case(_draw(2, 3), params=PER_ROW, **options))


POOLS = [
    Case(_draw(4, 7, 3), window=(3,), strides=2, padding=1),
    Case(_draw(0, 4, 3), window=(2,), strides=2),
]
POOL_ERRORS = [
    _varying(window=(2,)),
    Raises(ValueError, "must fit the padded input", Case(_draw(2, 3), window=(3,))),
]

ENTRIES = [
    _entry(
        "mean",
        _mean,
        jnp.mean,
        [
            Case(_draw(4, 3, 5), axis=(1, 2)),
            Case(_draw(3, 2), keepdims=True),
            Case(_draw(3, 0), axis=-1),
        ],
        [
            _varying(axis=0),
            Raises(ValueError, "each axis once", Case(_draw(2, 3), axis=(1, -1))),
            Raises(ValueError, "one of the 2 axes", Case(_draw(2, 3), axis=2)),
        ],
        lambda x, **options: quant.mean(x, out=OUT, **options),
    ),
    _entry(
        "softmax",
        _softmax,
        jax.nn.softmax,
        [Case(_draw(4, 6, 2), axis=1), Case(_draw(3, 0))],
        [Raises(TypeError, "must be an integer", Case(_draw(2), axis=None))],
    ),
    _entry(
        "avg_pool",
        _pool(_average),
        xops.avg_pool,
        [*POOLS, Case(_draw(2, 5, 9), window=(4,), strides=1, padding=2, count_include_pad=True)],
        [
            *POOL_ERRORS,
            Raises(ValueError, "`rounding`", Case(_draw(2, 3), window=(2,), rounding="up")),
        ],
    ),
    _entry("max_pool", _pool(lambda cells: cells.max(1)), xops.max_pool, POOLS, POOL_ERRORS),
    _entry(
        "resize",
        _resize,
        xops.resize,
        [Case(_draw(4, 3, 2), size=(12,)), Case(_draw(2, 6, 2), size=(4,), method="nearest")],
        [_varying(size=(4,)), Raises(ValueError, "exactly one of", Case(_draw(2, 3)))],
    ),
    _entry(
        "pad",
        lambda codes, **options: np.pad(_real(codes), **options),
        jnp.pad,
        [
            Case(_draw(4, 3), pad_width=((0, 0), (1, 2))),
            Case(_draw(2, 3), pad_width=2, mode="reflect"),
            Case(_draw(2, 3), pad_width=(0, 1), mode="maximum"),
            Case(_draw(2, 0), pad_width=1, constant_values=(0.5, -1.0)),
        ],
        [
            _varying(pad_width=1),
            Raises(ValueError, "non-negative", Case(_draw(2), pad_width=-1)),
            Raises(ValueError, "`mode` must be one of", Case(_draw(2), pad_width=1, mode="zero")),
            Raises(ValueError, "stat_length", Case(_draw(2), pad_width=1, stat_length=1)),
        ],
    ),
    _entry(
        "concatenate",
        _joined(np.concatenate),
        lambda x, axis, out=None: jnp.concatenate([x, x], axis),
        [
            Case(_draw(4, 3), axis=1),
            Case(_draw(4, 3), axis=1, out=PARAMS, laws=True),
            Case(_draw(2, 3), axis=None),
            Case(_draw(0, 3), axis=0),
        ],
        [
            Raises(ValueError, "one of the 1 axes", Case(_draw(2), axis=1)),
            Raises(TypeError, "must be a QParams", Case(_draw(2), axis=0, out=0.5)),
            _varying(axis=0, out=PER_ROW),
        ],
        _with_coarse_copy(quant.concatenate),
    ),
    _entry(
        "stack",
        _joined(np.stack),
        lambda x, axis: jnp.stack([x, x], axis),
        [Case(_draw(4, 3), axis=1), Case(_draw(), axis=0), Case(_draw(0, 3), axis=-1)],
        [Raises(ValueError, "one of the 2 axes", Case(_draw(2), axis=2))],
        _with_coarse_copy(quant.stack),
    ),
]
