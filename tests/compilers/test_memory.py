"""What the manual promises of memory, under an accelerator's compiler."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import quant
import xops
import xops_grad
from benchmarks.ahead_of_time import compile_for_target
from benchmarks.estimates import spec
from tests.xops.sampling.test_limits import CROWD, REGIONS, pool_with_gradients
from tests.xops.windows.test_windows import WINDOWED


def temporaries(f, *args):
    return compile_for_target(f, *args).temporary_bytes


def squared(f):
    return lambda *args: sum((y**2).sum() for y in jax.tree.leaves(f(*args)))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("op", [xops_grad.soft_digitize, xops_grad.soft_histogram])
def test_soft_bins_store_no_pairs_of_a_value_and_an_edge(op, order):
    def f(x, bins, temperature):
        return op(x, bins, temperature=temperature)

    for _ in range(order):
        f = jax.value_and_grad(squared(f), (0, 1, 2))
    assert temporaries(f, spec(65536), spec(512), spec()) < 16 * 4 * (65536 + 512)


@pytest.mark.parametrize("op", [xops.digitize, xops.histogram])
def test_a_search_stores_no_pairs_either(op):
    assert temporaries(op, spec(2**20), spec(4096)) < 4 * 4 * 2**20


def test_roi_align_copies_no_image_for_a_box():
    # The shares of all 16 taps take 100 MB, if they are stored.
    assert temporaries(pool_with_gradients, *REGIONS) < 400e6


def test_suppression_builds_no_matrix_of_all_pairs():
    assert temporaries(partial(xops.non_max_suppression, max_count=20_000), *CROWD) < 20e6


@pytest.mark.parametrize("name", WINDOWED)
def test_temporaries_do_not_grow_with_the_window(name):
    x = spec(256, 256, 4)
    f = jax.value_and_grad(squared(lambda x: WINDOWED[name](x, 101)))
    assert temporaries(f, x) < 12 * 4 * x.size


def test_neighbors_store_no_matrix_of_all_pairs():
    f = jax.value_and_grad(lambda x, y: xops.nearest_neighbors(x, y, 16)[0].sum(), (0, 1))
    assert temporaries(f, spec(20_000, 3), spec(20_000, 3)) < 100e6


def test_distances_store_no_differences():
    f = jax.value_and_grad(squared(xops.pairwise_distance), (0, 1))
    assert temporaries(f, spec(1000, 256), spec(1000, 256)) < 8 * 4 * 1000**2


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_bag_stores_no_array_of_all_the_rows(reduce):
    f = jax.value_and_grad(squared(partial(xops.embedding_bag, reduce=reduce)))
    ids = spec(2048, 50, dtype=jnp.int32)
    assert temporaries(f, spec(1000, 256), ids) < 4 * ids.size * 256 / 3


@pytest.mark.parametrize("shape", [(64, 48_000), (1, 10**6)])
def test_a_recursive_filter_has_no_loop_and_stores_a_few_signals(shape):
    f = jax.value_and_grad(squared(xops.linear_filter), (0, 1, 2))
    program = compile_for_target(f, x := spec(*shape), spec(5), spec(5))
    assert program.loops == 0 and program.temporary_bytes < 12 * 4 * x.size


def test_a_chunked_map_follows_the_chunk_and_not_the_batch():
    def loss(weights, x):
        return xops.vectorized_map(
            lambda row: jnp.tanh(row @ weights).sum(), x, chunk_size=64
        ).sum()

    f = jax.value_and_grad(loss, (0, 1))
    assert temporaries(f, spec(8, 4096), spec(6400, 8)) < 6400 * 4096 * 4 / 10


def test_an_observer_stores_no_more_than_its_batch():
    observer = quant.Observer(method="percentile")
    assert temporaries(quant.Observer.update, observer, spec(2**22)) < 4 * 2**22


def test_a_lookup_dequantizes_only_its_rows():
    def look_up(table, ids):
        return table[ids]

    scheme, ids = quant.Scheme(jnp.int4, block=32), spec(64, dtype=jnp.int32)
    table = jax.eval_shape(partial(quant.quantize_weights, look_up, scheme), spec(50_000, 768), ids)
    assert temporaries(quant.autoquant(look_up, scheme), table, ids) < 1e6
