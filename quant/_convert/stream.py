"""The calibration data, checked one batch at a time."""

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

Batch: TypeAlias = list[Array | np.ndarray]
"""Finite float32 examples for each input."""


def checked_batches(calibration: Iterable[Any]) -> Iterator[Batch]:
    """Each batch that has examples."""
    if not isinstance(calibration, Iterable):
        raise TypeError(
            f"convert: `calibration` must be an iterable of batches, got "
            f"{type(calibration).__name__}."
        )
    first = None
    for index, batch in enumerate(_with_progress(calibration)):
        arrays = [_array(index, x) for x in (batch if isinstance(batch, tuple) else [batch])]
        shapes = [x.shape for x in arrays]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise ValueError(
                f"convert: the arrays of a calibration batch must share a first axis of examples, "
                f"got shapes {shapes} in batch {index}. Pass a list of batches, such as `[x]`."
            )
        if not shapes[0][0]:
            continue
        first = first or shapes
        if [shape[1:] for shape in shapes] != [shape[1:] for shape in first]:
            raise ValueError(
                f"convert: calibration batches may differ only in their number of examples, got "
                f"shapes {first} and then {shapes} in batch {index}."
            )
        yield arrays
    if first is None:
        raise ValueError("convert: `calibration` is empty. Pass at least one batch of inputs.")


def _array(index: int, x: Any) -> Array | np.ndarray:
    x = x if isinstance(x, Array) else np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"convert: calibration data must be the floats that `fn` takes, got dtype {x.dtype} "
            f"in batch {index}. Convert it with `astype(float)`, and leave labels out."
        )
    with np.errstate(over="ignore"):
        x = x.astype(np.float32)
    if not (jnp if isinstance(x, Array) else np).isfinite(x).all():
        raise ValueError(
            f"convert: calibration data must be finite, got NaN or infinity in batch {index}."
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
