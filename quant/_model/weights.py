"""Between the constants that a model stores and the float weights that train."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops
import xops_grad
from quant import _ops
from quant._graph.graph import Graph
from quant._graph.layers.base import Operand
from quant._graph.tensor import Tensor
from quant._model import execution
from xops import extend

Arrays = Mapping[str, Array]

BIAS_LIMIT = 2**30
"""A new bias's codes stay below this, which leaves half of int32 to the sum of products."""


def operands(graph: Graph, stored: Arrays, carriers: Arrays) -> dict[str, Operand]:
    """The constants as layers take them. A carrier's tangent is that of its real values."""

    def operand(name: str) -> Operand:
        codes, carrier = stored[name], carriers.get(name)
        if graph.tensors[name].is_quantized:
            return execution.with_params(graph, name, codes, carrier)
        return codes if carrier is None else _ops.Bias(codes, carrier)

    return {name: operand(name) for name in stored}


@partial(jax.jit, static_argnames="graph")
def decode(graph: Graph, stored: Arrays, carriers: Arrays) -> dict[str, Array]:
    """The real value of each constant."""
    reals = {name: _real(graph.tensors[name], codes) for name, codes in stored.items()}
    graft = xops_grad.surrogate(lambda real, _: real, lambda _, carrier: carrier)
    return reals | {name: graft(reals[name], carrier) for name, carrier in carriers.items()}


@partial(jax.jit, static_argnames=["graph", "differentiable"])
def encode(
    graph: Graph, stored: Arrays, weights: Arrays, differentiable: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    """New codes for `weights`, at the graph's scales, and their carriers."""
    codes, carriers = {}, {}
    for name, given in weights.items():
        tensor, real = graph.tensors[name], given.astype(jnp.float32)
        if not tensor.scale:
            codes[name] = real
            continue
        if tensor.is_quantized:
            # LiteRT's optimized kernels count on symmetric weights avoiding the lowest code.
            narrow = jnp.issubdtype(tensor.dtype, jnp.signedinteger) and not any(tensor.zero_point)
            new = _ops.quantize(real, graph.params(name, narrow)).values
            carrier = _ops.fake_quantize(real, graph.params(name))
        else:
            rounded = xops.round(extend.exact_divide(real, _scale(tensor)), mode="half_away")
            limit = jnp.maximum(abs(stored[name].astype(jnp.float32)), BIAS_LIMIT)
            new, carrier = jnp.clip(rounded, -limit, limit).astype(jnp.int32), real
        # A float32 cannot name every int32 code, so a weight that has not moved keeps its own.
        codes[name] = jnp.where(real == _real(tensor, stored[name]), stored[name], new)
        carriers[name] = carrier
    return codes, carriers if differentiable else {}


def bias_scale(x: Tensor, weights: Tensor) -> np.ndarray:
    """The scale of a layer's accumulator, kept within float32's normal range."""
    smallest = np.finfo(np.float32).tiny
    return np.clip(np.multiply(x.scale, weights.scale), smallest, 1e29).astype(np.float32)


def _scale(tensor: Tensor) -> np.ndarray:
    return tensor.along_channels(np.array(tensor.scale, np.float32))


def _real(tensor: Tensor, codes: Array) -> Array:
    """The real values of a stored constant."""
    if not tensor.scale:
        return codes
    steps = codes.astype(jnp.int32) - tensor.along_channels(np.array(tensor.zero_point, np.int32))
    return extend.exact_multiply(steps.astype(jnp.float32), _scale(tensor))
