"""What has no rival: importing, compiling, and growth with the input."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import quant
import xops
from benchmarks import models
from benchmarks.harness import Race, jitted, measure, normal

IMPORT = """
import time, jax, jax.numpy
start = time.perf_counter()
import xops, xops_grad, quant
print(time.perf_counter() - start)
"""


def compile_seconds(f, *args):
    start = time.perf_counter()
    jax.jit(f).lower(*args).compile()
    return time.perf_counter() - start


def growing():
    """The name of some work, a function, and the usual shape of its input."""
    bins, images = np.sort(normal(255)), (1, 32, 32, 32)
    weights = quant.quantize(normal(512, 512), axis=1, symmetric=True)

    def gradient(f):
        return jax.grad(lambda x: jnp.sum(f(x) ** 2))

    def regions(boxes):
        ids = jnp.zeros(len(boxes), int)
        return xops.roi_align(normal(*images), 16 + 8 * boxes, ids, (7, 7))

    def suppress(x):
        boxes = jnp.concatenate([x[:, :2], x[:, :2] + 0.3], -1)
        return xops.non_max_suppression(boxes, x[:, 2], 100)

    def over_segments(x):
        count = len(x) // 10
        return xops.segment_softmax(x, jnp.arange(len(x)) * 997 % count, count)

    def unfold_and_fold(x):
        return xops.fold(jnp.tanh(xops.unfold(x, (3, 3), padding=1)), x.shape[1:3], padding=1)

    def in_int8(x):
        return quant.einsum("ti,io->to", quant.quantize(x, axis=0, symmetric=True), weights)

    def in_format(dtype, block):
        codes = quant.quantize(normal(512, 512), axis=1, block=block, dtype=dtype, symmetric=True)
        return lambda x: quant.einsum("ti,io->to", x, codes)

    def in_segments(f, length):
        return lambda x: f(x, jnp.arange(len(x)) * 997 % (len(x) // length), len(x) // length)

    def bags(table):
        ids = jnp.arange(4 * len(table)).reshape(-1, 20) * 997 % len(table)
        return xops.embedding_bag(table, ids)

    def crowded(x):
        return xops.segment_reduce(x, jnp.arange(len(x)) % 2 * (jnp.arange(len(x)) % 900), 900)

    variance, cloud = partial(xops.segment_reduce, reduce="var"), normal(500, 3, seed=1)
    return [
        ("digitize", lambda x: xops.digitize(x, bins), (400_000,)),
        ("histogram", lambda x: xops.histogram(x, bins), (400_000,)),
        ("remainder", lambda x: xops.remainder(x, 0.3), (400_000,)),
        ("avg_pool", lambda x: xops.avg_pool(x, (3, 3), 2), (2, 56, 56, 64)),
        ("max_pool gradient", gradient(lambda x: xops.max_pool(x, (3, 3), 2)), (2, 56, 56, 64)),
        ("lp_pool gradient", gradient(lambda x: xops.lp_pool(x, 2, (3, 3), 2)), (2, 56, 56, 64)),
        ("grid_sample gradient", gradient(lambda x: xops.grid_sample(x, x[..., :2] / 2)), images),
        ("unfold and fold", unfold_and_fold, images),
        ("roi_align", regions, (100, 4)),
        ("non_max_suppression", suppress, (2000, 3)),
        ("segment_softmax gradient", gradient(over_segments), (100_000,)),
        ("einsum in int8", in_int8, (256, 512)),
        ("einsum with int4 weights", in_format(jnp.int4, 32), (32, 512)),
        ("einsum with fp8 weights", in_format(jnp.float8_e4m3fn, None), (32, 512)),
        ("calibrate by mse", lambda x: quant.calibrate(x, method="mse").scale, (200_000,)),
        ("quantile", lambda x: xops.quantile(x, 0.3), (200_000,)),
        ("segment_scan", lambda x: xops.segment_scan(x, jnp.arange(len(x)) // 50), (100_000,)),
        ("segment variance gradient", gradient(in_segments(variance, 10)), (5000, 16)),
        ("segment sum with a crowded slot", crowded, (20_000, 16)),
        ("embedding_bag gradient", gradient(bags), (5000, 32)),
        ("norm gradient", gradient(xops.norm), (100_000, 3)),
        ("pairwise_distance", lambda x: xops.pairwise_distance(x, cloud), (800, 3)),
        ("nearest_neighbors", lambda x: xops.nearest_neighbors(cloud, x, 8), (2000, 3)),
        ("gaussian_filter gradient", gradient(partial(xops.gaussian_filter, sigma=(2, 2))), images),
        ("linear_filter", lambda x: xops.linear_filter(x, [0.25], [1, -1, 0.25]), (100_000,)),
        ("depthwise_conv 7x7", lambda x: xops.depthwise_conv(x, normal(7, 7, 32, 1)), images),
        ("resize", lambda x: xops.resize(x, (20, 20), method="cubic", antialias=True), images),
    ]


def rows():
    """Pairs of a description and a figure."""
    # With cached bytecode, as an installed package has.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", IMPORT]
    imports = [float(subprocess.check_output(command, env=environment)) for _ in range(5)]
    yield "importing all three packages after JAX", f"{statistics.median(imports) * 1e3:.0f} ms"

    images, values = normal(1, 256, 256, 8), normal(100_000)
    compiles = {}
    for n in (3, 5, 16, 63, 256):
        for pool in (xops.avg_pool, xops.max_pool):
            f = partial(pool, window=(n, n), strides=2)
            compiles[f"{pool.__name__} {n}x{n}"] = compile_seconds(f, images)
        kernel = normal(n, n, 8, 1)
        compiles[f"depthwise_conv {n}x{n}"] = compile_seconds(xops.depthwise_conv, images, kernel)
    for n in (16, 64, 255, 4096, 1_000_000):
        compiles[f"digitize with {n} edges"] = compile_seconds(xops.digitize, values, normal(n))
    slowest = max(compiles, key=compiles.get)
    yield f"slowest of {len(compiles)} compiles: {slowest}", f"{compiles[slowest]:.2f} s"

    if models.available():
        start = time.perf_counter()
        model = quant.tflite.load(models.path(models.MOBILENET))
        jax.block_until_ready(model(np.zeros(model.inputs[0].shape, np.uint8)))
        yield "MobileNetV2: load, compile and first call", f"{time.perf_counter() - start:.1f} s"

    for name, f, shape in growing():
        inputs = [normal(n * shape[0], *shape[1:]) for n in (1, 10)]
        race = Race(name, {len(x): jitted(f, x) for x in inputs}, unlike={len(inputs[1])})
        small, large = measure(race, rounds=5).values()
        less, more = (peak_bytes(f, x) for x in inputs)
        yield (
            f"{name} at ten times the input",
            f"{large / small:.1f}x time, {more / less:.1f}x memory",
        )


def peak_bytes(f, x):
    memory = jax.jit(f).lower(x).compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
