"""What to tell someone who uses a `QArray` as the JAX array that it is not."""

import numpy as np

_SPECIFIC = {
    "dtype": "Its codes have `q.values.dtype`, and it stands for floats of `q.real_dtype`.",
    "astype": "Use `q.dequantize(dtype)` for floats, or `quant.quantize` for other codes.",
    "sharding": "Read `q.values.sharding`, and move it with `q.place(sharding)`.",
    "dot": "Use `quant.einsum` or `quant.dot_general`.",
    "mean": "Use `quant.mean(q)`, or `q.dequantize().mean()` for a float result.",
}


def missing_attribute(name: str) -> AttributeError:
    """The error for an attribute that a `QArray` lacks."""
    message = f"'QArray' object has no attribute {name!r}"
    if name in _SPECIFIC:
        return AttributeError(f"{message}. {_SPECIFIC[name]}")
    if not name.startswith("_") and hasattr(np.ndarray, name):
        return AttributeError(f"{message}. Use `q.dequantize().{name}` on its real values.")
    return AttributeError(message)
