"""Every entry of the op table, and its gradient, through an accelerator's compiler."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quant
import xops
from benchmarks.ahead_of_time import TARGET, compile_for_target
from benchmarks.estimates import quantized, spec
from tests.table import ENTRIES
from tests.test_laws import all_at_once, each, first_call, pull_back
from tests.xops.indexing.test_deterministic import CALLS, arguments, with_gradient
from xops.extend import exact_divide, exact_multiply

on_gpu = pytest.mark.skipif(TARGET != "h100", reason="only a GPU has atomics, PTX and patches")


@each(ENTRIES)
def test_compiles_with_its_gradient_and_no_loop(entry):
    f, _, inputs = all_at_once(entry, x64=False)
    g, first = first_call(entry)
    program = compile_for_target(lambda inputs, xs: (f(inputs), pull_back(g, xs)), inputs, first)
    assert (program.loops > 0) == entry.loops


def test_a_loop_is_seen():
    assert compile_for_target(lambda x: xops.map(jnp.sin, x), spec(100, 8)).loops == 1


@on_gpu
@pytest.mark.parametrize("name", CALLS)
def test_deterministic_calls_have_no_float_atomics(name, rng):
    program = compile_for_target(with_gradient(CALLS[name]), *arguments(rng, 5000), keep_ptx=True)
    assert program.ptx
    assert program.float_atomics == []


@on_gpu
def test_float_atomics_are_seen(rng):
    _, indices, updates = arguments(rng, 5000)
    add = partial(xops.scatter_nd, shape=(3, 2))
    assert compile_for_target(add, indices, updates, keep_ptx=True).float_atomics


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("f", [exact_multiply, exact_divide])
def test_a_result_is_rounded_to_half_precision_before_it_is_widened(f, dtype):
    x = spec(4096, dtype=dtype)
    program = compile_for_target(lambda x, y: f(x, y).astype(np.float32) + 1, x, x)
    assert program.roundings_to(dtype) >= 1


def test_each_step_of_rounding_float16_to_places_is_rounded():
    x = spec(4096, dtype=np.float16)
    program = compile_for_target(lambda x: xops.round(x, 1).astype(np.float32) + 1, x)
    assert program.roundings_to(np.float16) >= 3  # The product, the quotient and the fallback.


def test_a_lost_rounding_is_seen():
    def plain(x):
        return (x * x).astype(jnp.bfloat16).astype(np.float32) + 1

    assert compile_for_target(plain, spec(4096)).roundings_to(jnp.bfloat16) == 0


@on_gpu
def test_an_exact_product_is_not_contracted_with_a_sum():
    x = spec(4096)
    program = compile_for_target(lambda x, y: exact_multiply(x, y) + x, x, x, keep_ptx=True)
    # The assembler may contract a `mul` or an `add` that names no rounding.
    arithmetic = set(re.findall(r"\t((?:mul|add|fma)\S*f32)", program.ptx))
    assert arithmetic == {"mul.rn.f32", "add.rn.f32"}


@on_gpu
def test_a_large_convolution_holds_no_patch_for_every_window():
    x, kernel = quantized(32, 128, 128, 16), quantized(5, 5, 16, 4, symmetric=True)

    def layer(x, kernel):
        return quant.conv(x, kernel, padding="same", out=x.params).values

    program = compile_for_target(layer, x, kernel)
    assert program.temporary_bytes < 6 * x.size  # All the patches are 25 times `x`.
    assert program.loops == 0


@on_gpu
@pytest.mark.parametrize("runtime", ["litert_xnnpack", "onnxruntime"])
def test_a_product_rescaled_in_float32_stores_at_most_the_int32_result_of_one_band(runtime):
    def layer(a, b):
        a_params, b_params, out = (
            quant.QParams(scale, zero_point, runtime=runtime)
            for scale, zero_point in [(0.1, 3), (np.linspace(1, 2, 4096)[None], 0), (50.0, -5)]
        )
        bias = np.arange(4096, dtype=np.int32)
        operands = quant.QArray(a, a_params), quant.QArray(b, b_params)
        return quant.matmul(*operands, bias, activation="relu", out=out).values

    a, b = (jax.ShapeDtypeStruct(shape, np.int8) for shape in [(8192, 512), (512, 4096)])
    assert compile_for_target(layer, a, b).temporary_bytes < 8192 * 4096


@on_gpu
@pytest.mark.parametrize("runtime", ["litert_reference", "tflite_micro", "onnxruntime"])
def test_any_other_large_product_stores_the_int32_result_of_one_band(runtime):
    a, b = quantized(8192, 512, runtime=runtime), quantized(512, 4096, axis=1, runtime=runtime)
    program = compile_for_target(lambda a, b: quant.matmul(a, b, out=a.params).values, a, b)
    assert program.temporary_bytes < 8192 * 4096
