"""Sampling, patches and segment softmax. PyTorch gets its own layout, with channels first."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.ndimage import map_coordinates

import xops
from benchmarks.harness import Race, in_torch, jitted, normal, peer, tensor
from benchmarks.windows import race, with_gradient

IMAGES = (8, 64, 64, 64)
EDGES, NODES = 1_000_000, 100_000


def stock_sample(x, grid):
    def plane(x, grid):
        columns, rows = ((grid[..., i] + 1) * x.shape[1 - i] / 2 - 0.5 for i in range(2))
        return map_coordinates(x, [rows, columns], order=1)

    return jax.vmap(jax.vmap(plane, (-1, None), -1))(x, grid)


def torch_sample(torch, x, grid):
    y = torch.nn.functional.grid_sample(x.permute(0, 3, 1, 2), grid, align_corners=False)
    return y.permute(0, 2, 3, 1)


def stock_unfold(x):
    layout = ("NHWC", "HWIO", "NHWC")
    patches = lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME", None, None, layout)
    return jnp.moveaxis(patches.reshape(*x.shape, 3, 3), 3, -1)


def stock_fold(patches):
    return jax.linear_transpose(stock_unfold, jax.ShapeDtypeStruct(IMAGES, np.float32))(patches)[0]


def torch_unfold(torch, x):
    batch, height, width, channels = x.shape
    columns = torch.nn.functional.unfold(x.permute(0, 3, 1, 2), 3, padding=1)
    return columns.view(batch, channels, 3, 3, height, width).permute(0, 4, 5, 2, 3, 1)


def torch_fold(torch, patches):
    batch, height, width = patches.shape[:3]
    columns = patches.permute(0, 5, 3, 4, 1, 2).view(batch, -1, height * width)
    return torch.nn.functional.fold(columns, (height, width), 3, padding=1).permute(0, 2, 3, 1)


def stock_softmax(x, ids):
    terms = jnp.exp(x - jax.ops.segment_max(lax.stop_gradient(x), ids, NODES)[ids])
    return terms / jax.ops.segment_sum(terms, ids, NODES)[ids]


def torch_softmax(torch, x, ids):
    zeros = x.new_zeros(NODES, *x.shape[1:])
    spread = ids.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
    peaks = zeros.scatter_reduce(0, spread, x.detach(), "amax", include_self=False)
    terms = (x - peaks.index_select(0, ids)).exp()
    return terms / zeros.index_add(0, ids, terms).index_select(0, ids)


def softmax_race(name, x):
    ids = np.random.default_rng(0).integers(NODES, size=EDGES, dtype=np.int32)
    cotangent = normal(*x.shape, seed=2)

    def contender(f):
        return jitted(
            lambda ct, x, ids: with_gradient(lambda x: f(x, ids))(ct, x), cotangent, x, ids
        )

    ours = partial(xops.segment_softmax, num_segments=NODES)
    contenders = {"xops": contender(ours), "JAX": contender(stock_softmax)}
    if torch := peer("torch"):
        f = partial(torch_softmax, torch, ids=tensor(torch, ids).long())
        scores, pulled = tensor(torch, x), tensor(torch, cotangent)
        contenders["PyTorch"] = in_torch(torch, f, scores, cotangent=pulled)
    return Race(f"segment_softmax, {name}, value and gradient", contenders, 1e-4)


def races():
    x, image, same, columns = normal(*IMAGES), (0, 3, 1, 2), (0, 1, 2, 3), (0, 5, 3, 4, 1, 2)
    theta = np.eye(2, 3, dtype=np.float32) + 0.2 * normal(8, 2, 3, seed=1)
    # Off the cells' centers, where the slope jumps and so rounding would choose it.
    cells = np.floor(32 * np.asarray(xops.affine_grid(theta, IMAGES[1:3]))) + 0.5
    grid = (cells + np.random.default_rng(0).uniform(0.01, 0.99, cells.shape)) / 32
    for gradient in (False, True):
        contenders, args = (xops.grid_sample, stock_sample, torch_sample), [x, np.float32(grid)]
        yield race("grid_sample, 8x64x64x64", *contenders, args, gradient, [image, same, image])

    unfold = partial(xops.unfold, window=(3, 3), padding=1)
    yield race(
        "unfold 3x3, 8x64x64x64", unfold, stock_unfold, torch_unfold, [x], order=[image, columns]
    )
    fold, patches = partial(xops.fold, size=IMAGES[1:3], padding=1), normal(8, 64, 64, 3, 3, 64)
    yield race(
        "fold 3x3, 8x64x64x64", fold, stock_fold, torch_fold, [patches], order=[columns, image]
    )

    yield softmax_race("1M edges", normal(EDGES))
    yield softmax_race("1M edges, 8 heads", normal(EDGES, 8))
