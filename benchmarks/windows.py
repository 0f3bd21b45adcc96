"""Pools and depthwise convolution. PyTorch gets the same memory layout as the others."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xops
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor

IMAGES = (8, 112, 112, 64)
# The name, the window, the stride, and whether the channels come first.
POOLS = [
    ("3x3 stride 2", 3, 2, False),
    ("2x2 stride 2", 2, 2, False),
    ("3x3 stride 1", 3, 1, False),
    ("16x16", 16, 16, False),
    ("global", 112, 112, False),
    ("3x3 stride 2, channels first", 3, 2, True),
]


def stock_pool(x, kind, window, stride, first):
    shape, strides = ((1, 1, n, n) if first else (1, n, n, 1) for n in (window, stride))
    if kind == "max":
        return lax.reduce_window(x, -jnp.inf, lax.max, shape, strides, "VALID")
    return lax.reduce_window(x, 0.0, lax.add, shape, strides, "VALID") / window**2


def torch_pool(torch, x, kind, window, stride, first):
    pool = getattr(torch.nn.functional, f"{kind}_pool2d")
    if first:
        return pool(x, window, stride)
    return pool(x.permute(0, 3, 1, 2), window, stride).permute(0, 2, 3, 1)


def with_gradient(f):
    def both(cotangent, *args):
        value, pull = jax.vjp(f, *args)
        return value, pull(cotangent)

    return both


def race(name, ours, stock, theirs, args, gradient=False, order=None):
    """`order` is that of the axes in PyTorch's memory, for each argument and then the result."""
    cotangent = normal(*jax.eval_shape(ours, *args).shape, seed=2)
    contenders = {
        key: jitted(with_gradient(f), cotangent, *args) if gradient else jitted(f, *args)
        for key, f in [("xops", ours), ("JAX", stock)]
    }
    if torch := peer("torch"):
        arrays = [*args, cotangent]
        for i, axes in enumerate(order or []):
            arrays[i] = arrays[i].transpose(axes).copy().transpose(np.argsort(axes))
        *tensors, pulled = [tensor(torch, x) for x in arrays]
        f, pulled = partial(theirs, torch), pulled if gradient else None
        contenders["PyTorch"] = in_torch(torch, f, *tensors, cotangent=pulled)
    return Race(name + ", value and gradient" * gradient, contenders, 1e-4)


def races():
    x = normal(*IMAGES)
    for name, window, stride, first in POOLS:
        for kind in ("avg", "max"):
            pool = getattr(xops, f"{kind}_pool")
            ours = partial(pool, window=(window, window), strides=stride, channels_first=first)
            options = {"kind": kind, "window": window, "stride": stride, "first": first}
            peers = partial(stock_pool, **options), partial(torch_pool, **options)
            images = [x.transpose(0, 3, 1, 2).copy() if first else x]
            for gradient in [False, True] if name == POOLS[0][0] else [False]:
                yield race(f"{kind} pool {name}", ours, *peers, images, gradient)

    def stock(x, kernel):
        layout = ("NHWC", "HWOI", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, 64)

    def theirs(torch, x, kernel):
        x, kernel = x.permute(0, 3, 1, 2), kernel.permute(2, 3, 0, 1)
        return torch.nn.functional.conv2d(x, kernel, padding=1, groups=64).permute(0, 2, 3, 1)

    ours, args = (
        partial(xops.depthwise_conv, padding="same"),
        [normal(8, 56, 56, 64), normal(3, 3, 64, 1)],
    )
    for gradient in (False, True):
        yield race("depthwise conv 3x3, 8x56x56x64", ours, stock, theirs, args, gradient)
