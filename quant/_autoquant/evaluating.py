"""Running a jaxpr in which some values are quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

import xops_grad
from quant._autoquant import control, layouts, products
from quant._autoquant.control import type_of
from quant._jaxpr import AnyJaxpr, Walker
from quant._tensor import placement
from quant._tensor.dispatch import carries_gradient
from quant._tensor.qarray import QArray, is_qarray, without_blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """A weight, or some layout of one, on its way to a product.

    Attributes:
        quantized: `None` if its scheme leaves it in float.
        original: The float values, if they are needed.
        parameters: The places among the parameters of those that it is made from.
        activations: The dtype to quantize what it is multiplied by.
        transposed: Whether `quantized` is a matrix whose transpose is meant. That is put off, so
            that a product can read the codes in the order in which they lie.
    """

    quantized: QArray | None
    original: Array | None
    parameters: tuple[int, ...] = field(metadata={"static": True})
    activations: DTypeLike | None = field(metadata={"static": True})
    transposed: bool = field(default=False, metadata={"static": True})

    def settled(self) -> "Weight":
        """The same weight, with no transpose put off."""
        if self.quantized is None or not self.transposed:
            return self
        return replace(self, quantized=self.quantized.T, transposed=False)


Value: TypeAlias = Any
"""A `Weight`, or whatever else a jaxpr computes with."""


def real(value: Value, variable: object) -> Value:
    """The value of a variable as the jaxpr expects it."""
    if not isinstance(value, Weight):
        return value
    if value.quantized is None or value.original is not None:
        return value.original
    x = value.quantized.dequantize(type_of(variable).dtype)
    return _conform(x.T if value.transposed else x, variable)


def _settled(values: Sequence[Value]) -> list[Value]:
    return [x.settled() if isinstance(x, Weight) else x for x in values]


def _reals(values: Sequence[Value], variables: Sequence[object]) -> list[Value]:
    return [real(value, variable) for value, variable in zip(values, variables, strict=True)]


def _conform(x: Array, variable: object) -> Array:
    """`x`, split as the variable is on an Explicit mesh."""
    sharding = type_of(variable).sharding
    if not sharding.mesh.explicit_axes or jax.typeof(x).sharding.spec == sharding.spec:
        return x
    return jax.sharding.reshard(x, sharding)


class Evaluator(Walker[Value]):
    """Runs each equation as it is written, unless it takes a weight or is a product of activations.

    Args:
        attention: The dtype for products of two activations, or `None` to leave them.
    """

    def __init__(self, attention: DTypeLike | None):
        self.attention = attention

    def run(self, jaxpr: AnyJaxpr, arguments: Sequence[Value]) -> list[Value]:
        """The results of a jaxpr, none of which is a `Weight`."""
        return _reals(self.walk(jaxpr, arguments), getattr(jaxpr, "jaxpr", jaxpr).outvars)

    def constant(self, value: ArrayLike) -> Value:
        return value

    def literal(self, literal: Literal) -> Value:
        return literal.val

    def call(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value], line: str
    ) -> Sequence[Value]:
        name = equation.primitive.name
        with equation.ctx.manager:
            if name not in control.ENTERED or not self._concerns(equation, operands):
                return self._as_written(equation, operands)
            if name in control.INLINED:
                results = zip(self.walk(callee, operands, line), equation.outvars, strict=True)
                return [_conform(x, v) if isinstance(x, Array) else x for x, v in results]
            if name == "shard_map":
                return self._shard_map(equation, callee, operands)
            return self.keeping_derivative(equation, callee, operands)

    def apply(self, equation: JaxprEqn, operands: list[Value], line: str) -> Sequence[Value]:
        name = equation.primitive.name
        with equation.ctx.manager:
            if not self._concerns(equation, operands):
                return self._as_written(equation, operands)
            if name in ("scan", "while", "cond"):
                run = {"scan": self._scan, "while": self._while, "cond": self._cond}[name]
                return run(equation, operands)
            if products.summed_axes(equation):
                return [self.product(equation, operands)]
            moved = operands if name in layouts.JOINS else operands[:1]
            if _are_alike(moved) and layouts.sources(equation) is not None:
                return _move(equation, moved, operands[len(moved) :])
            if _are_alike(moved) and name == "gather":
                return [self.look_up(equation, _move(equation, moved, operands[1:])[0])]
            return self._as_written(equation, operands)

    def product(self, equation: JaxprEqn, operands: Sequence[Value]) -> Array:
        """A product, with its activations quantized as its weight's scheme says."""
        weights = [x for x in operands if isinstance(x, Weight)]
        is_dot = equation.primitive.name == "dot_general"
        is_quantized = any(w.quantized is not None for w in weights) if weights else is_dot
        if not is_quantized:
            return self._as_written(equation, operands)[0]
        dtype = weights[0].activations if weights else self.attention
        sides = [_side(x, dtype) for x in operands]
        return _conform(products.multiply(equation, sides), equation.outvars[0])

    def look_up(self, equation: JaxprEqn, rows: Weight) -> Array:
        """The real values of the rows that a gather took."""
        return real(rows, equation.outvars[0])

    def keeping_derivative(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        """A checkpoint, or a call with a custom derivative, whose body is quantized."""

        def body(*operands: Value) -> list[Value]:
            return self.run(callee, operands)

        if equation.primitive.name not in control.CUSTOM_DERIVATIVES:
            prevent_cse = any(jax.tree.leaves(equation.params["prevent_cse"]))
            return jax.checkpoint(body, prevent_cse=prevent_cse, policy=equation.params["policy"])(
                *operands
            )
        if not carries_gradient(jax.tree.leaves(operands, is_leaf=is_qarray)):
            return body(*operands)
        return xops_grad.surrogate(body, lambda *xs: self._as_written(equation, xs))(*operands)

    def _concerns(self, equation: JaxprEqn, operands: Sequence[Value]) -> bool:
        if any(isinstance(x, Weight) for x in operands):
            return True
        return self.attention is not None and control.holds_product(equation)

    def _as_written(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        return layouts.bind(equation, *_reals(operands, equation.invars))

    def _scan(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        constants, carry, scanned = control.scan_parts(equation, operands)
        scanned = _settled(scanned)
        carry = _reals(carry, control.scan_parts(equation, equation.invars)[1])

        def step(carry: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
            results = self.run(equation.params["jaxpr"], [*constants, *carry, *slices])
            return results[: len(carry)], results[len(carry) :]

        scanned = jax.tree.map(
            lambda x: x.batched() if is_qarray(x) else x, scanned, is_leaf=is_qarray
        )
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(step, carry, scanned, **options)
        return [*carry, *stacked]

    def _while(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        tested, used, carry = control.while_parts(equation, operands)

        def step(carry: list[Value]) -> list[Value]:
            results = self.run(body, [*used, *carry])
            if type_of(test.jaxpr.outvars[0]).ndim == 0:
                return results
            # Under `vmap`, the examples that have finished keep their values.
            (going,) = self.run(test, [*tested, *carry])
            masks = [lax.broadcast_in_dim(going, jnp.shape(x), range(going.ndim)) for x in results]
            return list(map(lax.select, masks, results, carry))

        start = _reals(carry, control.while_parts(equation, equation.invars)[2])
        return lax.while_loop(
            lambda carry: jnp.any(self.run(test, [*tested, *carry])[0]), step, start
        )

    def _cond(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        branches = [
            lambda branch=branch: self.run(branch, operands[1:])
            for branch in equation.params["branches"]
        ]
        if (platforms := equation.params.get("branches_platforms")) is None:
            return lax.switch(operands[0], branches)
        pairs = zip(platforms, branches, strict=True)
        return lax.platform_dependent(
            **{name: f for own, f in pairs for name in own or ["default"]}
        )

    def _shard_map(
        self, equation: JaxprEqn, body: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        mesh = equation.params["mesh"]

        def specs(operand: Value, spec: PartitionSpec) -> Value:
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(
                lambda x: placement.for_parameter(jnp.shape(x), sharding).spec, operand
            )

        pairs = zip(_settled(operands), equation.params["in_specs"], strict=True)
        operands = [_splittable(x, NamedSharding(mesh, spec)) for x, spec in pairs]
        return jax.shard_map(
            lambda *operands: tuple(self.run(body, operands)),
            mesh=mesh,
            in_specs=tuple(map(specs, operands, equation.params["in_specs"])),
            out_specs=equation.params["out_specs"],
            axis_names=equation.params["newly_manual_axes"],
            check_vma=equation.params["check_vma"],
        )(*operands)


def _splittable(value: Value, sharding: NamedSharding) -> Value:
    """A weight whose every leaf is split as `shard_map` expects, which cuts through no block."""
    if not isinstance(value, Weight) or (q := value.quantized) is None:
        return value
    parts = sharding.shard_shape(q.shape)
    block = q._params.block or (1,) * q.ndim
    if any(n != size and n % length for n, size, length in zip(parts, q.shape, block, strict=True)):
        q = without_blocks("autoquant", q)
    return replace(value, quantized=q.place(sharding) if sharding.mesh.explicit_axes else q)


def _side(value: Value, activations: DTypeLike | None) -> products.Side:
    if not isinstance(value, Weight):
        return products.Side(jnp.asarray(value), activations, False)
    if value.quantized is None:
        return products.Side(jnp.asarray(value.original), None, False)
    return products.Side(value.quantized, None, value.transposed)


def _are_alike(values: Sequence[Value]) -> bool:
    """Whether these are weights under one scheme, and so can be laid out together."""
    if not all(isinstance(x, Weight) for x in values):
        return False
    kinds = {
        (None if x.quantized is None else x.quantized.values.dtype.name, str(x.activations))
        for x in values
    }
    return len(kinds) == 1


def _move(equation: JaxprEqn, weights: Sequence[Weight], indices: Sequence[Value]) -> list[Weight]:
    first, name = weights[0], equation.primitive.name
    flips = name == "transpose" and tuple(equation.params["permutation"]) == (1, 0)
    if first.quantized is not None and (flips or name == "convert_element_type"):
        original = None if first.original is None else layouts.bind(equation, first.original)[0]
        return [replace(first, original=original, transposed=first.transposed != flips)]
    weights = _settled(weights)
    nothing: list[Any] = [None] * len(equation.outvars)
    quantized = [w.quantized for w in weights if w.quantized is not None]
    originals = [w.original for w in weights if w.original is not None]
    results = zip(
        layouts.move(equation, quantized, indices) if quantized else nothing,
        layouts.bind(equation, *originals, *indices) if originals else nothing,
        strict=True,
    )
    parameters = tuple(sorted({i for w in weights for i in w.parameters}))
    return [Weight(q, original, parameters, weights[0].activations) for q, original in results]
