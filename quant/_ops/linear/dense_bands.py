"""A large rescaled product on a GPU, a band of rows at a time.

XLA seldom takes any rescaling inside a product's kernel, so it would store all the int32
sums. Those of a band stay in the cache instead.
"""

from collections.abc import Callable
from math import ceil
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from quant._compiler import thresholds
from quant._products.bands import in_whole_tiles
from quant._tensor.arguments import Tree
from quant._tensor.qarray import QArray
from xops import extend
from xops.extend import mesh_of

Product: TypeAlias = Callable[..., QArray]
"""`product(by_row, b, **options)`. It must be hashable, and close over nothing."""


def in_bands(whole: Array, product: Product, by_row: Tree, b: QArray, **options: object) -> Array:
    """`whole`, the codes of `product`, which a GPU finds band by band instead if they are many.

    Every leaf of `by_row` lines up with the last axes of `whole`, but for the very last.
    """
    if b.ndim != 2 or whole.ndim < 2 or not isinstance(whole.size, int):
        return whole
    leaves, tree = jax.tree.flatten((by_row, b))
    if 4 * whole.size <= thresholds.GPU_BAND_BYTES or mesh_of(*leaves).size > 1:
        return whole
    return _codes(whole, *leaves, tree=tree, product=product, options=tuple(options.items()))


@extend.op("product_in_bands")
def _codes(whole: Array, *_: Array, **__: object) -> Array:
    return whole


@_codes.def_lowering("cuda")
def _codes_on_gpu(
    whole: Array,
    *leaves: Array,
    tree: PyTreeDef,
    product: Product,
    options: tuple[tuple[str, object], ...],
) -> Array:
    by_row, b = tree.unflatten(leaves)
    axis = int(np.argmax(whole.shape[:-1])) - whole.ndim
    rows = whole.shape[axis]
    height = in_whole_tiles(rows, ceil(4 * whole.size / thresholds.GPU_BAND_BYTES))

    def step(i: Array, codes: Array) -> Array:
        first = jnp.minimum(i * height, rows - height)

        def band(x: Array) -> Array:
            varies = x.ndim >= -axis and x.shape[axis] != 1
            return lax.dynamic_slice_in_dim(x, first, height, axis) if varies else x

        part = product(jax.tree.map(band, by_row), b, **dict(options))
        return lax.dynamic_update_slice_in_dim(codes, part.values, first, axis)

    return lax.fori_loop(np.int32(0), np.int32(ceil(rows / height)), step, jnp.zeros_like(whole))
