"""Straight-through ops: NumPy's values, and the derivative of the identity."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.table.arithmetic import COMPLEX, numpy
from tests.table.spec import Case, Entry, Raises, draw

KEY = np.uint32([0, 7])


def stochastic_round(key, x, dtype=None):
    """Away from zero if a draw is below the way there, as a share of the whole step."""
    bits, size = 8 * max(x.itemsize, 4), abs(x.astype(np.float64))
    with jax.enable_x64(bits == 64):
        noise = np.asarray(jax.random.bits(key, x.shape, f"uint{bits}"))
    if dtype is None:
        return np.copysign(np.floor(size) + (noise / 2.0**bits < size % 1), x).astype(x.dtype)
    assert dtype == jnp.bfloat16
    step = 2.0 ** (np.frexp(size)[1] - 8)
    return np.copysign(np.floor(size / step + noise % 2**16 / 2**16) * step, x).astype(dtype)


ENTRIES = [
    *[
        Entry(
            f"xops_grad.{name}",
            numpy(getattr(np, name)),
            [Case(draw(4, 5)), Case(draw(0))],
            [COMPLEX],
            exact=True,
            twin=lambda x: x,
        )
        for name in ["round", "floor", "ceil"]
    ],
    Entry(
        "xops_grad.stochastic_round",
        stochastic_round,
        [Case(KEY, draw(4, 5)), Case(KEY, draw(4, 5), dtype=jnp.bfloat16), Case(KEY, draw(0))],
        [
            Raises(TypeError, "one random key", Case(draw(2), draw(2))),
            Raises(TypeError, "must be real", Case(KEY, np.complex64([1]))),
            Raises(TypeError, "float dtype with a sign", Case(KEY, draw(2), dtype=jnp.int8)),
            Raises(TypeError, "must hold floats", Case(KEY, [1], dtype=jnp.bfloat16)),
        ],
        exact=True,
        twin=lambda key, x: x,
        batch=(1,),
        draws=True,
    ),
    Entry(
        "xops_grad.clip",
        numpy(np.clip),
        [Case(draw(4, 5), draw(5, high=0), draw(low=0)), Case(draw(), draw(3, high=0), 9.0)],
        [Raises(ValueError, "must broadcast", Case(draw(2), draw(3), draw()))],
        exact=True,
        twin=lambda x, low, high: x + jnp.zeros_like(low + high),
    ),
]
