"""Recipes for windows, sampling and filters. PyTorch gets the same memory as the others."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xops
from benchmarks import filters, sampling
from benchmarks.sweep.recipes import Work, sweeps

WINDOWS = {
    "2x2": ((2, 2), 2),
    "3x3 stride 2": ((3, 3), 2),
    "7x7 stride 1": ((7, 7), 1),
    "75 cells stride 1": ((75,), 1),
}


def in_layout(first, f):
    """A function of `torch.nn.functional` and images with channels first, for either layout."""

    def call(torch, x, *others):
        y = f(torch.nn.functional, x if first else x.movedim(-1, 1), *others)
        return y if first else y.movedim(1, -1)

    return call


def channels_last(first, f):
    """A JAX function of images with channels last, for either layout."""
    return (lambda x, *rest: jnp.moveaxis(f(jnp.moveaxis(x, 1, -1), *rest), -1, 1)) if first else f


def whole(first, spatial, batch=1, channels=1):
    return (batch, channels, *spatial) if first else (batch, *spatial, channels)


def spatial_shape(x, first):
    return x.shape[2:] if first else x.shape[1:-1]


def stock_pool(x, kind, window, stride, first):
    geometry = whole(first, window), whole(first, [stride] * len(window)), "VALID"
    if kind == "max":
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)
    return lax.reduce_window(x, 0.0, lax.add, *geometry) / int(np.prod(window))


@sweeps("xops.avg_pool", "xops.max_pool", options=WINDOWS)
def pool(name, draw, option):
    window, stride = WINDOWS[option]
    x, first = draw.images(rank=len(window), least=window[0] + 16)
    return Work(
        [x],
        partial(getattr(xops, name), window=window, strides=stride, channels_first=first),
        partial(stock_pool, kind=name[:3], window=window, stride=stride, first=first),
        in_layout(first, lambda f, x: getattr(f, f"{name}{len(window)}d")(x, window, stride)),
    )


@sweeps("xops.adaptive_avg_pool", "xops.adaptive_max_pool", options=["global", "7x7"])
def adaptive_pool(name, draw, option):
    (x, first), size = draw.images(), (1, 1) if option == "global" else (7, 7)
    reduce, axes = jnp.mean if "avg" in name else jnp.max, (2, 3) if first else (1, 2)
    return Work(
        [x],
        partial(getattr(xops, name), size=size, channels_first=first),
        partial(reduce, axis=axes, keepdims=True) if option == "global" else None,
        in_layout(first, lambda f, x: getattr(f, f"{name}2d")(x, size)),
    )


@sweeps("xops.lp_pool")
def lp_pool(draw, _):
    x, first = draw.images()
    return Work(
        [x],
        partial(xops.lp_pool, p=2, window=(3, 3), strides=2, channels_first=first),
        lambda x: jnp.sqrt(9 * stock_pool(x * x, "avg", (3, 3), 2, first)),
        in_layout(first, lambda f, x: f.lp_pool2d(x, 2, 3, 2)),
    )


@sweeps("xops.max_unpool")
def max_unpool(draw, _):
    x, first = draw.images(2_000_000)
    size = spatial_shape(x, first)
    pooled = xops.max_pool(x, (2, 2), return_indices=True, channels_first=first)

    def plane(y, indices):
        zeros = jnp.zeros(size[0] * size[1], y.dtype)
        return zeros.at[indices.ravel()].set(y.ravel(), unique_indices=True).reshape(size)

    axis = 0 if first else -1
    return Work(
        list(map(np.array, pooled)),
        partial(xops.max_unpool, size=size, channels_first=first),
        jax.vmap(jax.vmap(plane, axis, axis)),
        in_layout(
            first,
            lambda f, y, i: f.max_unpool2d(
                y, i if first else i.movedim(-1, 1), 2, output_size=size
            ),
        ),
    )


@sweeps("xops.depthwise_conv", options=["3x3", "3x3 stride 2", "5x5", "7x7"])
def depthwise_conv(draw, option):
    (x, first), side, stride = draw.images(), int(option[0]), 1 + ("stride" in option)
    channels, layout = x.shape[1 if first else -1], "NCHW" if first else "NHWC"

    def stock(x, kernel):
        geometry = (stride, stride), [(side // 2, side // 2)] * 2, None, None
        return lax.conv_general_dilated(x, kernel, *geometry, (layout, "HWOI", layout), channels)

    def theirs(f, x, kernel):
        return f.conv2d(x, kernel.permute(2, 3, 0, 1), None, stride, side // 2, groups=channels)

    return Work(
        [x, draw.floats(side, side, channels, 1)],
        partial(xops.depthwise_conv, strides=stride, padding=side // 2, channels_first=first),
        stock,
        in_layout(first, theirs),
        (0, 1),
    )


@sweeps("xops.resize", options=["nearest up", "linear up", "cubic up", "linear down", "cubic down"])
def resize(draw, option):
    """Shrinking is antialiased. JAX's own cubic is the antialiased one's."""
    method, direction = option.split()
    x, first = draw.images(300_000 if direction == "up" else 2_000_000)
    factor = draw.rng.uniform(1.5, 2.5) if direction == "up" else draw.rng.uniform(0.15, 0.5)
    size = tuple(int(n * factor) for n in spatial_shape(x, first))
    antialias = direction == "down"
    mode = "nearest" if method == "nearest" else f"bi{method}"
    shape = whole(first, size, len(x), x.shape[1 if first else -1])
    return Work(
        [x],
        partial(xops.resize, size=size, method=method, antialias=antialias, channels_first=first),
        partial(jax.image.resize, shape=shape, method=method),
        # PyTorch cannot antialias half precision on a CPU.
        in_layout(
            first,
            lambda f, x: f.interpolate(
                x.float() if antialias else x, size, mode=mode, antialias=antialias
            ).to(x.dtype),
        ),
        unlike=option in ("nearest up", "cubic up"),
    )


@sweeps("xops.unfold", "xops.fold")
def patches(name, draw, _):
    shape = draw.image_shape(200_000)

    def unfold(x):
        layout = ("NHWC", "HWIO", "NHWC")
        columns = lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "SAME", None, None, layout)
        return jnp.moveaxis(columns.reshape(*x.shape, 3, 3), 3, -1)

    if name == "unfold":
        ours = partial(xops.unfold, window=(3, 3), padding=1)
        return Work([draw.floats(*shape)], ours, unfold, sampling.torch_unfold)
    return Work(
        [draw.floats(*shape[:3], 3, 3, shape[3])],
        partial(xops.fold, size=shape[1:3], padding=1),
        lambda y: jax.linear_transpose(unfold, jax.ShapeDtypeStruct(shape, y.dtype))(y)[0],
        lambda torch, y: sampling.torch_fold(
            torch, y.permute(0, 5, 3, 4, 1, 2).contiguous().permute(0, 4, 5, 2, 3, 1)
        ),
    )


@sweeps("xops.grid_sample", options=["nearest", "linear", "cubic"])
def grid_sample(draw, method):
    x, first = draw.images(500_000)
    grid = np.float32(draw.rng.uniform(-1, 1, (len(x), *spatial_shape(x, first), 2)))
    mode = "nearest" if method == "nearest" else f"bi{method}"

    def theirs(f, x, grid):
        """In float32, since PyTorch's gradient in bfloat16 writes out of bounds."""
        return f.grid_sample(x.float(), grid, mode, align_corners=False).to(x.dtype)

    return Work(
        [x, grid],
        partial(xops.grid_sample, method=method, channels_first=first),
        channels_last(first, sampling.stock_sample) if method == "linear" else None,
        in_layout(first, theirs),
        unlike=method == "nearest",  # Rounding decides a near tie.
    )


@sweeps("xops.affine_grid")
def affine_grid(draw, _):
    batch, height, width, _ = draw.image_shape()
    lines = [np.float32((2 * np.arange(n) + 1) / n - 1) for n in (width, height)]
    cells = np.stack([*np.meshgrid(*lines), np.ones((height, width), np.float32)], -1)
    return Work(
        [draw.normal(batch, 2, 3)],
        partial(xops.affine_grid, size=(height, width)),
        lambda theta: jnp.einsum("hwk,bik->bhwi", cells, theta, precision="highest"),
        lambda torch, theta: torch.nn.functional.affine_grid(
            theta, (batch, 1, height, width), False
        ),
    )


def some_boxes(draw, count, side):
    corners = draw.rng.uniform(0, side / 2, (count, 2))
    return np.float32(np.c_[corners, corners + draw.rng.uniform(1, side / 2 - 1, (count, 2))])


@sweeps("xops.roi_align")
def roi_align(draw, _):
    x = draw.floats(1, *draw.image_shape(300_000)[1:])
    boxes = some_boxes(draw, draw.size(500) + 1, min(x.shape[1:3])) + np.float32(0.5)
    steps = (np.arange(14, dtype=np.float32) + 0.5) / 14

    def stock(x, boxes):
        columns, rows = (
            boxes[:, i, None] + steps * (boxes[:, i + 2] - boxes[:, i])[:, None] for i in range(2)
        )
        grid = jnp.stack(
            jnp.broadcast_arrays(columns[:, None] / x.shape[2], rows[..., None] / x.shape[1]), -1
        )
        samples = sampling.stock_sample(x, 2 * grid[None] - 1)
        return samples.reshape(len(boxes), 7, 2, 7, 2, -1).mean((2, 4))

    ids = np.zeros(len(boxes), np.int32)
    return Work([x, boxes], partial(xops.roi_align, image_ids=ids, size=(7, 7)), stock)


@sweeps("xops.non_max_suppression", options=["all pass", "few pass"])
def non_max_suppression(draw, option):
    count, least = draw.size(10_000), -np.inf if option == "all pass" else 2.5

    def stock(boxes, scores):
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)

        def keep(scores, _):
            best = scores.argmax()
            sides = jnp.minimum(boxes[:, 2:], boxes[best, 2:]) - jnp.maximum(
                boxes[:, :2], boxes[best, :2]
            )
            shared = jnp.maximum(sides, 0).prod(1)
            struck = shared > 0.5 * (areas + areas[best] - shared)
            return jnp.where(struck, -jnp.inf, scores), jnp.where(scores[best] > least, best, -1)

        return lax.scan(keep, scores, length=100)[1]

    return Work(
        [some_boxes(draw, count, 100), draw.normal(count)],
        lambda *args: xops.non_max_suppression(*args, 100, score_threshold=least)[0],
        stock,
        moving=(),
    )


@sweeps("xops.gaussian_filter", options=[1, 5])
def gaussian_filter(draw, sigma):
    x, first = draw.images(300_000)
    stock = channels_last(first, lambda x: filters.stock_blur(x.astype(np.float32), sigma))
    return Work(
        [x], partial(xops.gaussian_filter, sigma=(sigma, sigma), channels_first=first), stock
    )


@sweeps("xops.linear_filter")
def linear_filter(draw, _):
    signals = draw.choice(1, draw.between(8, 64))
    args = [draw.normal(signals, draw.size() // signals), *map(np.float32, filters.SECOND_ORDER)]
    return Work(args, xops.linear_filter, filters.stock_filter, moving=(0, 1, 2))
