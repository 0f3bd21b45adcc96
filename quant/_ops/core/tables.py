"""Ops that map each code to another, as lookup tables.

A table for 8-bit codes has an entry for each. LiteRT's for int16 codes has 513 entries, with
straight lines between them.
"""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._arithmetic.rescaling import nearest_away, nearest_even
from quant._compiler import tricks
from quant._numerics import AnyArray, namespace
from quant._ops.core.operands import kept_params
from quant._ops.core.results import fit_output
from quant._ops.core.rules import RuleTable
from quant._tensor.formats import IntegerFormat, integer_format
from quant._tensor.gradient import finish
from quant._tensor.layout import fit
from quant._tensor.params import QParams, decode
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import exact_divide, exact_multiply, materialize

CodeRule: TypeAlias = Callable[..., Array]
"""`rule(int32 codes, their parameters, the result's, *options)` gives unclamped int32 codes."""

ENTRIES = 513
_LOWEST, _HIGHEST = -(2**15), 2**15 - 1


def unary(
    op: str,
    rules: RuleTable[CodeRule],
    twin: Callable[[Array], Array],
    x: QArray,
    out: QParams,
    *options: Hashable,
) -> QArray:
    """The result of an op on each element: the codes of its rule, and `twin`'s derivative."""
    params = kept_params(op, x)
    out = fit_output(op, params, out, x.shape)
    return finish(look_up(rules.find(op, params, out), x, out, *options), out, twin, x)


def through_float(f: Callable[[Array], Array], quantize: Callable[..., Array]) -> CodeRule:
    """The rule that dequantizes, applies the float32 function `f`, and quantizes."""
    return lambda codes, params, out: quantize(f(decode(codes, params)), out)


def byte_table(f: Callable[[Array], Array]) -> CodeRule:
    return through_float(f, round_then_shift)


def round_then_shift(x: Array, out: QParams) -> Array:
    """How LiteRT quantizes the entries of a table."""
    return nearest_away(_times_reciprocal(x, out)) + out.zero_point


def shift_then_round(x: Array, out: QParams) -> Array:
    """How XNNPACK does."""
    return nearest_even(_times_reciprocal(x, out) + out.zero_point.astype(jnp.float32))


def _times_reciprocal(x: Array, out: QParams) -> Array:
    return exact_multiply(x, exact_divide(1.0, out.scale))


def tabulate(
    f: Callable[..., Array], index: Array, indices: range, *params: Array | QParams
) -> Array:
    """`f(index, *params)`, for an elementwise `f` and an int32 `index` that lies in `indices`.

    Unless the parameters vary by channel, `f` runs once for each possible index.
    """
    if any(n != 1 for leaf in jax.tree.leaves(params) for n in leaf.shape):
        return f(index, *params)
    scalars = jax.tree.map(operator.methodcaller("reshape", ()), params)
    table = materialize(f(lax.iota(jnp.int32, len(indices)) + indices.start, *scalars))
    return _read(tricks.read_often(table), index - indices.start)


def look_up(rule: CodeRule, x: QArray, out: QParams, *options: Hashable) -> Array:
    """The unclamped codes that `rule` gives for `x`."""
    leaves, tree = jax.tree.flatten((fit("quant", x.params, x.shape), out))
    codes = integer_format(x.params.dtype)
    are_known = all(type(leaf) is np.ndarray and leaf.size == 1 for leaf in leaves)
    if codes.bits > 8 or not are_known or not extend.mesh_of().empty:
        return _look_up(x.values, *leaves, rule=rule, tree=tree, options=options)
    scalars = [leaf.reshape(()) for leaf in leaves]
    fill = _compiled_table(rule, tree, options, codes, tuple(leaf.dtype for leaf in leaves))
    return _read(jnp.asarray(np.asarray(fill(*scalars))), x.values.astype(jnp.int32) - codes.lowest)


@lru_cache(maxsize=256)
def _compiled_table(
    rule: CodeRule,
    tree: PyTreeDef,
    options: tuple[Hashable, ...],
    codes: IntegerFormat,
    dtypes: tuple[np.dtype, ...],
) -> Callable[..., Array]:
    """What fills a rule's table, even during a trace. A model then compiles each rule only once."""

    def fill(*scalars: Array) -> Array:
        index = lax.iota(jnp.int32, codes.levels) + codes.lowest
        return rule(index, *tree.unflatten(scalars), *options)

    return jax.jit(fill).lower(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes)).compile()


def _read(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@extend.op("lookup")
def _look_up(
    values: Array, *leaves: Array, rule: CodeRule, tree: PyTreeDef, options: tuple[Hashable, ...]
) -> Array:
    params, out = tree.unflatten(leaves)
    codes, index = integer_format(params.dtype), values.astype(jnp.int32)
    if codes.bits > 8:  # The table would be larger than most tensors.
        return rule(index, params, out, *options)
    indices = range(codes.lowest, codes.highest + 1)
    return tabulate(lambda *args: rule(*args, *options), index, indices, params, out)


_look_up.def_shape(lambda values, *_, **__: values.astype(jnp.int32))


def interpolated(f: Callable[[Array], Array]) -> CodeRule:
    """The rule of a kernel that fills its table from the float32 function `f`."""

    def fill(index: Array, params: QParams, out: QParams) -> Array:
        leaves = params.scale, params.zero_point, out.scale, out.zero_point
        return jnp.asarray(entries(f, index, *leaves))

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        return interpolate(lambda i: tabulate(fill, i, range(ENTRIES), params, out), codes)

    return rule


def clipping_table(f: Callable[[Array], Array]) -> CodeRule:
    """`interpolated`, whose entries are clamped, with a code at either end counted as clipped."""

    def rule(codes: Array, params: QParams, out: QParams) -> Array:
        result = interpolated(f)(codes, params, out)
        return result + (result == out.qmax) - (result == out.qmin)

    return rule


def interpolate(entry: Callable[[Array], Array], codes: Array) -> Array:
    """Read between the two int32 entries around each code. As in LiteRT, int16 sums wrap around."""
    index, offset = (codes - _LOWEST) >> 7, codes & 127
    base, following = entry(jnp.stack([index, index + 1]))
    return _wrap(base + ((_wrap(following - base) * offset + 64) >> 7))


def entries(
    f: Callable[[Any], Any],
    index: AnyArray,
    scale: AnyArray,
    zero_point: AnyArray | int,
    out_scale: AnyArray,
    out_zero_point: AnyArray | int = 0,
) -> AnyArray:
    """The int32 entries at `index`, worked out in the dtype of the scales. NaN gives zero.

    Each is `f` at its position, less half the error that the line to the next makes half way.
    """
    xp = namespace(index, scale, zero_point, out_scale, out_zero_point)
    multiply, divide = (
        (np.multiply, np.divide) if xp is np else (extend.exact_multiply, extend.exact_divide)
    )
    real = partial(xp.asarray, dtype=scale.dtype)

    def ends(scale: AnyArray, zero_point: AnyArray | int) -> list[AnyArray]:
        return [multiply(scale, real(code - zero_point)) for code in (_LOWEST, _HIGHEST)]

    def nearest(x: AnyArray) -> AnyArray:
        whole = xp.trunc(x)
        return xp.where(xp.isinf(x), x, whole + xp.trunc(2 * (x - whole)))

    (first, last), (low, high) = ends(scale, zero_point), ends(out_scale, out_zero_point)
    step, is_last = (last - first) / (ENTRIES - 1), index == ENTRIES - 1
    start = xp.where(is_last, last, first + multiply(real(index), step))
    positions = xp.stack([start, start + step / 2, first + multiply(real(index + 1), step)])
    per_unit = divide(real(2**16), high - low)
    value, middle, following = multiply(f(positions), per_unit[None])
    error = nearest((following + nearest(value)) / 2) - nearest(middle)
    code = nearest(value) - xp.where(is_last, 0, nearest(error / 2)) + real(out_zero_point)
    return xp.where(code == code, xp.clip(code, _LOWEST, _HIGHEST), 0).astype(np.int32)


def _wrap(x: Array) -> Array:
    return x << 16 >> 16
