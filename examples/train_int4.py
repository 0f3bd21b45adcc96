"""Win back what int4 costs a small network, by training it with its weights quantized.

python examples/train_int4.py
"""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import quant


def network(params, x):
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = params[-1]
    return x @ weights + bias


def train(model, params, images, labels, rate, steps=1500):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model(params, images), labels).mean()

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=steps)[0][0]


def main():
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(images / 16, labels, random_state=0)

    def accuracy(model, params):
        return float(jnp.mean(jax.jit(model)(params, test_images).argmax(-1) == test_labels))

    sizes = [64, 16, 12, 12, 10]
    keys = jax.random.split(jax.random.key(0), len(sizes) - 1)
    params = [
        (jax.nn.initializers.he_normal()(key, (inputs, outputs)), jnp.zeros(outputs))
        for key, inputs, outputs in zip(keys, sizes, sizes[1:], strict=False)
    ]
    params = train(network, params, images, labels, 1e-2)
    print(f"float32: {accuracy(network, params):.1%}")

    scheme = quant.Scheme(jnp.int4, jnp.int4)
    quantized = quant.autoquant(network, scheme)
    print(f"int4 weights and activations: {accuracy(quantized, params):.1%}")

    params = train(quantized, params, images, labels, 3e-3)
    small = quant.quantize_weights(network, scheme, params, images)
    print(f"after training in int4: {accuracy(quantized, small):.1%}")


if __name__ == "__main__":
    main()
