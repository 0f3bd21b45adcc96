"""Teach a shipped int8 ResNet-8 to see in the dark, with exact integer arithmetic in the loop.

    python examples/fine_tune.py pretrainedResnet_quant.tflite cifar10_test_100_lossless.npz

The model is MLPerf Tiny's image classifier. The archive holds CIFAR-10 images `x` and labels
`y`; the first half is trained on, and the second half is measured.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import quant


def darken(images):
    return images * 0.2


def accuracy(model, images, labels):
    return float(np.mean(model(images).values.argmax(-1) == labels))


def fine_tune(model, images, steps=200, batch_size=16):
    """Train the model to see in dark images the features that it saw in bright ones."""
    images = np.concatenate([images, images[:, :, ::-1]])
    name, targets = list(model.trace(images).items())[-5]  # The last tensor before pooling.
    # Layers differ in size a hundredfold, so each steps by a share of its own weights.
    optimizer = optax.lamb(1e-3)

    def loss(weights, dark, targets):
        features = model.with_weights(weights).trace(dark)[name]
        return jnp.mean((features.dequantize() - targets.dequantize()) ** 2)

    @jax.jit
    def step(weights, state, *batch):
        updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state, weights)
        return optax.apply_updates(weights, updates), state

    rng, weights = np.random.default_rng(0), model.weights()
    state = optimizer.init(weights)
    for _ in range(steps):
        chosen = rng.choice(len(images), batch_size, replace=False)
        weights, state = step(weights, state, darken(images[chosen]), targets[chosen])
    return model.with_weights(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--output", default="tuned.tflite")
    arguments = parser.parse_args()

    model, data = quant.tflite.load(arguments.model), np.load(arguments.images)
    seen, unseen = np.split(data["x"].astype(np.float32), 2)
    labels = np.split(data["y"].ravel(), 2)[1]
    tuned = fine_tune(model, seen)
    print(f"bright images:      {accuracy(model, unseen, labels):.0%}")
    print(f"dark images:        {accuracy(model, darken(unseen), labels):.0%}")
    print(f"dark, after tuning: {accuracy(tuned, darken(unseen), labels):.0%}")
    quant.tflite.save(tuned, arguments.output)


if __name__ == "__main__":
    main()
