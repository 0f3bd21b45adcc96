"""What the layers that only move values share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from quant._graph.layers.base import Layer, Result, relabel, require
from quant._graph.tensor import COMPUTED, Shape
from quant._tensor.layout import fit
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble


@dataclass(frozen=True)
class Moving(Layer):
    """A layer whose results are elements of its operands, in other places.

    Its float form serves every kind of tensor. It moves codes too, and with them the carriers of
    their derivatives.

    Attributes:
        selectors: The operands that say which elements go where, with the kinds they may have.
    """

    keeps_params = True
    kinds = COMPUTED
    selectors: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def in_integers(self, *, out: Any, **operands: Result) -> Result | list[Result]:
        outs: list[QParams] = out if self.multiple_results else [out]
        moved = {r: relabel(x, outs[0]) for r, x in operands.items() if isinstance(x, QArray)}
        codes = self._move(operands | {role: x.values for role, x in moved.items()})
        if any(x._carrier is not None for x in moved.values()):
            carriers = self._move(operands | {r: x.attach()._carrier for r, x in moved.items()})
        else:
            carriers = [None] * len(codes)
        results: list[Result] = [
            relabel(assemble(values, fit(self.label, outs[0], values.shape), carrier), params)
            for values, carrier, params in zip(codes, carriers, outs, strict=True)
        ]
        return results if self.multiple_results else results[0]

    @classmethod
    def accepts(cls, operands: Mapping[str, str], results: Sequence[str]) -> bool:
        moved = {role: kind for role, kind in operands.items() if role not in cls.selectors}
        selecting = all(operands[role] in kinds for role, kinds in cls.selectors.items())
        return selecting and super().accepts(moved, results)

    def _move(self, operands: Mapping[str, Any]) -> list[Any]:
        results = self.in_float(**operands)
        return results if isinstance(results, list) else [results]


def require_sizes(what: str, sizes: Shape, count: int | None = None, least: int = 0) -> None:
    """Raise a `ValueError` unless an option is a vector of `count` sizes of at least `least`."""
    is_vector = np.ndim(sizes) == 1 and count in (None, len(sizes))
    wanted = f"{what} must be {'some' if count is None else count} numbers of at least {least}"
    require(is_vector and min(sizes, default=least) >= least, wanted, sizes)
