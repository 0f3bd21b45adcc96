"""Integer ops with a kernel of their own."""

from quant._kernels.mean import mean
from quant._kernels.softmax import softmax

__all__ = ["mean", "softmax"]
