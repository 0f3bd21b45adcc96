"""Scatters that add, with and without a crowded slot. Stock JAX lets a crowded slot drift."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import xops
from benchmarks.harness import Race, jitted, normal


def draw_ids(count, slots, crowded):
    """Uniform ids. If `crowded`, half of them are the same."""
    rng = np.random.default_rng(0)
    ids = rng.integers(slots, size=count, dtype=np.int32)
    if crowded:
        ids[rng.random(count) < 0.5] = 7
    return ids


def race(name, ours, stock, *args):
    return Race(name, {"xops": jitted(ours, *args), "JAX": jitted(stock, *args)}, 1e-3)


def scatter_race(name, count, shape, crowded):
    return race(
        name,
        lambda ids, rows: xops.scatter_nd(ids[:, None], rows, shape),
        lambda ids, rows: jnp.zeros(shape).at[ids].add(rows),
        draw_ids(count, shape[0], crowded),
        normal(count, *shape[1:]),
    )


def embedding_gradient(look_up, table, ids, cotangent):
    return jax.vjp(lambda table: look_up(table, ids), table)[1](cotangent)[0]


def races():
    for crowded, kind in [(False, "no slot crowded"), (True, "half on one slot")]:
        yield scatter_race(
            f"scatter_nd, 200k rows of 24 into 9,000, {kind}", 200_000, (9000, 24), crowded
        )
        yield scatter_race(f"scatter_nd, 1M scalars into 9,000, {kind}", 10**6, (9000,), crowded)
        yield race(
            f"embedding gradient, 1M ids into 250k rows of 16, {kind}",
            partial(embedding_gradient, lambda table, ids: xops.gather_nd(table, ids[:, None])),
            partial(embedding_gradient, lambda table, ids: table[ids]),
            normal(250_000, 16),
            draw_ids(10**6, 250_000, crowded),
            normal(10**6, 16, seed=1),
        )
    yield race(
        "scatter_nd_update, 20k rows of 16 added to 250k, no slot crowded",
        lambda table, ids, rows: xops.scatter_nd_update(table, ids[:, None], rows, reduce="add"),
        lambda table, ids, rows: table.at[ids].add(rows),
        normal(250_000, 16),
        draw_ids(20_000, 250_000, False),
        normal(20_000, 16, seed=1),
    )
