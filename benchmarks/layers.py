"""A language model's dense layer under `autoquant`, against the float layer that it replaces.

A call goes through several layers, so that neither a cache nor the cost of a call hides the time
that it takes to read the weights. A CPU gets a smaller one, in float32.
"""

import jax
import jax.numpy as jnp

import quant
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor

SCHEMES = {
    "int8 weights": quant.Scheme(),
    "int8 weights and activations": quant.Scheme(jnp.int8, jnp.int8),
    "int4 in blocks of 32": quant.Scheme(jnp.int4, block=32),
    "int4 in blocks of 128": quant.Scheme(jnp.int4, block=128),
}


def layers(weights, x):
    return [x @ matrix for matrix in weights]


def races():
    on_cpu, torch = jax.default_backend() == "cpu", peer("torch")
    count, shape, dtype = (2, (1024, 3584), "float32") if on_cpu else (8, (4096, 14336), "bfloat16")
    matrix = normal(*shape)
    weights = [jnp.asarray(matrix, dtype) * (i + 1) for i in range(count)]

    def tensors(x, copies):
        return [tensor(torch, x).to(getattr(torch, dtype)) * (i + 1) for i in range(copies)]

    their_weights = torch and tensors(matrix, count)
    for name, scheme in SCHEMES.items():
        stored = quant.quantize_weights(layers, scheme, weights, jnp.zeros((1, shape[0]), dtype))
        for rows in (1, 16, 512):
            x = normal(rows, shape[0], seed=1)
            contenders = {
                "xops": jitted(quant.autoquant(layers, scheme), stored, jnp.asarray(x, dtype)),
                "JAX": jitted(layers, weights, jnp.asarray(x, dtype)),
            }
            if torch:
                contenders["PyTorch"] = in_torch(torch, layers, their_weights, *tensors(x, 1))
            work = f"{count} layers of {shape[0]}x{shape[1]}, {rows} row{'s' * (rows > 1)}"
            rounding = 0.2 if scheme.weights == jnp.int4 else 0.03
            yield Race(f"{work}, {name} against {dtype}", contenders, rounding)
