"""Running any JAX function with quantized weights.

`tracing` makes a jaxpr of the function, `finding` sees which parameters it multiplies by, and
`evaluating` runs it again with those quantized, each held as a `Weight` from `weights`.

On a weight's way to a product, `axes` says where a primitive takes its axes, and `layouts` and
`lookups` take its codes and scales there. `products` says what happens when it arrives. `control`
reads loops and branches, and `flow` runs them again.

`attention` chooses the scales in a product of two activations, and `state` keeps what Flax NNX
changes in place. Both learn what they need by following `facts` through the jaxpr.
"""

from quant._autoquant.report import sensitivity
from quant._autoquant.scheme import Scheme
from quant._autoquant.transforms import autoquant, quantize_weights

__all__ = ["Scheme", "autoquant", "quantize_weights", "sensitivity"]
