"""`Layer`, and the base classes and helpers that several families of layer share."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from quant._graph.tensor import Shape, Tensor, bias_scale
from quant._ops.core.results import Activation, activate
from quant._ops.linear.bias import Bias
from quant._tensor.gradient import finish
from quant._tensor.layout import fit
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble
from xops.extend import Window

Result: TypeAlias = Array | QArray
"""The value of a tensor that flows between layers."""

Operand: TypeAlias = Result | Bias
"""The value of any tensor."""

AnyBias: TypeAlias = Array | Bias | None

AnyArray = TypeVar("AnyArray", Array, QArray)
OtherArray = TypeVar("OtherArray", Array, QArray)


@dataclass(frozen=True)
class Layer:
    """A type of layer. Its fields are its options, and its methods take its operands by name.

    The methods see tensors at the shapes that the graph declares. The executor maps them over a
    batch. Stored models hold the label and the names of the options and operands, so those never
    change, and an option that is added later needs a default. A subclass that adds options, or has
    two bases, must be declared a dataclass again.

    Which dtypes and sizes a runtime takes is no part of a layer: a `Target` says that.

    Attributes:
        label: What a model prints for the layer, and names its tensors after.
        multiple_results: Whether `shape`, `in_float` and `in_integers` return lists, with an
            entry for each result. `out` is then a list too.
        keeps_params: Whether the layer only moves or picks among its operands' values, so that
            its result needs no parameters of its own.
        variables: The operands that are state. Their new values follow the other results.
        fixed: The operands that do not train, if they are constants.
    """

    label: ClassVar[str]
    multiple_results: ClassVar[bool] = False
    keeps_params: ClassVar[bool] = False
    variables: ClassVar[tuple[str, ...]] = ()
    fixed: ClassVar[tuple[str, ...]] = ()

    def shape(self, *_: Any, **operands: Any) -> Shape | list[Shape]:
        """The result's shape from those of the operands, or a `ValueError` if they do not fit.

        This is plain Python, so that a file is checked whole before anything is traced.
        """
        raise NotImplementedError(f"{self.label} has no shape rule")

    def in_float(self, *_: Any, **operands: Any) -> Result | list[Result]:
        """Compute on real values, plain integers or truth values."""
        raise NotImplementedError(f"{self.label} has no float form")

    def in_integers(self, *_: Any, **operands: Any) -> Result | list[Result]:
        """Compute as the runtime does, where an operand or a result is quantized.

        Besides the operands it takes `out`: the result's `QParams`, or `None` if it has none.
        Constants of int4 arrive as int8 codes. A `Weighted` layer also takes `Node.fallback`.
        """
        raise NotImplementedError(f"{self.label} has no integer form")

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        """The operands that may have a scale for each channel, each with its possible channel axes."""
        return {}

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        """The scale at which the kernel reads each of its integer biases, whatever a file says."""
        return {}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        """How many multiply-accumulates one run takes."""
        return 0

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        """Whether row `i` of an operand reaches only row `i` of the results, given all shapes."""
        return False

    def scratch_bytes(self, shapes: Mapping[str, Shape]) -> int:
        """How much memory the integer form needs beside its operands and results."""
        return 0

    def result_shapes(self, shapes: Mapping[str, Shape]) -> list[Shape]:
        """`shape`, as a list for every layer."""
        result = self.shape(**shapes)
        return result if isinstance(result, list) else [result]


class Elementwise(Layer):
    """A layer that computes each element from the same element of its one operand, `x`."""

    def shape(self, x: Shape) -> Shape:
        return x

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return True


class Function(Elementwise):
    """An elementwise layer that calls `of_floats(x)`, or `of_codes(x, out)` if it has that."""

    of_floats: ClassVar[Callable[..., Array]]
    of_codes: ClassVar[Callable[..., QArray]]

    def in_float(self, x: Array) -> Array:
        return type(self).of_floats(x)

    def in_integers(self, x: QArray, *, out: QParams) -> QArray:
        return type(self).of_codes(x, out)


class RowWise(Layer):
    """A layer that takes each row along the last axis of `x` by itself."""

    def shape(self, x: Shape) -> Shape | list[Shape]:
        require(len(x) >= 1, "the input must have an axis", x)
        return x

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) > 1


class Moving(Layer):
    """A layer whose results are elements of its operands, in other places.

    Its float form serves every kind of tensor. It moves codes too, and with them the carriers of
    their derivatives.
    """

    keeps_params = True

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

    def _move(self, operands: Mapping[str, Any]) -> list[Any]:
        results = self.in_float(**operands)
        return results if isinstance(results, list) else [results]


@dataclass(frozen=True)
class Fusing(Layer):
    """A layer that may end in a fused `activation`: "relu", "relu6" or "relu_n1_to_1"."""

    activation: Activation | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Windowed(Fusing):
    """A layer that slides a `window` over images `x`: `(batch, height, width, channels)`."""

    window: Window

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return operand == "x"

    def positions(self, x: Shape) -> Shape:
        """The result's shape without its channels."""
        fits = len(x) == 4 and x[1:3] == self.window.size
        require(fits, f"the input must be images of size {self.window.size}", x)
        return (x[0], *self.window.output)


@dataclass(frozen=True)
class Weighted(Fusing):
    """A layer that sums products of `x` and `weights`, and adds an optional `bias`.

    Quantized weights that multiply floats are hybrid: the kernel quantizes `x` as it runs.

    Attributes:
        channel_axis: The axis of `weights` that runs over the result's channels.
        bias_type: "int32" or "int64", to pick the kernel for int16 codes where there is no bias.
    """

    channel_axis: ClassVar[int] = 0

    bias_type: str | None = field(default=None, kw_only=True)

    def in_integers(
        self, x: Result, weights: QArray, bias: AnyBias = None, *, out: Any, fallback: bool = False
    ) -> Result:
        if not isinstance(x, QArray):
            offsets = None if bias is None else jnp.asarray(bias).ravel()
            return activate(self.hybrid(x, weights, offsets, fallback), self.activation)
        if bias is None and self.bias_type and x.params.dtype == np.int16:
            zero = np.zeros(1, np.int32)
            bias = Bias(zero, None, zero if self.bias_type == "int64" else None)
        return self.on_codes(x, weights, bias, out, fallback)

    def on_codes(
        self, x: QArray, weights: QArray, bias: AnyBias, out: QParams, fallback: bool
    ) -> QArray:
        """The layer where `x` is quantized too."""
        raise NotImplementedError(f"{self.label} has no integer form")

    def hybrid(self, x: Array, weights: QArray, bias: Array | None, fallback: bool) -> Array:
        """The layer with hybrid weights, before its activation."""
        raise NotImplementedError(f"{self.label} has no hybrid form")

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        return {"weights": [self.channel_axis]}

    def bias_scales(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        if "bias" not in tensors or not tensors["x"].scale:
            return {}
        return {"bias": bias_scale(tensors["x"], tensors["weights"])}

    def macs(self, shapes: Mapping[str, Shape]) -> int:
        (result,), weights = self.result_shapes(shapes), shapes["weights"]
        return prod(result) * prod(weights) // weights[self.channel_axis]

    def channels(self, weights: Shape, bias: Shape | None) -> int:
        """How many channels the result has."""
        count = weights[self.channel_axis]
        require(bias is None or prod(bias) == count, f"the bias must have size {count}", bias)
        return count

    def finish_in_float(self, sums: Array, bias: Array | None) -> Array:
        """Add the bias, and apply the fused activation."""
        if bias is not None:
            sums += lax.broadcast_to_rank(bias.ravel(), sums.ndim)
        return activate(sums, self.activation)


def relabel(x: QArray, out: QParams) -> QArray:
    """The codes of `x` under the parameters `out`, as a kernel that only moves codes leaves them.

    If the two differ, the real values are multiplied by the ratio of scales, and so is the
    derivative.
    """
    if x.params == out:
        return x
    ratio = float(out.scale) / float(x.scale)
    return finish(x.values.astype(jnp.int32), out, lambda real: real * ratio, x)


def positive_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Axes counted from the front, sorted and without repeats."""
    require(all(-rank <= axis < rank for axis in axes), f"an axis must be one of {rank}", axes)
    return sorted({axis % rank for axis in axes})


def require_sizes(what: str, sizes: Shape, count: int | None = None, least: int = 0) -> None:
    """Raise a `ValueError` unless an option is a vector of `count` sizes of at least `least`."""
    is_vector = np.ndim(sizes) == 1 and count in (None, len(sizes))
    wanted = f"{what} must be {'some' if count is None else count} numbers of at least {least}"
    require(is_vector and min(sizes, default=least) >= least, wanted, sizes)


def require(holds: object, requirement: str, *got: object) -> None:
    """Raise a `ValueError` that states a requirement and what broke it, unless it holds."""
    if not holds:
        raise ValueError(f"{requirement}, got {' and '.join(str(value)[:80] for value in got)}")
