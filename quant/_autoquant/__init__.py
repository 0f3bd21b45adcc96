"""Running any JAX function with quantized weights.

`autoquant` takes three steps. `traced_call` makes a jaxpr of the function, `weight_finder` sees
which parameters it multiplies by, and `evaluator` runs it again with those quantized, each held as
a `Weight` from `weights`. `sensitivity` does the same and measures each product's error.

On a weight's way to a product, `axes` says where a primitive takes its axes, and `layouts` takes
its codes and scales there. `products` says what happens when it arrives. `attention` chooses the
scales in a product of two activations, and `state` keeps what Flax NNX changes in place.
`facts` follows what is known of each value through loops and branches.
"""
