"""Recipes for arithmetic, binning, maps and chosen gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import xops
import xops_grad
from benchmarks.sweep.recipes import Work, sweeps


def with_slope(value, surrogate):
    """`value` with the gradient of `surrogate`, as it is usually written."""
    stop = lax.stop_gradient if isinstance(value, jax.Array) else lambda x: x.detach()
    return surrogate + stop(value - surrogate)


@sweeps(*[f"xops.{name}" for name in ("ceil", "floor", "trunc", "round", "deg2rad", "rad2deg")])
def unary(name, draw, _):
    theirs = lambda torch, x: getattr(torch, name)(x)  # noqa: E731
    return Work([draw.floats(draw.size())], getattr(xops, name), getattr(jnp, name), theirs)


@sweeps(
    *[f"xops.{name}" for name in ("remainder", "fmod", "floor_divide", "divmod")],
    options=["floats", "integers"],
)
def division(name, draw, kind):
    size = draw.size()
    if kind == "floats":
        args = [draw.floats(size), draw.floats(size)]
    else:
        args = [draw.ids(10**6, size) - 500_000, draw.ids(1000, size) + 1]
    ours, stock = getattr(xops, name), getattr(jnp, name)
    if name == "divmod":
        return Work(args, ours, stock, lambda torch, x, y: (x // y, x % y), moving=())
    moving = (0,) if kind == "floats" and name != "floor_divide" else ()
    return Work(args, ours, stock, lambda torch, x, y: getattr(torch, name)(x, y), moving)


def edges(draw, kind):
    return np.sort(
        draw.normal(draw.between(4, 30) if kind == "few edges" else draw.between(100, 3000))
    )


@sweeps("xops.digitize", options=["few edges", "many edges"])
def digitize(draw, kind):
    theirs = lambda torch, x, bins: torch.bucketize(x, bins, right=True)  # noqa: E731
    return Work(
        [draw.normal(draw.size()), edges(draw, kind)], xops.digitize, jnp.digitize, theirs, ()
    )


@sweeps("xops.searchsorted", options=["many values", "few values"])
def searchsorted(draw, kind):
    sizes = [draw.between(30, 300), draw.size()][:: 1 if kind == "many values" else -1]
    args = [np.sort(draw.normal(sizes[0])), draw.normal(sizes[1])]
    return Work(
        args, xops.searchsorted, jnp.searchsorted, lambda torch, *a: torch.searchsorted(*a), ()
    )


@sweeps("xops.discretize")
def discretize(draw, _):
    return Work(
        [draw.normal(draw.size(100_000)), edges(draw, "few edges")],
        partial(xops.discretize, output="one_hot"),
        lambda x, bins: jax.nn.one_hot(jnp.digitize(x, bins), len(bins) + 1),
        lambda torch, x, bins: torch.eye(len(bins) + 1)[torch.bucketize(x, bins, right=True)],
        (),
    )


@sweeps("xops.histogram", options=["few edges", "many edges"])
def histogram(draw, kind):
    stock, theirs = (lambda *a: jnp.histogram(*a)[0]), lambda torch, *a: torch.histogram(*a)[0]
    return Work([draw.normal(draw.size()), edges(draw, kind)], xops.histogram, stock, theirs, ())


@sweeps("xops.quantile", options=["of all", "of rows"])
def quantile(draw, kind):
    x = (
        draw.normal(draw.size(500_000))
        if kind == "of all"
        else draw.normal(*draw.rows(500_000)).T.copy()
    )
    options = {"q": float(draw.rng.uniform()), "axis": -1}
    theirs = lambda torch, x: torch.quantile(x, options["q"], -1)  # noqa: E731
    return Work(
        [x],
        partial(xops.quantile, **options),
        partial(jnp.quantile, **options),
        theirs,
        unlike=draw.gradient,
    )


@sweeps("xops.quantile_bins", options=[4, 100])
def quantile_bins(draw, bins):
    q = np.arange(1, bins, dtype=np.float32) / bins
    return Work(
        [draw.normal(draw.size(500_000))],
        partial(xops.quantile_bins, num_bins=bins),
        partial(jnp.nanquantile, q=q),
        lambda torch, x: torch.nanquantile(x, torch.from_numpy(q)),
        unlike=draw.gradient,  # The rivals find the weights in float32.
    )


@sweeps("xops.map", "xops.vectorized_map")
def mapping(name, draw, _):
    def row(x):
        return jnp.tanh(x).sum()

    x = draw.normal(draw.size(200_000) // 64 + 1, 64)
    if name == "map":
        return Work([x], partial(xops.map, row), partial(lax.map, row))
    ours = partial(xops.vectorized_map, row, chunk_size=16)
    return Work([x], ours, partial(lax.map, row, batch_size=16))


@sweeps("xops_grad.ceil", "xops_grad.floor", "xops_grad.round")
def straight_through(name, draw, _):
    return Work(
        [draw.floats(draw.size())],
        getattr(xops_grad, name),
        lambda x: with_slope(getattr(jnp, name)(x), x),
        lambda torch, x: with_slope(getattr(torch, name)(x), x),
    )


@sweeps("xops_grad.clip")
def clip(draw, _):
    return Work(
        [draw.floats(draw.size())],
        partial(xops_grad.clip, low=-1, high=1),
        lambda x: with_slope(x.clip(-1, 1), x),
        lambda torch, x: with_slope(x.clip(-1, 1), x),
    )


@sweeps("xops_grad.scale_gradient")
def scale_gradient(draw, _):
    ours, stock = partial(xops_grad.scale_gradient, factor=0.5), lambda x: with_slope(x, x / 2)
    return Work([draw.floats(draw.size())], ours, stock, lambda torch, x: stock(x))


@sweeps("xops_grad.clip_gradient")
def clip_gradient(draw, _):
    stock = jax.custom_vjp(lambda x: x)
    stock.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent.clip(-1, 1),))
    return Work([draw.floats(draw.size())], partial(xops_grad.clip_gradient, limit=1), stock)


@sweeps("xops_grad.stochastic_round")
def stochastic_round(draw, _):
    key = jax.random.key(0)
    return Work(
        [draw.normal(draw.size())],
        partial(xops_grad.stochastic_round, key),
        lambda x: with_slope(jnp.floor(x + jax.random.uniform(key, x.shape)), x),
        lambda torch, x: with_slope(torch.floor(x + torch.rand_like(x)), x),
        unlike=True,
    )


@sweeps("xops_grad.soft_digitize", "xops_grad.soft_histogram")
def soft_bins(name, draw, _):
    def plainly(sigmoid, x, bins):
        steps = sigmoid((x[:, None] - bins) / 0.1)
        return steps.sum(1) if name == "soft_digitize" else (steps[:, :-1] - steps[:, 1:]).sum(0)

    return Work(
        [draw.normal(draw.size(100_000)), edges(draw, "few edges")],
        partial(getattr(xops_grad, name), temperature=0.1),
        partial(plainly, jax.nn.sigmoid),
        lambda torch, *args: plainly(torch.sigmoid, *args),
        (0, 1),
    )
