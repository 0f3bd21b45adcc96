"""JAX's calls and control flow, in one form for every version of JAX and every upgrade flag.

Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`, one primitive stands for them all. Its
only parameter is a `jax.experimental.hijax.HiPrim`, whose class says what it is.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

T = TypeVar("T")

Kind: TypeAlias = Literal[
    "call",
    "checkpoint",
    "checkpoint_name",
    "custom_derivative",
    "shard_map",
    "scan",
    "while",
    "cond",
    "reduction",
    "unknown",
]

_KINDS: dict[str, Kind] = {
    "jit": "call",
    "closed_call": "call",
    "eval_jaxpr": "call",
    "custom_vmap_call": "call",
    "remat2": "checkpoint",
    "CheckpointName": "checkpoint_name",
    "CheckpointNameFwd": "checkpoint_name",
    "custom_jvp_call": "custom_derivative",
    "custom_vjp_call": "custom_derivative",
    "shard_map": "shard_map",
    "scan": "scan",
    "while": "while",
    "cond": "cond",
    "pure_callback": "unknown",
    "io_callback": "unknown",
    "ffi_call": "unknown",
}
_REPLACED_BY_CLASS = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}
_REDUCTIONS = ("reduce", "scatter", "select_and")  # By the start of their names.


@dataclass(frozen=True)
class Nested:
    """The functions that an equation holds, and what it does with them.

    Attributes:
        kind: A `"call"`, a `"checkpoint"`, a `"custom_derivative"` or a `"shard_map"` runs one body
            on its operands. A `"scan"` has one body, a `"while"` its condition and its step, and a
            `"cond"` its branches. A `"reduction"` holds only how to combine two elements, and a
            `"checkpoint_name"` nothing. Anything else is `"unknown"`, and may have no body to read.
        name: The primitive's name, as it is without JAX's upgrade flags.
        bodies: The jaxprs.
        params: The primitive's parameters.

    Examples:
        >>> jaxpr = jax.make_jaxpr(jax.checkpoint(jnp.sin))(1.0)
        >>> nested = xops.extend.Nested.of(jaxpr.eqns[0])
        >>> nested.kind, nested.bodies[0].eqns[0].primitive
        ('checkpoint', sin)
    """

    kind: Kind
    name: str
    bodies: tuple[Jaxpr | ClosedJaxpr, ...]
    params: Mapping[str, Any]

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Nested | None":
        """What `equation` holds, or `None` for an ordinary primitive."""
        name, params = equation.primitive.name, equation.params
        if name == "call_hi_primitive":
            (high,) = params.values()
            name = _REPLACED_BY_CLASS.get(type(high).__name__, type(high).__name__)
            kind = _KINDS.get(name, "unknown")
            bodies = (_primal(high),) if kind == "custom_derivative" else _jaxprs(high.params)
            return cls(kind, name, bodies, high.params)
        bodies = (
            (params["cond_jaxpr"], params["body_jaxpr"]) if name == "while" else _jaxprs(params)
        )
        if name in _KINDS:
            return cls(_KINDS[name], name, bodies, params)
        kind = "reduction" if name.startswith(_REDUCTIONS) else "unknown"
        return cls(kind, name, bodies, params) if bodies else None

    @staticmethod
    def loop_operands(
        equation: JaxprEqn, operands: Sequence[T]
    ) -> tuple[list[T], list[T], list[T], list[T]]:
        """Split the operands of a `scan` or a `while`.

        Returns:
            The constants of the condition, those of the step, the carry, and the scanned operands.
        """
        params, values = equation.params, list(operands)
        if equation.primitive.name == "while":
            start = params["cond_nconsts"]
            end = start + params["body_nconsts"]
            return values[:start], values[start:end], values[end:], []

        # JAX keeps changing how it records these counts, so they are read from the ranks: what is
        # scanned or stacked has an axis more outside the body than inside it.
        def count_unchanged(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        body, _ = open_jaxpr(params["jaxpr"])
        end = count_unchanged(equation.invars, body.invars)
        start = end - count_unchanged(equation.outvars, body.outvars)
        return [], values[:start], values[start:end], values[end:]


def open_jaxpr(held: Jaxpr | ClosedJaxpr | jax.stages.Traced) -> tuple[Jaxpr, list[Any]]:
    """Return a `Jaxpr` and the values of its `constvars`, on any version of JAX.

    Args:
        held: A jaxpr, closed or not, or a traced function.

    Examples:
        >>> jaxpr, constants = xops.extend.open_jaxpr(jax.make_jaxpr(jnp.sin)(1.0))
        >>> len(jaxpr.invars), constants
        (1, [])
    """
    if isinstance(held, Jaxpr):  # Newer JAX has no other class, and its `Jaxpr` has the constants.
        return held, list(getattr(held, "consts", ()))
    jaxpr, constants = open_jaxpr(held.jaxpr)
    return jaxpr, list(getattr(held, "consts", constants))


def _jaxprs(params: Mapping[str, Any]) -> tuple[Jaxpr | ClosedJaxpr, ...]:
    held = (
        x for value in params.values() for x in (value if isinstance(value, tuple) else [value])
    )
    return tuple(x for x in held if isinstance(x, Jaxpr | ClosedJaxpr))


def _primal(high: Any) -> Jaxpr:
    """The function under a custom derivative, with an argument for each operand.

    After its constants, a `custom_vjp` may take operands that only its forward rule reads.
    """
    body, _ = open_jaxpr(high.params["traced"])
    if len(body.invars) == len(high.in_avals_flat):
        return body
    constants, for_rule = map(jax.tree.leaves, high.in_avals[:2])
    start = len(constants)
    return body.replace(invars=[*body.invars[:start], *map(Var, for_rule), *body.invars[start:]])


_lock = threading.Lock()
_scan3_suspensions = 0  # JAX's flags are global, so the last thread to leave turns it on again.


@contextmanager
def classic_scan() -> Iterator[None]:
    """Trace `lax.scan`, `lax.map` and `lax.fori_loop` as if the flag `jax_scan3` were off.

    The scan that it turns on in JAX 0.12 is unfinished. It has no `grad` or `vmap`, it ignores
    `reverse`, and under `jit` it can lose its carry. The bodies and rules of an `Op`, and `public`
    functions, are traced in this context already. It is also a decorator.

    Examples:
        >>> with xops.extend.classic_scan():
        ...     jax.vmap(lambda x: jax.lax.map(jnp.negative, x))(jnp.ones((1, 2)))
        Array([[-1., -1.]], dtype=float32)
    """
    global _scan3_suspensions
    with _lock:
        suspends = bool(_scan3_suspensions or getattr(jax.config, "jax_scan3", False))
        if suspends:
            _scan3_suspensions += 1
            jax.config.update("jax_scan3", False)
    try:
        yield
    finally:
        if suspends:
            with _lock:
                _scan3_suspensions -= 1
                jax.config.update("jax_scan3", _scan3_suspensions == 0)
