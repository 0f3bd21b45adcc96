"""The arguments of functions of quantized arrays, alone and in pytrees.

`public` is to those functions what `xops.extend.public` is to functions of plain arrays.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._tensor.formats import is_integer
from quant._tensor.params import QParams, widened
from quant._tensor.qarray import QArray, with_wide_params, without_blocks
from quant._tensor.validity import check_zero_point
from xops import extend
from xops.extend import ArrayLike, static_value

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

Tree: TypeAlias = Any
"""A pytree, in which a `QArray` counts as one leaf."""

Argument: TypeAlias = Any
"""A `QArray`, a list of them, a `QParams`, `None`, or anything like an array."""


def public(
    *operands: str,
    reals: Sequence[str] = (),
    sees_constants: bool = False,
    takes_blocks: bool = False,
    takes_any_format: bool = False,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Jit a function whose arguments named in `operands` are traced, and the others static.

    Inside the jit every float looks as if it might be differentiated, so this wrapper decides
    from outside: if no operand can carry a gradient, the result has the stored form.
    `reals` names further operands, whose integers stand for floats.

    A nested `jit` hides which operands are constants. With `sees_constants` there is none, so
    multipliers and sums can be worked out on the host, zero terms never enter the graph, and
    known parameters are still known in the result, for the next op.

    Unless the function `takes_blocks`, it gets a `QArray`'s parameters for each element instead.
    Unless it `takes_any_format`, it is a runtime's op, whose `operands` must have integer codes.
    Without either, their parameters are `widened` too.
    """
    integers = () if takes_any_format else operands
    operands = (*operands, *reals)

    def decorate(f: Callable[..., Result]) -> Callable[..., Result]:
        op, names = f.__name__.lstrip("_"), list(inspect.signature(f).parameters)

        @functools.wraps(f)
        def differentiable(**given: Any) -> Any:
            for name in given.keys() & integers:
                check_integer_codes(op, name, given[name])
                given[name] = given[name] if takes_blocks else _widened(given[name])
            if not takes_blocks:
                given |= {name: _spread(op, given[name]) for name in operands if name in given}
            return f(**given)

        @functools.wraps(f)
        def stored(**given: Any) -> Any:
            results = differentiable(**given)
            return jax.tree.map(_detach, results, is_leaf=is_qarray)

        static = [name for name in names if name not in operands]
        plain: list[Callable[..., Any]] = [stored, differentiable]
        jitted = [jax.jit(g, static_argnames=static) for g in plain]

        @functools.wraps(f)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False), **kwargs)
            if len(given) < len(args) + len(kwargs) or not all(name in names for name in kwargs):
                return f(*args, **kwargs)  # Python words this TypeError best.
            for name, value in given.items():
                convert = real_operand if name in reals else _operand
                given[name] = (convert if name in operands else static_value)(op, name, value)
            arrays = [given.get(name) for name in operands]
            inlined = sees_constants and is_traced(arrays) and _in_jit()
            return (plain if inlined else jitted)[carries_gradient(arrays)](**given)

        return call

    return decorate


def check_integer_codes(op: str, name: str, x: Argument) -> None:
    """Raise a `TypeError` if an argument of a runtime's op has codes that no runtime has."""
    for item in x if isinstance(x, list | tuple) else [x]:
        params = item._params if isinstance(item, QArray) else item
        if isinstance(params, QParams) and not is_integer(params.dtype):
            raise TypeError(
                f"{op}: a runtime's op takes integer codes, got {params.dtype} in `{name}`. Use "
                "`quant.einsum` for a product, or run the float op with `quant.apply`."
            )


def carries_gradient(x: Argument) -> bool:
    """Whether a transformation might be differentiating this operand."""
    if isinstance(x, list | tuple):
        return any(map(carries_gradient, x))
    if isinstance(x, QParams):
        return carries_gradient([x.scale, x.global_scale])
    x = x._carrier if isinstance(x, QArray) else x
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)


def is_traced(tree: Tree) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_qarray(x: object) -> bool:
    """Whether `x` is a `QArray`, for the `is_leaf` of `jax.tree`."""
    return isinstance(x, QArray)


def real_array(op: str, x: ArrayLike | QArray, name: str = "x") -> Array:
    """`x` as an array of real numbers. A `QArray` is dequantized."""
    if x is None or isinstance(x, QParams):
        raise TypeError(f"{op}: `{name}` must be an array, got {type(x).__name__}.")
    x = jnp.asarray(x)
    extend.check_real(op, name, x)
    return x


def reals(tree: Tree) -> Tree:
    """`tree` with every `QArray` dequantized."""
    return jax.tree.map(lambda x: x.dequantize() if is_qarray(x) else x, tree, is_leaf=is_qarray)


def qarrays(tree: Tree) -> list[QArray]:
    """Every `QArray` in `tree`."""
    return [x for x in jax.tree.leaves(tree, is_leaf=is_qarray) if is_qarray(x)]


def real_operand(op: str, name: str, x: Argument) -> Argument:
    """An operand, with wide host integers made float32 before JAX can wrap them to 32 bits."""
    return _operand(op, name, _wide_integers_as_floats(x))


def _in_jit() -> bool:
    """Whether even an operation without arguments is being recorded."""
    return is_traced(lax.iota(jnp.int32, 1))


def _wide_integers_as_floats(x: Argument) -> Argument:
    if not isinstance(x, int | list | tuple | np.ndarray | np.integer):
        return x
    try:
        host = np.asarray(x)
    except TypeError:  # A list that holds tracers.
        return jax.tree.map(_wide_integers_as_floats, x, is_leaf=is_qarray)
    except ValueError:  # A ragged list, which `_operand` reports.
        return x
    past_64_bits = host.dtype == object and all(isinstance(n, int | float) for n in host.flat)
    if past_64_bits or host.dtype in (np.int64, np.uint64):
        with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
            return host.astype(np.float32)
    return x


def _widened(x: Argument) -> Argument:
    if isinstance(x, list):
        return list(map(_widened, x))
    if isinstance(x, QArray):
        return with_wide_params(x)
    return widened(x) if isinstance(x, QParams) else x


def _spread(op: str, x: Argument) -> Argument:
    if isinstance(x, list):
        return [_spread(op, item) for item in x]
    return without_blocks(op, x) if isinstance(x, QArray) else x


def _detach(x: object) -> object:
    return x.detach() if isinstance(x, QArray) else x


def _operand(op: str, name: str, x: Argument) -> Argument:
    """`x` in a form that `jit` takes."""
    if isinstance(x, QParams):
        if x._zero_point is not None:
            check_zero_point(op, x._zero_point, x.dtype)
        return x
    x = extend.unwrap(x, keep=QArray)
    if x is None or isinstance(x, QArray | Array | float):
        return x
    if isinstance(x, list | tuple) and any(map(is_qarray, x)):
        return [_operand(op, name, item) for item in x]
    extend.check_fits(op, name, x)
    if isinstance(x, int) or (type(x) is np.ndarray and x.dtype.kind in "biuf"):
        return x
    try:
        with jax.ensure_compile_time_eval():  # A list of numbers stays a constant.
            return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{op}: `{name}` must be numeric or quantized, got {type(x).__name__} ({error})"
        ) from None
