"""Assertions and compiler probes that many tests share."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, Mesh

import xops_grad

ACCELERATORS = ("cuda", "tpu")
# Listed, since a new JAX may name a dtype before XLA can compile it.
TINY_FLOATS = [
    "float4_e2m1fn",
    *[f"float8_{name}" for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")],
    *[f"float8_{name}" for name in ("e5m2", "e5m2fnuz", "e8m0fnu")],
]


def assert_same(actual, expected):
    """Equal structure, shapes, dtypes and bits, except that any NaN equals any other."""
    for got, want in _pairs(actual, expected):
        if jnp.issubdtype(want.dtype, jnp.floating):
            got, want = got.astype(np.float64), want.astype(np.float64)
            zeros = (want == 0) & (got == 0)
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))
        np.testing.assert_array_equal(got, want)


def assert_near(actual, expected):
    """Like `assert_same`, but floats may differ by the rounding of a sum."""
    for got, want in _pairs(actual, expected):
        if not jnp.issubdtype(want.dtype, jnp.floating):
            np.testing.assert_array_equal(got, want)
            continue
        # Half-precision results are rounded once, so they get one unit in the last place.
        tolerance = float(jnp.finfo(want.dtype).eps) * (1 if want.itemsize == 2 else 16)
        floor = 16 * float(np.finfo(np.float64 if want.itemsize == 8 else np.float32).eps)
        got, want = got.astype(np.float64), want.astype(np.float64)
        size = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=floor * size)


def _pairs(actual, expected):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        yield got, want


def skipped_by_check_op(f, *args):
    """Run `check_op`, and return the names of the checks that it skipped because of `f`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        xops_grad.check_op(f, *args)
    reports = [str(w.message) for w in caught if str(w.message).startswith("check_op:")]
    skipped = set(re.findall(r"^- (.*?):", "\n".join(reports), flags=re.MULTILINE))
    return skipped - {"collectives"} if jax.device_count() == 1 else skipped


def exported(f, platform, *args):
    """`f` exported for `platform`, in a form that the CPU agrees to run."""
    anywhere = [export.DisabledSafetyCheck.platform()]
    return export.export(jax.jit(f), platforms=[platform], disabled_checks=anywhere)(*args)


def device_for(platform):
    """JAX's default device if it is of this platform, and otherwise the CPU."""
    own = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    return jax.devices(None if platform == own else "cpu")[0]


def run_lowering(f, platform, *args):
    """Run the lowering of `f` for `platform`: on such a device if there is one, or on the CPU."""
    with jax.default_device(device_for(platform)):
        return exported(f, platform, *args).call(*args)


def assert_fits_accelerators(lowering, loops=False, draws=False):
    """An export has no 64-bit tensor, serial loop or lossy matmul, nor an integer convolution
    unless it is for a TPU. The options are those of an `Entry`."""
    module = lowering.mlir_module()
    for line in module.splitlines():
        # Attributes such as padding are 64-bit without being data.
        data = re.sub(r"= dense<[^>]*> : tensor<[^>]*>(?=[,}])|array<i64[^>]*>", "", line)
        wide = "f64|i64" if draws else "f64|u?i64"
        assert not re.search(rf"tensor<(\S*x)?({wide})>", data), line
        assert loops or "stablehlo.while" not in line, line
        if "stablehlo.convolution" in line or "stablehlo.dot_general" in line:
            if re.search(r"x?u?i\d+>\) ->", line):
                assert "convolution" not in line or lowering.platforms == ("tpu",), line
            else:
                assert "HIGHEST" in line, line


def mesh(kind=AxisType.Explicit, **sizes):
    """A mesh of CPU devices, such as `mesh(x=2, y=2)`."""
    shape = tuple(sizes.values())
    devices = np.array(jax.devices("cpu")[: np.prod(shape)])
    if devices.size < np.prod(shape):
        pytest.skip(f"a mesh of {shape} needs more CPU devices: unset JAX_NUM_CPU_DEVICES")
    return Mesh(devices.reshape(shape), tuple(sizes), axis_types=(kind,) * len(sizes))


def collectives(compiled):
    """The lines of a compiled program that communicate."""
    pattern = r"(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("
    return [line.strip() for line in compiled.as_text().splitlines() if re.search(pattern, line)]
