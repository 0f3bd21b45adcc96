"""Running loops, branches and `shard_map` again, on operands among which are weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from quant._autoquant.weights import Value, Weight, real, settled
from quant._jaxpr import AnyJaxpr, equations
from quant._jaxpr.equations import type_of
from quant._tensor import placement
from quant._tensor.arguments import is_qarray
from quant._tensor.qarray import without_blocks

Run: TypeAlias = Callable[[AnyJaxpr, Sequence[Value]], list[Value]]
"""Gives the real results of a jaxpr for these arguments."""


class _Carry:
    """What a loop carries. The weights that it only hands on stay outside it, as constants.

    Attributes:
        start: The first values of the rest.
    """

    def __init__(self, loop: JaxprEqn, values: Sequence[Value]):
        unchanged = equations.unchanged_carry(loop)
        self._held = {i: x for i, x in enumerate(values) if unchanged[i] and isinstance(x, Weight)}
        self._length = len(values)
        self.start = {i: real(x, loop.outvars[i]) for i, x in self.changing(values).items()}

    def changing(self, values: Sequence[Value]) -> dict[int, Value]:
        """Those of the values that are really carried, by their places."""
        return {i: values[i] for i in range(self._length) if i not in self._held}

    def whole(self, changing: dict[int, Value]) -> list[Value]:
        """All of the values, as the loop's body takes them."""
        values = self._held | changing
        return [values[i] for i in range(self._length)]


def scan(run: Run, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """A `scan`, which slices the scales of stacked weights along with their codes."""
    constants, first, scanned = equations.scan_parts(equation, operands)
    carry = _Carry(equation, first)

    def step(state: dict[int, Value], slices: list[Value]) -> tuple[dict[int, Value], list[Value]]:
        results = run(equation.params["jaxpr"], [*constants, *carry.whole(state), *slices])
        return carry.changing(results), results[len(first) :]

    scanned = jax.tree.map(
        lambda x: x.batched() if is_qarray(x) else x, settled(scanned), is_leaf=is_qarray
    )
    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(step, carry.start, scanned, **options)
    return [*carry.whole(last), *stacked]


def while_loop(run: Run, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """A `while`, whose condition under `vmap` is one for each example."""
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    tested, used, first = equations.while_parts(equation, operands)
    carry = _Carry(equation, first)

    def goes_on(state: dict[int, Value]) -> Array:
        return run(test, [*tested, *carry.whole(state)])[0]

    def step(state: dict[int, Value]) -> dict[int, Value]:
        results = carry.changing(run(body, [*used, *carry.whole(state)]))
        if type_of(test.jaxpr.outvars[0]).ndim == 0:
            return results
        going = goes_on(state)  # The examples that have finished keep their values.

        def choose(new: Array, old: Array) -> Array:
            mask = lax.broadcast_in_dim(going, jnp.shape(new), range(going.ndim))
            return lax.select(mask, new, old)

        return jax.tree.map(choose, results, state)

    return carry.whole(lax.while_loop(lambda state: jnp.any(goes_on(state)), step, carry.start))


def cond(run: Run, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """A `cond`, a `switch` or a `platform_dependent`."""
    branches = [
        lambda branch=branch: run(branch, operands[1:]) for branch in equation.params["branches"]
    ]
    if (platforms := equation.params.get("branches_platforms")) is None:
        return lax.switch(operands[0], branches)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(**{name: f for own, f in pairs for name in own or ["default"]})


def shard_map(
    run: Run, equation: JaxprEqn, body: AnyJaxpr, operands: list[Value]
) -> Sequence[Value]:
    """A `shard_map`, in which the scales of a weight are split along with its codes."""
    mesh = equation.params["mesh"]

    def specs(operand: Value, spec: PartitionSpec) -> Value:
        sharding = NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: placement.for_parameter(jnp.shape(x), sharding).spec, operand)

    pairs = zip(settled(operands), equation.params["in_specs"], strict=True)
    operands = [_splittable(x, NamedSharding(mesh, spec)) for x, spec in pairs]
    return jax.shard_map(
        lambda *operands: tuple(run(body, operands)),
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
