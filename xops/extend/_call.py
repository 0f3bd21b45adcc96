"""Reading the uses of an `Op` back from a jaxpr."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Primitive

Vmaps: TypeAlias = tuple[tuple[bool, ...], ...]
"""One entry for each enclosing `vmap`, outermost first: which operands it maps, along axis 0."""

# Names that an equation cannot use as they are, so that they get the prefix `_ESCAPE`.
_TAKEN = frozenset({
    "vmaps",
    # JAX's functions have arguments of these names, beside the keywords that they pass on.
    "_", "_is_vjp", "_nonzeros", "_prim", "avals_in", "avals_out", "cache_key", "ctx",
    "default_rule", "description", "effects", "enabled_errors", "eqn", "eqn_ctx", "error",
    "inline", "lowering_rule", "ordered_effects", "platform_rules", "prim", "primitive", "self",
    # JAX gives these a meaning in any equation.
    "call_jaxpr", "compiler_params", "donated_invars", "in_layouts", "in_shardings", "jaxpr",
    "name", "subfuns",
})  # fmt: skip
_ESCAPE = "op."


class OpPrimitive(Primitive):
    """The primitive of an `Op`. `body(**equation.params)` is a function of the operands."""

    def __init__(self, op_name: str, body: Callable[..., Any]):
        super().__init__(f"xops_{op_name}")
        self.op_name = op_name
        self.body = body


def encode_params(params: Mapping[str, Any], vmaps: Vmaps) -> dict[str, Any]:
    """The parameters of an equation, for those of a call and the `vmap`s around it."""
    encoded = {_ESCAPE + name if name in _TAKEN else name: value for name, value in params.items()}
    return encoded | {"vmaps": vmaps} if vmaps else encoded


def decode_params(encoded: Mapping[str, Any]) -> tuple[dict[str, Any], Vmaps]:
    """The reverse of `encode_params`."""
    names = [name for name in encoded if name != "vmaps"]
    return {name.removeprefix(_ESCAPE): encoded[name] for name in names}, encoded.get("vmaps", ())


@dataclass(frozen=True)
class Call:
    """One use of an `Op` in a jaxpr.

    Attributes:
        name: The op's name, without the `xops_` of its primitive.
        params: The keywords that the op was called with.
        vmaps: For each enclosing `vmap`, outermost first, whether it maps each operand. An operand
            has a leading axis for each that maps it, and a result has one for all. A `vmap` that
            the op's own batching rule took care of is not among them.

    Examples:
        >>> jaxpr = jax.make_jaxpr(jax.vmap(xops.extend.materialize))(jnp.ones(3))
        >>> xops.extend.Call.of(jaxpr.eqns[0])
        Call(name='materialize', params={}, vmaps=((True,),))
    """

    name: str
    params: Mapping[str, Any]
    vmaps: Vmaps

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Call | None":
        """The call that `equation` makes, or `None` if its primitive is not an `Op`'s."""
        if not isinstance(equation.primitive, OpPrimitive):
            return None
        return cls(equation.primitive.op_name, *decode_params(equation.params))
