"""Arithmetic, binning and indexing."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import xops
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor
from examples import padding_free

SIZE = 4_000_000


def race(name, ours, stock, theirs, *args, tolerance=0.0):
    contenders = {"xops": jitted(ours, *args), "JAX": jitted(stock, *args)}
    if torch := peer("torch"):
        tensors = [tensor(torch, x) for x in args]
        contenders["PyTorch"] = in_torch(torch, partial(theirs, torch), *tensors)
    return Race(name, contenders, tolerance)


def races():
    x = normal(SIZE)
    for count in (16, 255, 4096):
        yield race(
            f"digitize, 4M values, {count} edges",
            xops.digitize,
            jnp.digitize,
            lambda torch, x, bins: torch.bucketize(x, bins, right=True, out_int32=True),
            x,
            np.sort(normal(count, seed=1)),
        )
    yield race(
        "remainder, 4M float32",
        xops.remainder,
        jnp.remainder,
        lambda torch, x, y: torch.remainder(x, y),
        100 * x,
        normal(SIZE, seed=1),
    )

    table, rows = normal(50_000, 64), normal(100_000, 64, seed=1)
    ids = np.random.default_rng(0).integers(len(table), size=len(rows), dtype=np.int32)

    def add_rows(torch, ids, rows):
        return rows.new_zeros(table.shape).index_add_(0, ids, rows)

    yield race(
        "gather_nd, 100k rows of 64",
        lambda table, ids: xops.gather_nd(table, ids[:, None]),
        lambda table, ids: table[ids],
        lambda torch, table, ids: torch.index_select(table, 0, ids),
        table,
        ids,
    )
    yield race(
        "scatter_nd, 100k rows of 64",
        lambda ids, rows: xops.scatter_nd(ids[:, None], rows, table.shape),
        lambda ids, rows: jnp.zeros(table.shape).at[ids].add(rows),
        add_rows,
        ids,
        rows,
        tolerance=1e-6,
    )
    yield race(
        "segment sum, 100k rows of 64",
        lambda ids, rows: xops.segment_reduce(rows, ids, len(table)),
        lambda ids, rows: jax.ops.segment_sum(rows, ids, len(table)),
        add_rows,
        ids,
        rows,
        tolerance=1e-6,
    )
    yield from padding_races()


def padding_races():
    params, x = padding_free.init(jax.random.key(0), 256, 1024), normal(32, 128, 256)
    mask = np.arange(128) < np.resize([32, 96], (32, 1))

    def packed(params, x, mask):
        return padding_free.packed_block(params, x, mask, mask.size // 2)

    def dense(params, x, mask):
        return padding_free.dense_block(params, x) * mask[..., None]

    def gradient(f):
        return jax.grad(lambda *args: (f(*args) ** 2).sum())

    for name, wrap in [("feed-forward", lambda f: f), ("feed-forward gradient", gradient)]:
        contenders = {"xops": packed, "JAX": dense}
        contenders = {key: jitted(wrap(f), params, x, mask) for key, f in contenders.items()}
        yield Race(f"{name}, 32x128x256, half padding", contenders, 1e-4)
