"""Which entries of a traced function's constants are parameters, and so will train.

A parameter is an array of floats or of codes that the function closes over. It gets a tangent, as
`Constant` explains, and so does what is computed from it. These get none:

1. A single number without axes, and what is computed from literals, ranges, integers and bools.
2. A window, a filter bank, or a table of signs, sinusoids, frequencies or distances.
3. A mask that is added or multiplied by, and the entries that it hides.
4. A table that a smaller parameter only scales or shifts.
5. A bound, an exponent, a count or a fill that is applied to an activation.
6. An array that each call makes anew, unless it may be a copy of a parameter.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from quant._graph.constant import (
    Constant,
    compact,
    hidden_entries,
    is_additive_mask,
    is_multiplicative_mask,
    would_train_a_table,
)
from quant._jaxpr.walker import AnyJaxpr, bind
from xops.extend import Nested, open_jaxpr

Tangent = np.ndarray | None
"""In float32, with the shape of its constant. It is `None` if nothing in the constant trains."""

_SUMS = {"add", "add_any", "sub"}
_QUOTIENTS = {"div", "xops_exact_divide"}
_SCALINGS = {*_QUOTIENTS, "mul", "xops_exact_multiply"}
_PRODUCTS = {"conv_general_dilated", "dot_general", "gather", "xops_depthwise_conv"}
_JOINS = {"concatenate", "dynamic_update_slice", "scatter", "select_n", "stack"}
_ROUNDINGS = {"ceil", "convert_element_type", "floor", "round", "sign", "fake_quantize"}
_WAVES = {"cos", "sin"}
_CODES = ("int4", "int8", "uint4", "uint8")
_SHORTEST_WAVE = 4
_SHORTEST_WINDOW = 8
_LONGEST_LITERAL = 64
_MOST_ZEROS_BY_CHANCE = 0.05  # Rounding to int8 leaves a percent or two.


class Parameters:
    """Gives tangents to closed-over arrays. Those that share memory share their tangents.

    Args:
        retrace: Traces the function again. Without it, no array counts as made anew.
    """

    def __init__(self, retrace: Callable[[], AnyJaxpr] | None = None) -> None:
        self._retrace = retrace
        self._rng = np.random.default_rng(0)
        # By the id of each owner of memory, which is kept so that the id stays its own.
        self._tangents: dict[int, tuple[object, np.ndarray]] = {}

    def tangent(self, array: Any) -> Tangent:
        """The tangent of an array that the function closes over."""
        is_real = jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.name in _CODES
        if not (is_real and array.ndim and array.size):
            return None
        view = np.asarray(array)
        tables = _is_waves, _is_by_distance, _is_window, _is_geometric, _is_signs, _is_filter_bank
        if any(test(view) for test in tables) or (_may_be_literal(view) and self._is_new(view)):
            return None
        if isinstance(array, jax.Array):
            return self._of(array, array.size).reshape(array.shape)
        # NumPy computes `table.T` and `stacked[i]` before JAX sees them, as views of their owner.
        owner = view
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.dtype != view.dtype or not owner.flags.forc:
            return self._of(array, view.size).reshape(view.shape)
        whole = self._of(owner, owner.size)
        start = (view.ctypes.data - owner.ctypes.data) // view.itemsize
        strides = [stride // view.itemsize * whole.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(whole[start:], view.shape, strides, writeable=False)

    def _is_new(self, array: np.ndarray) -> bool:
        """Whether the function makes an array on each call, so that another trace lacks it."""
        others = self._retraced
        return others is not None and not any(np.may_share_memory(array, x) for x in others)

    @cached_property
    def _retraced(self) -> list[np.ndarray] | None:
        return None if self._retrace is None else list(_real_constants(self._retrace()))

    def _of(self, owner: object, size: int) -> np.ndarray:
        if id(owner) not in self._tangents:
            self._tangents[id(owner)] = owner, 1 + self._rng.random(size, np.float32)
        return self._tangents[id(owner)][1]


def as_used(primitive: str, value: ArrayLike, tangent: np.ndarray, is_folded: bool) -> Tangent:
    """The tangent of an operand of a primitive, without what that use shows to be no parameter."""
    values = np.asarray(value)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return tangent
    if not is_folded and primitive not in (*_SUMS, *_SCALINGS, *_PRODUCTS, *_JOINS, "cond"):
        return None
    if not is_folded and primitive in _QUOTIENTS and _are_counts(values):
        return None
    if primitive in (*_SUMS, *_SCALINGS, *_PRODUCTS, *_JOINS) and _is_identity(values):
        return tangent if primitive == "dot_general" else None  # Else it is a mask or a one-hot.
    if primitive == "select_n" and not is_folded:
        return None if compact(values).size == 1 else tangent
    if primitive in _SUMS:
        return None if is_additive_mask(values) else _without(hidden_entries(values), tangent)
    if primitive in (*_SCALINGS, *_PRODUCTS, "xops_fake_quantize") and values.any():
        is_fixed = is_multiplicative_mask(values)
        is_fixed |= primitive == "dot_general" and _is_averaging(values)
        return None if is_fixed else _without(_masked_zeros(values), tangent)
    return tangent


def folded_tangents(
    equation: core.JaxprEqn, values: Sequence[Any], tangents: Sequence[Tangent]
) -> list[Tangent]:
    """The tangents of the results of an equation whose operands are all constants."""
    name = equation.primitive.name
    results: list[Any] = [variable.aval for variable in equation.outvars]
    if all(t is None for t in tangents) or name in _WAVES or results[0].dtype == bool:
        return [None] * len(results)
    is_of_codes = not jnp.issubdtype(values[0].dtype, jnp.inexact) and name in (*_SUMS, "reshape")
    if name.removeprefix("xops_") in _ROUNDINGS or is_of_codes:
        first = tangents[0]
        fits = first is not None and first.size == results[0].size
        return [np.reshape(first, results[0].shape) if first is not None and fits else None]
    if name not in (*_SUMS, *_SCALINGS):
        return _derivatives(equation, values, tangents)

    arrays = [np.asarray(x) for x in values]
    pairs = zip(arrays, tangents, strict=True)
    terms = [(Constant.of(x) if t is None else Constant(x, t)).compact() for x, t in pairs]
    if any(x.dtype.kind == "c" for x in arrays) or would_train_a_table(*terms):
        return [None]
    (tangent,) = _derivatives(equation, values, tangents)
    if tangent is None or name not in _SUMS:
        return [tangent]
    return [_without(hidden_entries(arrays[0]) | hidden_entries(arrays[1]), tangent)]


def _derivatives(
    equation: core.JaxprEqn, values: Sequence[Any], tangents: Sequence[Tangent]
) -> list[Tangent]:
    moving = {
        i: tangent.astype(values[i].dtype)
        for i, tangent in enumerate(tangents)
        if tangent is not None and jnp.issubdtype(values[i].dtype, jnp.floating)
    }

    def compute(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return bind(equation, *(moved.get(i, value) for i, value in enumerate(values)))

    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            _, results = jax.jvp(compute, [{i: values[i] for i in moving}], [moving])
    except NotImplementedError:  # The primitive has no derivative.
        return [None] * len(equation.outvars)
    reals = [x if jnp.issubdtype(x.dtype, jnp.floating) else 0 for x in results]
    arrays = [np.asarray(x, np.float32) for x in reals]
    return [_without(~np.isfinite(x), x) if x.any() else None for x in arrays]


def _without(masked: np.ndarray, tangent: np.ndarray) -> Tangent:
    if not masked.any():
        return tangent
    rest = np.where(masked, np.float32(0), tangent)
    return rest if rest.any() else None


def _real_constants(jaxpr: AnyJaxpr) -> Iterator[np.ndarray]:
    """The arrays of floats that a jaxpr closes over, and those of the jaxprs in it."""
    body, constants = open_jaxpr(jaxpr)
    yield from (
        np.asarray(x) for x in constants if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
    )
    for nested in filter(None, map(Nested.of, body.eqns)):
        for inner in nested.bodies:
            yield from _real_constants(inner)


def _masked_zeros(factor: np.ndarray) -> np.ndarray:
    """Where a factor is zero by design. A few scattered zeros are there by chance."""
    zeros = factor == 0
    if not 0 < zeros.mean() <= _MOST_ZEROS_BY_CHANCE:
        return zeros
    masked = np.zeros_like(zeros)
    for axis in np.flatnonzero(np.array(zeros.shape) > 1):
        masked |= zeros.all(axis, keepdims=True)
    if zeros.ndim > 1 and min(zeros.shape[-2:]) > 1 and zeros.diagonal(0, -2, -1).all():
        masked |= np.eye(*zeros.shape[-2:], dtype=np.bool_)
    return masked


def _may_be_literal(array: np.ndarray) -> bool:
    """Whether an array looks typed in, and not like a parameter that `astype` copied.

    That one has numbers of many digits once it is trained, and one number throughout before.
    """
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return False
    if array.size > _LONGEST_LITERAL:
        return _is_identity(array)
    numbers = np.unique(array.astype(np.float32))
    if len(numbers) == 1 and (array.size != 3 or numbers[0] in (0, 1)):  # Three are a colour's.
        return False
    return all(np.float32(f"{x:.4g}") == x for x in numbers)


def _is_identity(table: np.ndarray) -> bool:
    """Whether the matrices in the last two axes are one multiple of the identity."""
    if table.ndim < 2 or not 1 < table.shape[-1] == table.shape[-2] or table.flat[0] == 0:
        return False
    diagonal = table.diagonal(0, -2, -1)
    return bool((diagonal == table.flat[0]).all()) and np.count_nonzero(table) == diagonal.size


def _is_signs(table: np.ndarray) -> bool:
    """Whether an array of floats has both 1 and -1, and otherwise only zeros."""
    if table.dtype.name in _CODES or not table.min() == -1 == -table.max():
        return False
    return bool(((table == 0) | (abs(table) == 1)).all())


def _is_filter_bank(table: np.ndarray) -> bool:
    """Whether each long line of a matrix is one bump among zeros, further along than the last."""
    if table.ndim != 2 or table.shape[0] == table.shape[1] or table.min() != 0:
        return False
    filters = (table.T if table.shape[0] > table.shape[1] else table).astype(np.float32)
    filters = filters[filters.any(1)]  # The narrowest mel filters may miss every bin.
    if len(filters) < 3 or filters.all(1).any():
        return False
    peaks, slopes = filters.argmax(1), np.diff(filters)
    is_before = np.arange(slopes.shape[1]) < peaks[:, None]
    are_bumps = np.where(is_before, slopes >= 0, slopes <= 0).all()
    return bool(are_bumps and (np.diff(peaks) >= 0).all() and peaks[0] < peaks[-1])


def _are_counts(divisors: np.ndarray) -> bool:
    return bool((divisors == np.rint(divisors)).all() and (divisors != 1).any())


def _is_by_distance(table: np.ndarray) -> bool:
    """Whether the matrices in the last two axes vary, but not along their diagonals.

    An identity is left to `as_used`, since a layer's weights may start as one.
    """
    if table.ndim < 2 or min(table.shape[-2:]) < 3 or _is_identity(table):
        return False
    is_alike = np.array_equal(table[..., 1:, 1:], table[..., :-1, :-1])
    return is_alike and not (table == table[..., :1, :1]).all()


def _is_window(table: np.ndarray) -> bool:
    """Whether a vector rises and then falls alike, as Hann's window does."""
    if table.size != max(table.shape) or table.size < _SHORTEST_WINDOW:
        return False
    line = table.ravel().astype(np.float64)
    rises = line[0] < line[len(line) // 4] < line[len(line) // 2]
    # A periodic window lacks its last entry.
    return bool(rises) and any(np.allclose(x, x[::-1], atol=1e-6) for x in (line, line[1:]))


def _is_geometric(table: np.ndarray) -> bool:
    """Whether a vector changes by one factor at each step, as rotary frequencies do."""
    line = table.ravel()
    if table.size != max(table.shape) or table.size < _SHORTEST_WAVE or not (line > 0).all():
        return False
    factors = np.diff(np.log(line.astype(np.float64)))
    return abs(factors[0]) > 0.01 and np.allclose(factors, factors[0], rtol=0, atol=1e-5)


def _is_averaging(matrix: np.ndarray) -> bool:
    """Whether each row or each column takes a mean of some entries, as in a resize."""
    if matrix.ndim != 2 or matrix.min() != 0:
        return False
    return any(np.allclose(matrix.sum(axis, np.float64), 1) for axis in (0, 1))


def _is_waves(table: np.ndarray) -> bool:
    """Whether the first lines along some axis start as sinusoids, and not all are straight."""
    if table.dtype.name in _CODES or _is_identity(table):
        return False
    for axis in np.flatnonzero(np.array(table.shape) >= _SHORTEST_WAVE):
        lines = np.moveaxis(table, axis, 0)
        lines = lines[(slice(64), *[slice(16)] * (table.ndim - 1))].astype(np.float64)
        if not np.isfinite(lines).all():
            return False
        # In a sinusoid, the sum of an entry's neighbours is one multiple of that entry.
        middle, around = lines[1:-1], lines[:-2] + lines[2:]
        multiple = (middle * around).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
        is_exact = abs(around - multiple * middle).max() <= 1e-4 * abs(lines).max()
        has_evidence = middle.size - multiple.size >= _SHORTEST_WAVE
        bends = (abs(multiple) < 1.99) & (np.count_nonzero(middle, axis=0) > 1)
        if is_exact and has_evidence and bends.any():
            return True
    return False
