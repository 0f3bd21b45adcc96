"""Statistics of groups: quantiles, segment scans and embedding bags."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
import xops
from benchmarks import ops
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor
from benchmarks.windows import with_gradient

COMBINE = {"sum": jnp.add, "prod": jnp.multiply, "max": jnp.maximum, "logsumexp": jnp.logaddexp}


def quantile_race(name, shape, q):
    return ops.race(
        f"quantile, {name}",
        partial(xops.quantile, axis=-1),
        partial(jnp.quantile, axis=-1),
        lambda torch, x, q: torch.quantile(x, q, -1),
        normal(*shape),
        np.array(q, np.float32),
        tolerance=1e-4,
    )


def stock_scan(x, ids, reduce):
    def combine(a, b):
        return jnp.where(b[1], b[0], COMBINE[reduce](a[0], b[0])), a[1] | b[1]

    starts = jnp.concatenate([jnp.ones(1, bool), ids[1:] != ids[:-1]])
    return lax.associative_scan(combine, (x, starts))[0]


def stock_unsorted_scan(x, ids, reduce):
    order = jnp.argsort(ids)
    return jnp.zeros_like(x).at[order].set(stock_scan(x[order], ids[order], reduce))


def scan_race(size, reduce="sum", gradient=False, in_runs=True):
    x = 1 + normal(size) / 10
    ids = np.random.default_rng(0).integers(size // 100, size=size, dtype=np.int32)
    ids = np.sort(ids) if in_runs else ids

    def contender(f):
        if not gradient:
            return jitted(partial(f, reduce=reduce), x, ids)
        both = lambda ct, x, ids: with_gradient(lambda x: f(x, ids, reduce=reduce))(ct, x)  # noqa: E731
        return jitted(both, normal(size, seed=1), x, ids)

    stock = stock_scan if in_runs else stock_unsorted_scan
    name = f"segment_scan, {reduce} of {size:,} {'in sorted runs' if in_runs else 'in any order'}"
    contenders = {"xops": contender(xops.segment_scan), "JAX": contender(stock)}
    return Race(name + ", value and gradient" * gradient, contenders, 1e-4)


def bag_race(rows, features, bags, length, reduce="sum"):
    table, cotangent = normal(rows, features), normal(bags, features, seed=1)
    ids = np.random.default_rng(0).integers(rows, size=(bags, length), dtype=np.int32)

    def contender(f):
        both = lambda ct, table, ids: with_gradient(lambda table: f(table, ids))(ct, table)  # noqa: E731
        return jitted(both, cotangent, table, ids)

    contenders = {
        "xops": contender(partial(xops.embedding_bag, reduce=reduce)),
        "JAX": contender(lambda table, ids: getattr(table[ids], reduce)(1)),
    }
    if torch := peer("torch"):
        f = partial(torch.nn.functional.embedding_bag, tensor(torch, ids).long(), mode=reduce)
        contenders["PyTorch"] = in_torch(
            torch, f, tensor(torch, table), cotangent=tensor(torch, cotangent)
        )
    name = f"embedding_bag, {reduce} of {bags:,} bags of {length} from {rows:,}x{features}"
    return Race(f"{name}, value and gradient", contenders, 1e-4)


def quantized_bag_race():
    table = quant.quantize(normal(1_000_000, 64), axis=0)
    ids = np.random.default_rng(0).integers(len(table), size=(2048, 50), dtype=np.int32)
    contenders = {
        "xops": jitted(xops.embedding_bag, table, ids),
        "JAX": jitted(lambda table, ids: table[ids].sum(1), table.dequantize(), ids),
    }
    return Race(
        "embedding_bag, sum of 2,048 bags of 50 from 1,000,000x64 in int8", contenders, 1e-4
    )


def races():
    yield quantile_race("the median of 500,000", (500_000,), 0.5)
    yield quantile_race("the medians of 512 rows of 1,024", (512, 1024), 0.5)
    yield quantile_race("the medians of 60,000 rows of 9", (60_000, 9), 0.5)
    yield quantile_race("99 percentiles of 500,000", (500_000,), np.arange(1, 100) / 100)
    yield quantile_race("the quartiles of 1,000", (1000,), [0.25, 0.5, 0.75])
    for reduce in COMBINE:
        yield scan_race(1_000_000, reduce)
    yield scan_race(312_347)
    yield scan_race(1_000_000, gradient=True)
    yield scan_race(1_000_000, in_runs=False)
    yield bag_race(100_000, 64, 2048, 50)
    yield bag_race(100_000, 64, 2048, 50, "max")
    yield bag_race(3000, 24, 100, 7, "mean")
    yield quantized_bag_race()
