"""Looping over chunks of a batch without moving any row off its device."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax
from jax.sharding import PartitionSpec

from xops import extend
from xops.extend._precision import LONG_SUM, is_narrow_float


def split_alike(xs: Sequence[Array]) -> list[Array]:
    """On Explicit meshes, split the leading axis of every array like the first that is split."""
    shardings = [jax.typeof(x).sharding for x in xs]
    model = next((sharding for sharding in shardings if sharding.spec[0] is not None), None)
    if model is None:
        return list(xs)
    return [
        jax.sharding.reshard(x, model.update(spec=PartitionSpec(model.spec[0], *own.spec[1:])))
        for x, own in zip(xs, shardings, strict=True)
    ]


def count_shards(xs: Sequence[Array]) -> int:
    """A divisor of the batch size that is a multiple of the number of parts it is split into.

    Types tell how Explicit axes split the batch. Any of the Auto axes may split it further.
    """
    sharding = jax.typeof(xs[0]).sharding
    names = jax.tree.leaves(sharding.spec[0])
    explicit = prod(sharding.mesh.shape[name] for name in names)
    mesh = extend.mesh_of(*xs)
    auto = prod(mesh.shape[name] for name in mesh.auto_axes)
    divisors = (explicit * n for n in range(auto, 1, -1) if auto % n == 0)
    return next((n for n in divisors if xs[0].shape[0] % n == 0), explicit)


def over_chunks(f: Callable[[Any], Any], xs: Sequence[Array], size: int, shards: int) -> Any:
    """`f(xs)`, for an `f` that treats rows independently, taking at most `size` rows at once.

    The batch is seen as `shards` equal runs, and a chunk takes at least one row of each.
    """
    run, rows = xs[0].shape[0] // shards, max(size // shards, 1)
    steps = (run - 1) // rows + 1
    if not export.is_symbolic_dim(run):
        rows = (run - 1) // steps + 1  # Even chunks need the least padding.

    def split(x: Array) -> Array:
        runs = _fill(_regroup(x, 1, (shards, run)), steps * rows)
        chunks = _regroup(runs, 2, (shards, steps, rows)).swapaxes(0, 1)
        return _regroup(chunks, 3, (steps, shards * rows), batch_axis=1)

    def join(y: Array) -> Array:
        chunks = _regroup(y, 2, (steps, shards, rows), batch_axis=1).swapaxes(0, 1)
        runs = _resize(_regroup(chunks, 3, (shards, steps * rows)), run)
        return _regroup(runs, 2, (shards * run,))

    return jax.tree.map(join, over_rows(f, [split(x) for x in xs]))


@extend.classic_scan()
def over_rows(f: Callable[[Any], Any], xs: Sequence[Array]) -> Any:
    """`f` on each row of `xs` in turn, stacked.

    The gradient of what `f` closes over is a sum over the rows, so narrow floats enter the
    loop as float32, and a long loop is a loop of loops.
    """
    closed, shared = jax.closure_convert(f, [lax.index_in_dim(x, 0, keepdims=False) for x in xs])
    wide = [x.astype(jnp.float32) if _is_narrow(x) else x for x in shared]

    def step(row: Any) -> Any:
        pairs = zip(wide, shared, strict=True)
        return closed(row, *[w.astype(x.dtype) if _is_narrow(x) else x for w, x in pairs])

    return _in_nested_loops(step, xs) if shared else lax.map(step, xs)


def _in_nested_loops(f: Callable[[Any], Any], xs: Sequence[Array]) -> Any:
    """`lax.map` by loops of at most `LONG_SUM` steps, each of which adds up its own gradient."""
    size = xs[0].shape[0]
    if export.is_symbolic_dim(size) or size <= LONG_SUM:
        return lax.map(f, xs)
    count, rest = divmod(size, LONG_SUM)
    blocks = [_regroup(x[: size - rest], 1, (count, LONG_SUM)) for x in xs]
    results = _in_nested_loops(lambda block: lax.map(f, block), blocks)
    results = jax.tree.map(lambda y: _regroup(y, 2, (size - rest,)), results)
    if not rest:
        return results
    last = lax.map(f, [x[size - rest :] for x in xs])
    return jax.tree.map(lambda *parts: lax.concatenate(parts, 0), results, last)


def _is_narrow(x: object) -> bool:
    return isinstance(x, Array) and is_narrow_float(x.dtype)


def _regroup(x: Array, rank: int, sizes: tuple[int, ...], batch_axis: int = 0) -> Array:
    """Reshape the first `rank` axes to `sizes`, keeping the way that `batch_axis` is split."""
    shape, sharding = (*sizes, *x.shape[rank:]), jax.typeof(x).sharding
    if all(part is None for part in sharding.spec):
        return lax.reshape(x, shape)
    leading = [sharding.spec[axis] if axis == batch_axis else None for axis in range(len(sizes))]
    spec = PartitionSpec(*leading, *sharding.spec[rank:])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))


def _resize(runs: Array, length: int) -> Array:
    """Cut each run to `length` rows, or pad it with zeros."""
    if runs.shape[1] == length:
        return runs
    if jax.dtypes.issubdtype(runs.dtype, jax.dtypes.prng_key):  # `lax.pad` cannot lower keys.
        data = _resize(jax.random.key_data(runs), length)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(runs))
    widths = [(0, length - n if axis == 1 else 0, 0) for axis, n in enumerate(runs.shape)]
    return lax.pad(runs, jnp.zeros((), runs.dtype), widths)


def _fill(runs: Array, length: int) -> Array:
    """Pad each run with copies of its first row: `f` may not be differentiable at zero."""
    if runs.shape[1] == length:
        return runs
    real = lax.broadcasted_iota(jnp.int32, (1, length, *[1] * (runs.ndim - 2)), 1) < runs.shape[1]
    first = lax.stop_gradient(lax.slice_in_dim(runs, 0, 1, axis=1))
    return jnp.where(real, _resize(runs, length), first)
