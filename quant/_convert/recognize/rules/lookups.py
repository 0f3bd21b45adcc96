"""Rules for embeddings, casts, comparisons and logic: whatever reads ids, pixels or masks.

A view of truth values holds real zeros and ones.
"""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from quant._convert.recognize import integers
from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules import ViewOf, recognizes, rules_for
from quant._convert.recognize.rules.arithmetic import multiply
from quant._convert.recognize.rules.piecewise import COMPARISONS
from quant._convert.recognize.views import View, parameter, require_finite, scalar
from quant._convert.trace.primitives import Traced
from quant._graph import draft, layers
from quant._graph.constant import compact
from quant._graph.passes.affine import affine

_MIRRORED = {"ge": "le", "gt": "lt", "le": "ge", "lt": "gt"}
_LARGEST_TABLE = 2**20
_MOVING = ("broadcast_in_dim", "reshape", "rev", "slice", "squeeze", "transpose", "unstack")


def embedding(array: Traced, view_of: ViewOf) -> View | None:
    """A `gather` of whole rows of a constant table."""
    (table, indices), numbers = array.operands, array.params["dimension_numbers"]
    takes_rows = tuple(array.params["slice_sizes"]) == (1, *table.shape[1:])
    if not takes_rows or numbers.start_index_map[0] != 0 or array.dtype.kind in "iub":
        return None
    if indices.primitive == "concatenate" and all(x.is_constant for x in indices.operands[1:]):
        indices = indices.operands[0]  # The other starts are of whole axes.
    if indices.primitive != "broadcast_in_dim" or indices.operands[0].shape != indices.shape[:-1]:
        ids, view = (
            _without_wraparound(indices),
            view_of(_without_wraparound(indices)).without([indices.ndim - 1]),
        )
    else:
        ids = _without_wraparound(indices.operands[0])
        view = view_of(ids)
    if _bound(ids) is None:
        raise Unsupported("its ids are computed, and only those of an integer input convert")
    rows = parameter(table)
    require_finite(rows.values, "its table holds")
    places = [axis for axis in range(array.ndim) if axis not in numbers.offset_dims]
    order = view.renamed(dict(enumerate(places)), array.shape).order
    within_row = numbers.offset_dims[len(numbers.offset_dims) - (table.ndim - 1) :]
    return View(integers.look_up(rows, view.value), [*order, *within_row], array.shape)


@recognizes("convert_element_type")
def _convert(array: Traced, view_of: ViewOf) -> View | None:
    (x,) = array.operands
    if x.dtype.kind in "iu" and array.dtype.kind == "i" and array.dtype.itemsize >= 4:
        return None if _is_pixels(x) else view_of(x)
    if array.dtype == bool:
        return _compared(x, np.not_equal, 0, view_of)
    return as_real(x, view_of) if jnp.issubdtype(array.dtype, jnp.floating) else None


def as_real(x: Traced, view_of: ViewOf) -> View | None:
    """Truth values, pixels or the small whole numbers of an input, as real values."""
    view = view_of(x)
    if x.dtype == bool or _is_pixels(x):
        return view
    if (bound := _bound(x)) is None or bound > integers.BYTE_VALUES:
        return None
    return view.of(integers.look_up(np.arange(integers.BYTE_VALUES), view.value))


@recognizes(*COMPARISONS)
def _compare(array: Traced, view_of: ViewOf) -> View | None:
    (x, constant), name = array.operands, array.primitive
    if x.is_constant:
        x, constant, name = constant, x, _MIRRORED.get(name, name)
    if not constant.is_constant:
        return None
    numbers = compact(np.array(constant.value, ndmin=array.ndim))
    if numbers.size == 1 and x.shape == array.shape:
        return _compared(x, COMPARISONS[name], numbers.item(), view_of)
    if (bound := _bound(x)) is None or x.ndim != array.ndim:
        return None
    # Each id picks its row of answers, as in `arange(n) < lengths[:, None]` or a one-hot.
    ids, axes = view_of(x), [axis for axis, size in enumerate(numbers.shape) if size > 1]
    varies_with_ids = any(i == ids.batch or ids.size(i) > 1 for i in axes)
    if varies_with_ids or bound * numbers.size > _LARGEST_TABLE:
        return None
    order = [i for i in ids.order if i is not None and i not in axes]
    table = COMPARISONS[name].outer(np.arange(bound), numbers.squeeze())
    return View(integers.look_up(table, ids.arranged(order)), [*order, *axes], array.shape)


@recognizes("not")
def _not(array: Traced, view_of: ViewOf) -> View | None:
    return _negated(view_of(array.operands[0])) if array.dtype == bool else None


@recognizes("and")
def _and(array: Traced, view_of: ViewOf) -> View | None:
    return multiply(array, view_of) if array.dtype == bool else None


@recognizes("or")
def _or(array: Traced, view_of: ViewOf) -> View | None:
    if array.dtype != bool:
        return None
    operands = [
        replace(x, value=~np.asarray(x.value)) if x.is_constant else x for x in array.operands
    ]
    neither = multiply(replace(array, operands=operands), lambda x: _negated(view_of(x)))
    return _negated(neither)


def _negated(truths: View) -> View:
    return truths.of(affine(truths.value, -1, 1))


def _compared(x: Traced, compare: np.ufunc, number: float, view_of: ViewOf) -> View:
    if (bound := _bound(x)) is not None:
        ids = view_of(x)
        return ids.of(integers.look_up(compare(np.arange(bound), number), ids.value))
    if number == 0 and _is_count(x):
        if compare in (np.not_equal, np.greater):
            return _non_zero(x, view_of)
        if compare is np.equal:
            return _negated(_non_zero(x, view_of))
    view_of(x)  # Whatever else is missing is listed too.
    raise Unsupported("rounding would change a comparison. Pass a mask as booleans or integers")


def _non_zero(count: Traced, view_of: ViewOf) -> View:
    """Ones where a product of masks is not zero. Integer factors are tested one by one."""

    def of_operand(x: Traced) -> View:
        return view_of(x) if x.dtype == bool else _compared(x, np.not_equal, 0, view_of)

    if count.dtype.kind not in "iu":
        view = view_of(count)
        return _negated(view.of(draft.apply(layers.Relu(), x=_negated(view).value)))
    if count.primitive == "mul":
        return multiply(count, of_operand)
    if count.primitive == "convert_element_type":
        return of_operand(count.operands[0])
    if not isinstance(moved := rules_for(count.primitive)[-1](count, of_operand), View):
        raise Unsupported(f"no layer computes its `{count.primitive}`")
    return moved


def _without_wraparound(ids: Traced) -> Traced:
    """`i`, if the ids are `where(i < 0, i + n, i)`. A runtime refuses negative ids."""
    if ids.primitive == "select_n" and ids.operands[0].primitive == "lt":
        test, plain, _ = ids.operands
        if test.operands[0] is plain and scalar(test.operands[1]) == 0:
            return plain
    return ids


def _origin(array: Traced) -> Traced:
    """The array that this one only moves or widens."""
    while array.primitive in _MOVING or (
        array.primitive == "convert_element_type"
        and array.dtype == np.int32
        and array.operands[0].dtype.kind in "iu"
    ):
        array = array.operands[0]
    return array


def _bound(array: Traced) -> int | None:
    """The limit that an array stays below if it holds the integers of an input, or None."""
    origin = _origin(array)
    return origin.params.get("bound") if origin.primitive == "input" else None


def _is_pixels(array: Traced) -> bool:
    return array.dtype == np.uint8 and _bound(array) is None


def _is_count(array: Traced) -> bool:
    """Whether an array is a product of masks, and so holds whole numbers from zero up."""
    origin = _origin(array)
    if origin.dtype == bool or _bound(origin) is not None:
        return True
    if origin.is_constant:
        return bool(np.isin(np.asarray(origin.value), (0, 1)).all())
    is_product = origin.primitive in ("convert_element_type", "mul")
    return is_product and all(map(_is_count, origin.operands))
