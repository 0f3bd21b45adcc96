"""Reading the jaxpr of a user's function."""

from quant._jaxpr.walker import AnyJaxpr, Walker

__all__ = ["AnyJaxpr", "Walker"]
