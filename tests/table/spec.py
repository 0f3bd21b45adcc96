"""What an entry of the op table says."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np

FLOATS = (np.float32, np.float16, jnp.bfloat16, np.float64)
INTS = (np.int32, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64, np.uint64)
CHOSEN = "finite differences of chosen gradients"  # As `check_op` names this skip.


def draw(*shape, low=-8.0, high=8.0):
    """An argument in the dtype under test: floats in [low, high), integers over their range."""

    def make(rng, dtype):
        if jnp.issubdtype(dtype, jnp.integer):
            info = np.iinfo(dtype)
            return rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        return np.asarray(rng.uniform(low, high, shape)).astype(dtype)

    return make


class Case:
    """One call. Positional arguments are traced: arrays, or functions of `(rng, dtype)`.

    Keywords are static. `laws=True` also takes the case through the costly laws, as an entry's
    first case always is.
    """

    def __init__(self, *args, laws=False, **kwargs):
        self.args, self.laws, self.kwargs = args, laws, kwargs

    def arrays(self, dtype):
        rng = np.random.default_rng(0)
        return [arg(rng, dtype) if callable(arg) else _array(arg) for arg in self.args]


def _array(value):
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    value = np.asarray(value)
    return value.astype({"i": np.int32, "f": np.float32}.get(value.dtype.kind, value.dtype))


@dataclass
class Raises:
    """A call that must raise `error`, with a message that starts with the op and has `match`."""

    error: type
    match: str
    case: Case
    traced: bool = True  # False if only known values reveal the fault.


@dataclass
class Entry:
    """An op and its oracle.

    Every case meets the reference in the first dtype, and the first case in every dtype.

    Attributes:
        name: The public name, such as "xops.floor".
        reference: An independent implementation on NumPy arrays.
        call: Adapts the op to positional arrays and array results, if it takes or gives others.
        exact: Whether floats equal the reference bit for bit, rather than up to rounding.
        twin: For a chosen gradient, a plain JAX function that has the stated derivative.
        batch: The arguments of the first case whose leading axis, of even size, is a batch.
        skips: What `check_op` skips, apart from the finite differences of a chosen gradient.
        loops: Whether it is a loop by design, on accelerators too.
        draws: Whether it draws random bits, for which JAX counts in uint64.
    """

    name: str
    reference: Callable
    cases: list[Case]
    errors: list[Raises]
    dtypes: tuple = FLOATS
    call: Callable | None = None
    exact: bool = False
    twin: Callable | None = None
    batch: tuple[int, ...] = (0,)
    skips: tuple[str, ...] = ()
    loops: bool = False
    draws: bool = False

    def bind(self, case):
        return partial(self.call or pkgutil.resolve_name(self.name), **case.kwargs)
