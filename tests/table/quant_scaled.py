"""Integer ops that rescale an accumulator, from floats to floats, under LiteRT's reference."""

import operator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import quant
from tests.quant.ops import exact
from tests.table.spec import Case, Entry, Raises, draw

# The operands' parameters cover what `draw` gives, and the result's clip some of it.
FIRST, SECOND = quant.QParams(0.071, 5), quant.QParams(0.067, 131, np.uint8)
WIDE, TIGHT = quant.QParams(0.63, -7), quant.QParams(0.053, 9)
SCALES = np.float64(FIRST.scale), np.float64(SECOND.scale)
BOUNDS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6), "relu_n1_to_1": (-1, 1)}


def _entry(name, out, integer, real, cases, errors):
    """`integer` maps the operands' steps to the result's, and `real` is the float op."""

    def call(*arrays, **options):
        operands = map(quant.quantize, arrays, (FIRST, SECOND))
        return getattr(quant, name)(*operands, *arrays[2:], **{"out": out, **options}).dequantize()

    def to_steps(arrays, xp):
        scales = FIRST.scale, SECOND.scale, FIRST.scale * SECOND.scale
        pairs = zip(arrays, scales, strict=False)
        return [(xp.sign(x) * xp.floor(abs(x / s) + 0.5), s) for x, s in pairs]

    def reference(*arrays, activation=None, **options):
        steps = integer(*(n.astype(np.int64) for n, _ in to_steps(arrays, np)), **options)
        ends = np.array([-128, 127]) - out.zero_point
        low, high = exact.away(np.clip(np.float32(BOUNDS[activation]) / out.scale, *ends))
        return np.clip(steps, low, high).astype(np.float32) * out.scale

    def twin(*arrays, activation=None, **options):
        rounded = [n * scale for n, scale in to_steps(arrays, jnp)]
        arrays = [x + jax.lax.stop_gradient(r - x) for x, r in zip(arrays, rounded, strict=True)]
        y = real(*arrays, **options)
        low, high = (np.array([-128.5, 127.5]) - out.zero_point) * out.scale
        return jnp.clip(jnp.clip(y, *BOUNDS[activation]), low, high)

    errors = [*errors, Raises(TypeError, "`out` must be a QParams", Case(*cases[0].args, out=0.5))]
    if name != "requantize":
        errors.append(Raises(ValueError, "'relu6'", Case(*cases[0].args, activation="gelu")))
    return Entry(f"quant.{name}", reference, cases, errors, (np.float32,), call, True, twin)


def _linear(name, product, float_product, rescale, cases, errors):
    def integer(a, b, bias=0, **options):
        return rescale(product(a, b, **options) + bias, SCALES[0] * SCALES[1] / WIDE.scale)

    def real(a, b, bias=0, **options):
        return float_product(a, b, **options) + bias

    bad_bias = Raises(ValueError, "`bias` must broadcast", Case(*cases[0].args[:2], draw(11)))
    return _entry(name, WIDE, integer, real, cases, [*errors, bad_bias])


def _convolution(name, cases, errors):
    product = getattr(exact, name)
    flat = Raises(ValueError, "1 to 3 window axes", Case(draw(2, 4, 2), draw(2, 2)))
    misfit = Raises(ValueError, "must have shape", Case(draw(2, 4, 2), draw(2, 3, 1)))
    errors = [flat, misfit, *errors]
    return _linear(name, product, partial(product, xp=jnp), exact.round_twice, cases, errors)


def _elementwise(name, out, integer):
    cases = [
        Case(draw(4, 5), draw(5)),
        Case(draw(6, 1), draw(7), activation="relu6"),
        Case(draw(0, 2), draw()),
    ]
    errors = [Raises(ValueError, "must broadcast", Case(draw(2), draw(3)))]
    return _entry(name, out, integer, getattr(operator, name), cases, errors)


ENTRIES = [
    _linear(
        "matmul",
        np.matmul,
        partial(jnp.matmul, precision="highest"),
        lambda total, ratio: exact.away(total * ratio),
        [
            Case(draw(4, 6), draw(6, 3), activation="relu"),
            Case(draw(2, 1, 3, 4), draw(3, 4, 2), draw(2)),
            Case(draw(4), draw(4)),
            Case(draw(0, 4), draw(4, 2)),
            Case(draw(2, 0), draw(0, 3), draw(3)),
        ],
        [
            Raises(ValueError, "must have shapes", Case(draw(2, 3), draw(2, 3))),
            Raises(ValueError, "batch axes", Case(draw(2, 1, 1), draw(3, 1, 1))),
            Raises(ValueError, "overflow int32", Case(draw(140_000), draw(140_000))),
        ],
    ),
    _convolution(
        "conv",
        [
            Case(draw(2, 5, 3, 2), draw(2, 1, 2, 3), strides=(2, 1), padding="same"),
            Case(
                draw(7, 4), draw(2, 2, 6), draw(6), dilation=2, groups=2, activation="relu_n1_to_1"
            ),
            Case(draw(0, 4, 2), draw(2, 2, 3)),
        ],
        [Raises(ValueError, "`groups`", Case(draw(2, 4, 2), draw(2, 2, 2), groups=0))],
    ),
    _convolution(
        "depthwise_conv",
        [
            Case(draw(2, 5, 3, 2), draw(2, 1, 2, 2), strides=(2, 1), padding="same"),
            Case(draw(7, 3), draw(2, 3, 1), draw(3), dilation=3, activation="relu6"),
        ],
        [Raises(ValueError, "must fit", Case(draw(2, 2), draw(3, 2, 1)))],
    ),
    _elementwise("add", TIGHT, lambda a, b: exact.add(a, SCALES[0], b, SCALES[1], TIGHT.scale)),
    _elementwise(
        "sub",
        TIGHT,
        lambda a, b: exact.add(a, SCALES[0], b, SCALES[1], TIGHT.scale, operator.sub),
    ),
    _elementwise(
        "mul", WIDE, lambda a, b: exact.round_twice(a * b, SCALES[0] * SCALES[1] / WIDE.scale)
    ),
    _entry(
        "requantize",
        TIGHT,
        lambda x: exact.round_twice(x, SCALES[0] / TIGHT.scale),
        operator.pos,
        [Case(draw(4, 5)), Case(draw()), Case(draw(0, 2))],
        [],
    ),
]
