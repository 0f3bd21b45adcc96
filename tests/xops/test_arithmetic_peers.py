"""Arithmetic against ONNX's node cases and PyTorch."""

import jax
import numpy as np
import pytest

import xops
from tests.helpers import assert_same
from tests.onnx_cases import node_cases


def test_every_onnx_node_case():
    cases = node_cases("Mod", "Round", "Floor", "Ceil")
    assert len(cases) == 24
    for case in cases:
        modulo = "fmod" if case.attributes.get("fmod") else "remainder"
        f = getattr(xops, modulo if case.op_type == "Mod" else case.op_type.lower())
        with jax.enable_x64(True):
            assert_same(f(*case.inputs), case.outputs)


@pytest.mark.parametrize("name", ["remainder", "fmod"])
def test_values_and_gradients_are_pytorchs(rng, name):
    torch = pytest.importorskip("torch")
    x, y, cotangent = (rng.normal(size=(3, 1000)) * [[30], [1], [1]]).astype(np.float32)
    tensors = [torch.tensor(v, requires_grad=True) for v in (x, y)]
    expected = getattr(torch, name)(*tensors)
    gradients = torch.autograd.grad(expected, tensors, torch.tensor(cotangent))
    value, pull = jax.vjp(getattr(xops, name), x, y)
    np.testing.assert_array_equal([value, *pull(cotangent)], [expected.detach(), *gradients])
