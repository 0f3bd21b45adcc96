"""Running any JAX function with quantized weights.

`tracing` makes a jaxpr of the function, `finding` sees which parameters it multiplies by, and
`evaluating` runs it again with those quantized. `layouts` says how both follow a weight on its way
to a product, `control` how they enter loops and branches, and `products` what happens there.
"""

from quant._autoquant.report import sensitivity
from quant._autoquant.scheme import Scheme
from quant._autoquant.transforms import autoquant, quantize_weights

__all__ = ["Scheme", "autoquant", "quantize_weights", "sensitivity"]
