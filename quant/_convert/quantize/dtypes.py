"""Giving each tensor a dtype, with a layer that converts it wherever two dtypes meet.

A tensor keeps its name, and a copy of it in another dtype is named like `add_0/int16`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from quant._convert.calibrate.calibration import Calibration
from quant._convert.calibrate.grids import Grid, free_groups, given_grids, leaders_of
from quant._convert.calibrate.ranges import Range, hull, needs, own_ranges
from quant._convert.float_model import FLOAT32, INT8, INT16, UINT8, FloatModel
from quant._convert.quantize import plan as precision
from quant._convert.quantize.plan import Plan
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.target import Target
from quant._graph.tensor import Tensor

# A kernel rounds floats to int32 before it saturates, so values this many ranges away are clamped.
_FAR = 2**12


class Placement(NamedTuple):
    """A `model` with dtypes and its `calibration`, and where the plain model's tensors went.

    Attributes:
        written: For each input and each result of the plain model, the tensor that is fed or that
            the layer writes.
        read: For a layer's first result and the role of an operand, the tensor that it reads.
    """

    model: FloatModel
    calibration: Calibration
    written: dict[str, str]
    read: dict[tuple[str, str], str]


def place(
    model: FloatModel,
    calibration: Calibration,
    plan: Plan,
    ends: Mapping[str, np.dtype],
    target: Target,
) -> Placement:
    """Follow a plan. An input or output that is not among `ends` is like the layers beside it."""
    placer = _Placer(model, plan, ends, _bounds(model, calibration, target), target)
    placed = placer.placed_model()
    moved = _calibration_for(placed, placer.origins, model, calibration, target)
    moved = moved._replace(
        least_peaks={placer.written[y]: x for y, x in calibration.least_peaks.items()},
        largest_sums={placer.written[y]: x for y, x in calibration.largest_sums.items()},
    )
    return Placement(placed, moved, placer.written, placer.read)


class _Placer:
    """Builds the model with dtypes, a node at a time."""

    def __init__(
        self,
        model: FloatModel,
        plan: Plan,
        ends: Mapping[str, np.dtype],
        bounds: Mapping[str, Range],
        target: Target,
    ):
        self._model, self._plan, self._ends, self._target = model, plan, dict(ends), target
        self._bounds = bounds
        self._added_constants: dict[str, np.ndarray] = {}
        self._nodes: list[Node] = []
        self._tensors: dict[str, Tensor] = {}
        self._dtypes: dict[str, np.dtype] = {}
        self._pinned: dict[str, str] = {}
        # The copies of each tensor. The first is the one that the others are made from.
        self._copies: dict[str, dict[np.dtype, str]] = defaultdict(dict)
        self.origins: dict[str, str] = {}
        self.written: dict[str, str] = {}
        self.read: dict[tuple[str, str], str] = {}

    def placed_model(self) -> FloatModel:
        model, graph = self._model, self._model.graph
        wanted = self._wanted_dtypes()
        for x, y in model.feedback.items():  # The two must be alike, and the wider one decides.
            either = _widest([wanted[x], wanted[y]])
            self._ends[x] = self._ends[y] = self._ends.get(y, either)
        for name in graph.inputs:
            self._feed(name, self._ends.get(name, wanted[name]))
        for node in graph.nodes:
            self._add(node, wanted[node.results[0]])

        def moved(values: Mapping[str, object]) -> dict:
            return {name: values[x] for name, x in self.origins.items() if x in values}

        return FloatModel(
            replace(graph, tensors=self._tensors, nodes=tuple(self._nodes)),
            moved(model.constants) | self._added_constants,
            {name: model.pinned[origin] for name, origin in self._pinned.items()},
            moved(model.learned_scales),
            moved(model.lines),
            self._dtypes,
        )

    def _wanted_dtypes(self) -> dict[str, np.dtype]:
        """What each layer computes in. An input and a `QUANTIZE` suit their widest reader."""
        model, graph = self._model, self._model.graph
        readers: dict[str, list[np.dtype]] = defaultdict(list)
        wanted: dict[str, np.dtype] = {}
        for node in reversed(graph.nodes):
            name = node.results[0]
            if name in self._plan:
                dtype = precision.activation_dtype(model, node, self._plan[name], self._target)
            else:
                dtype = INT8 if name in model.pinned else _widest(readers[name])
            wanted |= dict.fromkeys(node.results, dtype)
            for x in node.operands.values():
                readers[x].append(dtype)
        for x in graph.inputs:
            wanted[x] = INT8 if x in model.pinned else _widest(readers[x])
        for node in graph.nodes:  # A `QUANTIZE` that only an output needs is like its operand.
            name = node.results[0]
            if name not in self._plan and name not in model.pinned and not readers[name]:
                wanted[name] = wanted[node.operands["x"]]
        return wanted

    def _feed(self, name: str, dtype: np.dtype) -> None:
        self.written[name] = held = self._declare(name, dtype, name)
        if name in self._model.pinned:
            held = held if dtype == INT8 else self._convert(held, INT8)
            self._pinned[held], dtype = name, INT8
        self._copies[name][dtype] = held

    def _add(self, node: Node, dtype: np.dtype) -> None:
        layer, first, graph = node.layer, node.results[0], self._model.graph
        if isinstance(layer, layers.Quantize):
            x = node.operands["x"]
            if dtype == FLOAT32 and first not in graph.outputs:  # There is nothing to requantize.
                self._copies[first][FLOAT32] = self._copy(x, FLOAT32)
                return
            source = next(iter(self._copies[x]))
            source = INT8 if source == UINT8 else source
            operands = {"x": self._clamped(self._copy(x, source), dtype)}
            layer, fallback = _converter(source, dtype, graph.tensors[first]), False
        else:
            operands = {role: self._operand(node, role, dtype) for role in node.operands}
            layer = self._target.in_precision(layer, self._plan[first])
            fallback = self._target.falls_back(layer, self._plan[first])
        self.read |= {(first, role): name for role, name in operands.items()}

        routes = {name: self._route(name, dtype) for name in node.results}
        for name, route in routes.items():
            self.written[name] = self._declare(name, dtype, name if len(route) == 1 else None)
        results = tuple(self.written[y] for y in node.results)
        self._nodes.append(Node(layer, operands, results, fallback))
        for name, route in routes.items():
            self._follow(name, route)

    def _route(self, name: str, dtype: np.dtype) -> list[np.dtype]:
        """The dtypes that a result passes through, of which the last bears its name."""
        route = [dtype]
        if name in self._model.pinned or (dtype, self._ends.get(name)) == (INT16, UINT8):
            route.append(INT8)
        if name in self._ends:
            route.append(self._ends[name])
        return [dtype for dtype, _ in groupby(route)]

    def _follow(self, name: str, route: list[np.dtype]) -> None:
        chain = [self.written[name]]
        for dtype in route[1:]:
            is_last = len(chain) == len(route) - 1
            chain.append(self._convert(chain[-1], dtype, name if is_last else None))
        held = route.index(INT8) if name in self._model.pinned else 0
        self._copies[name][route[held]] = chain[held]
        if name in self._model.pinned:
            self._pinned[chain[held]] = name

    def _operand(self, node: Node, role: str, dtype: np.dtype) -> str:
        name = node.operands[role]
        if name not in self._model.constants:
            return self._copy(name, dtype)
        dtype = precision.constant_dtype(node, role, self._plan[node.results[0]], dtype)
        copies = self._copies[name]
        if dtype not in copies:
            copies[dtype] = self._declare(name, dtype, None if copies else name)
        return copies[dtype]

    def _copy(self, name: str, dtype: np.dtype) -> str:
        """An activation in some dtype. Integers and truth values have just one."""
        copies = self._copies[name]
        source = next(iter(copies))
        if not self._model.graph.tensors[name].is_real:
            return copies[source]
        if dtype not in copies:
            by_int8 = (source, dtype) == (UINT8, INT16)  # Not every runtime goes straight there.
            copies[dtype] = self._convert(self._copy(name, INT8 if by_int8 else source), dtype)
        return copies[dtype]

    def _convert(self, x: str, dtype: np.dtype, name: str | None = None) -> str:
        x = self._clamped(x, dtype)
        result = self._declare(self.origins[x], dtype, name)
        layer = _converter(self._dtypes[x], dtype, self._tensors[x])
        self._nodes.append(Node(layer, {"x": x}, (result,)))
        return result

    def _clamped(self, x: str, dtype: np.dtype) -> str:
        """A tensor that is about to become `dtype`, without the values that would overflow."""
        origin = self.origins[x]
        if self._dtypes[x] != FLOAT32 or dtype == FLOAT32 or origin not in self._bounds:
            return x
        for layer, bound in zip(
            (layers.Maximum(), layers.Minimum()), self._bounds[origin], strict=True
        ):
            if np.isfinite(bound):
                constant, result = (self._declare(origin, FLOAT32, None) for _ in range(2))
                self._tensors[constant] = Tensor(constant, (1,), FLOAT32, batched=False)
                self._added_constants[constant] = np.array([bound], np.float32)
                self._nodes.append(Node(layer, {"a": x, "b": constant}, (result,)))
                x = result
        return x

    def _declare(self, origin: str, dtype: np.dtype, name: str | None) -> str:
        """A tensor like `origin`, under a `name` or else under a new one."""
        tensors = self._model.graph.tensors
        if name is None:
            name = f"{origin}/{dtype}"
            while name in tensors or name in self._tensors:
                name += "'"
        self._tensors[name], self.origins[name] = replace(tensors[origin], name=name), origin
        if tensors[origin].is_real:
            self._dtypes[name] = dtype
        return name


def _bounds(model: FloatModel, calibration: Calibration, target: Target) -> dict[str, Range]:
    """For each tensor with values far beyond those that its readers tell apart, where to clamp."""
    ranges, bounds = own_ranges(model, calibration, target), {}
    for name, need in needs(model, ranges, calibration.least_peaks).items():
        if name in ranges and (part := need.cut(ranges[name])) != ranges[name]:
            (low, high), far = ranges[name], _FAR * part.width
            bounds[name] = Range(-far if low < -far else -np.inf, far if high > far else np.inf)
    return bounds


def _converter(source: np.dtype, dtype: np.dtype, tensor: Tensor) -> layers.Layer:
    if dtype != FLOAT32:
        return layers.Quantize()
    return layers.Reshape((-1, *tensor.shape[1:])) if source == FLOAT32 else layers.Dequantize()


def _widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=INT8)


def _calibration_for(
    placed: FloatModel,
    origins: Mapping[str, str],
    model: FloatModel,
    calibration: Calibration,
    target: Target,
) -> Calibration:
    """Grids for the placed model. Tensors that shared one may now have ranges of their own."""
    ranges, leaders = own_ranges(model, calibration, target), leaders_of(placed, target)
    extremes = {
        name: calibration.extremes.get(origins[name], np.reshape(ranges[origins[name]], (2, 1)))
        for name in leaders
    }
    grids = {name: calibration.grids[origins[name]] for name in leaders}
    given = {leaders[name]: grid for name, grid in given_grids(placed, target).items()}
    grids |= {name: given[leader] for name, leader in leaders.items() if leader in given}
    calibration = calibration._replace(grids=grids, extremes=extremes)

    ranges = own_ranges(placed, calibration, target)
    unchanged = set(map(frozenset, free_groups(model, target)))
    for group in free_groups(placed, target):
        if frozenset(origins[name] for name in group) not in unchanged:
            low, high = hull(ranges[name] for name in group)
            least, greatest = grids[group[0]].ends  # What `method` clipped stays clipped.
            grid = Grid.over(max(low, least), min(high, greatest))
            grids |= dict.fromkeys(group, grid if low < high else Grid(1.0, 0))
    return calibration
