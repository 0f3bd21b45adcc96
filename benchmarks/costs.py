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

    bins = np.sort(normal(255))
    for name, f, shape in [
        ("digitize", lambda x: xops.digitize(x, bins), (400_000,)),
        ("histogram", lambda x: xops.histogram(x, bins), (400_000,)),
        ("remainder", lambda x: xops.remainder(x, 0.3), (400_000,)),
        ("avg_pool", lambda x: xops.avg_pool(x, (3, 3), 2), (2, 56, 56, 64)),
        (
            "max_pool gradient",
            jax.grad(lambda x: jnp.sum(xops.max_pool(x, (3, 3), 2) ** 2)),
            (2, 56, 56, 64),
        ),
    ]:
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
