"""A run of elementwise primitives on one array and some scalars is a function of one number."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quant._convert.recognize.rules import curves
from quant._convert.trace.primitives import Traced
from quant._graph.passes.affine import compact
from quant._graph.tensor import Shape

_GRID = np.concatenate([np.linspace(0, 8, 161), np.geomspace(1e-6, 1e30, 181)])
_HALVINGS = 48

TESTS = ("eq", "ge", "gt", "le", "lt", "ne", "sign")
PRIMITIVES: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.logical_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: np.asarray(x, np.float64),
    "div": np.divide,
    "eq": np.equal,
    "erf": lambda x: 1 - curves.erfc(x),
    "erfc": curves.erfc,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "integer_pow": np.power,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": curves.sigmoid,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "pow": np.power,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    "sign": np.sign,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}


class Run(NamedTuple):
    """The `arrays` that lead from a `source` to the last of them, in running order."""

    source: Traced
    arrays: Sequence[Traced]

    @property
    def tests(self) -> list[Traced]:
        """The arrays that may jump."""
        return [array for array in self.arrays if array.primitive in TESTS]

    def values(self, x: np.ndarray) -> dict[Traced, np.ndarray]:
        """What each array holds where the source holds `x`."""
        values = {self.source: x}
        with np.errstate(all="ignore"):
            for array in self.arrays:
                operands = [_scalar(a) if a.is_constant else values[a] for a in array.operands]
                if array.primitive == "integer_pow":
                    operands.append(array.params["y"])
                values[array] = PRIMITIVES[array.primitive](*operands)
        return values

    def at(self, x: np.ndarray) -> np.ndarray:
        """The function's value at each of some numbers."""
        return np.asarray(self.values(x)[self.arrays[-1]], np.float64)

    def grid(self) -> np.ndarray:
        """Sorted numbers of all sizes, with some on each side of wherever the function may turn."""
        scalars = [_scalar(x) for array in self.arrays for x in array.operands if x.is_constant]
        grid = _around(_GRID, scalars)
        if not self.tests:
            return grid
        # A test such as `abs(3 * x - 61) < 0.1` is true only near the zero of an earlier array.
        zeros = self._changes(grid, lambda values: np.array([y > 0 for y in values.values()]))
        return _around(grid, zeros)

    def outcomes(self, x: np.ndarray) -> np.ndarray:
        """What each test gives, with a column for each of some numbers."""
        return self._outcomes(self.values(x))

    def jumps(self) -> np.ndarray:
        """The sorted numbers at which some test changes its outcome."""
        found = self._changes(self.grid(), self._outcomes)
        return np.unique(np.where(abs(found) < 1e-12, 0, found).astype(np.float32)).astype(float)

    def _outcomes(self, values: dict[Traced, np.ndarray]) -> np.ndarray:
        return np.nan_to_num(np.array([values[test] for test in self.tests], float))

    def _changes(
        self, grid: np.ndarray, rows: Callable[[dict[Traced, np.ndarray]], np.ndarray]
    ) -> np.ndarray:
        """Where each of some `rows`, which follow from the values, changes within a grid."""
        table = rows(self.values(grid))
        row, cell = np.nonzero(table[:, 1:] != table[:, :-1])
        low, high, first = grid[cell], grid[cell + 1], table[row, cell]
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            same = rows(self.values(middle))[row, np.arange(len(row))] == first
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        return low


def ending_in(array: Traced, longest: int) -> Iterator[Run]:
    """The run from each earlier array of which alone this is a function, nearest first."""
    arrays: list[Traced] = []
    frontier = {array}
    while len(arrays) < longest:
        latest = max(frontier, key=lambda x: x.order)
        if not _is_elementwise(latest, array.shape):
            return
        arrays.append(latest)
        frontier = frontier - {latest} | {x for x in latest.operands if not x.is_constant}
        source, *others = frontier
        if not others and source.dtype.kind not in "iub" and source.shape == array.shape:
            yield Run(source, arrays[::-1])


def _is_elementwise(array: Traced, shape: Shape) -> bool:
    if array.shape != shape or array.primitive not in PRIMITIVES or array.dtype.kind in "iu":
        return False
    if array.primitive == "convert_element_type":  # As in `x * (x > 0)`.
        return array.operands[0].dtype == bool
    return all(compact(np.asarray(x.value)).size == 1 for x in array.operands if x.is_constant)


def _scalar(constant: Traced) -> float:
    return float(np.asarray(constant.value).flat[0])


def _around(grid: np.ndarray, numbers: Sequence[float] | np.ndarray) -> np.ndarray:
    sizes = np.concatenate([grid, np.outer(numbers, [0.999, 1, 1.001]).ravel()])
    return np.unique(np.concatenate([-sizes, sizes]).clip(-1e30, 1e30))
