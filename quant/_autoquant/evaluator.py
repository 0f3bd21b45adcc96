"""`Evaluator`: running a jaxpr in which some values are quantized weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

import xops
import xops_grad
from quant._autoquant import axes, products
from quant._autoquant.attention import Attention
from quant._autoquant.facts import unchanged_carry
from quant._autoquant.weights import Value, Weight, are_alike, conform, move, real, reals, settled
from quant._compiler import tricks
from quant._jaxpr.walker import AnyJaxpr, Loop, Walker, bind, type_of
from quant._tensor import placement
from quant._tensor.arguments import carries_gradient, is_qarray, qarrays
from quant._tensor.formats import format_of, is_integer
from quant._tensor.qarray import without_blocks
from xops.extend import Call, Nested, open_jaxpr

_State: TypeAlias = dict[int, Value]
"""The values that a loop really carries, by their places in its carry."""


class Evaluator(Walker[Value]):
    """Runs each equation as it is written, unless it takes a weight or is a product of activations.

    Args:
        attention: How to quantize products of two activations, or `None` to leave them.
    """

    def __init__(self, attention: Attention | None):
        self.attention = attention

    def run(self, jaxpr: AnyJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The results of a jaxpr, none of which is a `Weight`."""
        return reals(self.walk(jaxpr, arguments), open_jaxpr(jaxpr)[0].outvars)

    def constant(self, value: ArrayLike) -> Value:
        return value

    def literal(self, literal: Literal) -> Value:
        return literal.val

    def visit(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        takes_weight = any(isinstance(x, Weight) for x in operands)
        with equation.ctx.manager:
            if takes_weight or (self.attention is not None and products.holds_product(equation)):
                return super().visit(equation, operands)
            return self._as_written(equation, operands)

    def apply(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        if products.summed_axes(equation):
            return [self.product(equation, operands)]
        moved, indices = axes.laid_out(equation, operands)
        if are_alike(moved) and axes.sources(equation) is not None:
            return move(equation, moved, indices)
        if are_alike(moved) and equation.primitive.name == "gather":
            return [self.look_up(equation, move(equation, moved, indices)[0])]
        if are_alike(moved) and axes.is_bag(equation):
            return [self.pool(equation, operands)]
        return self._as_written(equation, operands)

    def identity(self, equation: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        """A barrier stays. A weight needs no name for a checkpoint, since it is an input."""
        is_barrier = equation.primitive.name == "optimization_barrier"
        return lax.optimization_barrier(operands) if is_barrier else operands

    def call(self, equation: JaxprEqn, nested: Nested, operands: list[Value]) -> Sequence[Value]:
        (body,) = nested.bodies
        if nested.kind == "shard_map":
            return self._shard_map(equation, body, operands)
        if nested.kind == "custom_derivative":
            return self.custom_derivative(equation, body, operands)
        if nested.kind == "checkpoint":
            return jax.checkpoint(
                lambda *operands: self.walk(body, operands),
                prevent_cse=any(jax.tree.leaves(nested.params["prevent_cse"])),
                policy=nested.params["policy"],
            )(*operands)
        # A plain call is inlined, which drops a custom batching rule.
        results = zip(self.walk(body, operands), equation.outvars, strict=True)
        return [conform(x, v) if isinstance(x, Array) else x for x, v in results]

    def loop(self, loop: Loop[Value]) -> Sequence[Value]:
        dtypes = {q._params.dtype for q in qarrays(loop.operands)}
        is_widened = any(format_of(dtype).bits < 8 or not is_integer(dtype) for dtype in dtypes)
        # The hint marks the body too, and an export then fails on a `cumsum` of symbolic length.
        is_known = all(isinstance(type_of(x).size, int) for x in loop.equation.invars)
        with tricks.nothing_hoisted() if is_widened and is_known else nullcontext():
            return self._scan(loop) if loop.condition is None else self._while(loop, loop.condition)

    def cond(
        self, equation: JaxprEqn, branches: Sequence[AnyJaxpr], index: Value, operands: list[Value]
    ) -> Sequence[Value]:
        """A `cond`, a `switch` or a `platform_dependent`."""
        functions = [lambda branch=branch: self.run(branch, operands) for branch in branches]
        if (platforms := equation.params.get("branches_platforms")) is None:
            return lax.switch(index, functions)
        pairs = zip(platforms, functions, strict=True)
        by_platform = {name: f for own, f in pairs for name in own or ["default"]}
        return lax.platform_dependent(**by_platform)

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
        gradients = next((np.dtype(w.gradients) for w in weights if w.gradients is not None), None)
        result = products.multiply(equation, sides, operands[2:], gradients)
        return conform(result, equation.outvars[0])

    def look_up(self, equation: JaxprEqn, rows: Weight) -> Array:
        """The real values of the rows that a gather took."""
        return real(rows, equation.outvars[0])

    def pool(self, equation: JaxprEqn, operands: Sequence[Value]) -> Array:
        """An `embedding_bag`, which dequantizes only the rows that it reads."""
        table, call = operands[0].settled(), Call.of(equation)
        if table.quantized is None or call is None or call.vmaps:
            return self._as_written(equation, operands)[0]
        ids, weights = reals(operands[1:], equation.invars[1:])
        reduce = call.params["reduce"]
        weights = None if reduce == "max" else weights
        pooled = xops.embedding_bag(table.quantized, ids, weights=weights, reduce=reduce)
        return conform(pooled.astype(type_of(equation.outvars[0]).dtype), equation.outvars[0])

    def custom_derivative(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        """A call that has the value of its quantized body, and keeps its custom derivative."""

        def body(*operands: Value) -> list[Value]:
            return self.run(callee, operands)

        if not carries_gradient(jax.tree.leaves(operands, is_leaf=is_qarray)):
            return body(*operands)
        return xops_grad.surrogate(body, lambda *xs: self._as_written(equation, xs))(*operands)

    def _scan(self, loop: Loop[Value]) -> list[Value]:
        """A `scan`, which slices the scales of stacked weights along with their codes."""
        carry = _Carry(loop)

        def step(state: _State, slices: list[Value]) -> tuple[_State, list[Value]]:
            results = self.run(loop.body, [*loop.constants, *carry.whole(state), *slices])
            return carry.changing(results), results[len(loop.carry) :]

        scanned = jax.tree.map(
            lambda x: x.batched() if is_qarray(x) else x, settled(loop.scanned), is_leaf=is_qarray
        )
        options = {name: loop.equation.params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = lax.scan(step, carry.start, scanned, **options)
        return [*carry.whole(last), *stacked]

    def _while(self, loop: Loop[Value], condition: AnyJaxpr) -> list[Value]:
        """A `while`, whose condition under `vmap` is one for each example."""
        carry = _Carry(loop)

        def goes_on(state: _State) -> Array:
            return self.run(condition, [*loop.condition_constants, *carry.whole(state)])[0]

        def step(state: _State) -> _State:
            results = carry.changing(self.run(loop.body, [*loop.constants, *carry.whole(state)]))
            if type_of(open_jaxpr(condition)[0].outvars[0]).ndim == 0:
                return results
            going = goes_on(state)  # The examples that have finished keep their values.

            def choose(new: Array, old: Array) -> Array:
                mask = lax.broadcast_in_dim(going, jnp.shape(new), range(going.ndim))
                return lax.select(mask, new, old)

            return jax.tree.map(choose, results, state)

        return carry.whole(lax.while_loop(lambda state: jnp.any(goes_on(state)), step, carry.start))

    def _shard_map(
        self, equation: JaxprEqn, body: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        """A `shard_map`, in which the scales of a weight are split along with its codes."""
        mesh = equation.params["mesh"]

        def specs(operand: Value, spec: PartitionSpec) -> Value:
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(
                lambda x: placement.for_parameter(jnp.shape(x), sharding).spec, operand
            )

        pairs = zip(settled(operands), equation.params["in_specs"], strict=True)
        operands = [_splittable(x, NamedSharding(mesh, spec)) for x, spec in pairs]
        return jax.shard_map(
            lambda *operands: tuple(self.run(body, operands)),
            mesh=mesh,
            in_specs=tuple(map(specs, operands, equation.params["in_specs"])),
            out_specs=equation.params["out_specs"],
            axis_names=equation.params["newly_manual_axes"],
            check_vma=equation.params["check_vma"],
        )(*operands)

    def _as_written(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        return bind(equation, *reals(operands, equation.invars))


class _Carry:
    """What a loop carries. The weights that it only hands on stay outside it, as constants.

    Attributes:
        start: The first values of the rest.
    """

    def __init__(self, loop: Loop[Value]):
        values, unchanged = loop.carry, unchanged_carry(loop)
        self._held = {i: x for i, x in enumerate(values) if unchanged[i] and isinstance(x, Weight)}
        self._length = len(values)
        self.start = {
            i: real(x, loop.equation.outvars[i]) for i, x in self.changing(values).items()
        }

    def changing(self, values: Sequence[Value]) -> _State:
        """Those of the values that are really carried, by their places."""
        return {i: values[i] for i in range(self._length) if i not in self._held}

    def whole(self, changing: _State) -> list[Value]:
        """All of the values, as the loop's body takes them."""
        values = self._held | changing
        return [values[i] for i in range(self._length)]


def _splittable(value: Value, sharding: NamedSharding) -> Value:
    """A weight whose every leaf is split as `shard_map` expects, which cuts through no block."""
    if not isinstance(value, Weight) or (q := value.quantized) is None:
        return value
    parts = sharding.shard_shape(q.shape)
    block = q._params.block or (1,) * q.ndim
    if any(n != size and n % length for n, size, length in zip(parts, q.shape, block, strict=True)):
        q = without_blocks("autoquant", q)
    return replace(value, quantized=q.place(sharding) if sharding.mesh.explicit_axes else q)


def _side(value: Value, activations: DTypeLike | None, result: DTypeLike) -> products.Side:
    if not isinstance(value, Weight):
        x = jnp.asarray(value)  # It may hold counts or flags.
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return products.Side(x if is_float else x.astype(result), activations, False)
    if value.quantized is None:
        return products.Side(jnp.asarray(value.original), None, False)
    return products.Side(value.quantized, None, value.transposed)
