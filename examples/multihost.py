"""Calibrate, run and fine-tune an int8 model across several processes.

Start the same command on every host, each with its own `--id`:

    python examples/multihost.py --coordinator first-host:8476 --processes 2 --id 0
    python examples/multihost.py --coordinator first-host:8476 --processes 2 --id 1

On a TPU pod or under Slurm, JAX finds all three itself.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import quant
import xops


def dataset(count):
    """The same on every process, which then keeps only its share."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 16, 4)).astype(np.float32)
    return x, x.mean(1)[:, :2], rng.integers(0, count, (count, 1), np.int32)


def network(x):
    weights = np.random.default_rng(1).normal(0, 0.2, (16, 2)).astype(np.float32)
    return xops.avg_pool(x, (4,)).reshape(len(x), 16) @ weights


def job(x, targets, rows):
    """Nothing here knows where the arrays are."""
    model = quant.convert(network, [x])

    def loss(weights, x, targets):
        return jnp.mean((model.with_weights(weights)(x).dequantize() - targets) ** 2)

    @jax.jit
    def step(weights, x, targets):
        value, gradient = jax.value_and_grad(loss)(weights, x, targets)
        return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradient), value

    @jax.jit
    def checksum(x, rows):
        codes = xops.gather_nd(model(x).values, rows).astype(jnp.int32)  # Rows of other hosts.
        return (codes * (rows + 1)).sum()

    weights, losses = model.weights(), []
    for _ in range(20):
        weights, value = step(weights, x, targets)
        losses.append(float(value))
    scale = float(model.inputs[0].params.scale)
    return {"scale": scale, "checksum": int(checksum(x, rows)), "loss": [losses[0], losses[-1]]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--id", type=int)
    arguments = parser.parse_args()
    jax.distributed.initialize(arguments.coordinator, arguments.processes, arguments.id)

    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    arrays = [
        jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        for whole in dataset(32 * jax.device_count())
    ]
    with jax.set_mesh(mesh):
        print(json.dumps(job(*arrays)))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
