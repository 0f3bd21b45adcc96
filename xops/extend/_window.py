"""The geometry of a sliding window."""

from dataclasses import dataclass
from typing import Any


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
        window: Any,
        strides: Any = None,
        padding: Any = "valid",
        dilation: Any = 1,
        *,
        ceil_mode: bool = False,
        channels_first: bool = False,
    ) -> "Window":
        """Check the arguments of a window op such as `xops.avg_pool`, and lay the window out.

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


def _is_size(value: Any, least: int) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= least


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
