"""Reading and editing the equations of a jaxpr, at any depth."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


def equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation of `jaxpr`, and of the jaxprs that those call."""
    for eqn in jaxpr.eqns:
        yield eqn
        for called in jaxprs_in_params(eqn.params):
            yield from equations(called)


def rewrite(item: Any, replace: Callable[[JaxprEqn], JaxprEqn]) -> Any:
    """A jaxpr, or any parameter of an equation, with `replace` applied to each equation in it."""
    if isinstance(item, Jaxpr):
        return item.replace(eqns=[replace(_rewrite_params(eqn, replace)) for eqn in item.eqns])
    if isinstance(item, ClosedJaxpr):
        return item.replace(jaxpr=rewrite(item.jaxpr, replace))
    if type(item) is tuple:  # The branches of a `cond`.
        return tuple(rewrite(part, replace) for part in item)
    return item


def _rewrite_params(eqn: JaxprEqn, replace: Callable[[JaxprEqn], JaxprEqn]) -> JaxprEqn:
    return eqn.replace(params={name: rewrite(item, replace) for name, item in eqn.params.items()})
