"""Timing contenders against each other."""

import ctypes
import importlib
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np


@dataclass
class Race:
    """Contenders that do the same work. The first is xops.

    `tolerance` is relative to the largest value. `unlike` names contenders whose results differ
    by design, such as a float product beside an int8 one.
    """

    name: str
    contenders: dict[str, Callable]
    tolerance: float = 0.0
    unlike: set[str] = field(default_factory=set)


def keep_freed_memory():
    """Stop glibc from returning freed blocks, whose page faults would fall on a random contender.

    Blocks over 32 MB are still mapped afresh on every call.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in [(trim_threshold, 2**30), (mmap_threshold, 2**25), (arena_max, 1)]:
            ctypes.CDLL(None).mallopt(option, value)


def peer(module):
    """Another library, or `None` if it is missing or JAX is not on the CPU, where peers run."""
    try:
        return importlib.import_module(module) if jax.default_backend() == "cpu" else None
    except ImportError:
        return None


def jitted(f, *args):
    """A contender that calls compiled `f` on arrays that are already on the device."""
    f, args = jax.jit(f), jax.device_put(args)
    return lambda: jax.block_until_ready(f(*args))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(race):
    results = {name: jax.tree.leaves(run()) for name, run in race.contenders.items()}
    ours, *others = results
    for name in set(others) - race.unlike:
        for got, want in zip(results[ours], results[name], strict=True):
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            allowed = race.tolerance * abs(want).max()
            np.testing.assert_allclose(got, want, 0, allowed, err_msg=f"{race.name}: {name}")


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
