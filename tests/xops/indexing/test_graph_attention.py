"""The graph attention example, against attention under a dense mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples import graph_attention
from tests import helpers


def dense(params, nodes, linked):
    values = jnp.einsum("ni,iho->nho", nodes, params["weights"])
    sending, receiving = ((values * params[name]).sum(-1) for name in ("sender", "receiver"))
    scores = jax.nn.leaky_relu(receiving[:, None] + sending, 0.2)
    shares = jax.nn.softmax(scores, 1, where=linked[..., None])
    return jnp.einsum("rsh,sho->rho", shares, values).reshape(len(nodes), -1)


@pytest.mark.unoptimized
def test_padded_edges_give_what_a_dense_mask_does(rng):
    shapes = {"weights": (3, 2, 4), "sender": (2, 4), "receiver": (2, 4)}
    params = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    nodes, cotangent = (np.float32(rng.normal(size=(6, width))) for width in (3, 8))
    linked = rng.random((6, 6)) < 0.5
    linked[2] = False
    edges = np.full((40, 2), -1)
    edges[: linked.sum()] = np.argwhere(linked)
    receivers, senders = rng.permutation(edges).T

    @jax.jit
    def both(params, nodes):
        layers = [
            lambda *args: graph_attention.attend(*args, senders, receivers),
            lambda *args: dense(*args, linked),
        ]
        return [(y, pull(cotangent)) for y, pull in (jax.vjp(f, params, nodes) for f in layers)]

    with jax.default_matmul_precision("highest"):
        helpers.assert_near(*both(params, nodes))


@pytest.mark.slow
def test_main_learns_the_communities(capsys):
    graph_attention.main()
    alone, attending = (
        float(line.split()[-1][:-1]) for line in capsys.readouterr().out.splitlines()
    )
    assert attending > max(alone + 10, 85)
