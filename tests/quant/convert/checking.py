"""What every converted model must do."""

import jax
import numpy as np
import pytest

import quant
from tests.quant.models import raw
from tests.quant.oracles import run_tflite


def weights(*shape, seed=0):
    """Of a size that keeps activations near 1, with the output channels last."""
    values = np.random.default_rng([seed, *shape]).normal(size=shape)
    return (values / np.sqrt(np.prod(shape[:-1]))).astype(np.float32)


def batch(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=(16, *shape)).astype(np.float32)


def layers(model):
    """Such as "CONV_2D+relu PAD", read off the printed table."""
    rows = str(model).replace(" + ", "+").splitlines()[2:]
    return " ".join(row.split()[0] for row in rows if not row.startswith("input"))


def assert_faithful(model, fn, inputs, path, sqnr_db=22, has_floats=False):
    """The model is close to `fn`, and the saved file has its bits, at another batch size too."""
    outputs = model(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for got, want in zip(outputs, jax.tree.leaves(jax.jit(fn)(*inputs)), strict=True):
        if isinstance(got, quant.QArray) or got.dtype.kind == "f":
            assert quant.compare(got, want).sqnr_db > sqnr_db
        else:
            assert np.mean(got == want) > 0.9
    pytest.importorskip("ai_edge_litert")
    quant.tflite.save(model, path)
    codes = [
        raw(quant.quantize(x, p.params)) if x.dtype.kind == "f" and p.params else x
        for x, p in zip(inputs, model.inputs, strict=True)
    ]
    for got, want in zip(outputs, run_tflite(path.read_bytes(), codes, model.runtime), strict=True):
        if has_floats:  # A last bit can flip a code, where a float layer feeds a quantizer.
            real = quant.QArray(want, got.params) if isinstance(got, quant.QArray) else want
            assert np.array_equal(raw(got), want) or quant.compare(got, real).sqnr_db > sqnr_db + 10
        else:
            np.testing.assert_array_equal(raw(got), want, strict=True)
    return codes
