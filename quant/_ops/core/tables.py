"""Elementwise rules as lookup tables, with an entry for each code."""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._compiler import tricks
from quant._tensor.formats import IntegerFormat, integer_format
from quant._tensor.layout import fit
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import materialize

CodeRule: TypeAlias = Callable[..., Array]
"""`rule(int32 codes, their parameters, the result's, *options)` gives unclamped int32 codes."""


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
