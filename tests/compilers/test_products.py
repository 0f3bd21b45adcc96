"""What a large layer under `autoquant` runs on, and what it stores."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import quant
from benchmarks.ahead_of_time import TARGET, compile_for_target
from benchmarks.estimates import quantized, spec
from quant import Scheme

TERMS, COLUMNS = 4096, 14336
FEW_ROWS = 16
SCHEMES = {
    "int8": Scheme(),
    "int8 by int8": Scheme(jnp.int8, jnp.int8),
    "int4 by int4": Scheme(jnp.int4, jnp.int4),
    "int4 blocks of 32": Scheme(jnp.int4, block=32),
    "int4 blocks of 128 by int8": Scheme(jnp.int4, jnp.int8, block=128),
}
# The rows, the dtype, and whether the weights are stored as `(columns, terms)`.
CALLS = [(1, "bfloat16", False), (16, "float32", True), (512, "bfloat16", True)]


def compiled_layer(scheme, rows, dtype, transposed=False, precision=None):
    def layer(weights, x):
        return jnp.matmul(x, weights.T if transposed else weights, precision=precision)

    weights = spec(*(TERMS, COLUMNS)[:: -1 if transposed else 1], dtype=dtype)
    x = spec(rows, TERMS, dtype=dtype)
    stored = jax.eval_shape(partial(quant.quantize_weights, layer, scheme), weights, x)
    return compile_for_target(quant.autoquant(layer, scheme), stored, x, keep_ptx=True)


@pytest.mark.parametrize(
    ("name", "rows", "dtype", "transposed"),
    [
        *((name, *call) for name in SCHEMES for call in CALLS),
        ("int8", 4096, "bfloat16", False),
        ("int8 by int8", 4096, "bfloat16", False),
        ("int4 blocks of 32", 16, "bfloat16", False),
        ("int4 blocks of 32", 128, "float16", False),
        ("int4 blocks of 32", 128, "float32", False),
    ],
)
def test_a_layer_uses_tensor_cores_and_stores_little(name, rows, dtype, transposed):
    scheme = SCHEMES[name]
    program = compiled_layer(scheme, rows, dtype, transposed)
    codes = TERMS * COLUMNS * jnp.iinfo(scheme.weights).bits // 8
    assert program.temporary_bytes < 2 * (codes if rows <= FEW_ROWS else TERMS * COLUMNS)
    assert program.loops == 0
    if TARGET == "h100" and rows >= FEW_ROWS:
        floats = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32"}[dtype]
        as_integers = scheme.activations and (scheme.block is None or rows <= FEW_ROWS)
        assert program.tensor_cores == {"s8" if as_integers else floats}


def test_the_highest_precision_is_kept():
    program = compiled_layer(Scheme(), 64, "float32", precision="highest")
    assert program.tensor_cores == set()


@pytest.mark.parametrize(("subscripts", "size"), [("hd,thd->ht", 128), ("ht,thd->hd", 8192)])
def test_a_token_reads_a_cache_without_a_copy(subscripts, size):
    cache = quantized(8192, 32, 128, axis=(0, 1), symmetric=True).detach()
    token = spec(32, size, dtype=jnp.bfloat16)
    program = compile_for_target(partial(quant.einsum, subscripts), token, cache)
    assert program.temporary_bytes < cache.size / 4
