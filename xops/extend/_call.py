"""Reading the uses of an `Op` back from a jaxpr."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Primitive

Vmaps: TypeAlias = tuple[tuple[bool, ...], ...]
"""One entry for each enclosing `vmap`, outermost first: which operands it maps, along axis 0."""


class OpPrimitive(Primitive):
    """The primitive of an `Op`."""

    def __init__(self, op_name: str):
        super().__init__(f"xops_{op_name}")
        self.op_name = op_name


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
        params = dict(equation.params)
        vmaps = params.pop("vmaps", ())
        return cls(equation.primitive.op_name, params, vmaps)
