"""Each threshold and trick in `xops._compiler` and `quant._compiler`, against its absence.

A row compiles some work twice: as the library stands, and with one name replaced by its plain
form. Where nothing is lost without it, on the oldest JAX and the newest, it can go.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from types import ModuleType
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import quant
import xops
import xops_grad
from benchmarks.harness import Race, measure, normal
from quant._arithmetic import pairs
from quant._compiler import thresholds as quant_thresholds
from quant._compiler import tricks as quant_tricks
from quant._ops.elementwise import activations
from quant._products.float_conv import float_conv_layer
from quant._products.float_matmul import float_matmul, sum_in_blocks
from xops._compiler import thresholds, tricks
from xops.extend import exact_divide as divide
from xops.extend import exact_multiply as multiply

NEVER = 2**40
EXACT = True
IMAGES = (8, 112, 112, 64)
WIDE = (3, 3, 512, 512), (1, 7, 7, 512)
EDGES = np.sort(normal(255))
PARAMS = quant.QParams(0.1, 3)
FLOAT8_BLOCKS = quant.Scheme(jnp.float8_e4m3fn, jnp.float8_e4m3fn, block=(128, 128))


@dataclass
class Check:
    """`work()` gives a function and its arguments. Without the trick, `name` is `plain`.

    `exact` marks a trick that is there for the result, which is then compared bit for bit.
    """

    module: ModuleType
    name: str
    plain: object
    work: Callable[[], tuple]
    exact: bool = False


def codes(*shape, zero_point=3):
    values = np.random.default_rng(0).integers(-127, 128, shape, np.int8)
    return quant.QArray(values, quant.QParams(0.1, zero_point))


def on(f, *shapes):
    """`f` on random floats."""
    return lambda: (f, *[normal(*shape, seed=i) for i, shape in enumerate(shapes)])


def on_codes(op, x_shape, weights_shape, **options):
    """An integer op whose parameters are known, as they are in a model."""

    def work():
        x, weights = codes(*x_shape), codes(*weights_shape, zero_point=0)

        def f(a, b):
            operands = quant.QArray(a, x.params), quant.QArray(b, weights.params)
            return op(*operands, out=quant.QParams(9.0, 0), **options).values

        return f, x.values, weights.values

    return work


def conv(x_shape, kernel_shape, **options):
    return on_codes(quant.conv, x_shape, kernel_shape, padding="same", **options)


def depthwise(x_shape, kernel_shape):
    return on_codes(quant.depthwise_conv, x_shape, kernel_shape, padding="same")


def transposed_matmul():
    return on_codes(lambda a, b, out: quant.matmul(a, b.T, out=out), (64, 4096), (4096, 4096))


def multiply_add(x):
    return pairs.multiply_add(jnp.round(50 * x), 0.1, 0.3)


def product_in_bfloat16(x):
    half = x.astype(jnp.bfloat16)
    return multiply(half, half) + x


def exact_dot(a, b):
    return quant_tricks.at_full_precision(jnp.matmul, a, b)


def highest(product, a, b):
    return product(a, b, precision="highest")


def round_plainly(x, ties_away=False):
    return (lax.round(x) if ties_away else jnp.rint(x)).astype(jnp.int32)


def rows(op, width):
    def work():
        ids = np.random.default_rng(0).integers(0, 5000, (100_000, 1), np.int32)
        return op, normal(100_000, width), ids

    return work


def network():
    kernels = [normal(3, 3, n, 16) / 6 for n in (3, 16, 16)]

    def f(x):
        for kernel in kernels:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout))
        return x.mean((1, 2))

    model = quant.convert(f, [normal(4, 32, 32, 3)])
    return lambda x: model(x).values, codes(512, 32, 32, 3).values


def unrolled_recurrence():
    def f(x):
        cell = x
        for _ in range(24):
            cell = cell * jnp.tanh(cell) * 0.5 + x
        return cell

    model = quant.convert(f, [normal(4, 1024) / 4])
    return lambda x: model(x).values, codes(256, 1024).values


def maxima_with_nan():
    x = normal(64, 4096, 16)
    x[:, ::97] = np.nan
    return lambda x: lax.reduce(x, -np.inf, tricks.max_or_nan, [1]), x


def largest_floats():
    return partial(xops.resize, size=(4,)), np.full((8, 64), 3e38, np.float32)


def softmax_in_order():
    x = quant.QArray(codes(4096, 10).values, quant.QParams(0.1, 3, runtime="litert_xnnpack"))
    return lambda values: quant.softmax(quant.QArray(values, x.params)).values, x.values


def requantize_in_float():
    params = quant.QParams(0.1, 3, runtime="litert_xnnpack")

    def f(values):
        x = quant.QArray(values, params)
        return quant.mul(x, x, out=params).values

    return f, codes(2048, 2048).values


def logistic():
    out = quant.QParams(1 / 256, -128)
    values = codes(2048, 1024).values
    return lambda x: activations.logistic(quant.QArray(x, PARAMS), out).values, values


def kernel_gradient(kernel, x):
    return jax.grad(lambda kernel: jnp.sum(xops.depthwise_conv(x, kernel) ** 2))(kernel)


def pointwise_gradient(kernel, x):
    window = xops.extend.Window.over("conv", x.shape, (1, 1))
    return jax.grad(lambda kernel: jnp.sum(float_conv_layer(x, kernel, window) ** 2))(kernel)


def into_few_rows(x, ids):
    return xops.scatter_nd(ids % 9, x, (9, x.shape[1]))


def into_many_rows(x, ids):
    return xops.scatter_nd(ids, x, x.shape)


def into_a_large_table():
    ids = np.arange(20_000)[:, None]
    return partial(xops.scatter_nd_update, reduce="add"), normal(10**6, 4), ids, normal(len(ids), 4)


def identity(x):
    return x


def pool(op, side, strides=None, shape=IMAGES):
    return on(partial(op, window=(side, side), strides=strides), shape)


def adaptive_pool(x):
    return xops.adaptive_avg_pool(x, (9, 9))


def matmul(rows, terms, columns):
    return on_codes(quant.matmul, (rows, terms), (terms, columns))


def product(rows, block=None, activations=False):
    def work():
        x = normal(rows, 1024)
        x = quant.quantize(x, axis=0, symmetric=True) if activations else x
        weights = quant.quantize(normal(1024, 6000), axis=1, block=block, symmetric=True)
        return partial(quant.einsum, "ti,io->to"), x, weights

    return work


def quantized_call(f, scheme, weights_shape, x_shape):
    def work():
        x = normal(*x_shape, seed=1)
        return (
            quant.autoquant(f, scheme),
            quant.quantize_weights(f, scheme, normal(*weights_shape), x),
            x,
        )

    return work


def wide_conv(kernel, x):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def scanned_layers(stack, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]


def layers_in_int4():
    def layers(weights, x):
        return reduce(lambda x, w: jnp.tanh(x @ w), weights, x)

    scheme, x = quant.Scheme(jnp.int4, block=32), normal(1, 2048)
    stored = quant.quantize_weights(layers, scheme, [normal(2048, 2048) / 50 for _ in range(20)], x)
    return quant.autoquant(layers, scheme), stored, x


def least_error(x):
    """The search, and a result that is the same for nearly equal ranges."""
    return jnp.round(jnp.log2(quant.calibrate(x, method="mse").scale))


def thin_gradient():
    gradient = jax.grad(lambda w, x: float_matmul(x, w).sum())
    return gradient, normal(2, 2), np.full((2**20, 2), 0.1, np.float32)


def very_long_product():
    x = np.full((4, 2**17), 0.1, np.float32)
    return partial(sum_in_blocks, axis=0, batch_rank=0), x, x.T


def sampling_gradient(x, grid):
    return jax.grad(lambda x: jnp.sum(xops.grid_sample(x, grid / 2) ** 2))(x)


def pool_regions(x, boxes):
    return xops.roi_align(x, 32 + 10 * boxes, jnp.arange(len(boxes)) % len(x), (7, 7), samples=6)


def suppress(corners, scores):
    boxes = jnp.concatenate([corners, corners + 0.3], -1)
    return xops.non_max_suppression(boxes, scores, 1000)


def running_sums(x):
    return xops.segment_scan(x, jnp.arange(len(x)) // 100)


def neighbors(count, others, features):
    return on(partial(xops.nearest_neighbors, k=16), (count, features), (others, features))


def smoothed(x):
    return xops.linear_filter(x, [0.25], [1, -1, 0.25])


def messages():
    ids = np.random.default_rng(0).integers(0, 5000, (200_000, 1), np.int32)
    return lambda x, ids: xops.gather_nd(jax.nn.silu(x), ids), normal(5000, 16), ids


def after_silu(x, kernel):
    return xops.depthwise_conv(jax.nn.silu(x), kernel)


def soft_bins(x, edges):
    return xops_grad.soft_digitize(x, jnp.sort(edges), temperature=0.1)


def quantized_bags():
    ids = np.random.default_rng(0).integers(0, 5000, (4096, 50), np.int32)
    return xops.embedding_bag, quant.quantize(normal(5000, 64), axis=0), ids


def elementwise(f):
    return on(f, (100_000,))


CHECKS = [
    Check(thresholds, "POOL_UNROLL", NEVER, pool(xops.max_pool, 17, 2, (8, 64, 64, 64))),
    Check(thresholds, "OVERLAPPING_CELLS", NEVER, pool(xops.max_pool, 5, 1, (8, 40, 40, 96))),
    Check(thresholds, "BRANCHES", 2, pool(xops.max_pool, 56, shape=(64, 112, 112, 8))),
    Check(thresholds, "FOLDED_ROWS", 2, on(kernel_gradient, (3, 3, 64, 1), (8, 56, 56, 64))),
    Check(thresholds, "MANY_WINDOWS", NEVER, on(adaptive_pool, (8, 230, 230, 3))),
    Check(thresholds, "FEW_TERMS", 0, pool(xops.avg_pool, 2)),
    Check(thresholds, "TILED_CHANNELS", NEVER, pool(xops.avg_pool, 16)),
    Check(thresholds, "DEPTHWISE_UNROLL", 0, on(xops.depthwise_conv, IMAGES, (3, 3, 64, 1))),
    Check(thresholds, "RESIZE_UNROLL", 0, on(partial(xops.resize, size=(150, 150)), IMAGES)),
    Check(thresholds, "SAMPLE_UNROLL", NEVER, on(pool_regions, (8, 64, 64, 64), (500, 4))),
    Check(thresholds, "SPLAT_CHUNK", NEVER, on(sampling_gradient, (8, 64, 64, 64), (8, 64, 64, 2))),
    Check(thresholds, "SUPPRESSION_BLOCK", NEVER, on(suppress, (5000, 2), (5000,))),
    Check(thresholds, "SHORT_TABLE", NEVER, on(partial(xops.digitize, bins=EDGES), (2**22,))),
    Check(thresholds, "HISTOGRAM_CHUNK", NEVER, on(partial(xops.histogram, bins=EDGES), (2**22,))),
    Check(thresholds, "UNROLLED_ROWS", (), rows(xops.gather_nd, 64)),
    Check(thresholds, "WIDE_ROW", NEVER, rows(into_few_rows, 64)),
    Check(thresholds, "COUNT_STRIDE", 1, rows(into_many_rows, 1)),
    Check(thresholds, "SELECTED_RANKS", 0, on(partial(xops.quantile, q=0.5), (500_000,))),
    Check(thresholds, "SCAN_BLOCK", 64, on(running_sums, (10**6,))),
    Check(thresholds, "SUM_UNROLL", 2, on(xops.pairwise_distance, (1000, 128), (1000, 128))),
    Check(thresholds, "PAIRS", NEVER, neighbors(8000, 8000, 3)),
    Check(thresholds, "NEIGHBOR_GROUP", 1, neighbors(8000, 8000, 3)),
    Check(thresholds, "SCREENED_FEATURES", NEVER, neighbors(500, 20_000, 256)),
    Check(thresholds, "FILTER_BLOCK", 2, on(smoothed, (8, 2**17))),
    Check(thresholds, "BLOCKED_ORDER", 0, on(smoothed, (1, 2**20))),
    Check(thresholds, "THREAD_SHARES", 1, on(soft_bins, (300_001,), (8,))),
    Check(thresholds, "SHARED_PASS", NEVER, on(partial(xops.remainder, y=2.5), (300_001, 3))),
    Check(thresholds, "SHORT_ROW", 1, on(partial(xops.digitize, bins=EDGES[::32]), (300_001, 3))),
    Check(thresholds, "READS_PER_COPY", NEVER, messages),
    Check(thresholds, "CHEAP_COPY", NEVER, depthwise((32, 56, 56, 64), (3, 3, 64, 1))),
    Check(tricks, "opaque", identity, elementwise(lambda x: multiply(x * 0.1, 0.3)), EXACT),
    Check(tricks, "unfused", identity, elementwise(lambda x: multiply(x, x) - 1), EXACT),
    Check(tricks, "true_divide", jnp.divide, elementwise(lambda x: divide(x, 7.0)), EXACT),
    Check(tricks, "divide_in_place", jnp.divide, pool(xops.avg_pool, 3), EXACT),
    Check(tricks, "hidden_weights", identity, largest_floats, EXACT),
    Check(tricks, "max_or_nan", lax.max, maxima_with_nan, EXACT),
    Check(tricks, "stored_on_cpu", lax.optimization_barrier, conv((32, 32, 32, 3), (3, 3, 3, 16))),
    Check(tricks, "stored_for_gather", lambda table, _: table, messages),
    Check(tricks, "in_a_branch", lambda f, *xs: f(*xs), on(after_silu, IMAGES, (3, 3, 64, 1))),
    Check(tricks, "seldom", lambda test, f, x: jnp.where(test, f(x), x), into_a_large_table),
    Check(tricks, "cond_in_place", lax.cond, into_a_large_table),
    Check(quant_thresholds, "CHUNK_BYTES", NEVER, network),
    Check(quant_thresholds, "LONG_CHAIN", NEVER, unrolled_recurrence),
    Check(quant_thresholds, "BAND_BYTES", NEVER, conv((32, 56, 56, 64), (3, 3, 64, 64))),
    Check(quant_thresholds, "SMALL_WINDOW", NEVER, conv((8, 4096, 1), (255, 1, 1))),
    Check(quant_thresholds, "SMALL_KERNEL", 0, conv((32, 96, 96, 3), (3, 3, 3, 8), strides=2)),
    Check(
        quant_thresholds,
        "POINTWISE_CHANNELS",
        NEVER,
        on(pointwise_gradient, (1, 1, 64, 64), IMAGES),
    ),
    Check(quant_thresholds, "VECTOR_CODES", 1, conv((64, 32, 32, 3), (3, 3, 3, 16))),
    Check(quant_thresholds, "LONG_RUN", NEVER, conv((64, 16, 16, 32), (3, 3, 32, 32))),
    Check(quant_thresholds, "DOT_TERMS", 1, conv((64, 32, 32, 3), (3, 3, 3, 16))),
    Check(quant_thresholds, "DOT_COLUMNS", 1, conv((32, 32, 32, 16), (3, 3, 16, 16))),
    Check(quant_thresholds, "DOT_SIDE", 1, matmul(2048, 2048, 1)),
    Check(quant_thresholds, "FEW_ROWS", 0, matmul(4, 4096, 4096)),
    Check(quant_thresholds, "SHORT_SUM", NEVER, conv((1, 4, 4, 512), (1, 1, 512, 1024))),
    Check(quant_thresholds, "FEW_WEIGHTS", NEVER, matmul(32, 2048, 2048)),
    Check(quant_thresholds, "GROUP_BYTES", NEVER, product(512, block=32, activations=True)),
    Check(quant_thresholds, "SHORT_RUN", NEVER, product(1, block=96)),
    Check(quant_thresholds, "SMALL_MATRIX", NEVER, product(1)),
    Check(quant_thresholds, "FUSED_ROWS", 0, product(1)),
    Check(quant_thresholds, "COLUMN_BYTES", NEVER, product(8)),
    Check(
        quant_thresholds, "SMALL_WEIGHT", NEVER, quantized_call(wide_conv, quant.Scheme(), *WIDE)
    ),
    Check(quant_thresholds, "WEIGHT_BANDS", 1, quantized_call(wide_conv, quant.Scheme(), *WIDE)),
    Check(quant_thresholds, "VALUES_PER_BIN", NEVER, on(least_error, (2**20,))),
    Check(quant_thresholds, "BAG_ELEMENTS", NEVER, quantized_bags),
    Check(quant_thresholds, "THIN_MATRIX", 0, thin_gradient, EXACT),
    Check(quant_thresholds, "LONG_FLOAT_SUM", NEVER, thin_gradient, EXACT),
    Check(quant_thresholds, "VERY_LONG_FLOAT_SUM", NEVER, very_long_product, EXACT),
    Check(quant_thresholds, "ORDERED_SUM_UNROLL", 1, softmax_in_order),
    Check(quant_tricks, "hidden_constants", lambda *xs: xs, elementwise(multiply_add), EXACT),
    Check(quant_tricks, "read_often", identity, logistic),
    Check(quant_tricks, "round_by_adding", round_plainly, requantize_in_float),
    Check(quant_tricks, "as_batch_of_one", identity, transposed_matmul()),
    Check(quant_tricks, "at_full_precision", highest, on(exact_dot, (1, 768), (768, 3072))),
    Check(quant_tricks, "made_after", lambda _, codes: codes, layers_in_int4),
    Check(quant_tricks, "as_flat_rows", identity, network),
    Check(
        quant_tricks,
        "nothing_hoisted",
        nullcontext,
        quantized_call(scanned_layers, quant.Scheme(jnp.int4), (16, 1024, 1024), (1, 1024)),
    ),
]

# These matter only on an accelerator, so `benchmarks.estimates` asks its compiler about them.
ACCELERATOR_CHECKS = [
    Check(thresholds, "NATIVE_WINDOW", 0, pool(xops.avg_pool, 7, 2)),
    Check(thresholds, "ACCELERATOR_PAIRS", NEVER, neighbors(20_000, 20_000, 3)),
    Check(tricks, "rounded", identity, elementwise(product_in_bfloat16)),
    Check(quant_thresholds, "GPU_BAND_BYTES", NEVER, conv((32, 56, 56, 64), (3, 3, 64, 64))),
    Check(quant_thresholds, "GPU_TILE", 1, matmul(4096, 768, 3000)),
    Check(quant_thresholds, "GPU_SMALL_PRODUCT", NEVER, product(512, block=32)),
    Check(quant_thresholds, "GPU_PRODUCT_BANDS", NEVER, product(8192, block=32)),
    Check(
        quant_thresholds,
        "GPU_FLOAT8_TERMS",
        NEVER,
        quantized_call(lambda w, x: x @ w, FLOAT8_BLOCKS, (4096, 4096), (16, 4096)),
    ),
    Check(quant_thresholds, "GPU_BANDS", NEVER, conv((8, 2**20, 16), (15, 16, 16))),
]


def compiled(f, arguments):
    """The executable, and the seconds that it took to trace and compile."""
    jax.clear_caches()
    start = time.perf_counter()
    return jax.jit(f).lower(*arguments).compile(), time.perf_counter() - start


def run(check, rounds):
    """What is lost without one threshold or trick."""
    f, *arguments = check.work()
    arguments = jax.device_put(arguments)
    ours, our_seconds = compiled(f, arguments)
    with mock.patch.object(check.module, check.name, check.plain):
        plain, plain_seconds = compiled(f, arguments)
    if check.exact:
        same = np.array_equal(ours(*arguments), plain(*arguments), equal_nan=True)
        return "**nothing here**" if same else "the right result"

    contenders = {
        name: lambda program=program: jax.block_until_ready(program(*arguments))
        for name, program in {"xops": ours, "plain": plain}.items()
    }
    seconds = measure(race := Race(check.name, contenders, 1e-5), rounds)
    if race.faults:
        return f"**{race.faults[0]}**"
    memory = [program.memory_analysis().temp_size_in_bytes + 2**20 for program in (ours, plain)]
    speed, space = seconds["plain"] / seconds["xops"], memory[1] / memory[0]
    build = plain_seconds / our_seconds
    figures = f"{speed:.2f}x time, {space:.2f}x temporaries, {build:.2f}x compiling"
    return figures if speed >= 1.1 or space >= 1.5 or build >= 2 else f"**little**: {figures}"


def results(match, rounds):
    """Pairs of a name and what is lost without it."""
    for check in CHECKS:
        name = f"{check.module.__name__.partition('.')[0]}: {check.name}"
        if match in name:
            yield name, run(check, rounds)
    jax.clear_caches()
