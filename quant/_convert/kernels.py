"""Layers that a runtime has no kernel for: in int8, at all, or for what rounding gives them."""

from dataclasses import dataclass, replace

from quant._convert.float_model import FloatModel
from quant._convert.quantize.plan import Plan, Precision
from quant._convert.recognize.errors import refusals
from quant._convert.recognize.rules import activations
from quant._graph import draft, layers
from quant._graph.draft import Operation, Value
from quant._graph.rewriter import ReadOnce, rewrite, rule
from quant._graph.target import Limits

_DIVISOR = (
    "its divisor may be negative. If it never is, divide by `jnp.maximum(divisor, 1e-9)`. "
    "Otherwise it needs DIV in float32"
)


@dataclass(frozen=True)
class Kernels:
    """What a `runtime` with these `limits` computes, under the options that `convert` was given."""

    runtime: str
    limits: Limits
    precision: Precision
    may_raise: bool

    def objection(self, layer: layers.Layer) -> str | None:
        """Why a layer cannot be had, as far as that is known before the layers have names."""
        if isinstance(layer, self.limits.absent) and not isinstance(layer, layers.Gelu):
            return f"it needs {layer.label}, for which {self.runtime} has no kernel"
        is_int8 = self.precision == "int8" and not self.may_raise
        return self._not_in_int8(layer) if is_int8 else None

    def respelled(self, outputs: list[Value]) -> list[Value]:
        """A draft without the absent layers that others can stand for."""
        return rewrite(
            outputs, [activations.without_gelu] if layers.Gelu in self.limits.absent else []
        )

    def feasible(self, model: FloatModel, plan: Plan) -> Plan:
        """A plan that asks no layer for an int8 kernel that it lacks."""
        reasons = {
            node.results[0]: reason
            for node in model.graph.nodes
            if plan.get(node.results[0]) == "int8" and (reason := self._not_in_int8(node.layer))
        }
        if reasons and not self.may_raise:
            raise refusals((name, model.lines[name], reason) for name, reason in reasons.items())
        return {**plan, **dict.fromkeys(reasons, "float32")}

    def _not_in_int8(self, layer: layers.Layer) -> str | None:
        if not isinstance(layer, self.limits.without_int8):
            return None
        fault = f"{self.runtime} has {layer.label} only in float32"
        return (
            f"{_DIVISOR if isinstance(layer, layers.Divide) else fault}: pass "
            f'precision="int16", or a function that gives "float32" for the type "{layer.label}"'
        )


@rule(layers.Log, layers.Rsqrt, layers.Sqrt)
def rectify_operand(operation: Operation, read_once: ReadOnce) -> Value | None:
    """Terms that cancel can round to an int16 code below zero, on which these kernels fail."""
    x, maker = operation.x, operation.x.maker
    if maker is None or not isinstance(maker.layer, layers.Fusing) or maker.layer.activation:
        return None
    if read_once(x):
        return operation.but(x=maker.but(replace(maker.layer, activation="relu")))
    is_sum = isinstance(maker.layer, layers.Add | layers.Subtract)
    return operation.but(x=draft.apply(layers.Relu(), x=x)) if is_sum else None
