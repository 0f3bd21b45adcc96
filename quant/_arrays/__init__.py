"""Making and editing quantized arrays: `quantize`, `apply`, indexing and joining."""

from quant._arrays import at  # noqa: F401  # Importing it installs indexing on `QArray`.
