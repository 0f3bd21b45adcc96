"""What the lowerings of `dot_general` share. `cpu.py` and `accelerators.py` have the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._compiler import thresholds
from quant._numerics import AnyArray
from quant._products import matrices
from quant._products.float8_matmul import multiply_float8
from quant._products.float_matmul import is_thin_and_long, multiply_and_sum
from quant._products.integer_matmul import as_bytes, multiply
from quant._products.matrices import Axes, Codes
from quant._tensor.formats import IntegerFormat, format_of
from quant._tensor.params import with_scale
from quant._tensor.qarray import QArray, assemble, with_wide_params
from quant._tensor.scales import E4M3
from xops import extend
from xops.extend import accumulator

Operand: TypeAlias = Array | QArray


class FloatProduct(NamedTuple):
    """The float product that a quantized one stands for: its operands' dtype, and its precision."""

    dtype: np.dtype
    precision: lax.PrecisionLike


class Plan(NamedTuple):
    """The parameters of the primitive, whose operands are the leaves of both sides.

    Attributes:
        tree: Puts the leaves together as the two sides.
        axes: Those of each side.
        offsets: Whether each side may have a zero point other than 0.
        dtype: The result's.
        floats: How an accelerator multiplies floats.
        on_mesh: Whether an axis may be split, so that a loop must not slice it.
        gradients: The dtype of the cotangents in the backward products, or `None` for floats.
    """

    tree: PyTreeDef
    axes: tuple[Axes, Axes]
    offsets: tuple[bool, bool]
    dtype: np.dtype
    floats: FloatProduct
    on_mesh: bool
    gradients: np.dtype | None = None


Multiply: TypeAlias = Callable[[Operand, QArray, Plan], Array]
"""A product whose second side is quantized, in the result's dtype or a wider one."""


def float_product(a: Array, b: Array, plan: Plan) -> Array:
    """The product of two float arrays, in the result's dtype or a wider one."""
    wide = accumulator(plan.floats.dtype)
    (a_axes, b_axes), rank = plan.axes, len(plan.axes[0].batch)
    rows, columns = free_shape(a, a_axes), free_shape(b, b_axes)
    runs = [a.shape[axis] for axis in a_axes.summed]
    if is_thin_and_long(prod(rows), prod(runs), prod(columns)):
        left = matrices.arrange(a.astype(wide), a_axes, runs).squeeze(rank)
        right = matrices.arrange(b.astype(wide), b_axes, runs).squeeze(rank)
        return multiply_and_sum(left, right, axis=right.ndim - 1, batch_rank=rank)
    if plan.floats.dtype == wide:
        return native_product(a, b, plan)

    def on_cpu(a: Array, b: Array) -> Array:
        return dot(a.astype(wide), b.astype(wide), plan.axes, lax.Precision.DEFAULT, wide)

    def elsewhere(a: Array, b: Array) -> Array:
        return native_product(a, b, plan).astype(wide)

    return lax.platform_dependent(a, b, cpu=on_cpu, default=elsewhere)


def native_product(a: Array, b: Array, plan: Plan) -> Array:
    """The product of two float arrays, as `lax.dot_general` takes it on an accelerator."""
    dtype, precision = plan.floats
    result = dtype if dtype == plan.dtype else accumulator(dtype)
    return dot(a.astype(dtype), b.astype(dtype), plan.axes, precision, result)


def dot(
    a: Array, b: Array, axes: tuple[Axes, Axes], precision: lax.PrecisionLike, dtype: np.dtype
) -> Array:
    """`lax.dot_general` over these axes."""
    numbers = (axes[0].summed, axes[1].summed), (axes[0].batch, axes[1].batch)
    return lax.dot_general(a, b, numbers, precision, dtype)


def free_shape(x: Operand, axes: Axes) -> list[int]:
    """The sizes of the axes that go to the result, but for the batch."""
    return [x.shape[axis] for axis in axes.free(x.ndim)]


def zeros_for(a: Operand, b: Operand, plan: Plan) -> Array:
    """Zeros of the type of the product of these sides."""
    a_axes, b_axes = plan.axes
    batch = [a.shape[axis] for axis in a_axes.batch]
    return jnp.zeros([*batch, *free_shape(a, a_axes), *free_shape(b, b_axes)], plan.dtype)


def body(multiply: Multiply, *leaves: Array, plan: Plan) -> Array:
    """The product of any two sides."""
    a, b = plan.tree.unflatten(leaves)
    if a.size == 0 or b.size == 0:
        return zeros_for(a, b, plan)
    a, b = (_widened(x) if isinstance(x, QArray) else x for x in (a, b))
    if not isinstance(a, QArray) and not isinstance(b, QArray):
        return float_product(a, b, plan).astype(plan.dtype)

    # The kernels want the codes, or else the side with many free elements, on the right.
    rows, columns = (free_shape(x, own) for x, own in zip((a, b), plan.axes, strict=True))
    sized = isinstance(prod(rows) * prod(columns), int)
    thin = sized and prod(columns) <= thresholds.FEW_ROWS < prod(rows)
    if isinstance(b, QArray) and not (isinstance(a, QArray) and thin):
        return multiply(a, b, plan).astype(plan.dtype)
    assert isinstance(a, QArray)
    return _swapped(multiply, a, b, plan).astype(plan.dtype)


def _widened(q: QArray) -> QArray:
    """`with_wide_params`. Scales in e4m3 are so many that they are read as fast as such codes."""
    if (scale := q._params.scale).dtype == E4M3:
        codes = format_of(E4M3)
        scale = codes.steps_of_bits(codes.as_bits(jnp.asarray(scale)), np.zeros(()), None)
        q = assemble(q.values, with_scale(q._params, scale), None)
    return with_wide_params(q)


def with_one_side_real(multiply: Multiply, a: QArray, b: QArray, plan: Plan) -> Array:
    """The product of codes that no kernel takes together. The smaller side is dequantized."""
    if is_smaller(b, a):
        return _swapped(multiply, a, b.dequantize(), plan)
    return multiply(a.dequantize(), b, plan)


def is_smaller(a: Operand, b: Operand) -> bool:
    """Whether `a` is the smaller. What has a symbolic size is an activation, and counts as that."""
    if isinstance(a.size, int) and isinstance(b.size, int):
        return a.size < b.size
    return not isinstance(a.size, int)


def _swapped(multiply: Multiply, a: QArray, b: Operand, plan: Plan) -> Array:
    """The product of `a` and `b`, by a kernel that takes `a` on the right."""
    swapped = plan._replace(axes=plan.axes[::-1], offsets=plan.offsets[::-1])
    result, rank = multiply(b, a, swapped), len(plan.axes[0].batch)
    free = len(plan.axes[1].free(b.ndim))
    return jnp.moveaxis(result, range(rank, rank + free), range(-free, 0))


def as_matrices(
    multiply_codes: Callable[..., Array],
    multiply_floats: Callable[..., Array],
    a: Operand,
    b: QArray,
    plan: Plan,
) -> Array:
    """The product by one of two kernels, which take stacks of matrices."""
    a_axes, b_axes = plan.axes
    rank, runs = len(a_axes.batch), matrices.shared_runs(a, b, a_axes.summed, b_axes.summed)
    if isinstance(a, QArray):
        runs = matrices.within_int32([a.shape[axis] for axis in a_axes.summed], runs)
    right = matrices.merge_free(matrices.arrange_codes(b, b_axes, runs), rank)
    if not plan.offsets[1]:
        right = replace(right, zero_point=jnp.zeros([1] * right.values.ndim, jnp.int32))
    hints = {"terms_last": b.ndim - 1 in b_axes.summed, "on_mesh": plan.on_mesh}
    if isinstance(a, QArray):
        result = multiply_codes(_left_codes(a, a_axes, runs), right, plan.offsets, **hints)
    else:
        result = multiply_floats(matrices.arrange(a, a_axes, runs), right, **hints)
    return result.reshape(*result.shape[:rank], *free_shape(a, a_axes), *free_shape(b, b_axes))


def _left_codes(q: QArray, axes: Axes, runs: Sequence[int]) -> matrices.Codes:
    """`q` arranged with at least one axis of rows, and with real zeros filling its last groups."""
    codes = matrices.arrange_codes(q, axes, runs)
    if codes.values.size != q.size:
        held = matrices.arrange(jnp.ones(q.shape, bool), axes, runs)
        filled = jnp.where(held, codes.values, codes.zero_point.astype(codes.values.dtype))
        codes = codes.holding(filled)
    return codes if axes.free(q.ndim) else codes.map(lambda x: x[..., None, :])


def multiply_codes(a: Codes, b: Codes, offsets: Sequence[bool], **_: bool) -> Array:
    """The float32 product, of shape `(*batch, *rows, columns)`.

    Args:
        a: Of shape `(*batch, groups, *rows, terms)`, with at least one axis of rows.
        b: Of shape `(*batch, groups, columns, terms)`.
        offsets: Whether each side may have a zero point other than 0.
    """
    axis = b.values.ndim - 3
    if a.values.shape[axis] != 1:
        return scaled_totals(a, b, offsets).sum(axis)
    # With an axis for the one group, XLA would copy a transposed operand.
    a, b = (codes.map(lambda x: x.squeeze(axis)) for codes in (a, b))
    return scaled_totals(a, b, offsets)


@extend.classic_scan()
def group_by_group(a: Codes, b: Codes, offsets: Sequence[bool], **_: bool) -> Array:
    """`multiply_codes`, in a loop over the groups if their sums would take much memory."""
    axis = b.values.ndim - 3
    groups, size = a.values.shape[axis], prod(a.values.shape[:-1]) * b.values.shape[-2]
    if groups == 1 or not isinstance(size, int) or 4 * size <= thresholds.GROUP_BYTES:
        return multiply_codes(a, b, offsets)

    def add_group(i: Array, total: Array) -> Array:
        def group(x: Array) -> Array:
            return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, i, 1, axis)

        part = scaled_totals(a.map(group), b.map(group), offsets)
        return total + part.squeeze(axis)

    shape = (*a.values.shape[:axis], *a.values.shape[axis + 1 : -1], b.values.shape[-2])
    return lax.fori_loop(np.int32(0), np.int32(groups), add_group, jnp.zeros(shape, jnp.float32))


def scaled(total: Array, a: AnyArray, b: AnyArray) -> Array:
    """`total` times two scales, in the order in which no step under- or overflows too soon."""
    return total * jnp.minimum(a, b) * jnp.maximum(a, b)


def scaled_totals(a: Codes, b: Codes, offsets: Sequence[bool]) -> Array:
    """The product within each group, for operands as in `multiply_codes`.

    Both sides are integers, or both are fp8.
    """
    spare = tuple(range(b.values.ndim - 2, a.values.ndim - 2))
    if not isinstance(b.format, IntegerFormat):
        total = multiply_float8(a.values, b.values)
        return scaled(total, a.scale, jnp.expand_dims(b.scale.swapaxes(-1, -2), spare))
    b = b.map(lambda x: jnp.expand_dims(x.swapaxes(-1, -2), spare))
    totals = [
        (a_shift + b_shift, multiply(*a_byte, *b_byte))
        for (a_shift, *a_byte), (b_shift, *b_byte) in product(
            _bytes(a, offsets[0]), _bytes(b, offsets[1])
        )
    ]
    total = totals[0][1].astype(jnp.float32) if len(totals) == 1 else _join(totals)
    return scaled(total, a.scale, b.scale)


def _bytes(codes: Codes, offset: bool) -> list[tuple[int, AnyArray, AnyArray]]:
    """The codes as one or two bytes, each with its shift and its own zero point."""
    values = codes.values
    zero_point = codes.zero_point if offset else np.zeros([1] * values.ndim, np.int32)
    if format_of(values.dtype).bits > 8:
        high, low = as_bytes(values, zero_point)
        return [(8, *high), (0, *low)]
    return [(0, values.astype(format_of(values.dtype).unpacked_dtype), zero_point)]


def _join(totals: Sequence[tuple[int, Array]]) -> Array:
    """The sum of shifted int32 totals, rounded once. They may cancel, so it takes two words."""
    low = sum((total & (1 << 24 - shift) - 1) << shift for shift, total in totals)
    high = sum(total >> 24 - shift for shift, total in totals) + (low >> 24)
    return jnp.float32(high) * 2.0**24 + jnp.float32(low & (1 << 24) - 1)
