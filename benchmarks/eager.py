"""The cost of one eager call on tiny arrays."""

import jax
import jax.numpy as jnp
from jax import lax

import xops
from benchmarks.harness import Race, normal


def race(name, ours, stock):
    def repeated(f):
        def run():
            for _ in range(99):
                f()
            return f().block_until_ready()

        return run

    return Race(
        f"100 eager calls of {name}", {"xops": repeated(ours), "JAX": repeated(stock)}, 1e-6
    )


def races():
    x, images = jax.device_put([normal(8), normal(1, 4, 4, 2)])
    bins, ids = jnp.sort(x), jnp.arange(4)
    indices, window = ids[:, None], (1, 2, 2, 1)
    yield race("floor", lambda: xops.floor(x), lambda: jnp.floor(x))
    yield race("remainder", lambda: xops.remainder(x, bins), lambda: jnp.remainder(x, bins))
    yield race("digitize", lambda: xops.digitize(x, bins), lambda: jnp.digitize(x, bins))
    yield race("gather_nd", lambda: xops.gather_nd(x, indices), lambda: jnp.take(x, ids))
    yield race(
        "max_pool",
        lambda: xops.max_pool(images, (2, 2)),
        lambda: lax.reduce_window(images, -jnp.inf, lax.max, window, window, "VALID"),
    )
