"""Random geometry against PyTorch: values, indices and gradients."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import xops
from tests import helpers


def ints(rng, low, high, count):
    return tuple(map(int, rng.integers(low, high, count, endpoint=True)))


def coin(rng):
    return bool(rng.integers(2))


def images(rng, size):
    return rng.normal(size=(2, 2, *size)).astype(np.float32)


def tied(rng, size):
    """Images with many ties, some of them at minus infinity, and a few NaNs."""
    return rng.choice(np.float32([-np.inf, 0, 1, np.nan]), (2, 2, *size), p=[0.5, 0.3, 0.18, 0.02])


def geometry(rng, rank, large, dilated=True):
    """A size, window, strides, padding and dilation that PyTorch accepts."""
    window = ints(rng, *([(28, 60), (6, 9), (4, 5)][rank - 1] if large else (1, 3)), rank)
    dilation = ints(rng, 1, 2 if dilated else 1, rank)
    padding = tuple(int(rng.integers(k // 2 + 1)) for k in window)
    size = [k * d + int(rng.integers(7)) for k, d in zip(window, dilation, strict=True)]
    strides = window if large and coin(rng) else ints(rng, 1, 3, rank)
    return size, window, strides, padding, dilation


def avg_pool(F, rng, rank, large):
    size, *layout, _ = geometry(rng, rank, large, dilated=False)
    options = {"ceil_mode": coin(rng), "count_include_pad": coin(rng)}
    return (
        lambda x, **kwargs: xops.avg_pool(x, *layout, **options, **kwargs),
        lambda x: getattr(F, f"avg_pool{rank}d")(x, *layout, **options),
        [images(rng, size)],
    )


def max_pool(F, rng, rank, large):
    size, *layout, dilation = geometry(rng, rank, large)
    options = {"dilation": dilation, "ceil_mode": coin(rng), "return_indices": True}
    return (
        lambda x, **kwargs: xops.max_pool(x, *layout, **options, **kwargs),
        lambda x: getattr(F, f"max_pool{rank}d")(x, *layout, **options),
        [tied(rng, size)],
    )


def adaptive_avg_pool(F, rng, rank, large):
    size = ints(rng, 1, 7, rank)
    theirs = partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=size)
    x = images(rng, ints(rng, 1, 20 if large else 6, rank))
    return partial(xops.adaptive_avg_pool, size=size), theirs, [x]


def adaptive_max_pool(F, rng, rank, large):
    size = ints(rng, 1, 7, rank)
    theirs = partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=size, return_indices=True)
    x = tied(rng, ints(rng, 1, 20 if large else 6, rank))
    return partial(xops.adaptive_max_pool, size=size, return_indices=True), theirs, [x]


def max_unpool(F, rng, rank, large):
    window = ints(rng, 1, 4 if large else 2, rank)  # No overlap: PyTorch counts duplicates twice.
    size = ints(rng, 4, 9, rank)

    def ours(x, **kwargs):
        return xops.max_unpool(
            *xops.max_pool(x, window, return_indices=True, **kwargs), size, **kwargs
        )

    def theirs(x):
        pooled = getattr(F, f"max_pool{rank}d")(x, window, return_indices=True)
        return getattr(F, f"max_unpool{rank}d")(*pooled, window, output_size=size)

    return ours, theirs, [images(rng, size)]


def depthwise_conv(F, rng, rank, large):
    size, window, strides, padding, dilation = geometry(rng, rank, large)
    kernel = rng.normal(size=(*window, 2, *ints(rng, 1, 2, 1))).astype(np.float32)

    def theirs(x, kernel):
        weight = kernel.flatten(-2).movedim(-1, 0)[:, None]
        return getattr(F, f"conv{rank}d")(x, weight, None, strides, padding, dilation, groups=2)

    ours = partial(xops.depthwise_conv, strides=strides, padding=padding, dilation=dilation)
    return ours, theirs, [images(rng, size), kernel]


def lp_pool(F, rng, rank, large):
    """PyTorch takes no magnitudes, and scales up a window that overhangs."""
    size, window, strides, *_ = geometry(rng, rank, large, dilated=False)
    p = float(rng.choice([1, 1.5, 2, 3]))
    ours = partial(xops.lp_pool, p=p, window=window, strides=strides)

    def theirs(x):
        layout = (window, strides) if rank > 1 else (*window, *strides)
        return getattr(F, f"lp_pool{rank}d")(x.abs(), p, *layout)

    return ours, theirs, [images(rng, size)]


def patch_geometry(rng, rank, large):
    """A size, a window, the other options, and the shape of the patches of an image."""
    size, window, strides, padding, dilation = geometry(rng, rank, large)
    layout = zip(size, window, strides, padding, dilation, strict=True)
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in layout]
    options = {"strides": strides, "padding": padding, "dilation": dilation}
    return size, window, options, (*counts, *window)


def in_two_axes(window, strides, padding, dilation):
    """PyTorch's arguments, with a first axis of one cell if there is only one."""
    fills = zip([window, dilation, padding, strides], [1, 1, 0, 1], strict=True)
    return [(fill, *values)[-2:] for values, fill in fills]


def unfold(F, rng, rank, large):
    size, window, options, shape = patch_geometry(rng, min(rank, 2), large)

    def theirs(x):
        columns = F.unfold(x.reshape(2, 2, -1, size[-1]), *in_two_axes(window, **options))
        return columns.unflatten(1, (2, -1)).mT.reshape(2, 2, *shape)

    return partial(xops.unfold, window=window, **options), theirs, [images(rng, size)]


def fold(F, rng, rank, large):
    size, window, options, shape = patch_geometry(rng, min(rank, 2), large)

    def theirs(patches):
        columns = patches.reshape(2, 2, -1, np.prod(window)).mT.flatten(1, 2)
        x = F.fold(columns, (1, *size)[-2:], *in_two_axes(window, **options))
        return x.reshape(2, 2, *size)

    return partial(xops.fold, size=size, **options), theirs, [images(rng, shape)]


def resizing(mode, F, rng, rank, large):
    antialias = mode.endswith("antialias")
    rank = 2 if antialias or mode == "cubic" else rank
    size = ints(rng, 4, 40 if large and rank < 3 else 7, rank)
    target = ints(rng, 1, 12, rank) if coin(rng) else None
    scale = None if target else tuple(map(float, rng.uniform(0.3, 1.9, rank)))
    method = mode.partition("-")[0]
    if method == "nearest":
        corners, coordinates = None, "half_pixel" if mode == "nearest-exact" else None
    else:
        corners = coin(rng)
        coordinates, mode = (
            "align_corners" if corners else None,
            ["", "bi", "tri"][rank - 1] + method,
        )
    options = {"size": target, "antialias": antialias}
    ours = partial(xops.resize, scale=scale, method=method, coordinates=coordinates, **options)
    theirs = partial(F.interpolate, scale_factor=scale, mode=mode, align_corners=corners, **options)
    return ours, theirs, [images(rng, size)]


MODES = ["nearest", "nearest-exact", "linear", "cubic", "linear-antialias", "cubic-antialias"]
PAIRS = {
    **{f.__name__: f for f in [avg_pool, max_pool, adaptive_avg_pool, adaptive_max_pool]},
    **{f.__name__: f for f in [max_unpool, depthwise_conv, lp_pool, unfold, fold]},
    **{f"resize-{mode}": partial(resizing, mode) for mode in MODES},
}


def in_torch(torch, rng, f, arrays):
    """The results and gradients of `f` in float64, and the cotangent that was drawn."""
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y, *indices = jax.tree.leaves(f(*leaves))
    cotangent = rng.normal(size=y.shape).astype(np.float32)
    floats = [y, *torch.autograd.grad(y, leaves, torch.tensor(cotangent).double())]
    results = [v.detach().float() for v in floats] + [i.int() for i in indices]
    return [v.numpy() for v in results], cotangent


def in_xops(f, channels_first, arrays, cotangent):
    def call(x, *others):
        axis = 1 if channels_first else -1
        results = f(jax.numpy.moveaxis(x, 1, axis), *others, channels_first=channels_first)
        y, *indices = [jax.numpy.moveaxis(y, axis, 1) for y in jax.tree.leaves(results)]
        return y, indices

    y, pull, indices = jax.vjp(call, *arrays, has_aux=True)
    return [y, *pull(cotangent), *indices]


def compare(name, rng, kinds, platform):
    torch = pytest.importorskip("torch")
    calls, inputs, expected = [], [], []
    for rank, large in kinds:
        ours, theirs, arrays = PAIRS[name](torch.nn.functional, rng, rank, large)
        results, cotangent = in_torch(torch, rng, theirs, arrays)
        calls.append(partial(in_xops, ours, coin(rng)))
        inputs.append((arrays, cotangent))
        expected.append(results)

    def run(inputs):
        return [call(*args) for call, args in zip(calls, inputs, strict=True)]

    actual = helpers.run_lowering(run, platform, inputs) if platform else jax.jit(run)(inputs)
    helpers.assert_near(actual, expected)


@pytest.mark.parametrize("name", PAIRS)
def test_values_and_gradients(name, rng):
    kinds = [(1, False), (2, False), (3, False), (1, True), (2, True)]
    compare(name, rng, kinds[2:] if name.startswith("resize") else kinds, None)


@pytest.mark.parametrize("platform", helpers.ACCELERATORS)
@pytest.mark.parametrize("name", [name for name in PAIRS if re.search("(avg|max)_pool|conv", name)])
def test_values_and_gradients_as_lowered_for_accelerators(name, rng, platform):
    compare(name, rng, [(1, False), (2, False), (3, False), (2, True)], platform)


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["unfold", "fold"])
def test_patches_as_lowered_for_accelerators(name, rng):
    compare(name, rng, [(1, False), (2, False), (1, True), (1, True), (2, True)], "cuda")
