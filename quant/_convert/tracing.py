"""A function as a flat graph of primitives, with calls inlined and constants folded."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Primitives whose value is their first operand.
_TRANSPARENT = {
    "copy",
    "device_put",
    "name",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
    "xops_surrogate",
}
_LAYOUT = {"broadcast_in_dim", "reshape", "rev", "squeeze", "transpose"}
# These hold a jaxpr without being a call of it.
_NOT_CALLS = ("scan", "while", "cond", "reduce", "scatter", "select_and")
_LIBRARIES = ("jax", "flax", "equinox", "haiku", "jaxtyping", "xops", "xops_grad", "quant")


@dataclass(eq=False)
class Node:
    """One array of the traced function.

    Attributes:
        op: The primitive that makes it, or "input" or "constant".
        where: The user's line that calls the primitive.
        order: Larger than that of every node it depends on.
        value: A constant's value.
        steps: For a constant from `fake_quantize`, the scale of each element, or NaN if its
            zero point rules out symmetric weights.
    """

    op: str
    shape: tuple[int, ...]
    dtype: Any
    inputs: Sequence["Node"] = ()
    params: dict[str, Any] = field(default_factory=dict)
    where: str = ""
    order: int = 0
    value: Any = None
    steps: np.ndarray | None = None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


class Tracing:
    """The nodes for the inputs and outputs of a closed jaxpr."""

    def __init__(self, closed: Any):
        self._count = 0
        self.lossy = False  # Whether anything rounds more coarsely than float32 does.
        self.inputs = [Node("input", aval.shape, aval.dtype) for aval in closed.in_avals]
        self.outputs = self._inline(closed, self.inputs, "", trusted=True)

    def _inline(self, called: Any, args: Sequence[Node], caller: str, trusted: bool) -> list[Node]:
        jaxpr = getattr(called, "jaxpr", called)
        consts = map(_constant, getattr(called, "consts", ()))
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Any) -> Node:
            if isinstance(atom, core.Var):
                return nodes[atom]
            return _constant(np.asarray(atom.val, atom.aval.dtype))

        for equation in jaxpr.eqns:
            # JAX caches the jaxpr of a library function, with the lines of its first caller.
            lines = _user_lines(equation)
            where = lines[0] if lines and (trusted or caller in lines) else caller
            results = self._apply(equation, [read(atom) for atom in equation.invars], where)
            nodes.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Node], where: str) -> Sequence[Node]:
        op, params, avals = (
            equation.primitive.name,
            equation.params,
            [v.aval for v in equation.outvars],
        )
        if op == "cond" and inputs[0].is_constant:
            called, inputs = [params["branches"][int(inputs[0].value)]], inputs[1:]
        else:
            called = (
                [] if op.startswith(_NOT_CALLS) else [p for p in params.values() if _is_jaxpr(p)]
            )
        if len(called) == 1:
            return self._inline(called[0], inputs, where, _is_users(called[0]))
        if op == "optimization_barrier":
            return inputs
        if op in _TRANSPARENT and len(avals) == 1:
            return inputs[:1]
        if all(node.is_constant for node in inputs) and not equation.effects:
            return _fold(equation, inputs)
        self.lossy |= op == "xops_fake_quantize" or any(map(_is_half, avals))
        if op == "convert_element_type" and _is_float(avals[0]) and _is_float(inputs[0]):
            return inputs
        self._count += 1
        return [
            Node(op, aval.shape, aval.dtype, inputs, params, where, self._count) for aval in avals
        ]


def _is_jaxpr(param: Any) -> bool:
    return isinstance(param, core.Jaxpr | core.ClosedJaxpr)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _is_half(x: Any) -> bool:
    return _is_float(x) and x.dtype.itemsize < 4


def _constant(value: Any, steps: np.ndarray | None = None) -> Node:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("convert: `fn` closes over a traced value. Convert outside jit and grad.")
    aval: Any = jax.typeof(value)
    return Node("constant", aval.shape, aval.dtype, value=value, steps=steps)


def _fold(equation: Any, inputs: Sequence[Node]) -> list[Node]:
    primitive, params = equation.primitive, equation.params
    results = primitive.bind(*[node.value for node in inputs], **params)
    if primitive.multiple_results:
        return [_constant(value) for value in results]
    steps = None
    if primitive.name == "xops_fake_quantize" and "vmaps" not in params:
        _, scale, zero_point = (np.asarray(node.value) for node in inputs)
        symmetric = zero_point == (128 if params["dtype"] == np.uint8 else 0)
        steps = np.broadcast_to(np.where(symmetric, scale, np.float32("nan")), results.shape)
    elif primitive.name == "convert_element_type":
        steps = inputs[0].steps
    elif primitive.name in _LAYOUT and inputs[0].steps is not None:
        steps = np.asarray(primitive.bind(inputs[0].steps, **params))
    return [_constant(results, steps)]


def _is_library(file: str) -> bool:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    return file.startswith(folders) or os.path.dirname(file) == os.path.dirname(os.__file__)


def _user_lines(equation: Any) -> list[str]:
    """The frames outside libraries, innermost first."""
    traceback = equation.source_info.traceback
    frames = traceback.frames if traceback else []
    files = {frame.file_name for frame in frames}
    users = {file for file in files if not _is_library(file)}
    return [f"{frame.file_name}:{frame.line_num}" for frame in frames if frame.file_name in users]


def _is_users(called: Any) -> bool:
    source = getattr(called, "jaxpr", called).debug_info.func_src_info
    place = re.search(r" at (.+):\d+$", source or "")
    return place is not None and not _is_library(place[1])
