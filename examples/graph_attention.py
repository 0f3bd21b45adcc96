"""A graph attention layer over a list of edges that is padded with -1.

Padding gives every graph the same shapes, so one compiled program serves them all. No mask is
needed: an edge whose receiver is -1 gets no attention and no gradient.
Run it with `python examples/graph_attention.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops

Params = dict[str, Array]
NODES, EDGES, CLASSES, HEADS = 120, 1500, 3, 2


def attend(params: Params, nodes: Array, senders: Array, receivers: Array) -> Array:
    """Each node's weighted mean of what its senders say, for each head, or zeros if it has none."""
    values = jnp.einsum("ni,iho->nho", nodes, params["weights"])
    sent, own = (xops.gather_nd(values, ids[:, None]) for ids in (senders, receivers))
    scores = (sent * params["sender"] + own * params["receiver"]).sum(-1)
    shares = xops.segment_softmax(jax.nn.leaky_relu(scores, 0.2), receivers, len(nodes))
    heard = xops.segment_reduce(shares[..., None] * sent, receivers, len(nodes))
    return heard.reshape(len(nodes), -1)


def random_graph(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Communities whose members mostly link to each other, and hint noisily at their class."""
    labels = rng.integers(CLASSES, size=NODES)
    nodes = np.eye(CLASSES)[labels] + rng.normal(size=(NODES, CLASSES))
    chance = np.where(labels[:, None] == labels, 0.25, 0.01)
    edges = np.argwhere(rng.random(chance.shape) < chance)[:EDGES]
    senders, receivers = np.pad(edges, [(0, EDGES - len(edges)), (0, 0)], constant_values=-1).T
    return np.float32(nodes), senders, receivers, labels


def logits(params: Params, *graph: Array) -> Array:
    return attend(params, *graph).reshape(NODES, HEADS, CLASSES).mean(1)


@jax.jit
def train(params: Params, nodes: Array, senders: Array, receivers: Array, labels: Array) -> Params:
    def loss(params: Params) -> Array:
        log_chances = jax.nn.log_softmax(logits(params, nodes, senders, receivers))
        return -log_chances[jnp.arange(NODES), labels].mean()

    return jax.tree.map(lambda weight, slope: weight - slope, params, jax.grad(loss)(params))


def main() -> None:
    rng = np.random.default_rng(0)
    head = (HEADS, CLASSES)
    shapes = {"weights": (CLASSES, *head), "sender": head, "receiver": head}
    params = {name: jnp.asarray(rng.normal(0, 0.1, shape)) for name, shape in shapes.items()}
    for _ in range(200):
        params = train(params, *random_graph(rng))

    *graph, labels = random_graph(rng)
    alone, attending = (np.mean(y.argmax(-1) == labels) for y in (graph[0], logits(params, *graph)))
    print(f"accuracy on a new graph, from each node alone: {alone:.0%}")
    print(f"with attention over its neighbours: {attending:.0%}")


if __name__ == "__main__":
    main()
