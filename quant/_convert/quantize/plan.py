"""Each layer's precision, and the dtypes that it gives the layer's tensors."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from quant._convert.calibrate.calibration import Calibration
from quant._convert.float_model import FLOAT32, INT8, INT16, FloatModel
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.target import Target
from xops import extend

Precision: TypeAlias = str | Callable[[str, str], str]
"""What `convert` takes: a precision, or a function from a layer's name and type to one."""

Plan: TypeAlias = Mapping[str, str]
"""Each layer's precision, under the name of its first result."""

_ACTIVATIONS = {"int8": INT8, "int16": INT16, "dynamic": FLOAT32, "float32": FLOAT32}


def check(precision: Precision) -> None:
    """Raise unless this is a precision or a function."""
    if not callable(precision):
        extend.check_choice("convert", "precision", precision, list(_ACTIVATIONS))


def plan_for(graph: Graph, precision: Precision, target: Target) -> dict[str, str]:
    """What the user asks for. A `QUANTIZE` has no precision: it serves the layers around it."""
    plan = {}
    for node in graph.nodes:
        if isinstance(node.layer, layers.Quantize):
            continue
        name = node.results[0]
        plan[name] = precision(name, node.layer.label) if callable(precision) else precision
        if not isinstance(plan[name], str) or plan[name] not in _ACTIVATIONS:
            raise ValueError(
                f"convert: `precision` must give one of {list(_ACTIVATIONS)} for every layer, got "
                f"{plan[name]!r} for {name!r}."
            )
        is_hybrid = plan[name] == "dynamic" and isinstance(node.layer, layers.Weighted)
        if is_hybrid and not target.limits(graph.runtime).has_hybrids:
            raise ValueError(
                f'convert: {graph.runtime} has no kernels for the precision "dynamic", got it for '
                f'{name!r}. Choose "int16" or "float32".'
            )
    return plan


def flat_softmaxes(model: FloatModel, calibration: Calibration, target: Target) -> list[Node]:
    """The softmaxes with a row that comes close to aborting the int8 kernel."""
    limit, sums = target.limits(model.graph.runtime).softmax_sum, calibration.largest_sums
    return [node for node in model.graph.nodes if sums.get(node.results[0], 0) > 0.9 * limit]


def activation_dtype(model: FloatModel, node: Node, precision: str, target: Target) -> np.dtype:
    """The dtype that a layer computes in."""
    if isinstance(node.layer, layers.Gather) and node.operands["x"] in model.constants:
        return FLOAT32 if precision == "float32" else INT8  # A table is held as weights are.
    has_no_kernel = isinstance(node.layer, target.limits(model.graph.runtime).without_int16)
    return FLOAT32 if precision == "int16" and has_no_kernel else _ACTIVATIONS[precision]


def constant_dtype(node: Node, role: str, precision: str, activations: np.dtype) -> np.dtype:
    """The dtype of a constant operand. An integer bias goes by that of the activations."""
    if isinstance(node.layer, layers.Weighted) and role == "weights":
        return FLOAT32 if precision == "float32" else INT8
    is_slope = isinstance(node.layer, layers.Prelu) and role == "b"
    return INT8 if is_slope and activations == INT16 else activations
