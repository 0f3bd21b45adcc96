"""Rules for ids, pixels and truth values. A view of truth values holds real zeros and ones."""

import jax.numpy as jnp
import numpy as np

from quant._convert import integers
from quant._convert.errors import Unsupported
from quant._convert.rules import arithmetic
from quant._convert.rules.registry import ViewOf, recognizes
from quant._convert.tracing import Traced
from quant._convert.views import View
from quant._graph import draft, layers
from quant._graph.passes.affine import affine, compact

_COMPARISONS = {
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,
}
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
        ids, view = _unwrapped(indices), view_of(_unwrapped(indices)).without([indices.ndim - 1])
    else:
        ids = _unwrapped(indices.operands[0])
        view = view_of(ids)
    if _bound(ids) is None:
        raise Unsupported("its ids are computed, and only those of an integer input convert")
    rows = np.asarray(table.value, np.float32)
    if not np.isfinite(rows).all():
        raise Unsupported("its table holds NaN or infinity")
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
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return None
    view = view_of(x)
    if x.dtype == bool or _is_pixels(x):
        return view
    if (bound := _bound(x)) is None or bound > integers.BYTE_VALUES:
        return None
    return view.of(integers.look_up(np.arange(integers.BYTE_VALUES), view.value))


@recognizes(*_COMPARISONS)
def _compare(array: Traced, view_of: ViewOf) -> View | None:
    x, constant = array.operands
    if not constant.is_constant or x.shape != array.shape:
        return None
    if (number := compact(np.asarray(constant.value))).size > 1:
        return None
    return _compared(x, _COMPARISONS[array.primitive], number.item(), view_of)


@recognizes("not")
def _not(array: Traced, view_of: ViewOf) -> View | None:
    if array.dtype != bool:
        return None
    x = view_of(array.operands[0])
    return x.of(affine(x.value, -1, 1))


@recognizes("and")
def _and(array: Traced, view_of: ViewOf) -> View | None:
    return arithmetic.product(array, view_of) if array.dtype == bool else None


def _compared(x: Traced, compare: np.ufunc, number: float, view_of: ViewOf) -> View:
    view = view_of(x)
    if (bound := _bound(x)) is not None:
        return view.of(integers.look_up(compare(np.arange(bound), number), view.value))
    if compare in (np.not_equal, np.greater) and number == 0 and _is_count(x):
        ones_at_zero = draft.apply(layers.Relu(), x=affine(view.value, -1, 1))
        return view.of(affine(ones_at_zero, -1, 1))
    raise Unsupported("rounding would change a comparison. Pass a mask as booleans or integers")


def _unwrapped(ids: Traced) -> Traced:
    """`i`, if the ids are `where(i < 0, i + n, i)`. A runtime refuses negative ids."""
    if ids.primitive == "select_n" and ids.operands[0].primitive == "lt":
        test, plain, _ = ids.operands
        if test.operands[0] is plain and np.all(test.operands[1].value == 0):
            return plain
    return ids


def _origin(array: Traced) -> Traced:
    """The array whose elements these are."""
    while array.primitive in _MOVING or (
        array.primitive == "convert_element_type"
        and array.dtype == np.int32
        and array.operands[0].dtype.kind in "iu"
    ):
        array = array.operands[0]
    return array


def _bound(array: Traced) -> int | None:
    """What an array stays below, if it is whole numbers from an input."""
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
