"""Timing contenders against each other."""

import ctypes
import importlib
import platform
import statistics
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np


@dataclass
class Race:
    """Contenders that do the same work. The first is xops.

    `tolerance` is relative to the largest value. `unlike` names contenders whose results differ
    by design, such as a float product beside an int8 one. `measure` fills in `faults`.
    """

    name: str
    contenders: dict[str, Callable]
    tolerance: float = 0.0
    unlike: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)


def keep_freed_memory():
    """Stop glibc from returning freed blocks, whose page faults would fall on a random contender.

    Blocks over 32 MB are still mapped afresh on every call.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in [(trim_threshold, 2**30), (mmap_threshold, 2**25), (arena_max, 1)]:
            ctypes.CDLL(None).mallopt(option, value)


def peer(module):
    """Another library, or `None` if it is missing or cannot run on JAX's default device."""
    try:
        library = importlib.import_module(module)
    except Exception:  # A broken installation must not stop the others.
        return None
    if jax.default_backend() == "cpu" or module == "qwix":  # Which is built on JAX.
        return library
    shares_gpu = (
        module == "torch" and jax.default_backend() == "gpu" and library.cuda.is_available()
    )
    return library if shares_gpu else None


def jitted(f, *args):
    """A contender that calls compiled `f` on arrays that are already on the device."""
    f, args = jax.jit(f), jax.device_put(args)
    return lambda: jax.block_until_ready(f(*args))


def tensor(torch, x):
    """A NumPy array in PyTorch, with its strides, on the device that JAX uses."""
    return torch.from_numpy(x).to("cuda" if jax.default_backend() == "gpu" else "cpu")


def in_torch(torch, f, *tensors, cotangent=None):
    """A contender that calls `f` and waits for it. With a `cotangent` it adds the gradients."""
    inputs = [] if cotangent is None else [x.requires_grad_() for x in tensors]
    on_gpu = jax.default_backend() == "gpu"

    def run():
        result = f(*tensors)
        if inputs:
            result = result.detach(), torch.autograd.grad(result, inputs, cotangent)
        if on_gpu:
            torch.cuda.synchronize()
        return result

    return run


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def first_results(race):
    """What each contender returns, as NumPy arrays. A rival that fails leaves the race."""
    results = {}
    for name, run in list(race.contenders.items()):
        try:
            leaves = [x.cpu().double() if hasattr(x, "cpu") else x for x in jax.tree.leaves(run())]
            results[name] = [np.asarray(x, np.float64) for x in leaves]
        except Exception as error:
            if not results:
                raise
            del race.contenders[name]
            race.faults.append(f"{name} failed: {described(error)}")
    return results


def check(race):
    """Note each rival whose results differ from ours."""
    (_, ours), *others = first_results(race).items()
    # An accelerator rounds the floats in a rival's products to 10 bits, or on a TPU to 7.
    least = {"gpu": 2.0**-9, "tpu": 2.0**-6}.get(jax.default_backend(), 0)
    tolerance = race.tolerance and max(race.tolerance, least)
    for name, theirs in others:
        try:
            for got, want in [] if name in race.unlike else zip(ours, theirs, strict=True):
                np.testing.assert_allclose(got, want, 0, tolerance * abs(want).max())
        except AssertionError as error:
            race.faults.append(f"{name} disagrees: {described(error)}")


def described(error):
    """An error on one line of a table."""
    return textwrap.shorten(f"{type(error).__name__}: {error}".replace("|", "/"), 200)


def measure(race, rounds):
    """The median seconds of each contender, over rounds in which each takes a turn."""
    check(race)
    times = {name: [] for name in race.contenders}
    for _ in range(rounds):
        for name, run in race.contenders.items():
            time.sleep(0.02)  # The last contender's threads stop spinning.
            turn, deadline = [], time.perf_counter() + 0.05
            while not turn or time.perf_counter() < deadline:
                start = time.perf_counter()
                run()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: statistics.median(turns) for name, turns in times.items()}
