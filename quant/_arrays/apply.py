"""`apply`: any float function on quantized tensors, and the float route of the integer ops."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from quant._arrays import axis_tracking
from quant._arrays.quantize import quantize, quantize_groups
from quant._arrays.slopes import with_finite_gradient_at_zero
from quant._numerics import namespace
from quant._tensor.arguments import Tree, is_qarray, is_traced, qarrays, reals
from quant._tensor.blocks import ALL, EACH, Runs, is_per_tensor, runs_of
from quant._tensor.formats import format_of
from quant._tensor.params import (
    QParams,
    check_params,
    common_runtime,
    is_symmetric,
    with_narrow,
    with_scale,
)
from quant._tensor.qarray import QArray, assemble, faults
from quant._tensor.validity import known_false, spoil
from xops import extend
from xops.extend import ArrayLike


def apply(f: Callable[..., Tree], *args: Tree, out: QParams | None = None) -> Tree:
    """Run any float function on quantized tensors: dequantize, call `f`, quantize.

    The derivative is that of `f`, and zero where its result was clipped. An operand's zeros get
    no gradient where it would be infinite or NaN.

    Args:
        f: Returns an array, or a pytree of arrays that are each quantized.
        *args: Its arguments. Every `QArray` in them is dequantized.
        out: The result's parameters, or `None` to calibrate on the result, with the dtype and
            the runtime of the first `QArray`. It then keeps the rows, channels and blocks of the
            operands, wherever `f` moves them, and a NaN in it makes its scale NaN.

    Examples:
        >>> q = quant.quantize([0.0, 1.0, 2.0], quant.QParams(0.5, 0))
        >>> quant.apply(jnp.exp, q, out=quant.QParams(0.25, 0)).dequantize()
        Array([1.  , 2.75, 7.5 ], dtype=float32)
        >>> rows = quant.quantize([[100.0, 50.0], [0.01, 0.02]], axis=0)
        >>> quant.apply(jnp.transpose, rows).scale.shape
        (1, 2)
    """
    args = tuple(x if isinstance(x, list | tuple) else extend.unwrap(x, keep=QArray) for x in args)
    if out is not None:
        check_params("apply", "out", out)
    for leaf in jax.tree.leaves(args, is_leaf=is_qarray):
        if isinstance(leaf, np.ndarray | np.integer):
            extend.check_fits("apply", "args", leaf)
    given = qarrays(args)
    common_runtime("apply", *(q._params for q in given), out)
    if out is not None or not given:
        encode = partial(_quantize_to, out, given)
    elif is_per_tensor(*given):
        has_no_zero_point = is_symmetric(with_narrow(given[0]._params, False))
        encode = partial(_quantize_evenly, ALL, given[0], has_no_zero_point)
    else:
        return _apply_by_groups(f, args)
    return jax.tree.map(encode, _call(f, _operands(args)), is_leaf=is_qarray)


def quantize_result(real: ArrayLike | QArray, runs: Runs, like: QArray) -> QArray:
    """The result of an op whose first operand is `like`, with parameters for each group."""
    return quantize_groups(real, runs, like, _is_symmetric(like))


def _is_symmetric(like: QArray) -> bool:
    """Whether a result by groups is. LiteRT takes int16 only with a zero point of 0."""
    return is_symmetric(like._params) or format_of(like._params.dtype).bits > 8


def _apply_by_groups(f: Callable[..., Tree], args: Tree) -> Tree:
    leaves, tree = jax.tree.flatten(args, is_leaf=is_qarray)
    given = qarrays(leaves)

    def of_reals(*arrays: Array) -> Tree:
        remaining = iter(arrays)
        replaced = [next(remaining) if is_qarray(x) else x for x in leaves]
        return reals(_call(f, jax.tree.unflatten(tree, replaced)))

    arrays = _operands(given)
    try:
        jaxpr, types = jax.make_jaxpr(of_reals, return_shape=True)(*arrays)
    except Exception:  # `f` may need known values, as NumPy does. A real fault is raised again.
        encode = partial(_quantize_evenly, EACH, given[0], _is_symmetric(given[0]))
        return jax.tree.map(encode, of_reals(*arrays))
    found = axis_tracking.track(jaxpr, list(map(runs_of, given)))
    results = [
        quantize_result(real, runs or (ALL,) * jnp.ndim(real), given[0])
        for real, runs in zip(jaxpr_as_fun(jaxpr)(*arrays), found, strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _operands(args: Tree) -> Tree:
    """`reals(args)`. Rounding makes many exact zeros, where `sqrt` and `log` have poles."""

    def real(x: Tree) -> Tree:
        if not is_qarray(x):
            return x
        values = x.dequantize()
        return with_finite_gradient_at_zero(values) if is_traced(values) else values

    return jax.tree.map(real, args, is_leaf=is_qarray)


def _call(f: Callable[..., Tree], args: Tree) -> Tree:
    try:
        return f(*args)
    except OverflowError:  # A wide Python integer is a fault only if `f` hands it to JAX.
        extend.check_fits("apply", "args", [n for n in jax.tree.leaves(args) if isinstance(n, int)])
        raise


def _quantize_evenly(run: int, like: QArray, symmetric: bool, real: Array | QArray) -> QArray:
    return quantize_groups(real, (run,) * np.ndim(real), like, symmetric)


def _quantize_to(out: QParams | None, given: Sequence[QArray], real: ArrayLike | QArray) -> QArray:
    q = quantize(real, out)
    # `f` may move channels anywhere, so a bad scale in one spoils them all.
    bad = [namespace(mask).any(mask) for mask in map(faults, given) if not known_false(mask)]
    params = with_scale(q._params, spoil(q._params.scale, bad))
    return assemble(q.values, params, q._carrier, (given[0] if given else q)._extras.real_dtype)
