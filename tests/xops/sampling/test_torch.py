"""Random geometry against PyTorch: values and gradients."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xops
from tests import helpers
from tests.xops.windows.test_torch import coin, in_torch, ints

PADDINGS = ["zeros", "border", "reflection"]
MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def in_xops(f, arrays, cotangent):
    y, pull = jax.vjp(f, *arrays)
    return [y, *pull(cotangent)]


def compare(rng, pairs, platform=None):
    """Each of `pairs` is our function, PyTorch's, and their arguments."""
    torch = pytest.importorskip("torch")
    expected, cotangents = zip(
        *[in_torch(torch, rng, partial(theirs, torch), arrays) for _, theirs, arrays in pairs],
        strict=True,
    )

    def run(inputs):
        return [in_xops(pair[0], *args) for pair, args in zip(pairs, inputs, strict=True)]

    inputs = [(pair[2], cotangent) for pair, cotangent in zip(pairs, cotangents, strict=True)]
    actual = helpers.run_lowering(run, platform, inputs) if platform else jax.jit(run)(inputs)
    helpers.assert_near(actual, list(expected))


def sampling(rng, method, padding, align_corners, size, grid=None):
    x = rng.normal(size=(2, 3, *size)).astype(np.float32)
    if grid is None:
        grid = rng.uniform(-1, 1, (2, *ints(rng, 3, 5, len(size)), len(size)))
        grid = np.float32(grid * rng.choice([1, 1.5, 7], grid.shape))
    axis = 1 if coin(rng) else -1
    options = {"method": method, "padding": padding, "align_corners": align_corners}

    def ours(x, grid):
        y = xops.grid_sample(jnp.moveaxis(x, 1, axis), grid, channels_first=axis == 1, **options)
        return jnp.moveaxis(y, axis, 1)

    def theirs(torch, x, grid):
        return torch.nn.functional.grid_sample(x, grid, MODES[method], padding, align_corners)

    return ours, theirs, [x, grid]


@pytest.mark.unoptimized
@pytest.mark.parametrize("method", MODES)
def test_grid_sample(method, rng):
    options = itertools.product(PADDINGS, [False, True])
    compare(rng, [sampling(rng, method, *pair, ints(rng, 2, 7, 2)) for pair in options])


@pytest.mark.unoptimized
def test_volumes_and_axes_of_one_cell_as_lowered_for_accelerators(rng):
    calls = [
        ("linear", "zeros", False, (3, 1, 4)),
        ("linear", "reflection", True, (2, 5, 1)),
        ("nearest", "border", True, (4, 3, 2)),
        ("cubic", "reflection", True, (1, 3)),
        ("cubic", "border", False, (3, 1)),
    ]
    compare(rng, [sampling(rng, *call) for call in calls], "cuda")


@pytest.mark.unoptimized
def test_points_on_centers_and_edges_and_ties(rng):
    line = np.arange(-10, 11, dtype=np.float32) / 8
    grid = np.stack([np.stack(np.meshgrid(line, line), -1)] * 2)
    calls = [
        ("nearest", "zeros", False, (4, 8)),
        ("linear", "zeros", False, (4, 8)),
        ("linear", "border", True, (5, 3)),
        ("linear", "reflection", False, (4, 2)),
    ]
    compare(rng, [sampling(rng, *call, grid) for call in calls])


@pytest.mark.filterwarnings("ignore:Since version 1.3.0, affine_grid")
def test_affine_grid(rng):
    def pair(size, align_corners):
        theta = rng.normal(size=(2, len(size), len(size) + 1)).astype(np.float32)

        def theirs(torch, theta):
            return torch.nn.functional.affine_grid(theta, (2, 1, *size), align_corners)

        return partial(xops.affine_grid, size=size, align_corners=align_corners), theirs, [theta]

    sizes = [ints(rng, 2, 9, 2), ints(rng, 2, 5, 3), (1, 4)]
    compare(rng, [pair(size, corners) for size in sizes for corners in (False, True)])


def pool_boxes(torch, x, boxes, ids, size, scale, samples, aligned):
    """`roi_align` as a mean of `grid_sample`, with a copy of its image for each box."""
    corners = boxes * scale - 0.5 * aligned

    def line(start, end, bins, cells):
        length = end - start if aligned else (end - start).clamp(min=1)
        steps = (torch.arange(bins * samples, dtype=x.dtype) + 0.5) / (bins * samples)
        at = start[:, None] + length[:, None] * steps
        return (2 * at + 1) / cells - 1, (at >= -1) & (at <= cells)

    rows, near_rows = line(corners[:, 1], corners[:, 3], size[0], x.shape[2])
    columns, near_columns = line(corners[:, 0], corners[:, 2], size[1], x.shape[3])
    grid = torch.stack(torch.broadcast_tensors(columns[:, None], rows[:, :, None]), -1)
    values = torch.nn.functional.grid_sample(x[ids], grid, "bilinear", "border", False)
    near = near_rows[:, None, :, None] & near_columns[:, None, None]
    return torch.nn.functional.avg_pool2d(values * near, samples)


@pytest.mark.unoptimized
def test_roi_align(rng):
    def pair(samples, aligned, scale):
        x = rng.normal(size=(2, 3, *ints(rng, 2, 7, 2))).astype(np.float32)
        boxes, ids = rng.uniform(-2, 8, (9, 4)) / scale, rng.integers(2, size=9)
        options = {"scale": scale, "samples": samples, "aligned": aligned}
        options["size"] = ints(rng, 1, 3, 2)
        ours = partial(xops.roi_align, image_ids=ids, channels_first=True, **options)
        return ours, partial(pool_boxes, ids=ids, **options), [x, np.float32(boxes)]

    compare(rng, [pair(1, False, 0.25), pair(3, True, 1.0)])


@pytest.mark.unoptimized
def test_a_gradient_penalty(rng):
    """The oracle is made of PyTorch's gathers, which have second derivatives."""
    torch = pytest.importorskip("torch")

    def theirs(_, x, grid):
        at, y = (grid.flip(-1) + 1) * torch.tensor(x.shape[:2]) / 2 - 0.5, 0
        for corner in itertools.product([0, 1], repeat=2):
            cell = at.detach().floor() + torch.tensor(corner)
            y = y + (1 - (at - cell).abs()).prod(-1, keepdim=True) * x[cell.long().unbind(-1)]
        slopes = torch.autograd.grad(y.sin().sum(), [x, grid], create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    def ours(x, grid):
        slopes = jax.grad(lambda *args: jnp.sin(xops.grid_sample(*args)).sum(), (0, 1))(x, grid)
        return sum(jnp.square(slope).sum() for slope in slopes)

    arrays = [rng.normal(size=(5, 4, 3)), rng.uniform(-0.7, 0.7, (11, 2))]
    compare(rng, [(ours, theirs, [np.float32(x) for x in arrays])])
