"""A graph that is being built or edited: values, and the operations that make them.

Where a `Graph` refers to tensors by name, a draft links objects, and is whatever its outputs
reach. Building an operation changes nothing else, so a rule may build one and then drop it.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from quant._graph.constant import Constant
from quant._graph.layers import Layer, Pad, Reshape
from quant._graph.tensor import Shape, Tensor

LayerT = TypeVar("LayerT", bound=Layer, covariant=True)
Wanted = TypeVar("Wanted", bound=Layer)


@dataclass(eq=False)
class Value:
    """A tensor of a draft: an input, a constant, or a result of an operation.

    Attributes:
        shape: For one run of the model.
        maker: The operation whose result it is.
        constant: What it holds, if it is a constant.
        learned_scale: For weights that went through `fake_quantize`, each output channel's scale.
        tensor: In a draft of a finished graph, the tensor that it stands for.
        dtype: The dtype of an input.
    """

    shape: Shape
    maker: "Operation[Layer] | None" = field(default=None, repr=False)
    constant: Constant | None = None
    learned_scale: np.ndarray | None = None
    tensor: Tensor | None = None
    dtype: np.dtype = field(default=np.dtype(np.float32))

    @property
    def data(self) -> np.ndarray | None:
        """The real values of a constant."""
        return None if self.constant is None else self.constant.values

    def made_by(self, *types: type[Wanted]) -> "Operation[Wanted] | None":
        """The maker of this value, if its layer has one of these types."""
        if self.maker is not None and isinstance(self.maker.layer, types):
            return self.maker  # type: ignore[return-value]
        return None


class Operation(Generic[LayerT]):
    """A layer, applied to values.

    Attributes:
        layer: What it computes.
        operands: Under the layer's names for them.
        results: A new value for each.
        line: The user's line that it came from, for errors.
    """

    def __init__(self, layer: LayerT, operands: dict[str, Value], line: str = ""):
        self.layer, self.operands, self.line = layer, operands, line
        shapes = layer.result_shapes({role: value.shape for role, value in operands.items()})
        self.results = [Value(tuple(map(int, shape)), self) for shape in shapes]

    @property
    def x(self) -> Value:
        """The operand that most layers compute on."""
        return self.operands["x"]

    @property
    def result(self) -> Value:
        """The result of a layer that has one."""
        (result,) = self.results
        return result

    def but(self, layer: Layer | None = None, **operands: Value) -> Value:
        """The result of this operation with another layer or with some other operands."""
        return Operation(layer or self.layer, self.operands | operands, self.line).result


def apply(layer: Layer, **operands: Value) -> Value:
    """The result of a layer that has one."""
    return Operation(layer, operands).result


def constant(data: np.ndarray | Constant, learned_scale: np.ndarray | None = None) -> Value:
    """A value that holds `data`. A plain array never trains."""
    return Value(data.shape, constant=Constant.of(data), learned_scale=learned_scale)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """`x` at `shape`, whose first axis may grow with the batch."""
    return x if x.shape == tuple(shape) else apply(Reshape((-1, *shape[1:])), x=x)


def pad(x: Value, widths: Sequence[Sequence[int]]) -> Value:
    """`x` with zeros before and after each axis."""
    pairs = tuple((int(before), int(after)) for before, after in widths)
    return apply(Pad(pairs), x=x) if np.any(pairs) else x


def mark_line(value: Value, line: str) -> None:
    """Set the source line of the operations that lead to a value, back to those that have one."""
    stack = [value] if line else []
    while stack:
        if (maker := stack.pop().maker) is not None and not maker.line:
            maker.line = line
            stack += maker.operands.values()


def in_order(values: Sequence[Value], known: Container[Operation] = ()) -> list[Operation]:
    """The operations that `values` need, each after those of its operands, short of `known` ones.

    Networks are too deep to recurse into, so this keeps a stack of its own.
    """
    done: dict[Operation, None] = {}

    def waiting(values: Iterable[Value]) -> list[Operation]:
        makers = [value.maker for value in values if value.maker is not None]
        return [maker for maker in reversed(makers) if maker not in done and maker not in known]

    stack = waiting(values)
    while stack:
        if earlier := waiting(stack[-1].operands.values()):
            stack += earlier
        else:
            done[stack.pop()] = None
    return list(done)
