"""Straight-through ops: NumPy's values, and the derivative of the identity."""

import jax.numpy as jnp
import numpy as np

from tests.table.arithmetic import COMPLEX, numpy
from tests.table.spec import Case, Entry, Raises, draw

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
        "xops_grad.clip",
        numpy(np.clip),
        [Case(draw(4, 5), draw(5, high=0), draw(low=0)), Case(draw(), draw(3, high=0), 9.0)],
        [Raises(ValueError, "must broadcast", Case(draw(2), draw(3), draw()))],
        exact=True,
        twin=lambda x, low, high: x + jnp.zeros_like(low + high),
    ),
]
