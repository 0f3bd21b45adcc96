"""Refusing sums and products of known integers that a 32-bit result would wrap."""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from xops import extend
from xops.extend import ArrayLike

Rerun = Callable[[Array, Array], Array]
"""Calls an op again on other terms and another table to start from."""


def x64_is_on() -> bool:
    """Whether JAX keeps 64-bit dtypes."""
    return jax.dtypes.canonicalize_dtype(np.int64) == np.int64


def is_narrowed(*operands: ArrayLike) -> bool:
    """Whether the operands would promote to 64-bit integers, were x64 not off."""
    if all(isinstance(x, Array) for x in operands) or x64_is_on():
        return False
    if all(type(x) is int for x in operands):
        return True
    arrays = [extend.known(x) for x in operands if not isinstance(x, Array | int)]
    return any(x is not None and x.dtype in (np.int64, np.uint64) for x in arrays)


def check_totals(
    op: str,
    name: str,
    result: Array,
    rerun: Rerun,
    terms: ArrayLike,
    *,
    places: list[ArrayLike],
    count: int = 1,
    reduce: str = "add",
    start: ArrayLike | None = None,
) -> None:
    """Raise a `ValueError` if `result` has wrapped a sum or a product of known `terms`.

    Nearly always, a bound shows that nothing can overflow. Otherwise the op runs again in 64 bits.

    Args:
        op: The op's name.
        name: Its name for `terms`.
        result: What it returned.
        rerun: The op, as a function of `terms` and `start`.
        terms: The integers that it combined.
        places: The arguments that say which terms meet. If one is traced, narrowed terms must fit
            however they meet.
        count: How many times a scalar `terms` is used.
        reduce: `"add"` or `"mul"`.
        start: The table that the terms were combined into, if any.
    """
    if result.dtype not in (np.int32, np.uint32) or export.is_symbolic_dim(count):
        return
    if (values := extend.known(terms)) is None:
        return
    table = None if start is None else extend.known(start)
    if table is None:
        table = np.full((), reduce == "mul", np.int32)
    if values.size == 0 or table.size == 0:
        return
    limits = np.iinfo(result.dtype)
    low, high = _bounds(values, count if values.ndim == 0 else 1, table, reduce, limits)
    if limits.min <= low and high <= limits.max:
        return

    totals = "sums" if reduce == "add" else "products"
    requirement = f"{op}: the {totals} of `{name}` must fit in {result.dtype}"
    fix = "Use int64 with `jax_enable_x64` on, or floats."
    if any(extend.known(x) is None for x in places):
        if is_narrowed(terms) or (start is not None and is_narrowed(start)):
            raise ValueError(
                f"{requirement} however traced indices group them, got values that may not. {fix} "
                f"If they do fit, convert them to {result.dtype}."
            )
        return
    # A product can pass 64 bits too. As a float it is exact until it is far out of range.
    wide = np.int64 if reduce == "add" else np.float64
    if start is not None:
        table = np.broadcast_to(table, result.shape)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:  # Inside `shard_map`, nothing can be computed at once.
        mesh = jax.sharding.AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(mesh), jax.ensure_compile_time_eval(), jax.enable_x64(True):
        exact = np.asarray(rerun(jnp.asarray(values.astype(wide)), jnp.asarray(table.astype(wide))))
    outside = (exact < limits.min) | (exact > limits.max)  # A NaN is a product with a zero.
    if outside.any():
        raise ValueError(f"{requirement}, got {exact[outside][0]:.0f}. {fix}")


def _bounds(
    values: np.ndarray, repeats: int, table: np.ndarray, reduce: str, limits: np.iinfo
) -> tuple[float, float]:
    """The lowest and highest totals that any choice among `values` can give a slot of `table`."""
    least, most = int(table.min()), int(table.max())
    if reduce == "mul":
        sizes = np.abs(values[values != 0].astype(np.float64))
        bits = float(np.log2(sizes).sum()) * repeats + 1e-9  # Rounded up.
        high = max(-least, most) * 2.0 ** min(bits, 64)
        return -high if least < 0 or values.min() < 0 else 0, high
    terms = repeats * prod(values.shape)
    low, high = least + terms * min(int(values.min()), 0), most + terms * max(int(values.max()), 0)
    if limits.min <= low and high <= limits.max:  # The loose bounds take no copy.
        return low, high
    values = values.astype(np.int64)
    losses, gains = int(np.minimum(values, 0).sum()), int(np.maximum(values, 0).sum())
    return least + repeats * losses, most + repeats * gains
