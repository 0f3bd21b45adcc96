"""How commit 6a0a25e wrote this folder, on JAX 0.10.2, but for `model.pickle` and `record.bin`.

The files stand for what users have stored. Never write them again: later code may write a later
format. The tests call the same functions for their templates.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import quant

HERE = Path(__file__).parent.resolve()
IDS = np.array([[3, 0, 11], [7, 7, 1]], np.int32)


def normal(seed, *shape):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def tensors(seed):
    x = normal(seed, 20, 6)
    return {
        "int8": quant.quantize(x, axis=1, symmetric=True),
        "uint8": quant.quantize(x, dtype=jnp.uint8, runtime="onnxruntime"),
        "int16": quant.quantize(x, axis=0, dtype=jnp.int16),
        "int4": quant.quantize(x, axis=1, dtype=jnp.int4),
        "int4 blocks": quant.quantize(x, axis=1, block=4, dtype=jnp.int4, symmetric=True),
        "uneven blocks": quant.quantize(x, axis=1, block=8, dtype=jnp.int4),
        "params": quant.calibrate(x, axis=1, block=4, dtype=jnp.int4),
        "minmax": quant.Observer(axis=1, dtype=jnp.int4).update(x),
        "percentile": quant.Observer(axis=1, method="percentile", percentile=90).update(x[:, :1]),
    }


def real_values(tensors):
    """What each stands for, on the same data."""

    def real(x):
        x = x.params() if isinstance(x, quant.Observer) else x
        return quant.quantize(normal(0, 20, 6), x) if isinstance(x, quant.QParams) else x

    return {name: np.asarray(real(x)) for name, x in tensors.items()}


def language_model(params, ids):
    def layer(x, weights):
        return x + jnp.tanh(x @ weights), None

    x, _ = jax.lax.scan(layer, params["embedding"][ids], params["layers"])
    return (x + params["bias"]) @ params["embedding"].T


def scheme(path):
    return quant.Scheme(jnp.int4, block=8) if "layers" in path else quant.Scheme(jnp.int8, jnp.int8)


def weights(seed, dtype):
    shapes = {"embedding": (12, 16), "layers": (2, 16, 16), "bias": (16,)}
    params = {name: jnp.asarray(normal(seed, *shape) / 4, dtype) for name, shape in shapes.items()}
    return quant.quantize_weights(language_model, scheme, params, IDS)


def adapted_model(params, ids):
    """Its parameters are of the kinds that `quantize_weights` has come to store otherwise."""
    x = jnp.einsum("thd,hdo->to", params["table"][ids].reshape(-1, 2, 8), params["heads"])
    return jax.nn.softmax(x @ (params["scaled"] / 8) + params["mask"][ids])


def adapted_params(seed):
    shapes = {"table": (12, 16), "heads": (2, 8, 4), "scaled": (4, 5), "mask": (12, 5)}
    return {name: jnp.asarray(normal(seed, *shape)) for name, shape in shapes.items()}


def write_adapted():
    import orbax.checkpoint as ocp

    stored = quant.quantize_weights(adapted_model, quant.Scheme(block=8), adapted_params(0), IDS[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(HERE / "orbax_adapted", stored)
    np.savez_compressed(HERE / "adapted.npz", **{k: np.asarray(x) for k, x in stored.items()})


def converted(seed):
    first, second = normal(seed, 6, 8), normal(seed + 1, 8, 3)
    return quant.convert(lambda x: jax.nn.relu(x @ first) @ second, [normal(seed, 20, 6)])


def main():
    import equinox as eqx
    import orbax.checkpoint as ocp

    state = {
        "tensors": tensors(0),
        "weights": {dtype: weights(0, dtype) for dtype in ("float32", "bfloat16")},
        "model": {"model": converted(0)},
    }
    (HERE / "state.pickle").write_bytes(pickle.dumps(state, 4))
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in state.items():
            checkpointer.save(HERE / f"orbax_{name}", tree)
    eqx.tree_serialise_leaves(HERE / "model.eqx", state["model"]["model"])
    quant.tflite.save(state["model"]["model"], HERE / "converted.tflite")

    expected = real_values(state["tensors"])
    expected["model"] = np.asarray(state["model"]["model"](normal(0, 20, 6)))
    for dtype, stored in state["weights"].items():
        for name, x in stored.items():
            expected[f"{dtype} {name}"] = np.asarray(x, np.float32)
        logits = quant.autoquant(language_model, scheme)(stored, IDS)
        expected[f"{dtype} logits"] = np.asarray(logits, np.float32)
    np.savez_compressed(HERE / "expected.npz", **expected)


if __name__ == "__main__":
    main()
    write_adapted()
