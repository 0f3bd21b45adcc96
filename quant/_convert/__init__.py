"""From a float JAX function to an int8 `Model`.

`tracing` flattens the function's jaxpr, `recognition` drafts float layers for it, `rewrites`
folds and fuses them, and `quantizing` calibrates the result.
"""

from quant._convert.conversion import convert

__all__ = ["convert"]
