"""Products with float results, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
from tests.table.spec import Case, Entry, Raises, draw

# Each way to hold an operand of shape `(..., 6)`: `(scale, zero point, dtype, block)`.
FORMS = {
    "int8": (0.0625, -7, "int8", None),
    "int16": (2.0**-11, 300, "int16", None),
    "int4 blocks": ([1.0, 2.0], [1, 0], "int4", 4),
    "by element": ([0.125, 0.25] * 3, 0, "int8", None),
}


def _held(x, form):
    if form is None:
        return x
    scale, zero_point, dtype, block = FORMS[form]
    return quant.quantize(jnp.asarray(x) / 2, quant.QParams(scale, zero_point, dtype, block=block))


def _rounded(x, form, xp=np):
    """What `_held` stands for. Nothing is clipped."""
    if form is None:
        return x
    scale, _, _, block = FORMS[form]
    scale = np.repeat(scale, block)[:6] if block else np.asarray(scale)
    steps = x / 2 / scale.astype(np.float32)
    return xp.trunc(steps + xp.copysign(0.5, steps)) * scale.astype(np.float32)


def _straight_through(x, form):
    if form is None:
        return x
    return lax.stop_gradient(_rounded(x, form, jnp) - x / 2) + x / 2


def _entry(name, f, in_numpy, in_jax, cases, errors):
    def call(a, b, forms, **options):
        return f(_held(a, forms[0]), _held(b, forms[1]), precision="highest", **options)

    def reference(a, b, forms, **options):
        wide = [
            _rounded(np.float32(x), form) if form else x
            for x, form in zip((a, b), forms, strict=True)
        ]
        dtype = a.dtype if None in forms else np.float32
        return in_numpy(*(x.astype(np.float64) for x in wide), **options).astype(dtype)

    def twin(a, b, forms, **options):
        return in_jax(*map(_straight_through, (a, b), forms), **options)

    dtypes = (np.float32, jnp.bfloat16, np.float16)
    return Entry(f"quant.{name}", reference, cases, errors, dtypes, call, twin=twin)


def _numpy_dot(a, b, dimension_numbers):
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if not a_batch:
        return np.tensordot(a, b, (a_summed, b_summed))
    assert (tuple(a_batch), tuple(b_batch)) == ((0,), (0,))
    axes = [i - 1 for i in a_summed], [i - 1 for i in b_summed]
    return np.stack([np.tensordot(x, y, axes) for x, y in zip(a, b, strict=True)])


ROWS = (((1,), (1,)), ((), ()))
BATCHED = (((2,), (2,)), ((0,), (0,)))
BOTH = ("int8", "int8")


def _dot(a, b, forms, numbers=ROWS, **options):
    return Case(draw(*a), draw(*b), forms=forms, dimension_numbers=numbers, **options)


def _sum(subscripts, a, b, forms=BOTH):
    return Case(draw(*a), draw(*b), forms=forms, subscripts=subscripts)


ENTRIES = [
    _entry(
        "dot_general",
        quant.dot_general,
        _numpy_dot,
        lambda a, b, dimension_numbers: lax.dot_general(a, b, dimension_numbers, "highest"),
        [
            _dot((4, 6), (3, 6), ("int8", "int4 blocks")),
            _dot((2, 3, 6), (2, 4, 6), ("int16", "int16"), BATCHED),
            _dot((3, 6), (2, 6), ("by element", None)),
            _dot((4, 6), (3, 6), ("int8", "by element")),
            _dot((0, 6), (3, 6), BOTH),
        ],
        [
            Raises(ValueError, "one size", _dot((4, 6), (3, 5), BOTH)),
            Raises(ValueError, "distinct axes", _dot((4, 6), (3, 6), BOTH, BATCHED)),
            Raises(TypeError, "`dimension_numbers` must be", _dot((4, 6), (3, 6), BOTH, (1, 1))),
            Raises(
                TypeError,
                "must be a float",
                _dot((4, 6), (3, 6), BOTH, preferred_element_type=np.int32),
            ),
        ],
    ),
    _entry(
        "einsum",
        lambda a, b, subscripts, **options: quant.einsum(subscripts, a, b, **options),
        lambda a, b, subscripts: np.einsum(subscripts, a, b),
        lambda a, b, subscripts: jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST),
        [
            _sum("ti,oi->to", (4, 6), (3, 6), (None, "int4 blocks")),
            _sum("...ij,...kj", (2, 1, 3, 6), (4, 2, 6)),
            _sum("iij,kl->ki", (3, 3, 6), (2, 6), ("int8", None)),
            _sum("i,i", (6,), (6,)),
        ],
        [
            Raises(ValueError, "two operands", _sum("ij->j", (4, 6), (3, 6))),
            Raises(ValueError, "a label for each axis", _sum("ij,j->i", (4, 6), (3, 6))),
            Raises(ValueError, "one size", _sum("ij,ij->i", (4, 6), (3, 6))),
            Raises(ValueError, "among the operands'", _sum("ij,kj->x", (4, 6), (3, 6))),
        ],
    ),
]
