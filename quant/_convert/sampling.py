"""A bounded sample of the calibration data, spread over all of it."""

from collections.abc import Iterable, Iterator

import numpy as np
from jax import Array

from quant._convert.stream import Batch
from xops import extend

_MOST_EXAMPLES = 32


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
    """A batch, or this process's share of one that spans several."""
    if isinstance(x, Array) and extend.known(x) is None:
        return np.asarray(x.addressable_data(0))
    return np.asarray(x)
