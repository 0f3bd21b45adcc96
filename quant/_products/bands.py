"""Float products with a weight that is dequantized a band at a time."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from math import ceil, lcm

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._compiler import thresholds, tricks
from quant._numerics import AnyArray
from quant._tensor import blocks
from quant._tensor.params import map_leaves
from quant._tensor.qarray import QArray, assemble
from xops import extend


def is_worth_bands(weight: QArray, result_size: int) -> bool:
    """Whether the real values of a weight would be large, and larger than its product's result.

    A symbolic size is taken for a small one.
    """
    if not isinstance(weight.size, int) or weight.size <= thresholds.SMALL_WEIGHT:
        return False
    return not isinstance(result_size, int) or result_size < weight.size


@extend.classic_scan()
def in_bands(
    product: Callable[[QArray, Array], Array],
    weight: QArray,
    axis: int,
    result_axis: int,
    multiple: int = 1,
    width: int | None = None,
) -> Array:
    """Join the results of `product(band, first)`, for the bands of a weight along one axis.

    Args:
        product: Takes a band, and the index at which that starts.
        weight: What is cut into bands.
        axis: The axis that is cut.
        result_axis: Where that axis lies in the result.
        multiple: What each band's length is a multiple of. No block is cut either.
        width: About how long a band is. By default there are `WEIGHT_BANDS`.
    """
    size = weight.shape[axis]
    multiple = min(lcm(multiple, _block_length(weight, axis)), size)
    whole = size - size % multiple  # The last band of this overlaps the one before.
    width = min(multiple * ceil((width or whole / thresholds.WEIGHT_BANDS) / multiple), whole)

    @partial(jax.jit, static_argnums=1)  # So that it is traced once.
    def part(first: Array, width: int) -> Array:
        return product(band(weight, axis, first, width), first)

    like = part.eval_shape(jnp.int32(0), width)
    growth, shape = Fraction(like.shape[result_axis], width), list(like.shape)
    shape[result_axis] = int(size * growth)

    def fill(result: Array, first: Array, width: int) -> Array:
        place = first // growth.denominator * growth.numerator
        return lax.dynamic_update_slice_in_dim(result, part(first, width), place, result_axis)

    def step(i: Array, result: Array) -> Array:
        return fill(result, jnp.minimum(i * width, whole - width), width)

    result = _loop(ceil(whole / width), step, jnp.zeros(shape, like.dtype))
    return result if whole == size else fill(result, jnp.int32(whole), size - whole)


def divides(weight: QArray, axis: int, count: int) -> bool:
    """Whether an axis falls into so many equal bands, of which none cuts a block."""
    return weight.shape[axis] % (count * _block_length(weight, axis)) == 0


@extend.classic_scan()
def sum_of_bands(
    product: Callable[[Array, QArray], Array],
    x: Array,
    x_axis: int,
    weight: QArray,
    axis: int,
    count: int,
) -> Array:
    """`product(x, weight)` as a sum over bands of the summed axes, which `count` `divides`."""
    width = weight.shape[axis] // count

    @jax.jit  # So that it is traced once.
    def part(first: Array) -> Array:
        own = lax.dynamic_slice_in_dim(x, first, width, x_axis)
        return product(own, band(weight, axis, first, width))

    start = jnp.zeros_like(part.eval_shape(jnp.int32(0)))
    return _loop(count, lambda i, total: total + part(i * width), start)


def _loop(count: int, step: Callable[[Array, Array], Array], start: Array) -> Array:
    with tricks.nothing_hoisted():
        return lax.fori_loop(np.int32(0), np.int32(count), step, start)


def band(q: QArray, axis: int, first: Array, width: int) -> QArray:
    """So many elements along an axis, from a traced index at which a block starts.

    They pass no gradient.
    """
    length = _block_length(q, axis)

    def cut(x: AnyArray, length: int = 1) -> AnyArray:
        if x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, first // length, blocks.count(width, length), axis)

    params = map_leaves(lambda leaf: cut(leaf, length), q._params)
    return assemble(jnp.asarray(cut(q.values)), params, None)


def _block_length(q: QArray, axis: int) -> int:
    return 1 if q._params.block is None else q._params.block[axis]
