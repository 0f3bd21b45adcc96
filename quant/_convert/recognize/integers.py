"""Inputs that are no floats: pixels, ids and masks.

A uint8 input is pixels, unless it picks rows of a table. Pixels are codes with a step of 1.
Any other input stays whole numbers, which become real values by a lookup.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from quant._convert.data import Batch
from quant._convert.recognize.rules.fake_quantize import Pinned
from quant._convert.trace.primitives import Traced, reached
from quant._graph import draft, layers
from quant._graph.constant import Constant
from quant._graph.draft import Value
from quant._tensor.params import QParams

BYTE_VALUES = 256
_ARITHMETIC = ("add", "broadcast_in_dim", "max", "min", "mul", "neg", "reduce_sum", "sub")


def mark_ids(inputs: Sequence[Traced], outputs: Sequence[Traced]) -> None:
    """Record in `params["bound"]` the limit of each integer input that is not pixels."""
    bounds: dict[Traced, int] = {}
    for array in reached(outputs):
        if array.primitive == "gather" and array.operands[0].is_constant:
            table, ids = array.operands
            for x in reached([ids]):
                bounds[x] = min(bounds.get(x, table.shape[0]), table.shape[0])
        elif array.primitive == "convert_element_type" and array.dtype.kind == "f":
            _convert_first(array)
    for x in inputs:
        if x.dtype == np.int32 or (x.dtype == np.uint8 and x in bounds):
            x.params = {"bound": bounds.get(x, BYTE_VALUES)}


def is_pixels(x: Traced) -> bool:
    """Whether an input is pixels, once `mark_ids` has run."""
    return x.dtype == np.uint8 and "bound" not in x.params


def pixel_params() -> QParams:
    """The int8 parameters under which every pixel is exact."""
    return QParams(1.0, -128)


def enter(x: Traced) -> tuple[Value, Value]:
    """The draft's input for a traced input, and the value that rules read in its place."""
    shape = (1, *x.shape[1:])
    if x.dtype != bool and "bound" not in x.params:
        given = Value(shape)
        return given, draft.apply(Pinned(pixel_params()), x=given) if is_pixels(x) else given
    given = Value(shape, dtype=x.dtype)
    ids = given if x.dtype == np.int32 else draft.apply(layers.Cast("int32"), x=given)
    return given, look_up(np.arange(2), ids) if x.dtype == bool else ids


def look_up(table: np.ndarray | Constant, ids: Value) -> Value:
    """The rows of a constant table that `ids` pick, as real values."""
    rows = Constant.of(table).map(lambda a: a.astype(np.float32))
    return draft.apply(layers.Gather(), x=draft.constant(rows), indices=ids)


def within_bounds(stream: Iterable[Batch], inputs: Sequence[Traced]) -> Iterator[Batch]:
    """Yield the batches, or raise a `ValueError` for an id that lies outside its table."""
    bounds = {i: x.params["bound"] for i, x in enumerate(inputs) if "bound" in x.params}
    for batch in stream:
        for i, bound in bounds.items():
            low, high = int(batch[i].min()), int(batch[i].max())
            if low < 0 or high >= bound:
                raise ValueError(
                    f"convert: the integers of input {i} must be from 0 to {bound - 1}, got "
                    f"{low if low < 0 else high}. Pass floats, unless they are ids or a mask."
                )
        yield batch


def _convert_first(conversion: Traced) -> None:
    """Make `float(a - b)` into `float(a) - float(b)`, and so on back to the inputs."""

    def converted(x: Traced) -> Traced:
        if x.is_constant:
            return replace(x, dtype=conversion.dtype, value=np.asarray(x.value, np.float32))
        earlier = replace(x, primitive="convert_element_type", dtype=conversion.dtype, operands=[x])
        _convert_first(earlier)
        return earlier

    (x,) = conversion.operands
    if x.dtype == np.int32 and x.primitive in _ARITHMETIC:
        conversion.primitive, conversion.params = x.primitive, x.params
        conversion.operands = [converted(operand) for operand in x.operands]
    elif x.dtype == np.int32 and x.primitive == "convert_element_type":
        is_widened = x.operands[0].dtype in (bool, np.uint8)
        conversion.operands = x.operands if is_widened else [x]
