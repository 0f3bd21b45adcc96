"""Norms, distances and neighbours. The rivals' distances are the matrix form, which cancels."""

from functools import partial

import jax.numpy as jnp
from jax import lax

import xops
from benchmarks import ops, windows
from benchmarks.harness import normal


def stock_distance(x, y):
    squares = (x * x).sum(1)[:, None] + (y * y).sum(1) - 2 * jnp.matmul(x, y.T, precision="highest")
    return jnp.sqrt(jnp.maximum(squares, 1e-12))


def neighbor_race(count, others, features, k):
    """Only the distances are compared, since the rivals' rounding can swap two neighbours."""
    return ops.race(
        f"nearest_neighbors, {k} of {others:,} for {count:,} points, {features} features",
        lambda x, y: xops.nearest_neighbors(x, y, k)[0],
        lambda x, y: -lax.top_k(-stock_distance(x, y), k)[0],
        lambda torch, x, y: torch.cdist(x, y).topk(k, largest=False)[0],
        normal(count, features),
        normal(others, features, seed=1),
        tolerance=1e-3,
    )


def races():
    for shape in (100_000, 3), (4096, 768):
        for gradient in False, True:
            yield windows.race(
                f"norm, {shape[0]:,}x{shape[1]}",
                xops.norm,
                partial(jnp.linalg.norm, axis=-1),
                lambda torch, x: torch.linalg.vector_norm(x, dim=-1),
                [normal(*shape)],
                gradient,
            )
    for count, others, features in (2000, 2000, 3), (1000, 1000, 128), (50_000, 10, 20):
        for gradient in False, True:
            race = windows.race(
                f"pairwise_distance, {count:,} by {others:,}, {features} features",
                xops.pairwise_distance,
                stock_distance,
                lambda torch, x, y: torch.cdist(x, y),
                [normal(count, features), normal(others, features, seed=1)],
                gradient,
            )
            race.tolerance = 1e-3
            yield race
    yield neighbor_race(20_000, 20_000, 3, 16)
    yield neighbor_race(1024, 1024, 3, 16)
    yield neighbor_race(8192, 512, 64, 1)
    yield neighbor_race(200, 50_000, 128, 10)
