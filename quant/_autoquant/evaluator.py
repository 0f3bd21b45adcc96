"""Running a jaxpr in which some values are quantized weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.typing import ArrayLike, DTypeLike

import xops_grad
from quant._autoquant import axes, flow, products
from quant._autoquant.attention import Attention
from quant._autoquant.weights import Value, Weight, are_alike, conform, move, real, reals
from quant._jaxpr import AnyJaxpr, Walker, equations
from quant._jaxpr.equations import bind, type_of
from quant._tensor.arguments import carries_gradient, is_qarray

_CONTROL_FLOW = {"scan": flow.scan, "while": flow.while_loop, "cond": flow.cond}


class Evaluator(Walker[Value]):
    """Runs each equation as it is written, unless it takes a weight or is a product of activations.

    Args:
        attention: How to quantize products of two activations, or `None` to leave them.
    """

    def __init__(self, attention: Attention | None):
        self.attention = attention

    def run(self, jaxpr: AnyJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The results of a jaxpr, none of which is a `Weight`."""
        return reals(self.walk(jaxpr, arguments), getattr(jaxpr, "jaxpr", jaxpr).outvars)

    def constant(self, value: ArrayLike) -> Value:
        return value

    def literal(self, literal: Literal) -> Value:
        return literal.val

    def call(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value], line: str
    ) -> Sequence[Value]:
        name = equation.primitive.name
        with equation.ctx.manager:
            if name not in equations.ENTERED or not self._concerns(equation, operands):
                return self._as_written(equation, operands)
            if name in equations.INLINED:
                results = zip(self.walk(callee, operands, line), equation.outvars, strict=True)
                return [conform(x, v) if isinstance(x, Array) else x for x, v in results]
            if name == "shard_map":
                return flow.shard_map(self.run, equation, callee, operands)
            if name == "remat2":
                return self._checkpoint(equation, callee, operands)
            return self.keeping_derivative(equation, callee, operands)

    def apply(self, equation: JaxprEqn, operands: list[Value], line: str) -> Sequence[Value]:
        name = equation.primitive.name
        with equation.ctx.manager:
            if not self._concerns(equation, operands):
                return self._as_written(equation, operands)
            if name in _CONTROL_FLOW:
                return _CONTROL_FLOW[name](self.run, equation, operands)
            if name == "optimization_barrier":
                return lax.optimization_barrier(operands)
            if products.summed_axes(equation):
                return [self.product(equation, operands)]
            moved, indices = axes.laid_out(equation, operands)
            if are_alike(moved) and axes.sources(equation) is not None:
                return move(equation, moved, indices)
            if are_alike(moved) and name == "gather":
                return [self.look_up(equation, move(equation, moved, indices)[0])]
            return self._as_written(equation, operands)

    def product(self, equation: JaxprEqn, operands: Sequence[Value]) -> Array:
        """A product, with its activations quantized as its weight's scheme says."""
        weights = [x for x in operands if isinstance(x, Weight)]
        if weights:
            is_quantized = any(w.quantized is not None for w in weights)
        else:
            is_quantized = self.attention is not None and products.may_be_attention(equation)
        if not is_quantized:
            return self._as_written(equation, operands)[0]
        dtype = weights[0].activations if weights else None
        sides = [_side(x, dtype, type_of(equation.outvars[0]).dtype) for x in operands[:2]]
        if self.attention is not None and (dtype is not None or not weights):
            for i in (i for i in range(2) if not isinstance(operands[i], Weight)):
                sides[i] = self.attention.side(equation, i, jnp.asarray(sides[i].value), dtype)
        if not weights and all(side.dtype is None for side in sides):
            return self._as_written(equation, operands)[0]
        return conform(products.multiply(equation, sides, operands[2:]), equation.outvars[0])

    def look_up(self, equation: JaxprEqn, rows: Weight) -> Array:
        """The real values of the rows that a gather took."""
        return real(rows, equation.outvars[0])

    def keeping_derivative(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        """A call with a custom derivative, whose body is quantized."""

        def body(*operands: Value) -> list[Value]:
            return self.run(callee, operands)

        if not carries_gradient(jax.tree.leaves(operands, is_leaf=is_qarray)):
            return body(*operands)
        return xops_grad.surrogate(body, lambda *xs: self._as_written(equation, xs))(*operands)

    def _checkpoint(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        return jax.checkpoint(
            lambda *operands: self.walk(callee, operands),
            prevent_cse=any(jax.tree.leaves(equation.params["prevent_cse"])),
            policy=equation.params["policy"],
        )(*operands)

    def _concerns(self, equation: JaxprEqn, operands: Sequence[Value]) -> bool:
        if any(isinstance(x, Weight) for x in operands):
            return True
        return self.attention is not None and equations.holds_product(equation)

    def _as_written(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        return bind(equation, *reals(operands, equation.invars))


def _side(value: Value, activations: DTypeLike | None, result: DTypeLike) -> products.Side:
    if not isinstance(value, Weight):
        x = jnp.asarray(value)  # It may hold counts or flags.
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return products.Side(x if is_float else x.astype(result), activations, False)
    if value.quantized is None:
        return products.Side(jnp.asarray(value.original), None, False)
    return products.Side(value.quantized, None, value.transposed)
