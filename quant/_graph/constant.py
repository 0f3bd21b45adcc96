"""`Constant`: the values of a draft's constant, and how they depend on the user's parameters.

Each entry of each parameter is given a random tangent, which goes through all the arithmetic that
the value goes through. So an entry whose tangent is zero must not train: it is masked, or comes
from no parameter. Two constants with equal values and tangents are one weight.

A plain array stands for a constant that is fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from quant._graph.tensor import Shape

_SURELY_HIDDEN = -1e4
_HIDDEN_AMONG_ZEROS = -10


@dataclass(frozen=True, eq=False)
class Constant:
    """An array whose entries may train.

    Attributes:
        values: Its real values.
        tangent: Of the same shape. It is zero where an entry must not train.
        origins: A number for each constant of the function that it was computed from.
        is_rigid: Whether it is a shared weight, which no rule may fold anything into.
    """

    values: np.ndarray
    tangent: np.ndarray
    origins: frozenset[int] = frozenset()
    is_rigid: bool = False

    @staticmethod
    def of(x: "Constant | ArrayLike") -> "Constant":
        """`x` if it is a `Constant`, and otherwise a fixed one with its values."""
        if isinstance(x, Constant):
            return x
        values = np.asarray(x)
        return Constant(values, np.zeros(values.shape, np.float32))

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def trains(self) -> bool:
        """Whether any of its entries trains."""
        return bool(self.tangent.any())

    @property
    def is_zero(self) -> bool:
        """Whether it is zero everywhere, and will stay so."""
        return not (self.values.any() or self.trains)

    @property
    def is_one(self) -> bool:
        """Whether it is 1 everywhere up to float32's rounding, and will stay so."""
        return np.allclose(self.values, 1, rtol=0, atol=2e-7) and not self.trains

    def map(self, fn: Callable[[np.ndarray], np.ndarray]) -> "Constant":
        """Apply a linear function, such as a transpose, a sum or padding with zeros."""
        return Constant(fn(self.values), fn(self.tangent), self.origins, self.is_rigid)

    def compact(self) -> "Constant":
        """The same constant, with size 1 on each axis along which it does not change."""
        shape = np.broadcast_shapes(compact(self.values).shape, compact(self.tangent).shape)
        return self.map(lambda x: np.asarray(x[tuple(map(slice, shape))]))

    def __neg__(self) -> "Constant":
        return self.map(np.negative)

    def __add__(self, other: "Constant") -> "Constant":
        masked = hidden_entries(self.values) | hidden_entries(other.values)
        tangent = np.where(masked, 0, self.tangent + other.tangent)
        return self._with(other, self.values + other.values, tangent)

    def __mul__(self, other: "Constant") -> "Constant":
        # The term of second order lets a product of two parameters train, though both are zero.
        tangent = self.tangent * (other.values + other.tangent) + self.values * other.tangent
        return self._with(other, self.values * other.values, tangent)

    def _with(self, other: "Constant", values: np.ndarray, tangent: np.ndarray) -> "Constant":
        if not tangent.any():
            return Constant.of(values)
        origins, is_rigid = self.origins | other.origins, self.is_rigid or other.is_rigid
        return Constant(np.asarray(values), np.asarray(tangent), origins, is_rigid)


def compact(x: np.ndarray, rtol: float = 0.0) -> np.ndarray:
    """`x` with size 1 on each axis along which it does not change."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1:
            first = x.take([0], axis)
            if np.allclose(x, first, rtol=rtol, atol=0, equal_nan=True):
                x = first
    return x


def origin_of(tangent: np.ndarray) -> int:
    """A number for a constant's tangent, which is the same however its entries are arranged."""
    return int(np.ascontiguousarray(tangent).view(np.uint32).sum(dtype=np.uint64))


def hidden_entries(addend: np.ndarray) -> np.ndarray:
    """Where an array that is added to another is a mask that hides it."""
    return addend < 0 if is_additive_mask(addend) else addend <= _SURELY_HIDDEN


def is_additive_mask(addend: np.ndarray) -> bool:
    """Whether an array has zeros, and otherwise only numbers far below zero."""
    zeros = addend == 0
    return bool(0 < zeros.sum() < addend.size and (zeros | (addend <= _HIDDEN_AMONG_ZEROS)).all())


def is_multiplicative_mask(factor: np.ndarray) -> bool:
    """Whether an array has zeros, and otherwise only one number."""
    kept = factor[factor != 0]
    return 0 < kept.size < factor.size and bool((kept == kept[0]).all())


def would_train_a_table(*terms: Constant) -> bool:
    """Whether some compact terms train, and a fixed one varies along an axis where none does.

    Each entry of their sum or product would train on its own, and the fixed term would be lost.
    """
    trained = [term.shape for term in terms if term.trains]
    whole = np.broadcast_shapes(*(term.shape for term in terms))
    return bool(trained) and prod(np.broadcast_shapes(*trained)) < prod(whole)
