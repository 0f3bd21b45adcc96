"""From a float JAX function to a quantized `Model`. `convert.py` lists the stages in order."""

from quant._convert import recalibrate  # noqa: F401  (It completes `Model` on import.)
