"""Rules for products of two activations: those of attention, and sums of squares."""

from collections.abc import Sequence
from math import prod

from quant._convert.recognize.errors import Unsupported
from quant._convert.recognize.rules import lookups
from quant._convert.recognize.rules.registry import ViewOf, recognizes
from quant._convert.recognize.views import View
from quant._convert.trace.primitives import Traced
from quant._graph import draft, layers
from quant._graph.draft import Value
from quant._graph.passes.affine import affine

_LONGEST_SUM = 2**15  # So many products of two codes fit int32.


def of_activations(array: Traced, view_of: ViewOf) -> View:
    """A `dot_general` whose operands both depend on the input."""
    (a_summed, b_summed), (a_shared, b_shared) = array.params["dimension_numbers"]
    a, b = (_factor(x, view_of).dense() for x in array.operands)
    pairs = list(zip(a_shared, b_shared, strict=True))
    if (a.batch, b.batch) not in pairs:
        raise Unsupported("it multiplies examples by each other, and a model runs each alone")
    first = pairs.index((a.batch, b.batch))
    shared = [first, *(i for i, (axis, _) in enumerate(pairs) if i != first and a.size(axis) > 1)]
    rows = [i for i in range(len(a.shape)) if i not in (*a_summed, *a_shared)]
    columns = [i for i in range(len(b.shape)) if i not in (*b_summed, *b_shared)]

    left = _matrices(a, [a_shared[i] for i in shared], rows, a_summed)
    stack = [b_shared[i] for i in shared]
    # LiteRT reads the right side either way, which may spare a transpose.
    by_rows = _last_place(b, b_summed) > _last_place(b, columns)
    right = _matrices(b, stack, *((columns, b_summed) if by_rows else (b_summed, columns)))
    product = draft.apply(layers.BatchMatMul(transpose_b=by_rows), a=left, b=right)

    free = [i for i in range(len(pairs), array.ndim) if array.shape[i] > 1]
    order = [*shared, *free]
    sizes = [product.shape[0], *(array.shape[i] for i in order[1:])]
    return View(draft.reshape(product, sizes), order, array.shape)


def _factor(x: Traced, view_of: ViewOf) -> View:
    """`einsum` takes an integer mask as it is."""
    if (view := lookups.as_real(x, view_of) if x.dtype.kind in "iu" else view_of(x)) is None:
        raise Unsupported("it multiplies ids, and only masks and pixels convert to real values")
    return view


@recognizes("sum_of_squares")
def _sum_of_squares(array: Traced, view_of: ViewOf) -> View:
    """Each row times itself, so that no square is rounded before the sum."""
    x, axes = view_of(array.operands[0]).dense(), array.params["axes"]
    x.refuse_batch_in(axes, "reduces")
    wide = [i for i in x.order[1:] if i is not None and x.size(i) > 1]
    inner = [i for i in wide if i in axes]
    while len(inner) > 1 and prod(map(x.size, inner)) > _LONGEST_SUM:
        del inner[0]
    outer = [x.batch, *(i for i in wide if i not in inner)]
    rows = _matrices(x, outer, [], inner)
    sums = draft.apply(layers.BatchMatMul(transpose_b=True), a=rows, b=rows)
    # Unit axes stay where they were, so that the result broadcasts against `x` as it is.
    order = [None if i in inner else i for i in x.order]
    sums = draft.reshape(sums, [x.size(i) for i in order])
    if rest := tuple(place for place, i in enumerate(order) if i in axes and x.size(i) > 1):
        count = prod(sums.shape[place] for place in rest)
        sums = affine(draft.apply(layers.Mean(rest, keep_dims=True), x=sums), count)
    return View(sums, order, x.shape).without(axes)


def _matrices(x: View, stack: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Value:
    """A stack of matrices with at most four axes. `stack` starts with the batch."""
    batch, *others = map(x.size, stack)
    matrix = prod(map(x.size, rows)), prod(map(x.size, columns))
    shape = (batch, prod(others), *matrix) if others else (batch, *matrix)
    wide = [i for i in (*stack[1:], *rows, *columns) if x.size(i) > 1]
    return draft.reshape(x.arranged([stack[0], *wide]), shape)


def _last_place(x: View, axes: Sequence[int]) -> int:
    return max((x.order.index(i) for i in axes if x.size(i) > 1), default=0)
