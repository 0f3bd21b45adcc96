"""The geometry of a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from math import prod
from typing import Any, SupportsIndex

import jax.numpy as jnp
import numpy as np
from jax import Array

from xops.extend._arguments import ArrayLike
from xops.extend._host import check_fits, unwrap
from xops.extend._window_axis import Tap, WindowAxis, pad_to_reach, read_tap
from xops.typing import Padding, PerAxis


@dataclass(frozen=True)
class Window:
    """Where a sliding window goes, with one entry for each spatial axis.

    Attributes:
        size: The input's size.
        shape: The number of cells in the window.
        strides: The step between windows.
        dilation: The step between the cells of a window.
        padding: The cells of padding before and after the input.
        output: The number of windows. Under `ceil_mode` the last may overhang the padding.

    Examples:
        >>> xops.extend.Window.over("pool", (6, 1), (2,))
        Window(size=(6,), shape=(2,), strides=(2,), dilation=(1,), padding=((0, 0),), output=(3,))
    """

    size: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output: tuple[int, ...]

    @classmethod
    def over(
        cls,
        op: str,
        x_shape: tuple[int, ...],
        window: Sequence[int],
        strides: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
        channels_first: bool = False,
    ) -> "Window":
        """Check the arguments of a window op such as `xops.avg_pool`, and lay the window out.

        Args:
            op: The op's name, for errors.
            x_shape: The shape of the input, `(*batch, *spatial, channels)`.
            window: A size for each of the 1 to 3 spatial axes.
            strides: The step between windows, for all axes or for each. By default, `window`.
            padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
            dilation: The step between the cells of a window, for all axes or for each.
            ceil_mode: Whether to keep a last window that overhangs the padding.
            channels_first: Whether the input is `(*batch, channels, *spatial)`.

        Examples:
            >>> window = xops.extend.Window.over("pool", (8, 7, 7, 3), (2, 2), padding="same")
            >>> window.padding, window.output
            (((0, 1), (0, 1)), (4, 4))
        """
        if not isinstance(window, tuple | list) or not 1 <= len(window) <= 3:
            raise ValueError(
                f"{op}: `window` must be a tuple of 1 to 3 sizes, one for each spatial axis, got "
                f"{window!r}. Write (2, 2) for a 2x2 window."
            )
        rank = len(window)
        if len(x_shape) <= rank:
            raise ValueError(
                f"{op}: `x` must have {rank} spatial axes and a channel axis, got "
                f"x.shape={x_shape}. Add a channel axis of size 1."
            )
        size = tuple(x_shape[-rank:] if channels_first else x_shape[-rank - 1 : -1])
        shape = _per_axis(op, "window", window, rank)
        strides = shape if strides is None else _per_axis(op, "strides", strides, rank)
        dilation = _per_axis(op, "dilation", dilation, rank)
        spans = tuple((k - 1) * d + 1 for k, d in zip(shape, dilation, strict=True))
        pads = _pads(op, padding, size, spans, strides)

        output = []
        for n, span, stride, (before, after) in zip(size, spans, strides, pads, strict=True):
            count = (before + n + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (count - 1) * stride >= before + n:
                count -= 1  # PyTorch drops a last window that starts past the input.
            if isinstance(count, int) and count < 1 and n > 0:
                raise ValueError(
                    f"{op}: the window must fit the padded input, got a span of {spans} for "
                    f"spatial size {size} and padding {pads}. Shrink the window or pad more."
                )
            output.append(0 if n == 0 else count)
        return cls(size, shape, strides, dilation, pads, tuple(output))

    @property
    def reach(self) -> tuple[tuple[int, int], ...]:
        """For each axis, how far the windows extend before and after the input.

        It is negative where they stop short, and more than the padding where they overhang it.
        """
        return tuple(axis.reach for axis in axes_of(self))

    @property
    def taps(self) -> list[tuple[int, ...]]:
        """The cells of a window in row-major order, each as its index along every axis."""
        return list(product(*map(range, self.shape)))

    def counts(self, include_pad: bool = False) -> np.ndarray:
        """The number of the input's cells in each window, as an array of shape `output`.

        Args:
            include_pad: Whether the padding counts too. What overhangs it never does.

        Examples:
            >>> xops.extend.Window.over("pool", (4, 1), (3,), 1, "same").counts()
            array([2, 3, 3, 2])
        """
        return reduce(np.multiply.outer, [axis.counts(include_pad) for axis in axes_of(self)])

    def read(
        self, x: ArrayLike, tap: Tap, fill: ArrayLike = 0, *, channels_first: bool = False
    ) -> Array:
        """The same cell of every window.

        Args:
            x: Array of shape `(*batch, *size, channels)`.
            tap: One of `taps`, or its position among them. A position may be traced; `x` is then
                padded at every read, so `pad` it before a loop.
            fill: The scalar that stands for a cell outside `x`.
            channels_first: Whether `x` and the result are `(*batch, channels, *spatial)`.

        Returns:
            Array of shape `(*batch, *output, channels)`.

        Examples:
            >>> window = xops.extend.Window.over("pool", (4, 1), (3,), 1, "same")
            >>> window.read(jnp.arange(1, 5)[:, None], (0,))[:, 0]
            Array([0, 1, 2, 3], dtype=int32)
        """
        x, tap = self._input("Window.read", x, channels_first), unwrap(tap)
        if isinstance(tap, int | np.integer):
            is_cell = 0 <= tap < prod(self.shape)
        elif isinstance(tap, Array):
            is_cell = tap.ndim == 0 and jnp.issubdtype(tap.dtype, jnp.integer)
        else:
            tap = tuple(map(int, tap))
            inside = (0 <= i < n for i, n in zip(tap, self.shape, strict=True))
            is_cell = len(tap) == len(self.shape) and all(inside)
        if not is_cell:
            raise ValueError(
                f"Window.read: `tap` must be a cell of a window of shape {self.shape}, or its "
                f"row-major position, got {tap}."
            )
        return read_tap(x, axes_of(self, channels_first), tap, unwrap(fill))

    def pad(
        self, x: ArrayLike, fill: ArrayLike = 0, *, channels_first: bool = False
    ) -> tuple[Array, "Window"]:
        """`x` padded or cropped by `reach`, and the same windows over that, with no padding.

        Args:
            x: Array of shape `(*batch, *size, channels)`.
            fill: The scalar to pad with.
            channels_first: Whether the input is `(*batch, channels, *spatial)`.

        Examples:
            >>> window = xops.extend.Window.over("pool", (2, 1), (3,), 1, "same")
            >>> padded, inner = window.pad(jnp.array([[1], [2]]), 9)
            >>> padded[:, 0], inner.size, inner.padding
            (Array([9, 1, 2, 9], dtype=int32), (4,), ((0, 0),))
        """
        x, axes = self._input("Window.pad", x, channels_first), axes_of(self, channels_first)
        return pad_to_reach(x, axes, unwrap(fill)), window_of([axis.padded() for axis in axes])

    def _input(self, op: str, x: ArrayLike, channels_first: bool) -> Array:
        check_fits(op, "x", x)
        x, dims = jnp.asarray(x), spatial_dims(len(self.size), channels_first)
        if x.ndim <= len(dims) or tuple(x.shape[dim] for dim in dims) != tuple(self.size):
            raise ValueError(
                f"{op}: `x` must have spatial size {self.size} and a channel axis, got "
                f"x.shape={x.shape}. Check `channels_first`."
            )
        return x


def spatial_dims(rank: int, channels_first: bool) -> range:
    """The spatial axes of an array, counted from its end."""
    return range(-rank, 0) if channels_first else range(-rank - 1, -1)


def axes_of(window: Window, channels_first: bool = False) -> tuple[WindowAxis, ...]:
    """`window`, one axis at a time."""
    return tuple(
        WindowAxis(
            dim,
            window.size[i],
            window.output[i],
            window.shape[i],
            window.strides[i],
            window.dilation[i],
            *window.padding[i],
        )
        for i, dim in enumerate(spatial_dims(len(window.size), channels_first))
    )


def window_of(axes: Sequence[WindowAxis]) -> Window:
    """The window that has these axes."""
    return Window(
        size=tuple(axis.size for axis in axes),
        shape=tuple(axis.width for axis in axes),
        strides=tuple(axis.stride for axis in axes),
        dilation=tuple(axis.dilation for axis in axes),
        padding=tuple((axis.before, axis.after) for axis in axes),
        output=tuple(axis.output for axis in axes),
    )


def _is_size(value: object, least: int) -> bool:
    return isinstance(value, SupportsIndex) and not isinstance(value, bool) and int(value) >= least


def _per_axis(op: str, name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple | list) else (value,) * rank
    if len(values) != rank or not all(_is_size(v, 1) for v in values):
        raise ValueError(
            f"{op}: `{name}` must be a positive integer for each of the {rank} spatial axes, "
            f"got {value!r}."
        )
    return tuple(map(int, values))


def _pads(
    op: str, padding: Any, size: tuple[int, ...], spans: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[tuple[int, int], ...]:
    name = padding.lower() if isinstance(padding, str) else None
    if name == "valid":
        return ((0, 0),) * len(size)
    if name == "same":
        totals = [
            max(span - 1 - (n - 1) % stride, 0)
            for n, span, stride in zip(size, spans, strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    entries = padding if isinstance(padding, tuple | list) else (padding,) * len(size)
    pairs = [entry if isinstance(entry, tuple | list) else (entry, entry) for entry in entries]
    if len(pairs) != len(size) or not all(
        len(pair) == 2 and _is_size(pair[0], 0) and _is_size(pair[1], 0) for pair in pairs
    ):
        raise ValueError(
            f"{op}: `padding` must be 'valid', 'same', a non-negative integer, or an integer or "
            f"(before, after) pair for each of the {len(size)} spatial axes, got {padding!r}."
        )
    return tuple((int(before), int(after)) for before, after in pairs)
