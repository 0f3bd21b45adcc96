"""How the files in this folder were written, by commit edca3a8 on JAX 0.10.2.

They stand for what users have stored. Never write them again: later code would write a later
format.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import quant
import xops
from tests.quant.models import every_layer, random_inputs, raw, small_network
from tests.quant.tflite.editing import with_labels

HERE = Path(__file__).parent.resolve()
rng = np.random.default_rng(0)
KERNEL, FILTERS, MATRIX = (
    rng.normal(0, 0.3, shape).astype(np.float32) for shape in [(3, 3, 3, 4), (3, 3, 4, 1), (8, 3)]
)
IMAGES = rng.normal(size=(6, 8, 8, 3)).astype(np.float32)


def network(x):
    layout = ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, KERNEL, (2, 2), [(1, 1)] * 2, dimension_numbers=layout)
    x = jax.nn.relu(x + 0.1)
    y = xops.depthwise_conv(x, FILTERS, 1, "same")
    x = jnp.concatenate([xops.avg_pool(x, (3, 3), 2, "same"), xops.max_pool(y, (2, 2))], -1)
    logits = x.mean((1, 2)) @ MATRIX
    return jax.nn.softmax(logits), logits.argmax(-1)


def main():
    converted = quant.convert(network, [IMAGES])
    labelled = with_labels(small_network(np.uint8).build(), {"labels.txt": "cat\ndog\n"})
    models = {
        "converted": converted,
        "every_layer": quant.tflite.load(every_layer(np.int8).build()),
        "uint8": quant.tflite.load(labelled, "litert_xnnpack"),
        "float32": quant.tflite.load(small_network(np.float32).build()),
    }
    expected = {"images": IMAGES}
    for name, model in models.items():
        (HERE / f"model_{name}.pickle").write_bytes(pickle.dumps(model, 4))
        (HERE / f"model_{name}.txt").write_text(f"{model}\n", encoding="utf-8")
        inputs = random_inputs(model, 2)
        expected |= {f"{name}:{k}": raw(v) for k, v in model.trace(*inputs).items()}
    (HERE / "model_protocol_0.pickle").write_bytes(pickle.dumps(converted, 0))
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), converted)
    trees = stacked, jax.tree.map(lambda _: None, converted), jax.tree.flatten(converted)
    (HERE / "model_trees.pickle").write_bytes(pickle.dumps(trees, 4))
    quant.tflite.save(converted, HERE / "converted.tflite")

    params = quant.QParams([0.5, 0.25], [128, 130], jnp.uint8, narrow=True, runtime="onnxruntime")
    tensors = {
        "params": params,
        "array": quant.QArray([[1, 128], [200, 255]], params),
        "minmax": quant.Observer(symmetric=True).update([1.0, -254.0]),
        "percentile": quant.Observer(axis=1, method="percentile", percentile=90).update(
            np.arange(-20.0, 80.0)[:, None]
        ),
    }
    expected["percentile:scale"] = np.asarray(tensors["percentile"].params().scale)
    others = {
        "fresh": quant.Observer(dtype=jnp.uint8, runtime="tflite_micro"),
        "zeros": jax.tree.map(jnp.zeros_like, params),
        "ports": converted.inputs,
        "report": converted.report(IMAGES),
    }
    (HERE / "tensors.pickle").write_bytes(pickle.dumps(tensors | others, 4))

    tuned = converted.with_weights({k: 0.5 * w for k, w in converted.weights().items()})
    expected["tuned"] = raw(tuned(IMAGES)[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / "orbax_tensors", tensors)
        checkpointer.save(HERE / "orbax_model", {"model": tuned, "step": 7})
    eqx.tree_serialise_leaves(HERE / "model.eqx", tuned)
    np.savez_compressed(HERE / "expected.npz", **expected)


if __name__ == "__main__":
    main()
