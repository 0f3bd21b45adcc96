"""The whole story on scikit-learn's digits: train, convert, fine-tune, save, and check in LiteRT.

python examples/digits.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import quant
import xops

SHAPES = {"conv": (3, 3, 1, 16), "depthwise": (3, 3, 16, 2), "dense": (128, 10)}


def init(rng):
    def layer(shape, outputs):
        fan_in = np.prod(shape) / outputs
        return jnp.float32(rng.normal(0, np.sqrt(2 / fan_in), shape)), jnp.zeros(outputs)

    return {name: layer(SHAPES[name], n) for name, n in zip(SHAPES, [16, 32, 10], strict=True)}


def classify(params, image):
    """The logits of one 8x8 image, whose pixels run from 0 to 16."""
    (kernel, bias), layout = params["conv"], ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(image[None] / 16, kernel, (1, 1), "SAME", None, None, layout)
    x = xops.max_pool(jax.nn.relu(x[0] + bias), (2, 2))
    kernel, bias = params["depthwise"]
    x = xops.avg_pool(jax.nn.relu(xops.depthwise_conv(x, kernel, 1, "same") + bias), (2, 2))
    kernel, bias = params["dense"]
    return x.ravel() @ kernel + bias


def train(predict, params, images, labels, *, steps, rate, title):
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def loss(params, images, labels):
        targets = xops.scatter_nd(
            labels[:, None, None], jnp.ones((len(labels), 1)), (len(labels), 10), batch_dims=1
        )
        return optax.softmax_cross_entropy(predict(params, images), targets).mean()

    @jax.jit
    def step(params, state, *batch):
        value, gradient = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    rng, state = np.random.default_rng(0), optimizer.init(params)
    for _ in (bar := trange(steps, desc=title)):
        chosen = rng.choice(len(images), 64, replace=False)
        params, state, value = step(params, state, images[chosen], labels[chosen])
        bar.set_postfix(loss=f"{value:.3f}", refresh=False)
    return params


def run_in_litert(path, codes):
    interpreter = Interpreter(path, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    return interpreter.get_signature_runner()(input_0=np.asarray(codes))["output_0"]


def main(path, steps=1500):
    digits = load_digits()
    images, labels = digits.images[..., None].astype(np.float32), digits.target
    images, test_images, labels, test_labels = train_test_split(images, labels, random_state=0)

    def accuracy(logits):
        return float(np.mean(np.asarray(logits).argmax(-1) == test_labels))

    forward = jax.jit(jax.vmap(classify, (None, 0)))
    params = init(np.random.default_rng(0))
    params = train(forward, params, images, labels, steps=steps, rate=1e-2, title="float")
    logits = forward(params, test_images)

    model = quant.convert(lambda x: forward(params, x), np.split(images[:512], 4))
    print(f"\n{model}\n\nEach layer against float:\n{model.report(test_images)}")
    comparison = quant.compare(model(test_images), logits)
    print(f"\nDequantized logits against the float net:\n{comparison}\n")

    def exact(weights, images):
        return model.with_weights(weights)(images).dequantize()

    weights = train(
        exact, model.weights(), images, labels, steps=steps // 5, rate=3e-4, title="int8"
    )
    tuned = model.with_weights(weights)
    scores = {"float": accuracy(logits), "int8": accuracy(model(test_images))}
    scores["int8, fine-tuned"] = accuracy(tuned(test_images))
    print(f"\nAccuracy on {len(test_images)} held-out digits:")
    for name, score in scores.items():
        print(f"  {name:<18}{score:.1%}")

    quant.tflite.save(tuned, path)
    codes = quant.quantize(test_images, tuned.inputs[0].params).values
    deployed = run_in_litert(path, codes)
    np.testing.assert_array_equal(deployed, tuned(codes).values)
    print(f"\nSaved {path}. LiteRT gives the same bits for all {deployed.size} outputs.")
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="digits.tflite")
    main(parser.parse_args().output)
