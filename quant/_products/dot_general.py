"""`dot_general`, and the primitive behind it."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Literal, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from quant._compiler import thresholds
from quant._numerics import on_host
from quant._products import accelerators, lowering, matrices
from quant._products.bands import in_bands, is_worth_bands
from quant._products.cotangents import in_eight_bits
from quant._products.cpu import multiply_on_cpu
from quant._products.float_matmul import is_thin_and_long
from quant._products.integer_matmul import is_zero
from quant._products.lowering import FloatProduct, Multiply, Operand, Plan, free_shape
from quant._products.matrices import Axes
from quant._tensor import blocks, placement
from quant._tensor.arguments import public, real_array, reals
from quant._tensor.formats import format_of
from quant._tensor.layout import fit_blocks, spread_along
from quant._tensor.params import map_leaves
from quant._tensor.placement import Placement
from quant._tensor.qarray import QArray, assemble, check_quantized
from xops import extend
from xops.extend import ArrayLike

DimensionNumbers: TypeAlias = Sequence[Sequence[Sequence[int]]]

_Stage: TypeAlias = Literal["forward", "backward"] | None
"""The pass of a differentiated program that a product belongs to, or `None` in any other."""


def dot_general(
    a: ArrayLike | QArray,
    b: ArrayLike | QArray,
    dimension_numbers: DimensionNumbers,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Placement | None = None,
) -> Array:
    """`jax.lax.dot_general` of real values, where either side or both may be quantized.

    Two `QArray`s multiply as integers, exactly, and are scaled afterwards. If a side has
    parameters for each summed element, the smaller side is taken as floats instead. The derivative
    is that of the float product, and a backward pass keeps only the codes and their parameters.

    On an accelerator, floats multiply as they would in `lax.dot_general`: in the float operand's
    dtype, at `precision`. So do many rows by blocks, where an integer sum for each block would take
    far longer. A CPU multiplies in at least float32.

    Args:
        a: A real array or a `QArray`.
        b: Another.
        dimension_numbers: `((a_summed, b_summed), (a_batch, b_batch))`.
        precision: As in `lax.dot_general`. By default `jax.default_matmul_precision`.
        preferred_element_type: The result's float dtype. By default that of the float operand, or
            else float32. The sum is taken in at least float32.
        out_sharding: A `PartitionSpec` or `NamedSharding` for the result. On an Explicit mesh its
            axes are by default split like those of the operands.

    Returns:
        A float array with the batch axes, then the other axes of `a`, then those of `b`.

    Examples:
        >>> w = quant.QArray([[1, 2], [3, 4]], quant.QParams([0.5, 2.0], 0))
        >>> quant.dot_general([1.0, 0.25], w, (((0,), (0,)), ((), ())))
        Array([0.875, 6.   ], dtype=float32)
    """
    return _dot_general(a, b, dimension_numbers, precision, preferred_element_type, out_sharding)


def dot_in_place_of(
    floats: FloatProduct,
    a: Operand,
    b: Operand,
    numbers: DimensionNumbers,
    dtype: np.dtype,
    gradients: np.dtype | None = None,
) -> Array:
    """`dot_general` for a known float product, whose dtype two `QArray`s would not show.

    `gradients` is the dtype of the cotangents in its backward products, or `None` for floats.
    """
    return _dot_general(a, b, numbers, floats.precision, dtype, None, floats.dtype, gradients)


@public(reals=["a", "b"], sees_constants=True, takes_blocks=True)
def _dot_general(
    a: ArrayLike | QArray,
    b: ArrayLike | QArray,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike,
    preferred: DTypeLike | None,
    out_sharding: Placement | None,
    operand_dtype: np.dtype | None = None,
    gradients: np.dtype | None = None,
) -> Array:
    op = "dot_general"
    sides = operand(op, "a", a), operand(op, "b", b)
    dtype = result_dtype(op, sides, preferred)
    floats = float_product_of(op, sides, precision, operand_dtype)
    axes = _checked_axes(sides, dimension_numbers)
    return placed(op, contract(sides, axes, dtype, floats, gradients), out_sharding)


def operand(op: str, name: str, x: ArrayLike | QArray) -> Operand:
    """An argument as a checked `QArray`, or as a float array."""
    if isinstance(x, QArray):
        check_quantized(op, name, x)
        return assemble(x.values, fit_blocks(op, x._params, x.shape), x._carrier)
    x = real_array(op, x, name)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def result_dtype(op: str, sides: Sequence[Operand], preferred: DTypeLike | None) -> np.dtype:
    """The dtype of a product."""
    if preferred is None:
        arrays = [x for x in sides if not isinstance(x, QArray)]
        return jnp.result_type(*arrays) if arrays else np.dtype(np.float32)
    if not jnp.issubdtype(preferred, jnp.floating):
        raise TypeError(
            f"{op}: `preferred_element_type` must be a float, got {np.dtype(preferred)}. For a "
            "quantized result, use `quant.matmul`."
        )
    return jax.dtypes.canonicalize_dtype(preferred)


def float_product_of(
    op: str, sides: Sequence[Operand], precision: lax.PrecisionLike, dtype: np.dtype | None = None
) -> FloatProduct:
    """The float product of these sides, with the default precision as it is now.

    A lowering runs later, when `jax.default_matmul_precision` may have been left.
    """
    dtype = result_dtype(op, sides, None) if dtype is None else dtype
    if dtype.itemsize < 2:  # It cannot hold a code, and bfloat16 holds both.
        return FloatProduct(np.dtype(jnp.bfloat16), lax.Precision.DEFAULT)
    vector = jax.ShapeDtypeStruct((2,), dtype)
    try:
        (product,) = jax.make_jaxpr(partial(lax.dot, precision=precision))(vector, vector).eqns
    except ValueError:
        raise ValueError(
            f"{op}: `precision` must be one that `lax.dot_general` takes, such as 'default' or "
            f"'highest', got {precision!r}."
        ) from None
    return FloatProduct(dtype, product.params["precision"] or lax.Precision.DEFAULT)


def placed(op: str, result: Array, out_sharding: Placement | None) -> Array:
    """`result`, split as the caller asked."""
    if out_sharding is None:
        return result
    return placement.put(result, placement.resolve(op, out_sharding, result))


def contract(
    sides: Sequence[Operand],
    axes: tuple[Axes, Axes],
    dtype: np.dtype,
    floats: FloatProduct,
    gradients: np.dtype | None = None,
) -> Array:
    """Bind the primitive on checked operands."""
    a, b = sides
    leaves, tree = jax.tree.flatten((a, b))
    offsets, on_mesh = (_offset(a), _offset(b)), extend.may_be_split(*leaves)
    return _product(*leaves, plan=Plan(tree, axes, offsets, dtype, floats, on_mesh, gradients))


def real_tangent(x: Operand, tangents: Sequence[Array | None]) -> Array | None:
    """The tangent of an operand's real values, from those of its leaves. `None` stands for zero."""
    if not isinstance(x, QArray):
        return tangents[0]
    if x._carrier is None or tangents[-1] is None:
        return None
    return jax.jvp(lambda c: x._with_carrier(c).dequantize(), [x._carrier], [tangents[-1]])[1]


def _lower(multiply: Multiply, *leaves: Array, plan: Plan, stage: _Stage = None) -> Array:
    """The product. Under a derivative, the codes of a large side are read only in its turn."""

    def product(*leaves: Array) -> Array:
        if stage != "backward" or plan.gradients is None:
            return _by_kernels(multiply, *leaves, plan=plan)
        cotangent, other = plan.tree.unflatten(leaves)
        return contract(in_eight_bits(cotangent, other, plan), plan.axes, plan.dtype, plan.floats)

    sizes = [x.size for x in plan.tree.unflatten(leaves) if isinstance(x, QArray)]
    if stage and any(isinstance(size, int) and size > thresholds.SMALL_MATRIX for size in sizes):
        return extend.in_turn(product, *leaves)
    return product(*leaves)


def _by_kernels(multiply: Multiply, *leaves: Array, plan: Plan) -> Array:
    """The product, with its sides in a form that the kernels take.

    That form may be far larger than the codes. It is made here, where no backward pass keeps it.
    """
    given = plan.tree.unflatten(leaves)
    for side in range(2):
        if _suits_bands(given, side, plan):
            return _by_bands(given, side, plan)
    a, b = map(_blocks_only_where_summed, given, plan.axes)
    both_quantized = isinstance(a, QArray) and isinstance(b, QArray)
    if both_quantized and not _multiplies_as_integers(a, b, plan.axes):
        a, b = (reals(a), b) if lowering.is_smaller(a, b) else (a, reals(b))
    sides, tree = jax.tree.flatten((a, b))
    return lowering.body(multiply, *sides, plan=plan._replace(tree=tree))


def _suits_bands(sides: tuple[Operand, Operand], side: int, plan: Plan) -> bool:
    """Whether a side is large, meets floats, and has all its blocks along free axes.

    So has a weight in a backward product. The kernels would need a scale for each of its codes.
    """
    q, axes = sides[side], plan.axes[side]
    if not isinstance(q, QArray) or q._params.block is None or plan.on_mesh:
        return False
    is_exact = isinstance(sides[1 - side], QArray) and _multiplies_as_integers(*sides, plan.axes)
    are_free = blocks.lengths_of(q._params.block, q.ndim).keys() <= set(axes.free(q.ndim))
    return are_free and not is_exact and is_worth_bands(q, lowering.zeros_for(*sides, plan).size)


def _by_bands(sides: tuple[QArray, QArray], side: int, plan: Plan) -> Array:
    """The float product, for which one side is dequantized some whole blocks at a time."""
    q, other, axes = sides[side], reals(sides[1 - side]), plan.axes[side]

    def product(band: QArray, _: Array) -> Array:
        a, b = (other, band.dequantize()) if side else (band.dequantize(), other)
        return lowering.float_product(a, b, plan).astype(plan.dtype)

    axis = min(blocks.lengths_of(q._params.block, q.ndim))
    before = other.ndim - len(axes.summed) if side else len(axes.batch)
    return in_bands(product, q, axis, before + axes.free(q.ndim).index(axis))


def _blocks_only_where_summed(x: Operand, axes: Axes) -> Operand:
    if not isinstance(x, QArray) or x._params.block is None:
        return x
    others = blocks.lengths_of(x._params.block, x.ndim).keys() - axes.summed
    if not others:
        return x
    params = spread_along(fit_blocks("dot_general", x._params, x.shape), x.shape, others)
    return assemble(x.values, map_leaves(partial(placement.beside, x.values), params), x._carrier)


def _multiplies_as_integers(a: Operand, b: Operand, axes: tuple[Axes, Axes]) -> bool:
    """Whether some terms in a row share both scales, unless there is at most one term."""
    terms = prod(a.shape[axis] for axis in axes[0].summed)
    return prod(matrices.shared_runs(a, b, axes[0].summed, axes[1].summed)) != 1 or terms in (0, 1)


def _offset(x: Operand) -> bool:
    if not isinstance(x, QArray):
        return False
    params = x._params
    if params._zero_point is None:
        return format_of(params.dtype).middle != 0
    symmetric = params._calibrated and params.narrow and format_of(params.dtype).middle == 0
    return not (symmetric or is_zero(on_host(params.zero_point)))


def _checked_axes(sides: Sequence[Operand], numbers: DimensionNumbers) -> tuple[Axes, Axes]:
    shapes = [x.shape for x in sides]
    try:
        (a_summed, b_summed), (a_batch, b_batch) = numbers
        axes = Axes(tuple(a_summed), tuple(a_batch)), Axes(tuple(b_summed), tuple(b_batch))
    except (TypeError, ValueError):
        raise TypeError(
            "dot_general: `dimension_numbers` must be ((a_summed, b_summed), (a_batch, b_batch)), "
            f"each a sequence of axes, got {numbers!r}."
        ) from None
    for (summed, batch), shape in zip(axes, shapes, strict=True):
        named = [*summed, *batch]
        if len(set(named)) < len(named) or not all(axis in range(len(shape)) for axis in named):
            raise ValueError(
                f"dot_general: `dimension_numbers` must name distinct axes of each operand, got "
                f"{numbers} for shapes {shapes[0]} and {shapes[1]}."
            )
    sizes = [
        [[shape[i] for i in part] for part in own] for own, shape in zip(axes, shapes, strict=True)
    ]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"dot_general: paired axes must have one size, got {numbers} for shapes {shapes[0]} "
            f"and {shapes[1]}."
        )
    return axes


_product = extend.Op("surrogate_product", partial(_lower, accelerators.multiply))
_product.def_lowering("cpu")(partial(_lower, multiply_on_cpu))


@_product.def_shape
def _product_shape(*leaves: Array, plan: Plan, stage: _Stage = None) -> Array:
    a, b = plan.tree.unflatten(leaves)
    return lowering.zeros_for(a, b, plan)


@_product.def_jvp
def _product_jvp(
    leaves: Sequence[Array], tangents: Sequence[Array | None], *, plan: Plan, stage: _Stage = None
) -> tuple[Array, Array | None]:
    """Each tangent multiplies the other side as it is, so that is all a backward pass keeps."""
    (a, b), cut = plan.tree.unflatten(leaves), plan.tree.children()[0].num_leaves
    da, db = real_tangent(a, tangents[:cut]), real_tangent(b, tangents[cut:])
    terms = [] if da is None else [_tangent_product(da, b, plan)]
    if db is not None:
        term = _tangent_product(
            db, a, plan._replace(axes=plan.axes[::-1], offsets=plan.offsets[::-1])
        )
        rank, columns = len(plan.axes[1].batch), len(plan.axes[1].free(b.ndim))
        terms.append(jnp.moveaxis(term, range(rank, rank + columns), range(-columns, 0)))
    result = _product(*leaves, plan=plan, stage=stage or "forward")
    return result, sum(terms[1:], terms[0]) if terms else None


def _tangent_product(tangent: Array, other: Operand, plan: Plan) -> Array:
    """A product that is linear in its left side."""
    leaves, tree = jax.tree.flatten((tangent, other))
    plan = plan._replace(tree=tree, offsets=(False, plan.offsets[1]))
    if plan.gradients is not None:
        return _reverse_only(*leaves, plan=plan)
    rows, columns = prod(free_shape(tangent, plan.axes[0])), prod(free_shape(other, plan.axes[1]))
    terms = prod(tangent.shape[axis] for axis in plan.axes[0].summed)
    if isinstance(other, QArray) and not is_thin_and_long(rows, terms, columns):
        return _product(*leaves, plan=plan)
    return lowering.float_product(tangent, reals(other), plan)


@_product.def_transpose(0)
def _product_transpose(
    cotangent: Array, x: Array, *leaves: Array, plan: Plan, stage: _Stage = None
) -> Array:
    (x_axes, axes), other = plan.axes, plan.tree.children()[1].unflatten(leaves)
    free = tuple(axes.free(other.ndim))
    summed, batch = range(cotangent.ndim - len(free), cotangent.ndim), range(len(axes.batch))
    back = plan._replace(
        axes=(Axes(tuple(summed), tuple(batch)), Axes(free, axes.batch)), dtype=x.dtype
    )
    paired = [x_axes.summed[i] for i in np.argsort(axes.summed)]
    order = np.argsort([*x_axes.batch, *x_axes.free(x.ndim), *paired])
    return _product(cotangent, *leaves, plan=back, stage="backward").transpose(order)


@_product.def_batch
def _product_batch(
    leaves: Sequence[Array], mapped: Sequence[bool], *, plan: Plan, stage: _Stage = None
) -> Array:
    """The mapped axis becomes a free or a batch axis, so that the kernels can count it."""
    if stage == "backward" and plan.gradients is not None:
        return NotImplemented  # The examples must share no scale.
    size = leaves[mapped.index(True)].shape[0]
    cut = plan.tree.children()[0].num_leaves
    both = any(mapped[:cut]) and any(mapped[cut:])

    def lift(part: slice, axes: Axes) -> tuple[list[Array], Axes]:
        if not any(mapped[part]):
            return list(leaves[part]), axes
        pairs = zip(leaves[part], mapped[part], strict=True)
        lifted = [x if is_mapped else lax.broadcast(x, (size,)) for x, is_mapped in pairs]
        summed, batch = (tuple(axis + 1 for axis in named) for named in axes)
        return lifted, Axes(summed, (0, *batch) if both else batch)

    (a, a_axes), (b, b_axes) = lift(slice(cut), plan.axes[0]), lift(slice(cut, None), plan.axes[1])
    result = _product(*a, *b, plan=plan._replace(axes=(a_axes, b_axes)), stage=stage)
    if both:
        return result
    after_a = a[0].ndim - len(a_axes.summed)
    return jnp.moveaxis(result, len(a_axes.batch) if any(mapped[:cut]) else after_a, 0)


@_product.def_sharding
def _product_sharding(*types: ShapedArray, plan: Plan, stage: _Stage = None) -> PartitionSpec:
    """Split like the axes that are not summed, with the batch and then `a` first in a clash."""
    a, b = types[0].sharding.spec, types[plan.tree.children()[0].num_leaves].sharding.spec
    a_axes, b_axes = plan.axes
    batch = [a[i] or b[j] for i, j in zip(a_axes.batch, b_axes.batch, strict=True)]
    free = [a[axis] for axis in a_axes.free(len(a))] + [b[axis] for axis in b_axes.free(len(b))]
    return placement.without_clashes([*batch, *free])


def _refuse_forward_mode(*_: object, plan: Plan) -> NoReturn:
    raise TypeError(
        f"autoquant: a scheme with `gradients={plan.gradients}` is for reverse mode only, such as "
        "`jax.grad` and `jax.vjp`, got forward mode. For `jax.jvp`, `jax.jacfwd` or `jax.hessian`, "
        "pass `gradients=None`."
    )


_reverse_only = extend.Op("surrogate_product_tangent", _refuse_forward_mode)
_reverse_only.def_shape(_product_shape)
_reverse_only.def_jvp(_refuse_forward_mode)
_reverse_only.def_transpose(0)(_product_transpose)
