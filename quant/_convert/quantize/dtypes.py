"""The dtype of each tensor, with a layer that converts it wherever two dtypes meet.

A tensor keeps its name, and a copy of it in another dtype is named like `add_0/int16`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from quant._convert.calibrate.grids import Grid, free_groups, given_grids, leaders_of
from quant._convert.calibrate.ranges import CalibratedModel, Range, hull, needs, own_ranges
from quant._convert.float_model import FLOAT32, INT8, INT16, UINT8, FloatModel
from quant._convert.recognize import integers
from quant._graph import layers
from quant._graph.graph import Node
from quant._graph.tensor import Tensor

_ACTIVATIONS = {"int8": INT8, "int16": INT16, "dynamic": FLOAT32, "float32": FLOAT32}


class Plan(NamedTuple):
    """What each layer of a model is to compute in.

    Attributes:
        precisions: Each layer's, under the name of its first result. A `QUANTIZE` has none: it
            serves the layers around it.
        ends: The dtypes of some inputs and outputs. The others are like the layers beside them.
    """

    precisions: Mapping[str, str]
    ends: Mapping[str, np.dtype]

    def with_precisions(self, changes: Mapping[str, str]) -> "Plan":
        """The same plan, with other precisions for some layers."""
        return self._replace(precisions={**self.precisions, **changes})


class TypedModel(NamedTuple):
    """A `calibrated` model whose tensors have dtypes, and where the original's tensors went.

    Attributes:
        written: For each input and each result of the original, the tensor that is fed or that
            the layer writes.
        read: For a layer's first result and the role of an operand, the tensor that it reads.
    """

    calibrated: CalibratedModel
    written: dict[str, str]
    read: dict[tuple[str, str], str]


def assign_dtypes(calibrated: CalibratedModel, plan: Plan) -> TypedModel:
    """Give each tensor the dtype that a plan calls for, and convert between unlike ones."""
    builder = _Builder(calibrated.model, plan, _clamp_bounds(calibrated))
    typed = _carry_calibration(calibrated, builder.build(), builder.origins)._replace(
        least_peaks={builder.written[y]: x for y, x in calibrated.least_peaks.items()},
    )
    return TypedModel(typed, builder.written, builder.read)


class _Builder:
    """Builds the model with dtypes, a node at a time."""

    def __init__(self, model: FloatModel, plan: Plan, bounds: Mapping[str, Range]):
        self._model, self._bounds = model, bounds
        self._precisions, self._ends = plan.precisions, dict(plan.ends)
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

    def build(self) -> FloatModel:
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
            model.target,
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
            if name in self._precisions:
                dtype = _activation_dtype(model, node, self._precisions[name])
            else:
                dtype = INT8 if name in model.pinned else _widest(readers[name])
            wanted |= dict.fromkeys(node.results, dtype)
            for x in node.operands.values():
                readers[x].append(dtype)
        for x in graph.inputs:
            wanted[x] = INT8 if x in model.pinned else _widest(readers[x])
        for node in graph.nodes:  # A `QUANTIZE` that only an output needs is like its operand.
            name = node.results[0]
            if name not in self._precisions and name not in model.pinned and not readers[name]:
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
            layer = self._model.target.in_precision(layer, self._precisions[first])
            fallback = self._model.target.falls_back(layer, self._precisions[first])
        self.read |= {(first, role): name for role, name in operands.items()}

        routes = {name: self._route(name, dtype) for name in node.results}
        for name, route in routes.items():
            self.written[name] = self._declare(name, dtype, name if len(route) == 1 else None)
        results = tuple(self.written[y] for y in node.results)
        self._nodes.append(Node(layer, operands, results, fallback))
        for name, route in routes.items():
            self._convert_along(name, route)

    def _route(self, name: str, dtype: np.dtype) -> list[np.dtype]:
        """The dtypes that a result passes through, of which the last bears its name."""
        route, through_int8 = [dtype], self._model.limits.through_int8
        if name in self._model.pinned or (dtype, self._ends.get(name)) in through_int8:
            route.append(INT8)
        if name in self._ends:
            route.append(self._ends[name])
        return [dtype for dtype, _ in groupby(route)]

    def _convert_along(self, name: str, route: list[np.dtype]) -> None:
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
        dtype = _constant_dtype(self._model, node, role, self._precisions[node.results[0]], dtype)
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
            by_int8 = (source, dtype) in self._model.limits.through_int8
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
        low, high = self._bounds[origin]
        for layer, bound in (layers.Maximum(), low), (layers.Minimum(), high):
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


def _activation_dtype(model: FloatModel, node: Node, precision: str) -> np.dtype:
    """The dtype that a layer computes in."""
    if isinstance(node.layer, layers.Gather) and node.operands["x"] in model.constants:
        return FLOAT32 if precision == "float32" else INT8  # A table is held as weights are.
    has_no_kernel = isinstance(node.layer, model.limits.without_int16)
    return FLOAT32 if precision == "int16" and has_no_kernel else _ACTIVATIONS[precision]


def _constant_dtype(
    model: FloatModel, node: Node, role: str, precision: str, activations: np.dtype
) -> np.dtype:
    """The dtype of a constant operand. An integer bias goes by that of the activations."""
    if isinstance(node.layer, layers.Weighted) and role == "weights":
        return FLOAT32 if precision == "float32" else INT8
    stays_int8 = (type(node.layer), role) in model.limits.int8_constants
    return INT8 if stays_int8 and activations == INT16 else activations


def _clamp_bounds(calibrated: CalibratedModel) -> dict[str, Range]:
    """For each tensor with values far beyond those that its readers tell apart, where to clamp."""
    ranges, bounds = own_ranges(calibrated), {}
    for name, need in needs(calibrated, ranges).items():
        if name in ranges and (part := need.cut(ranges[name])) != ranges[name]:
            (low, high), far = ranges[name], calibrated.model.limits.quantize_reach * part.width
            bounds[name] = Range(-far if low < -far else -np.inf, far if high > far else np.inf)
    for name in set().union(*integers.float_results(calibrated.model)) & ranges.keys():
        far = calibrated.model.limits.quantize_reach * (ranges[name].width or 1)
        bounds.setdefault(name, Range(-far, far))  # An integer may be of any size.
    return bounds


def _converter(source: np.dtype, dtype: np.dtype, tensor: Tensor) -> layers.Layer:
    if dtype != FLOAT32:
        return layers.Quantize()
    return layers.Reshape((-1, *tensor.shape[1:])) if source == FLOAT32 else layers.Dequantize()


def _widest(dtypes: Iterable[np.dtype]) -> np.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize, default=INT8)


def _carry_calibration(
    calibrated: CalibratedModel, typed: FloatModel, origins: Mapping[str, str]
) -> CalibratedModel:
    """The calibration of the `typed` model. Tensors that shared a grid may now have their own."""
    ranges, leaders = own_ranges(calibrated), leaders_of(typed)
    extremes = {
        name: calibrated.extremes.get(origins[name], np.reshape(ranges[origins[name]], (2, 1)))
        for name in leaders
    }
    grids = {name: calibrated.grids[origins[name]] for name in leaders}
    given = {leaders[name]: grid for name, grid in given_grids(typed).items()}
    grids |= {name: given[leader] for name, leader in leaders.items() if leader in given}
    carried = calibrated._replace(model=typed, grids=grids, extremes=extremes)

    ranges = own_ranges(carried)
    unchanged = set(map(frozenset, free_groups(calibrated.model)))
    for group in free_groups(typed):
        if frozenset(origins[name] for name in group) not in unchanged:
            low, high = hull(ranges[name] for name in group)
            least, greatest = grids[group[0]].ends  # What `method` clipped stays clipped.
            grid = Grid.over(max(low, least), min(high, greatest))
            grids |= dict.fromkeys(group, grid if low < high else Grid(1.0, 0))
    return carried._replace(grids=grids)
