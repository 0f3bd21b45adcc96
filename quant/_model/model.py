"""`Model`: a graph with its constants, as a JAX function."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from quant._model import batches, chunks, execution, tables, weights
from quant._model.graph import Graph, is_8_bit
from quant._model.report import Report
from quant._tensor.comparison import compare
from quant._tensor.dispatch import carries_gradient
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops import extend


class Port(NamedTuple):
    """An input or output of a model. `params` is `None` unless it is quantized."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    params: QParams | None


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A network that computes what its runtime computes, under `jit`, `vmap` and `grad`.

    Get one from `quant.tflite.load` or `quant.convert`. It is an immutable pytree whose leaves
    are its stored constants, and it prints as a table of layers.

    An input is a float array, a `QArray`, or codes of exactly the input tensor's dtype. The
    batch may have any size: the result is that of running each example alone.
    """

    _graph: Graph
    _stored: Mapping[str, Array]
    _carriers: Mapping[str, Array]

    def __init__(self) -> None:
        raise TypeError("Model: make one with `quant.tflite.load` or `quant.convert`.")

    @property
    def runtime(self) -> str:
        """Whose arithmetic the model reproduces."""
        return self._graph.runtime

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The `name`, `shape`, `dtype` and `params` of each input."""
        return tuple(map(self._port, self._graph.inputs))

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The `name`, `shape`, `dtype` and `params` of each output."""
        return tuple(map(self._port, self._graph.outputs))

    def __call__(self, *inputs: Any) -> Any:
        """The output, or a tuple of several. A quantized one is a `QArray`."""
        results = self._evaluate(inputs, self._graph.outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def trace(self, *inputs: Any) -> dict[str, Any]:
        """The value of each input and of each layer's output, by tensor name."""
        names = (*self._graph.inputs, *(layer.output for layer in self._graph.layers))
        return dict(zip(names, self._evaluate(inputs, names), strict=True))

    def report(self, *inputs: Any) -> Report:
        """`quant.compare` of each layer's output against the same graph run in float.

        The float run uses the dequantized weights, so this shows the error that activations
        gather, up to and including each layer.
        """
        kinds = {layer.output: layer.kind for layer in self._graph.layers}
        arrays = batches.check_inputs(self._graph, inputs)
        return Report(dict(zip(kinds, _compare(self, arrays, tuple(kinds)), strict=True)), kinds)

    def weights(self) -> dict[str, Array]:
        """The real value of each constant, by tensor name, in LiteRT's layout."""
        return weights.decode(self._graph, self._stored, self._carriers)

    def with_weights(self, weights: Mapping[str, Any]) -> "Model":
        """A model with these float weights, quantized at the scales that it already has.

        The gradient passes straight through, and is zero where a weight lies outside its range.
        Weights that are left out, or that `weights()` gave and nothing changed, keep their bits.
        """
        if not isinstance(weights, Mapping):
            raise TypeError(
                "with_weights: `weights` must map tensor names to arrays, as `weights()` does, "
                f"got {type(weights).__name__}."
            )
        return self._replace({name: self._check_weight(name, w) for name, w in weights.items()})

    def __repr__(self) -> str:
        return f"{self._heading()}\n{tables.as_text(self._rows(), labels=3)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._heading()}</p>{tables.as_html(self._rows(), labels=3)}"

    def tree_flatten_with_keys(self) -> tuple[Any, Graph]:
        leaves = (GetAttrKey("stored"), self._stored), (GetAttrKey("carriers"), self._carriers)
        return leaves, self._graph

    @classmethod
    def tree_unflatten(cls, graph: Graph, leaves: Any) -> "Model":
        return assemble_model(graph, *leaves)

    def _evaluate(self, inputs: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
        arrays = batches.check_inputs(self._graph, inputs)
        differentiable = carries_gradient([*arrays, *self._carriers.values()]) or (
            carries_gradient(list(self._stored.values()))
        )
        return _evaluate(self, arrays, names, differentiable)

    def _replace(self, new: dict[str, Array]) -> "Model":
        differentiable = carries_gradient(list(new.values()))
        codes, carriers = weights.encode(self._graph, self._stored, new, differentiable)
        kept = {name: carrier for name, carrier in self._carriers.items() if name not in new}
        return assemble_model(self._graph, {**self._stored, **codes}, kept | carriers)

    def _check_weight(self, name: str, given: Any) -> Array:
        if name not in self._stored:
            raise ValueError(
                f"with_weights: the model has no weight {name!r}. Use the names of `weights()`."
            )
        weight, shape = jnp.asarray(given), self._graph.tensors[name].shape
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise TypeError(f"with_weights: {name!r} must hold real floats, got {weight.dtype}.")
        if weight.shape != shape:
            raise ValueError(f"with_weights: {name!r} must have shape {shape}, got {weight.shape}.")
        value = extend.known(weight) if self._graph.tensors[name].scale else None
        if value is not None and not np.isfinite(value).all():
            raise ValueError(f"with_weights: {name!r} must be finite, got NaN or infinity.")
        return weight

    def _port(self, name: str) -> Port:
        tensor = self._graph.tensors[name]
        params = self._graph.params(name) if is_8_bit(tensor) else None
        return Port(name, tensor.shape, tensor.dtype, params)

    def _count(self, names: Any) -> int:
        tensors = [self._graph.tensors[name] for name in names if name in self._stored]
        return sum(int(np.prod(tensor.shape)) for tensor in tensors)

    def _heading(self) -> str:
        layers = len(self._graph.layers)
        return f"Model: {layers} layers, {self._count(self._stored):,} weights, {self.runtime}"

    def _rows(self) -> tables.Rows:
        def row(label: str, name: str, count: int = 0) -> list[str]:
            tensor = self._graph.tensors[name]
            scale = f"{tensor.scale[0]:.4g}" if tensor.scale else ""
            zero_point = "".join(map(str, tensor.zero_point))
            return [label, name, str(tensor), scale, zero_point, f"{count:,}" if count else ""]

        rows = [["layer", "tensor", "type", "scale", "zero point", "weights"]]
        rows += [row("input", name) for name in self._graph.inputs]
        for layer in self._graph.layers:
            label = " + ".join(filter(None, [layer.kind, layer.options.get("activation")]))
            rows.append(row(label, layer.output, self._count(layer.inputs)))
        return rows


def assemble_model(graph: Graph, stored: Any, carriers: Any = None) -> Model:
    """A model from its constants as LiteRT stores them, and the carriers of their gradients."""
    model = object.__new__(Model)
    model._graph, model._stored, model._carriers = graph, stored, carriers or {}
    return model


@partial(jax.jit, static_argnames=["names", "differentiable"])
def _evaluate(
    model: Model, inputs: Sequence[Any], names: tuple[str, ...], differentiable: bool
) -> list[Any]:
    graph = model._graph
    constants = weights.operands(graph, model._stored, model._carriers)

    def run(given: Mapping[str, Any]) -> list[Any]:
        values = execution.run(graph, {**constants, **given})
        results = [values[name] for name in names]
        return [y.detach() if isinstance(y, QArray) and not differentiable else y for y in results]

    given = batches.split(graph, inputs)
    inferring = names == graph.outputs and not model._carriers
    results = chunks.run_in_chunks(graph, run, given) if inferring else run(given)
    return [batches.join(graph, name, y, inputs) for name, y in zip(names, results, strict=True)]


@partial(jax.jit, static_argnames="names")
def _compare(model: Model, inputs: Sequence[Any], names: tuple[str, ...]) -> list[Any]:
    graph = model._graph
    constants = {name: weight[None] for name, weight in model.weights().items()}
    reals = execution.run_in_float(graph, constants | batches.split_real(graph, inputs))
    actual = _evaluate(model, inputs, names, False)
    return [
        compare(y, batches.join(graph, n, reals[n], inputs))
        for n, y in zip(names, actual, strict=True)
    ]
