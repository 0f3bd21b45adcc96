"""Arithmetic, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.table.spec import FLOATS, INTS, Case, Entry, Raises, draw

COMPLEX = Raises(TypeError, "must be real", Case(np.complex64([1j])))


def numpy(f):
    """A NumPy function, taking bfloat16 through float32."""

    def reference(*args, **kwargs):
        if args[0].dtype != jnp.bfloat16:
            return f(*args, **kwargs)
        result = f(*[x.astype(np.float32) for x in args], **kwargs)
        return jax.tree.map(lambda y: y.astype(jnp.bfloat16), result)

    return reference


def _division(name):
    return Entry(
        f"xops.{name}",
        numpy(getattr(np, name)),
        [Case(draw(4, 5), draw(5)), Case(draw(3, 1), draw(2)), Case(draw(0, 2), draw())],
        [
            Raises(ValueError, "must broadcast", Case(draw(2), draw(3))),
            Raises(TypeError, "`y` must be real", Case(draw(1), np.complex64([1j]))),
        ],
        FLOATS + INTS,
        exact=True,
    )


def _unary(name, dtypes, cases=(), errors=()):
    cases = [Case(draw(4, 5)), Case(draw()), Case(draw(0, 2)), *cases]
    reference = numpy(getattr(np, name))
    return Entry(f"xops.{name}", reference, cases, [COMPLEX, *errors], dtypes, exact=True)


ENTRIES = [
    *map(_division, ["remainder", "fmod", "floor_divide", "divmod"]),
    *[_unary(name, FLOATS + INTS) for name in ["floor", "ceil", "trunc"]],
    *[_unary(name, FLOATS) for name in ["deg2rad", "rad2deg"]],
    _unary(
        "round",
        FLOATS + INTS,
        [Case(draw(50), decimals=2, laws=True), Case(draw(50, high=1e4), decimals=-2)],
        [
            Raises(ValueError, "'half_even', 'half_away', 'half_up'", Case(draw(1), mode="up")),
            Raises(TypeError, "must be an integer", Case(draw(1), decimals=1.5)),
        ],
    ),
]
