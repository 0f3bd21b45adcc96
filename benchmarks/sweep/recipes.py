"""What a recipe is given, and what it returns."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

RECIPES = {}
"""For each op's name, a function of a `Draw` and an option, and the options."""


def sweeps(*ops, options=("",)):
    """Register a recipe. One that serves several ops takes the op's last name first."""

    def register(recipe):
        for op in ops:
            named = [op.rpartition(".")[2]] * (len(ops) > 1)
            RECIPES[op] = lambda *args, named=named: recipe(*named, *args), options
        return recipe

    return register


@dataclass
class Work:
    """Three functions of `args` that give one array. PyTorch's takes `torch` first.

    `moving` has the places of the arguments that have gradients. With `unlike`, results differ by
    design.
    """

    args: list
    ours: Callable
    stock: Callable | None
    theirs: Callable | None = None
    moving: tuple[int, ...] = (0,)
    unlike: bool = False


class Draw:
    """The random choices of one row."""

    def __init__(self, seed, large):
        self.rng, self.large, self.notes = (
            np.random.default_rng(zlib.crc32(seed.encode())),
            large,
            [],
        )
        self.mode = self.choice("jit", "jit", "eager", "vmap")
        self.gradient = self.choice(False, True)
        self._dtype = self.choice(np.float32, np.float32, jnp.bfloat16)

    def choice(self, *values):
        return values[self.rng.integers(len(values))]

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def size(self, large=1_000_000):
        """About so many elements in all for a large row, and a hundredth for a small one."""
        size = large * self.rng.uniform(0.6, 1.6) / (1 if self.large else 100)
        return int(size / (4 if self.mode == "vmap" else 1))

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def floats(self, *shape):
        """Normal values in the row's dtype."""
        if self._dtype == jnp.bfloat16 and "bfloat16" not in self.notes:
            self.notes.append("bfloat16")
        return self.normal(*shape).astype(self._dtype)

    def ids(self, limit, *shape):
        return self.rng.integers(limit, size=shape, dtype=np.int32)

    def rows(self, large=1_000_000):
        """The number of rows and their width, which is narrow or wide."""
        width = self.choice(self.between(1, 4), self.between(16, 128))
        return max(self.size(large) // width, 8), width

    def image_shape(self, large=1_000_000, rank=2, least=16):
        """The batch, spatial sizes and channels, of which there are few or many."""
        batch = self.between(2, 8) if self.large else 1
        channels = self.choice(self.between(1, 4), self.between(24, 96))
        side = max(int((self.size(large) / batch / channels) ** (1 / rank)), least)
        return batch, *[side + self.between(0, 3) for _ in range(rank)], channels

    def images(self, large=1_000_000, rank=2, least=16):
        """Images in either layout, and whether their channels come first."""
        x = self.floats(*self.image_shape(large, rank, least))
        if first := self.choice(False, True):
            self.notes.append("channels first")
        return np.moveaxis(x, -1, 1).copy() if first else x, first
