"""The parts of a model's outputs that a user reads, and how close each is to float."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._calibration.ranges import Method
from quant._convert.accuracy.layerwise import FloatRunner, KernelRunner, Runner, in_float
from quant._convert.calibrate.grids import fixed_grids, leaders_of
from quant._convert.calibrate.ranges import MASK_FACTOR, CalibratedModel
from quant._convert.float_model import FloatModel
from quant._convert.quantize.quantization import QuantizedModel
from quant._graph import layers
from quant._graph.graph import Graph, Node
from quant._graph.layers.reductions import ArgExtreme
from quant._model import batches

# A large model is judged on fewer examples, which take about so many products, but never on fewer
# than four.
_MOST_PRODUCTS = 2**34
_FEWEST_RUNS = 4

# An output's channels are judged in two sets if one is so many times smaller than the other.
_GAP = 32

_JOINS = layers.Concatenate, layers.Pack
_KEEP_VALUES = layers.Dequantize, layers.Quantize, layers.Reshape, layers.Transpose


@dataclass(frozen=True, eq=False)
class Part:
    """Something that a user reads from an output.

    Attributes:
        title: What a message calls it.
        output: The output's name.
        kind: `"reals"` or `"integers"` for the whole output, and `"elements"` for some of it.
            `"change"` is how far a state moves in a call: if that is lost, the errors of many calls
            add up. `"logits"` are what an index is chosen from, less their mean.
        elements: For `"elements"`, which ones, as a mask of the output's shape.
    """

    title: str
    output: str
    kind: Literal["reals", "integers", "elements", "change", "logits"]
    elements: np.ndarray | None = None

    def tensors(self, graph: Graph) -> list[str]:
        """The tensors that it is read from. The first is the one that layers compute."""
        if self.kind == "logits":
            return [_source(graph, self.output).operands["x"]]
        fed = [x for x, y in graph.feedback if y == self.output and self.kind == "change"]
        return [self.output, *fed]

    def read(self, graph: Graph, results: Mapping[str, np.ndarray]) -> np.ndarray:
        """Its values, with a row for each run."""
        values, *fed = (results[name] for name in self.tensors(graph))
        if self.kind == "logits":
            layer = _source(graph, self.output).layer
            assert isinstance(layer, ArgExtreme)
            return values - values.mean(1 + layer.axis % (values.ndim - 1), keepdims=True)
        if self.kind == "elements":
            return values[:, self.elements]
        return values - fed[0] if fed else values


class Trial(NamedTuple):
    """A `quantized` model, and the `scores` that its runtime's kernels get against a `reference`.

    A score is an SQNR in dB. For integers it is the share that agree with float.
    """

    reference: "Reference"
    quantized: QuantizedModel
    scores: dict[Part, float]


class Reference:
    """What a float model gives on some of its sample, to judge its quantized forms by.

    Attributes:
        examples: Those that are judged.
        parts: All that is judged, with each output before its own parts.
        expected: The values of each part in float.
    """

    def __init__(
        self,
        calibrated: CalibratedModel,
        method: Method,
        fn: Callable[..., list[Array]] | None = None,
    ):
        """If the user's `fn` is given, outputs are held to it and not to the float model."""
        model, graph = calibrated.model, calibrated.model.graph
        self.examples = _affordable_examples(graph, calibrated.sample)
        self._clips_outliers = method != "minmax" and fn is None
        wholes = {y: list(_whole_parts(graph, y)) for y in graph.outputs}
        results = self._run(FloatRunner(model), [part for y in wholes for part in wholes[y]])
        if fn is not None:
            outputs = _call(fn, self.examples, len(calibrated.sample[0][0]))
            for name, output in zip(graph.outputs, outputs, strict=True):
                # The float model stands in where `fn` gives the fill of a mask.
                given = output.reshape(results[name].shape)
                results[name] = np.where(abs(given) < MASK_FACTOR, given, results[name])
        self.parts: list[Part] = []
        for y, (whole, *derived) in wholes.items():
            self.parts += [whole, *_joined_parts(graph, y), *_small_part(model, y, results[y])]
            self.parts += derived
        self.expected = {part: part.read(graph, results) for part in self.parts}

    def trial(self, quantized: QuantizedModel) -> Trial:
        """Run a quantized form of the model, and score each part."""
        graph = quantized.graph
        results = self._run(KernelRunner(graph, quantized.stored), self.parts)
        scores = {part: self._score(part, part.read(graph, results)) for part in self.parts}
        return Trial(self, quantized, scores)

    def _run(self, runner: Runner, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        names = dict.fromkeys(name for part in parts for name in part.tensors(runner.graph))
        return runner.results(self.examples, list(names))

    def _score(self, part: Part, got: np.ndarray) -> float:
        want = self.expected[part]
        if part.kind == "integers":
            return float(np.mean(got == want))
        noise, _ = _powers(got, want)
        if self._clips_outliers and np.isfinite(noise).all():
            # The worst few examples may be the outliers that calibration was asked to clip.
            kept = np.argsort(noise)[: len(noise) - len(noise) // 16]
            return sqnr_db(got[kept], want[kept])
        return sqnr_db(got, want)


def sqnr_db(got: np.ndarray, want: np.ndarray) -> float:
    """The signal over the error, where `want` is finite. It is `-inf` unless `got` is too."""
    noise, signal = (powers.sum() for powers in _powers(got, want))
    if not np.isfinite(noise):
        return -np.inf
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(signal / noise)) if noise else np.inf


def describe(part: Part, score: float) -> str:
    """Say in words how far a part is from float."""
    if part.kind == "integers":
        return f"{part.title} agrees with float only {score:.0%} of the time"
    if score == -np.inf:
        return f"{part.title} is zero or finite in float, and not once it is quantized"
    return f"{part.title} has an SQNR of {score:.1f} dB against float"


def products(graph: Graph) -> int:
    """How many products one run of a graph takes."""
    return sum(node.layer.macs(graph.operand_shapes(node)) for node in graph.nodes)


def has_fixed_grid(model: FloatModel, name: str) -> bool:
    """Whether a tensor holds the results of a layer whose grid the format fixes."""
    makers = {node.results[0]: node for node in model.graph.nodes}
    while (maker := makers.get(name)) and isinstance(maker.layer, _KEEP_VALUES):
        name = maker.operands["x"]
    leaders = leaders_of(model)
    return leaders.get(name) in {leaders[fixed] for fixed in fixed_grids(model)}


def _affordable_examples(graph: Graph, sample: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """The sample's examples for a whole number of runs, or evenly spaced runs of them."""
    examples = [np.concatenate(column) for column in zip(*sample, strict=True)]
    own = batches.own_size(graph)
    runs = max(len(examples[0]) // own, 1)
    count = min(runs, max(_MOST_PRODUCTS // (products(graph) or 1), _FEWEST_RUNS))
    rows = (np.arange(count)[:, None] * runs // count * own + np.arange(own)).ravel()
    return [x.take(rows, 0, mode="wrap") for x in examples]


def _call(
    fn: Callable[..., list[Array]], examples: Sequence[np.ndarray], size: int
) -> list[np.ndarray]:
    """The outputs of a function that takes batches of one `size`."""
    count = len(examples[0])
    outputs = [
        fn(*(jnp.asarray(x.take(range(start, start + size), 0, mode="wrap")) for x in examples))
        for start in range(0, count, size)
    ]
    return [np.concatenate(column)[:count] for column in zip(*outputs, strict=True)]


def _source(graph: Graph, name: str) -> Node:
    """The node that computes the values of a result, which later ones may have rearranged."""
    makers = {result: node for node in graph.nodes for result in node.results}
    while isinstance(makers[name].layer, _KEEP_VALUES) and makers[name].operands["x"] in makers:
        name = makers[name].operands["x"]
    return makers[name]


def _whole_parts(graph: Graph, output: str) -> Iterator[Part]:
    """An output, and then what is worked out from all of it."""
    is_real = graph.tensors[output].is_real
    yield Part(f"`{output}`", output, "reals" if is_real else "integers")
    if any(y == output for _, y in graph.feedback):
        yield Part(f"the change of the state `{output}` in a call", output, "change")
    node = _source(graph, output) if output in graph.computed else None
    if node and isinstance(node.layer, ArgExtreme) and graph.tensors[node.operands["x"]].is_real:
        yield Part(f"what `{output}` is chosen from", output, "logits")


def _joined_parts(graph: Graph, output: str) -> Iterator[Part]:
    """The activations that are joined into an output, each by the place where it ends up."""
    reached, nodes = {output}, list[Node]()
    for node in reversed(graph.nodes):
        if node.results[0] in reached and isinstance(node.layer, _JOINS + _KEEP_VALUES):
            reached.update(node.operands.values())
            nodes.insert(0, node)
    if not graph.tensors[output].is_real or not any(isinstance(n.layer, _JOINS) for n in nodes):
        return
    # Each part is filled with a fraction of its own, which no fused activation changes.
    made = {node.results[0] for node in nodes}
    names = list(dict.fromkeys(x for n in nodes for x in n.operands.values() if x not in made))
    numbers = {
        name: jnp.asarray(np.full((1, *graph.tensors[name].shape), i / len(names), np.float32))
        for i, name in enumerate(names)
    }
    for node in nodes:
        (numbers[node.results[0]],) = in_float(node, numbers, {})
    for name in names:
        elements = np.asarray(numbers[output])[0] == np.asarray(numbers[name]).flat[0]
        if graph.tensors[name].batched:
            yield Part(f"the part `{name}` of `{output}`", output, "elements", elements)


def _small_part(model: FloatModel, output: str, values: np.ndarray) -> Iterator[Part]:
    """An output's channels that are far smaller than all others, if they are more than a few."""
    # Small probabilities beside large ones are no fault.
    if not model.graph.tensors[output].is_real or values.ndim < 3 or has_fixed_grid(model, output):
        return
    peaks = abs(values).reshape(-1, values.shape[-1]).max(0)
    sizes = np.sort(peaks[peaks > 0])
    gaps = np.flatnonzero(sizes[1:] / _GAP > sizes[:-1])
    if gaps.size and 8 * (gaps[-1] + 1) >= len(sizes) and prod(values.shape[:-1]) >= 8:
        is_small = (peaks > 0) & (peaks <= sizes[gaps[-1]])
        listed = np.array2string(np.flatnonzero(is_small), separator=", ", threshold=8)
        elements = np.broadcast_to(is_small, values.shape[1:])
        yield Part(f"`{output}[..., {listed}]`", output, "elements", elements)


def _powers(got: np.ndarray, want: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each run's sum of squared errors, and of squared values."""
    finite = np.isfinite(want)
    got, want = (np.where(finite, x, 0).reshape(len(x), -1).astype(float) for x in (got, want))
    return np.sum((got - want) ** 2, 1), np.sum(want**2, 1)
