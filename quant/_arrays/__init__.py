"""Making and editing quantized arrays: `quantize`, `apply`, indexing and joining."""

from quant._arrays import at, bags  # noqa: F401  # Importing them installs methods on `QArray`.
