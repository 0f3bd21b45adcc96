"""Reading the jaxpr of a user's function."""

from quant._jaxpr.walker import Walker

__all__ = ["Walker"]
