"""A transformer feed-forward block that computes on real tokens only.

The block treats each token on its own, so padding can be removed before it and restored after.
Run it with `python examples/padding_free.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import xops

Params = dict[str, Array]


def init(key: Array, width: int, hidden: int) -> Params:
    """The weights of a block that takes tokens of `width` features through `hidden`."""
    up, down = jax.random.normal(key, (2, width, hidden))
    return {
        "up": up / width**0.5,
        "up_bias": jnp.zeros(hidden),
        "down": down.T / hidden**0.5,
        "down_bias": jnp.zeros(width),
    }


def dense_block(params: Params, x: Array) -> Array:
    """Normalize, widen, activate, narrow and add the residual, for every token of `x`."""
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ params["up"] + params["up_bias"])
    return x + hidden @ params["down"] + params["down_bias"]


def packed_block(params: Params, x: Array, mask: Array, size: int) -> Array:
    """`dense_block` on the real tokens, of which there are at most `size`, and zero elsewhere."""
    rows, indices, _ = xops.remove_padding(x, mask, size)
    return xops.restore_padding(dense_block(params, rows), indices, x.shape)


def main() -> None:
    batch, length, width = 8, 64, 32
    size = 288  # A static budget, so that one compiled program serves every batch that fits it.
    rng = np.random.default_rng(0)
    params = init(jax.random.key(0), width, 4 * width)
    x = rng.normal(size=(batch, length, width)).astype(np.float32)
    mask = np.arange(length) < np.linspace(4, 60, batch)[:, None]

    def dense_loss(params: Params, x: Array, mask: Array) -> Array:
        return jnp.mean(dense_block(params, x) ** 2, where=mask[..., None])

    def packed_loss(params: Params, x: Array, mask: Array) -> Array:
        return jnp.mean(packed_block(params, x, mask, size) ** 2, where=mask[..., None])

    dense, dense_gradient = jax.jit(jax.value_and_grad(dense_loss))(params, x, mask)
    packed, packed_gradient = jax.jit(jax.value_and_grad(packed_loss))(params, x, mask)
    worst = max(np.abs(np.subtract(dense_gradient[k], packed_gradient[k])).max() for k in params)
    print(f"{mask.sum()} real tokens: the block runs on {size} rows in place of {mask.size}")
    print(f"difference in the loss: {abs(float(dense) - float(packed)):.1e}")
    print(f"largest difference in a gradient: {worst:.1e}")


if __name__ == "__main__":
    main()
