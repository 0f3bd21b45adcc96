"""Continuous functions of one number that comparisons put together, such as a soft shrink.

Rounding would change a comparison, but none is needed: each piece is applied to the number as
clipped to that piece's interval, and the results add up.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.recognize.rules import runs
from quant._convert.recognize.rules.registry import Priority, ViewOf, recognizes
from quant._convert.recognize.rules.runs import Run
from quant._convert.trace.primitives import Traced, spell

_LONGEST_RUN = 24
_MOST_JUMPS = 8


@recognizes("add", "mul", "select_n", "sub", priority=Priority.PIECES)
def _by_pieces(array: Traced, _: ViewOf) -> Traced | None:
    run = next(runs.ending_in(array, _LONGEST_RUN), None)
    if run is None or not run.tests or array.dtype == bool:
        return None
    jumps = run.jumps()
    if not 0 < len(jumps) <= _MOST_JUMPS or not _has_broken_operand(run, jumps):
        return None
    intervals = list(pairwise([-np.inf, *jumps.tolist(), np.inf]))
    pieces = [_piece(run, _inside(*interval)[:1]) for interval in intervals]
    at_jumps = run.at(jumps)
    for side in pieces[:-1], pieces[1:]:
        reached = [piece.at(jump) for piece, jump in zip(side, jumps, strict=True)]
        if not np.allclose(reached, at_jumps, rtol=1e-5, atol=1e-6):
            return None

    offset, terms = -at_jumps.sum(), []
    for piece, (low, high) in zip(pieces, intervals, strict=True):
        slope, intercept = _line(piece, _inside(low, high)) or (None, 0)
        offset += intercept
        if slope != 0:
            clipped = spell(array, partial(_clip, low, high, slope or 1), run.source)
            terms.append(clipped if slope else _applied(piece, clipped))
    return spell(array, _sum(float(offset)), *terms) if terms else None


def _has_broken_operand(run: Run, jumps: np.ndarray) -> bool:
    """Whether an operand of the last array jumps. Continuous ones convert by themselves."""
    hair = 1e-6 * np.maximum(abs(jumps), 1e-3)
    before, after = run.values(jumps - hair), run.values(jumps + hair)
    operands = [x for x in run.arrays[-1].operands if not x.is_constant]
    return not all(np.allclose(before[x], after[x], rtol=1e-4, atol=1e-4) for x in operands)


def _inside(low: float, high: float) -> np.ndarray:
    """Numbers from all over an interval."""
    if np.isfinite(low) and np.isfinite(high):
        return low + (high - low) * np.linspace(0.01, 0.99, 64)
    distances = np.geomspace(1e-3, 1e6, 64)
    start, way = (low, 1) if np.isfinite(low) else (high, -1)
    return start + way * distances * max(abs(start), 1)


def _piece(run: Run, x: np.ndarray) -> Run:
    """The run that is left when each test gives what it does at `x`."""
    values, copies, arrays = run.values(x), {run.source: run.source}, []
    for array in run.arrays:
        operands = [copies.get(operand, operand) for operand in array.operands]
        if array.primitive in runs.TESTS or all(operand.is_constant for operand in operands):
            value = values[array][0].astype(array.dtype)
            copies[array] = Traced("constant", (), array.dtype, value=value)
        elif array.primitive == "select_n":
            copies[array] = operands[1 + int(values[array.operands[0]][0])]
        else:
            arrays.append(replace(array, operands=operands))
            copies[array] = arrays[-1]
    result = copies[run.arrays[-1]]
    # The last array is the result, even if that is the source or a constant.
    zero = Traced("constant", (), result.dtype, value=np.zeros((), result.dtype))
    last = replace(run.arrays[-1], primitive="add", operands=[result, zero], params={})
    return Run(run.source, [*arrays, last])


def _line(piece: Run, x: np.ndarray) -> tuple[float, float] | None:
    """The slope and the intercept of a piece that is straight over some numbers."""
    y = np.broadcast_to(piece.at(x), x.shape)
    with np.errstate(all="ignore"):
        slope = (y[-1] - y[0]) / (x[-1] - x[0])
        intercept = y[0] - slope * x[0]
        is_straight = np.allclose(y, slope * x + intercept, rtol=1e-7, atol=1e-9)
    return (float(slope), float(intercept)) if is_straight and np.isfinite(slope) else None


def _applied(piece: Run, x: Traced) -> Traced:
    """A piece of another array than its source."""
    copies = {piece.source: x}
    for order, array in enumerate(piece.arrays, x.order + 1):
        operands = [copies.get(operand, operand) for operand in array.operands]
        copies[array] = replace(array, operands=operands, order=order)
    return copies[piece.arrays[-1]]


def _clip(low: float, high: float, slope: float, x: Array) -> Array:
    x = jnp.maximum(x, low) if np.isfinite(low) else x
    x = jnp.minimum(x, high) if np.isfinite(high) else x
    return x if slope == 1 else x * slope


def _sum(offset: float) -> Callable[..., Array]:
    def total(*terms: Array) -> Array:
        return sum(terms[1:], terms[0]) + offset

    return total
