"""The real values that a tensor's codes stand for, and which tensors must share them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from quant._convert.float_model import INT8, INT16, FloatModel
from quant._tensor.params import QParams

_TINY = float(np.finfo(np.float32).tiny)

# The int16 code of the greatest size in the calibration data. The last bit is left for the values
# that calibration did not see, and a mask's 1 is exact.
PEAK_CODE = 2**14


class Grid(NamedTuple):
    """The real values that signed codes up to `top` stand for."""

    scale: float
    zero_point: int
    top: int = 127

    @classmethod
    def of(cls, params: QParams) -> "Grid":
        """The grid of int8 parameters that have one scale."""
        return cls(float(params.scale), int(params.zero_point))

    @classmethod
    def over(cls, low: float, high: float, dtype: np.dtype | None = None) -> "Grid":
        """The grid for a range that holds zero. It has 8 bits unless `dtype` is int16."""
        if dtype == INT16:
            scale = max(max(-low, high) / PEAK_CODE, _TINY)
            return cls(float(np.float32(scale)), 0, np.iinfo(INT16).max)
        scale = max((high - low) / 255, _TINY)
        return cls(float(np.float32(scale)), -128 - round(low / scale))

    @property
    def steps(self) -> tuple[int, int]:
        """How far the least and the greatest code are from that of zero."""
        return -self.top - 1 - self.zero_point, self.top - self.zero_point

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value."""
        low, high = self.steps
        return low * self.scale, high * self.scale


def fixed_grids(model: FloatModel) -> dict[str, Grid]:
    """The grids that the format fixes."""
    grids: dict[str, Grid] = {}
    for node in model.graph.nodes:
        if (fixed := model.target.fixed_params.get(type(node.layer))) is None:
            continue
        top, (result,) = np.iinfo(INT16).max, node.results
        if model.dtype(result) != INT16:
            grids[result] = Grid(*fixed)
        elif model.dtype(node.operands["x"]) == INT8:  # A softmax, which then uses all the codes.
            grids[result] = Grid(model.target.fixed_int16_scale / 2, -top - 1, top)
        else:
            grids[result] = Grid(model.target.fixed_int16_scale, 0, top)
    return grids


def given_grids(model: FloatModel) -> dict[str, Grid]:
    """The grids that training or the format has fixed."""
    learned = {name: Grid.of(params) for name, params in model.pinned.items()}
    return learned | fixed_grids(model)


def leaders_of(model: FloatModel) -> dict[str, str]:
    """One name for all the real activations, and constants, that must share parameters."""
    graph = model.graph

    def reals(names: Iterable[str]) -> list[str]:
        return [name for name in names if graph.tensors[name].is_real]

    shared = [
        reals((*node.results, *node.operands.values()))
        for node in graph.nodes
        if model.shares_params(node) and graph.tensors[node.results[0]].is_real
    ]
    fed_back = [[y, x] for x, y in model.feedback.items()]
    return leaders_among(reals((*graph.inputs, *graph.computed)), shared + fed_back)


def leaders_among(names: Iterable[str], sets: Iterable[Sequence[str]]) -> dict[str, str]:
    """For each of some names and each member of some sets, one name for all that the sets link."""
    parents = {name: name for name in names}

    def leader(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]  # Halve the way for the next time.
            name = parents[name]
        return name

    for members in sets:
        for name in members:
            parents[leader(name)] = leader(members[0])
    return {name: leader(name) for name in parents}


def free_groups(model: FloatModel) -> list[list[str]]:
    """The sets of tensors that share a grid which calibration may choose."""
    leaders = leaders_of(model)
    given = {leaders[name] for name in given_grids(model)}
    groups = defaultdict(list)
    for name, leader in leaders.items():
        if leader not in given:
            groups[leader].append(name)
    return list(groups.values())
