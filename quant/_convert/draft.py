"""The float graph while it is being recognized and rewritten."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quant._model.graph import Shape
from quant._tensor.params import QParams

WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


class Unsupported(Exception):
    """Says why the operation at hand has no int8 layer."""


@dataclass(eq=False)
class Step:
    """A layer and the tensor that it gives, for one example.

    `kind` is a layer type, "input", "constant", "affine" for `x * scale + offset`, or "resize"
    with the layers and flags that `matches` it. A window layer holds explicit `pads` among its
    options. `lowering` turns all these into what a model has.

    Attributes:
        weights: A weighted layer's, with the output channels first; a constant's value; or an
            affine step's scale.
        bias: A weighted layer's bias, or an affine step's offset.
        steps: The learned scale of each weight, if it went through `fake_quantize`.
        pinned: The learned parameters of the output.
        where: The user's line, for errors.
    """

    kind: str
    inputs: list["Step"]
    shape: Shape
    options: dict[str, Any] = field(default_factory=dict)
    weights: Any = None
    bias: Any = None
    steps: Any = None
    pinned: QParams | None = None
    where: str = ""


def affine(x: Step, scale: Any = 1.0, offset: Any = 0.0) -> Step:
    """`x * scale + offset`, for constants that broadcast against `x`."""
    scale, offset = (np.array(v, np.float64, ndmin=len(x.shape)) for v in (scale, offset))
    shape = np.broadcast_shapes(x.shape, scale.shape, offset.shape)
    return Step("affine", [x], shape, weights=compact(scale), bias=compact(offset))


def reshape(x: Step, shape: Sequence[int]) -> Step:
    if x.shape == tuple(shape):
        return x
    return Step("RESHAPE", [x], tuple(shape), {"new_shape": (-1, *shape[1:])})


def pad(x: Step, widths: Sequence[tuple[int, int]]) -> Step:
    shape = tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True))
    return x if shape == x.shape else Step("PAD", [x], shape, {"widths": tuple(widths)})


def compact(x: np.ndarray, rtol: float = 0.0) -> np.ndarray:
    """`x` with size 1 on each axis along which it does not change."""
    for axis in range(x.ndim):
        first = x.take([0], axis)
        if np.allclose(x, first, rtol=rtol, atol=0, equal_nan=True):
            x = first
    return x


def has_outliers(values: np.ndarray) -> bool:
    """Whether the largest would leave most of the others few bits of a shared 8-bit scale."""
    sizes = abs(values[values != 0])
    return bool(sizes.size) and sizes.max() > 8 * np.quantile(sizes, 0.5, method="lower")


def in_order(outputs: Sequence[Step]) -> list[Step]:
    """The steps that `outputs` need, each after its inputs."""
    done: dict[Step, None] = {}
    stack = list(reversed(outputs))
    while stack:
        waiting = [step for step in stack[-1].inputs if step not in done]
        if waiting:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


Sole = Callable[[Step], bool]
"""Whether exactly one thing reads a step."""


def rewrite(outputs: list[Step], *rules: Callable[[Step, Sole], Step | None]) -> list[Step]:
    """Replace steps by what the rules return until none applies, earlier rules first."""
    while True:
        steps = in_order(outputs)
        readers = Counter([*outputs, *(x for step in steps for x in step.inputs)])

        def sole(step: Step, readers: Counter[Step] = readers) -> bool:
            return readers[step] == 1

        changes = ((step, rule(step, sole)) for rule in rules for step in steps)
        old, new = next(((old, new) for old, new in changes if new is not None), (None, None))
        if new is None:
            return outputs
        for reader in [outputs, *(step.inputs for step in steps)]:
            reader[:] = [new if x is old else x for x in reader]
