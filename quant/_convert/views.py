"""Traced arrays as views of a model's tensors.

Layers want the batch first and the channels last, and users' code need not. A transpose, a
squeeze or a broadcast therefore changes only the view, and a layer is spent on it only if the
next operation cannot do without.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quant._convert import draft
from quant._convert.draft import Step, Unsupported
from quant._model.graph import Shape

Order = Sequence[int | None]
"""For each axis of a tensor, the traced array's axis that it holds, or `None` for a unit axis."""


@dataclass(frozen=True)
class View:
    """A traced array of `shape`, whose values are those of `step`.

    An axis that `order` lacks has size 1, or is a broadcast. The batch is in axis `order[0]`,
    the one axis whose size differs between the two.
    """

    step: Step
    order: Order
    shape: Shape

    @property
    def batch(self) -> int:
        return int(self.order[0] or 0)

    def size(self, axis: int | None) -> int:
        """The size in the tensor of one of the array's axes."""
        return self.step.shape[self.order.index(axis)] if self.holds(axis) else 1

    def holds(self, axis: int | None) -> bool:
        return axis is not None and axis in self.order

    def order_with(self, axes: Iterable[int]) -> list[int | None]:
        """The tensor's own order, extended by those of `axes` that it lacks."""
        order = list(self.order)
        for axis in axes:
            if axis not in order:
                # A spare unit axis in its natural place saves a reshape.
                after = 1 + max(
                    (i for i, a in enumerate(order) if a is not None and a < axis), default=0
                )
                slot = after if order[after : after + 1] == [None] else len(order)
                order[slot : slot + 1] = [axis]
        return order

    def renamed(self, axes: dict[int, int], shape: Shape) -> "View":
        """The same tensor as another array, in which axis `i` of this one is `axes[i]`."""
        return View(self.step, [axes.get(i) if i is not None else None for i in self.order], shape)

    def without(self, axes: Sequence[int]) -> "View":
        """The array without some axes, which have size 1 in the tensor."""
        kept = [i for i in range(len(self.shape)) if i not in axes]
        return self.renamed({old: new for new, old in enumerate(kept)}, spread(self.shape, kept, 1))

    def of(self, step: Step) -> "View":
        """The result of an elementwise step on this view's tensor."""
        return View(step, self.order, self.shape)

    def off_batch(self, axes: Iterable[int], doing: str) -> None:
        if self.batch in axes:
            raise Unsupported(f"it {doing} the batch axis, and a model runs each example alone")

    def dense(self) -> "View":
        """This view without broadcasts, which an addition of zeros writes out."""
        spread = [i for i, n in enumerate(self.shape) if i != self.batch and n != self.size(i)]
        if not spread:
            return self
        order = self.order_with(spread)
        sizes = tuple(self.shape[i] if i is not None and i in spread else 1 for i in order)
        x, zeros = self.arranged(order), Step("constant", [], sizes, weights=np.zeros(sizes))
        shape = np.broadcast_shapes(x.shape, sizes)
        return View(Step("ADD", [x, zeros], shape, {"activation": None}), order, self.shape)

    def arranged(self, order: Order) -> Step:
        """The tensor with its axes in `order`, which may leave out only unit axes."""
        if order[0] != self.batch:
            raise Unsupported("its batch axis is not the model's, which runs each example alone")
        step = self.step
        wanted = [self.order.index(i) for i in order if self.holds(i)]
        wide = [axis for axis in wanted if step.shape[axis] > 1]
        if wide != sorted(wide):
            permutation = (*wanted, *(a for a in range(len(step.shape)) if a not in wanted))
            shape = tuple(step.shape[axis] for axis in permutation)
            step = Step("TRANSPOSE", [step], shape, {"permutation": permutation})
        return draft.reshape(step, [self.size(i) for i in order])

    def images(self, axes: Sequence[int]) -> Order:
        """An order of four axes in which `axes` are among the height and the width."""
        self.off_batch(axes, "slides along")
        if len(self.order) == 4 and set(axes) <= set(self.order[1:3]):
            return self.order
        others = [i for i in self.order[1:] if i not in axes and self.size(i) > 1]
        if len(axes) > 2 or len(axes) + len(others) > 3:
            raise Unsupported("window layers take at most two spatial axes and a channel axis")
        *rest, channels = others or [None]
        return [self.batch, *[None, None, *rest, *axes][-2:], channels]


def spread(values: Any, order: Order, default: Any) -> tuple[Any, ...]:
    """A setting for each of the array's axes, as one for each of the tensor's."""
    return tuple(default if i is None else values[i] for i in order)


def constant_in(order: Order, value: np.ndarray) -> np.ndarray:
    """A constant at the array's rank, laid out like the tensor."""
    present = [i for i in order if i is not None]
    rest = [i for i in range(value.ndim) if i not in present]
    return value.transpose(present + rest).reshape(spread(value.shape, order, 1))
