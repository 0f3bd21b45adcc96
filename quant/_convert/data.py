"""The calibration data: a stream of checked batches, and a bounded sample of it."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from quant._graph.signature import Nest, describe, fill, gather, indices

Batch: TypeAlias = list[Array | np.ndarray]
"""Examples for each input: finite float32, int32, uint8 or bool."""

_MOST_EXAMPLES = 32


class Stream:
    """The batches that have examples, checked as they are read. It can be iterated once.

    `nest_of` says where the inputs lie in the arguments that the first batch holds.

    Attributes:
        first: The first of them, which is read at once.
    """

    def __init__(
        self, op: str, calibration: Iterable[Any], nest_of: Callable[[tuple[Any, ...]], Nest]
    ):
        if not isinstance(calibration, Iterable) or isinstance(calibration, Mapping):
            raise TypeError(
                f"{op}: `calibration` must be an iterable of batches, got "
                f"{type(calibration).__name__}. Wrap a single batch in a list."
            )
        self._op, self._calibration, self._nest_of = op, calibration, nest_of
        self._nest: Nest | None = None
        self._rest = self._checked_batches()
        self.first = next(self._rest)

    def __iter__(self) -> Iterator[Batch]:
        return itertools.chain([self.first], self._rest)

    @contextmanager
    def hint_if_one_array(self) -> Iterator[None]:
        """Add a note to an error from the block, if an array was passed for a list of batches."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if hasattr(self._calibration, "shape"):
                error.add_note(
                    "`calibration` is one array, so its rows were taken as batches: pass [x]."
                )
            raise

    def _checked_batches(self) -> Iterator[Batch]:
        op, first, dtypes = self._op, None, None
        for index, batch in enumerate(_with_progress(self._calibration)):
            arrays = [_checked_array(op, index, x) for x in self._in_order(index, batch)]
            shapes = [x.shape for x in arrays]
            if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
                raise ValueError(
                    f"{op}: the arrays of a calibration batch must share a first axis of examples, "
                    f"got shapes {shapes} in batch {index}. Pass a list of batches, such as `[x]`."
                    + " Repeat a scalar, such as a position, for each example."
                    * (() in shapes)
                )
            if not shapes[0][0]:
                continue
            first = first or shapes
            if [shape[1:] for shape in shapes] != [shape[1:] for shape in first]:
                raise ValueError(
                    f"{op}: calibration batches may differ only in their number of examples, got "
                    f"shapes {first} and then {shapes} in batch {index}."
                )
            dtypes = dtypes or [x.dtype.name for x in arrays]
            if (found := [x.dtype.name for x in arrays]) != dtypes:
                raise TypeError(
                    f"{op}: calibration batches must agree in their dtypes, got {dtypes} and then "
                    f"{found} in batch {index}."
                )
            yield arrays
        if first is None:
            raise ValueError(f"{op}: `calibration` is empty. Pass at least one batch of inputs.")

    def _in_order(self, index: int, batch: Any) -> Sequence[Any]:
        arguments = batch if isinstance(batch, tuple) else (batch,)
        self._nest = self._nest or self._nest_of(arguments)
        if (arrays := gather(self._nest, arguments)) is None:
            wanted = fill(self._nest, indices(self._nest))
            raise ValueError(
                f"{self._op}: every calibration batch must have the form {describe(wanted)}, got "
                f"{describe(arguments)} in batch {index}."
            )
        return arrays


class Sample:
    """Copies of evenly spaced examples. When there are too many, every other one is dropped.

    They are handed out in batches of `batch_size`, so that one compiled program runs them all.
    """

    def __init__(self, batch_size: int):
        self._batch_size = batch_size
        self._examples: list[list[np.ndarray]] = []
        self._seen, self._spacing = 0, 1

    def drawn_from(self, stream: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, sampled as they pass."""
        for batch in stream:
            arrays = list(map(on_host, batch))
            start, self._seen = self._seen, self._seen + len(arrays[0])
            while self._seen > _MOST_EXAMPLES * self._spacing:
                self._examples, self._spacing = self._examples[::2], 2 * self._spacing
            rows = range(-start % self._spacing, len(arrays[0]), self._spacing)
            self._examples += [[np.array(x[row]) for x in arrays] for row in rows]
            yield batch

    def batches(self) -> list[list[np.ndarray]]:
        """The examples in batches of one size. The last is filled up with the first examples."""
        arrays = [np.stack(column) for column in zip(*self._examples, strict=True)]
        size = self._batch_size
        starts = range(0, len(self._examples), size)
        return [[x.take(range(i, i + size), 0, mode="wrap") for x in arrays] for i in starts]


def on_host(x: Array | np.ndarray) -> np.ndarray:
    """All of a batch. One that spans several processes is gathered, so that they choose alike."""
    if isinstance(x, Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def _checked_array(op: str, index: int, x: Any) -> Array | np.ndarray:
    x = x if isinstance(x, Array) else np.asarray(x)
    if x.dtype in (bool, np.uint8):
        return x
    if jnp.issubdtype(x.dtype, jnp.integer):
        if not (x.astype(np.int32) == x).all():
            raise ValueError(f"{op}: the integers of calibration batch {index} must fit int32.")
        return x.astype(np.int32)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"{op}: calibration data must be floats, integers or booleans, got dtype {x.dtype} "
            f"in batch {index}."
        )
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if not (jnp if isinstance(x, Array) else np).isfinite(x).all():
        raise ValueError(
            f"{op}: calibration data must be finite, got NaN or infinity in batch {index}."
        )
    return x


def _with_progress(items: Iterable[Any]) -> Iterator[Any]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield from items
        return
    total = len(items) if isinstance(items, Sized) else 0

    def show(done: int) -> None:
        bar = f"[{'#' * (30 * done // total):<30}] {done}/{total}" if total else done
        print(f"\rCalibrating {bar} batches", end="", file=sys.stderr, flush=True)

    try:
        show(0)
        for done, item in enumerate(items, 1):
            yield item
            show(done)
    finally:
        print(file=sys.stderr)
