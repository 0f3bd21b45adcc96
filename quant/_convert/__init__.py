"""From a float JAX function to an int8 `Model`. `conversion` lists the stages in order."""

from quant._convert import recalibrating  # noqa: F401  (It completes `Model` on import.)
from quant._convert.conversion import convert
from quant._convert.judging import AccuracyWarning

__all__ = ["AccuracyWarning", "convert"]
