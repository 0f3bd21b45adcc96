"""A model's constants in their three forms: a runtime's, the pytree's leaves, and float weights.

A leaf differs from the runtime's constant for int64, which JAX usually lacks: plain integers are
held as int32, and a bias as pairs of int32 words, the low one first. It also differs for int4,
which NumPy's files cannot hold: those codes are held as int8.
"""

from collections.abc import Iterable, Mapping
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops
from quant._arrays.quantize import fake_quantize, quantize
from quant._graph.graph import Graph, Holder, Weight
from quant._graph.layers import Weighted
from quant._graph.layers.base import Operand
from quant._graph.tensor import Shape, Tensor
from quant._ops.linear.bias import Bias, quantize_wide_bias
from quant._tensor.formats import format_of
from quant._tensor.gradient import graft
from quant._tensor.layout import fit, fit_blocks
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble
from xops import extend

Arrays = Mapping[str, Array]

BIAS_LIMIT = 2**30
"""A new bias's codes stay below this, which leaves half of int32 to the sum of products."""


def leaf_type(tensor: Tensor) -> tuple[Shape, np.dtype]:
    """The shape and dtype of a constant's leaf."""
    if tensor.dtype != np.int64:
        return tensor.shape, format_of(
            tensor.dtype
        ).unpacked_dtype if tensor.is_quantized else tensor.dtype
    return (*tensor.shape, 2) if tensor.scale else tensor.shape, np.dtype(np.int32)


def to_leaf(tensor: Tensor, value: np.ndarray) -> np.ndarray:
    """The leaf for a constant, or a `NotImplementedError` if it cannot hold it."""
    if tensor.dtype != np.int64:
        return value.astype(leaf_type(tensor)[1], copy=False) if tensor.is_quantized else value
    if tensor.scale:
        return np.stack([value, value >> 32], axis=-1).astype(np.int32)
    if (value.astype(np.int32) != value).any():
        raise NotImplementedError(f"integers beyond int32, in tensor {tensor.name!r}")
    return value.astype(np.int32)


def from_leaf(tensor: Tensor, leaf: np.ndarray) -> np.ndarray:
    """The constant that `to_leaf` was given."""
    if tensor.dtype == np.int64 and tensor.scale:
        return leaf[..., 1].astype(np.int64) << 32 | leaf[..., 0].astype(np.uint32)
    return leaf.astype(tensor.dtype, copy=False)


def real_constants(graph: Graph, constants: Iterable[str]) -> list[str]:
    """The constants that could be weights, unlike indices, settings and the first values of state.

    Nor could an epsilon: one step of an optimizer can make it negative, and the result NaN.
    """
    tensors = (graph.tensors[name] for name in constants if name not in graph.epsilons)
    return [tensor.name for tensor in tensors if tensor.is_real and not tensor.fixed]


def trainable(graph: Graph, constants: Iterable[str]) -> dict[str, Weight]:
    """The weights among some constants, by name. Without a list in the graph, all real ones are."""
    names = real_constants(graph, constants)
    if graph.weights is None:
        return {name: Weight(name) for name in names}
    listed = {weight.name: weight for weight in graph.weights}
    return {name: listed[name] for name in names if name in listed}


def for_each_tensor(graph: Graph, stored: Arrays, given: Arrays) -> dict[str, Array]:
    """The real values of each tensor that holds one of the `given` weights.

    Masked entries keep their values. So do those of a copy whose weight has not moved, since it
    may have a finer scale.
    """
    reals = {}
    for name, weight in trainable(graph, given).items():
        new, old = given[name].astype(jnp.float32), _real(graph.tensors[name], stored[name])
        reals[name] = new = jnp.where(weight.mask(new.shape), old, new) if weight.masked else new
        for copy in weight.copies:
            moved, before = _held_by(graph, copy, new), _held_by(graph, copy, old)
            own = _real(graph.tensors[copy.name], stored[copy.name])
            kept = jnp.where(moved == before, own, moved)
            reals[copy.name] = graft(jax.lax.stop_gradient(kept), moved)
    return reals


def check_copies(op: str, graph: Graph, given: Arrays) -> None:
    """Raise a `ValueError` if a copy of a shared weight is given values that the weight is not."""
    for name in given.keys() & graph.shared.keys():
        weight = graph.shared[name]
        if name == weight.name:
            continue
        if weight.name in given:
            wanted = _held_by(graph, weight.holders[name], given[weight.name])
            # Copies are rounded at scales of their own.
            differs = extend.known(abs(given[name] - wanted).max() > abs(wanted).max() / 50)
            if differs is not None and not differs:
                continue
        raise ValueError(
            f"{op}: {name!r} shares the weight {weight.name!r}, and cannot have values of its own. "
            "Leave it out."
        )


def _held_by(graph: Graph, holder: Holder, weight: Array) -> Array:
    """The entries of a weight that a tensor holds, in that tensor's shape."""
    shape = graph.tensors[holder.name].shape
    run = weight.ravel()[holder.start : holder.start + prod(shape)]
    return run.reshape(shape[::-1]).T if holder.transposed else run.reshape(shape)


def _written_scalars(graph: Graph) -> set[str]:
    """The single numbers of a converted graph that lists no weights, which get no gradient."""
    if graph.source is not None or graph.weights is not None:
        return set()
    nodes = (node for node in graph.nodes if not isinstance(node.layer, Weighted))
    names = {name for node in nodes for name in node.operands.values()}
    names -= {*graph.fed, *graph.computed}
    return {name for name in names if prod(graph.tensors[name].shape) == 1}


def with_params(graph: Graph, name: str, codes: Array, carrier: Array | None) -> QArray:
    """Codes as the value of a tensor, with the graph's own parameters.

    Those are on the host, where multipliers can be worked out while tracing.
    """
    return assemble(codes, fit("Model", graph.params(name), codes.shape), carrier)


def operands(graph: Graph, stored: Arrays, carriers: Arrays) -> dict[str, Operand]:
    """The constants as layers take them. A carrier's tangent is that of its real values."""
    leaves = {**stored, **_float_leaves(graph, stored)}

    def operand(name: str) -> Operand:
        tensor, leaf, carrier = graph.tensors[name], leaves[name], carriers.get(name)
        if tensor.kind == "int4":
            own = graph.params(name)
            params = QParams(
                own.scale, own.zero_point, np.int8, runtime=own.runtime, block=own.block
            )
            return assemble(leaf, fit_blocks("Model", params, leaf.shape), carrier)
        if tensor.is_quantized:
            return with_params(graph, name, leaf, carrier)
        if not tensor.scale:
            value = _real(tensor, leaf)
            return value if carrier is None else graft(value, carrier)
        if tensor.dtype == np.int64:
            return Bias(leaf[..., 0], carrier, leaf[..., 1])
        return leaf if carrier is None else Bias(leaf, carrier)

    return {name: operand(name) for name in stored}


def _float_leaves(graph: Graph, stored: Arrays) -> dict[str, Array]:
    """The leaves that `grad` of a model reaches, with a gradient only where they train.

    The copies of a weight get equal shares of its gradient, so that they stay equal.
    """
    if graph.weights is None:
        return {}
    floats = [name for name in stored if graph.tensors[name].dtype.kind == "f"]
    leaves = {name: jax.lax.stop_gradient(stored[name]) for name in floats}
    for weight in graph.weights:
        holders = [holder for holder in weight.holders.values() if holder.name in leaves]
        if not (weight.masked or weight.copies):
            leaves |= {holder.name: stored[holder.name] for holder in holders}
        elif holders:
            mean = _mean_of_copies(graph.tensors[weight.name].shape, holders, stored)
            mean = jnp.where(weight.mask(mean.shape), 0, mean) if weight.masked else mean
            leaves |= {x.name: graft(leaves[x.name], _held_by(graph, x, mean)) for x in holders}
    return leaves


def _mean_of_copies(shape: Shape, holders: Iterable[Holder], stored: Arrays) -> Array:
    total, count = jnp.zeros(prod(shape), jnp.float32), np.zeros(prod(shape), np.float32)
    for name, transposed, start in holders:
        run = (stored[name].T if transposed else stored[name]).ravel()
        total += jnp.pad(run, (start, total.size - start - run.size))
        count[start : start + run.size] += 1
    return (total / np.maximum(count, 1)).reshape(shape)


@partial(jax.jit, static_argnames="graph")
def decode(graph: Graph, stored: Arrays, carriers: Arrays) -> dict[str, Array]:
    """The real value of each constant. Plain integers and truth values stay as they are."""
    reals = {name: _real(graph.tensors[name], leaf) for name, leaf in stored.items()}
    return reals | {name: graft(reals[name], carrier) for name, carrier in carriers.items()}


@partial(jax.jit, static_argnames=["graph", "differentiable"])
def encode(
    graph: Graph, stored: Arrays, weights: Arrays, differentiable: bool
) -> tuple[dict[str, Array], dict[str, Array]]:
    """New leaves for `weights` and their copies, at the graph's scales, and their carriers."""
    leaves, carriers, scalars = {}, {}, _written_scalars(graph)
    for name, real in for_each_tensor(graph, stored, weights).items():
        tensor = graph.tensors[name]
        real = jax.lax.stop_gradient(real) if name in scalars else real
        if tensor.kind == "float32":
            leaves[name] = real
            continue
        new, carriers[name] = _round(graph, tensor, real, stored[name])
        # A float32 cannot name every int32 code, so a weight that has not moved keeps its own.
        unmoved = real == _real(tensor, stored[name])
        unmoved = unmoved[..., None] if tensor.dtype == np.int64 else unmoved
        # Stored, or a depthwise layer would round its weights again for every pixel.
        leaves[name] = extend.materialize(jnp.where(unmoved, stored[name], new))
    return leaves, carriers if differentiable else {}


def _round(graph: Graph, tensor: Tensor, real: Array, old: Array) -> tuple[Array, Array]:
    """The leaf nearest to `real`, and what carries its gradient."""
    if tensor.is_quantized:
        # LiteRT's optimized kernels count on symmetric weights avoiding the lowest code.
        narrow = jnp.issubdtype(tensor.dtype, jnp.signedinteger) and not any(tensor.zero_point)
        codes = quantize(real, graph.params(tensor.name, narrow and not tensor.block)).values
        return codes.astype(old.dtype), fake_quantize(real, graph.params(tensor.name))
    if tensor.kind == "float16":
        largest = float(np.finfo(np.float16).max)
        held = jnp.where(abs(real) > largest, jnp.sign(real) * largest, real)
        return extend.materialize(jax.lax.stop_gradient(held).astype(jnp.float16)), held
    if tensor.dtype == np.int64:
        bias = quantize_wide_bias(real, _scale(tensor), 1.0, graph.runtime)
        return jnp.stack([jnp.asarray(bias.codes), jnp.asarray(bias.high)], axis=-1), real
    rounded = xops.round(extend.exact_divide(real, _scale(tensor)), mode="half_away")
    limit = jnp.maximum(abs(old.astype(jnp.float32)), BIAS_LIMIT)
    return jnp.clip(rounded, -limit, limit).astype(jnp.int32), real


def _scale(tensor: Tensor) -> np.ndarray:
    return tensor.along_channels(np.array(tensor.scale, np.float32))


def _real(tensor: Tensor, leaf: Array) -> Array:
    """The real values of a stored constant."""
    if not tensor.scale:
        dtype = np.float32 if tensor.is_real else jax.dtypes.canonicalize_dtype(tensor.dtype)
        return leaf.astype(dtype)
    if tensor.block:
        blocks = leaf.astype(jnp.float32).reshape(len(leaf), -1, tensor.block)
        return extend.exact_multiply(blocks, _scale(tensor)[..., None]).reshape(leaf.shape)
    if tensor.dtype == np.int64:
        low, high = jnp.unstack(leaf, axis=-1)  # The low word is signed, so that nothing cancels.
        steps = (high - (low >> 31)).astype(jnp.float32) * 2.0**32 + low.astype(jnp.float32)
    else:
        zero_point = tensor.along_channels(np.array(tensor.zero_point, np.int32))
        steps = (leaf.astype(jnp.int32) - zero_point).astype(jnp.float32)
    return extend.exact_multiply(steps, _scale(tensor))
