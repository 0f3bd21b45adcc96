"""Every op of the op table, at sizes and in settings that a seed draws.

Each op has a recipe in a module here, and each of its options gets a small and a large row. The
seed draws the sizes, the layout, the dtype, whether there are gradients, and whether the call is
eager, under `jit` or under `vmap`. Tune on one `XOPS_SEED`, and publish another.
"""

import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Race, in_torch, jitted, peer, tensor
from benchmarks.sweep import elementwise, images, indexing, quantized  # noqa: F401
from benchmarks.sweep.recipes import RECIPES, Draw

MAPPED = 4  # The size of the axis that `vmap` maps.


def races(match=""):
    seed = int(os.environ.get("XOPS_SEED", "0"))
    for op, (recipe, options) in RECIPES.items():
        for option in options:
            for size in "small", "large":
                if match in (name := f"{op} {option}".strip()) or name in match:
                    draw = Draw(f"{seed} {name} {size}", size == "large")
                    yield race(name, recipe(draw, option), draw)


def race(name, work, draw):
    args = work.args
    if draw.mode == "vmap":
        args = jax.tree.map(lambda x: jnp.stack([x] * MAPPED), args)
    moving = [i for i in work.moving if draw.gradient]

    def transformed(f):
        f = jax.vmap(f) if draw.mode == "vmap" else f

        def with_gradient(cotangent, *args):
            def of_moving(*changed):
                return f(
                    *[dict(zip(moving, changed, strict=True)).get(i, x) for i, x in enumerate(args)]
                )

            value, pull = jax.vjp(of_moving, *[args[i] for i in moving])
            return value, pull(cotangent.astype(value.dtype))

        return with_gradient if moving else f

    given = list(args)
    if moving:
        result = jax.eval_shape(jax.vmap(work.ours) if draw.mode == "vmap" else work.ours, *args)
        given.insert(0, draw.normal(*result.shape).astype(result.dtype))
    call = eagerly if draw.mode == "eager" else jitted
    contenders = {"xops": call(transformed(work.ours), *given)}
    if work.stock is not None:
        contenders["JAX"] = call(transformed(work.stock), *given)
    if work.theirs is not None and draw.mode != "vmap" and (torch := peer("torch")):
        contenders["PyTorch"] = pytorch(torch, work.theirs, args, moving, given[0])

    shapes = ", ".join("x".join(map(str, x.shape)) or "1" for x in work.args)
    settings = [shapes, *draw.notes, draw.mode, *["gradients"] * bool(moving)]
    # In bfloat16 the rivals round their sums, and break ties otherwise.
    unlike = {"JAX", "PyTorch"} if work.unlike or "bfloat16" in draw.notes else set()
    return Race(f"{name}: {'; '.join(settings)}", contenders, 2e-3, unlike)


def eagerly(f, *args):
    args = jax.device_put(args)
    return lambda: jax.block_until_ready(f(*args))


def pytorch(torch, f, args, moving, cotangent):
    def convert(x):
        if x.dtype == jnp.bfloat16:
            return tensor(torch, np.array(x, np.float32)).bfloat16()
        return tensor(torch, np.array(x, np.int64 if x.dtype == np.int32 else None))

    tensors = list(map(convert, args))
    if not moving:
        return in_torch(torch, partial(f, torch), *tensors)
    # The tensors that move are the same objects in both lists.
    changing = [tensors[i] for i in moving]
    return in_torch(torch, lambda *_: f(torch, *tensors), *changing, cotangent=convert(cotangent))
