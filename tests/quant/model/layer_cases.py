"""What the table of layers is written in: operands, results, cases and operators.

An operand or a result describes a tensor for any of the three dtypes. Its `make(b, earlier)` gives
that tensor, from a `Builder` of one dtype and the layer's earlier operands.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.quant.oracles import Op, Tensor, constant

CODES = (np.int8, np.uint8)
DTYPES = (np.float32, *CODES)


def _first_quantized(tensors):
    return next((t for t in tensors if t is not None and t.scale is not None), None)


def _like(b, earlier, shape):
    source = _first_quantized(earlier)
    return Tensor(shape, np.float32) if source is None else b.like(source, shape)


@dataclass(frozen=True)
class Input:
    """An input of the model. If `tied`, it has the parameters of the first quantized operand."""

    name: str
    shape: tuple[int, ...]
    tied: bool = False

    def make(self, b, earlier):
        return _like(b, earlier, self.shape) if self.tied else b.tensor(self.shape)

    def draw(self, rng, tensor):
        """The real values of one example. Integers, such as indices, would get no gradient."""
        if tensor.scale is None:
            return rng.uniform(-7, 7, tensor.shape).astype(np.float32)
        codes = rng.integers(0, 256, tensor.shape).astype(tensor.dtype)
        return real(tensor, codes).astype(np.float32)


@dataclass(frozen=True)
class Constant:
    """Stored values. If `tied`, they have the parameters of the first quantized operand."""

    shape: tuple[int, ...]
    tied: bool = False

    def make(self, b, earlier):
        tensor, source = b.values(self.shape), _first_quantized(earlier)
        if self.tied and source is not None:
            tensor.scale, tensor.zero_point = source.scale, source.zero_point
        return tensor


@dataclass(frozen=True)
class Kernel:
    """Weights whose output channels lie along `axis`."""

    shape: tuple[int, ...]
    axis: int = 0

    def make(self, b, earlier):
        return b.kernel(self.shape, self.axis)


@dataclass(frozen=True)
class Bias:
    """The bias that follows an input and a kernel."""

    axis: int = 0

    def make(self, b, earlier):
        x, kernel = earlier
        return b.bias(x, kernel, self.axis)


@dataclass(frozen=True)
class Scaled:
    """A result with its own parameters: random ones near `scale`, unless `zero_point` is given.

    The zero point is that of int8.
    """

    scale: float = 0.05
    zero_point: int | None = None

    def make(self, b, earlier, shape):
        return b.tensor(shape, self.scale, self.zero_point)


@dataclass(frozen=True)
class Tied:
    """A result with the parameters of the first quantized operand."""

    def make(self, b, earlier, shape):
        return _like(b, earlier, shape)


@dataclass(frozen=True)
class Typed:
    """A result that is the same whatever the dtype of the operands."""

    dtype: type
    scale: float | None = None
    zero_point: int = 0

    def make(self, b, earlier, shape):
        return Tensor(shape, self.dtype, self.scale, self.zero_point)


class Case:
    """One layer. Its results have the shapes that the operator's reference gives.

    Args:
        name: What sets it apart from the operator's other cases.
        operands: In the file's order. Integers and lists are int32 constants, and `None` is an
            omitted operand.
        *results: One for each output, by default `Scaled()`, or `Tied()` where codes only move.
        dtypes: The dtypes that it is tried in.
        in_litert: False for a layer that only other runtimes have.
        **options: As `oracles.Op` takes them.
    """

    def __init__(self, name, operands, *results, dtypes=DTYPES, in_litert=True, **options):
        self.name, self.operands, self.results = name, operands, results
        self.dtypes, self.in_litert, self.options = dtypes, in_litert, options


@dataclass(frozen=True)
class Operator:
    """An entry of the table.

    Attributes:
        reference: Gives the real result, or a tuple of several, before any fused activation.
        cases: Its layers, which between them use every option.
        steps: How far a quantized result may lie from the reference, in steps of its scale.
        clips: Whether a result can lie outside its range. If so, it must in some case.
        moves_codes: Whether LiteRT reads the operand's codes as if they had the result's
            parameters. Otherwise it rescales them.
    """

    reference: Callable
    cases: list[Case]
    steps: float = 1
    clips: bool = True
    moves_codes: bool = False

    def evaluate(self, case, operands):
        """The tuple of the reference's results."""
        options = {k: v for k, v in case.options.items() if k != "fusedActivationFunction"}
        results = self.reference(*operands, **options)
        return results if isinstance(results, tuple) else (results,)


X, Y = Input("x", (1, 7, 6, 4)), Input("y", (1, 1, 6, 1))

RELU = {"fusedActivationFunction": "RELU"}
RELU6 = {"fusedActivationFunction": "RELU6"}
UNIT = {"fusedActivationFunction": "RELU_N1_TO_1"}

NARROW = Scaled(0.025, 4)
"""A result whose range cuts off the tails of most layers."""

OTHER = Scaled(0.08)
"""A result whose parameters are far from an input's."""


def moving(function, cases, steps=0):
    """An operator whose kernel takes no notice of the result's parameters."""
    return Operator(function, cases, steps, clips=False, moves_codes=True)


def real(tensor, stored):
    """The float64 values that `stored` stands for in `tensor`. Plain integers stay as they are."""
    if tensor.scale is None:
        return stored if stored.dtype.kind in "iub" else stored.astype(np.float64)
    scale = np.asarray(tensor.scale, np.float32).astype(np.float64)
    if scale.size > 1:
        scale = scale.reshape([-1 if axis == tensor.axis else 1 for axis in range(stored.ndim)])
    return (stored.astype(np.float64) - tensor.zero_point) * scale


def add_layer(b, kind, operator, case, inputs):
    """Add a case to a `Builder`, and return its `Op`.

    `inputs` maps each `Input` to its tensor. Those that it lacks are made and added to it.
    """
    operands = []
    for operand in case.operands:
        if isinstance(operand, Input):
            if operand not in inputs:
                inputs[operand] = operand.make(b, operands)
                inputs[operand].name = operand.name
            operands.append(inputs[operand])
        elif isinstance(operand, int | list):
            operands.append(constant(operand))
        else:
            operands.append(None if operand is None else operand.make(b, operands))

    def example(tensor):
        stored = np.ones(tensor.shape, tensor.dtype) if tensor.data is None else tensor.data
        return real(tensor, stored)

    values = operator.evaluate(case, [None if t is None else example(t) for t in operands])
    usual = Tied() if operator.moves_codes else Scaled()
    results = case.results or [usual] * len(values)
    outputs = [r.make(b, operands, y.shape) for r, y in zip(results, values, strict=True)]
    for i, output in enumerate(outputs):
        output.name = f"{kind}, {case.name}: result {i}"
    b.ops.append(Op(kind, operands, outputs, **case.options))
    return b.ops[-1]
