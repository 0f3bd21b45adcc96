"""Integer ops with a kernel of their own."""

from quant._kernels.averaging import mean
from quant._kernels.layout import concatenate, pad
from quant._kernels.normalizing import softmax
from quant._kernels.pooling import avg_pool, max_pool
from quant._kernels.resizing import resize

__all__ = ["avg_pool", "concatenate", "max_pool", "mean", "pad", "resize", "softmax"]
