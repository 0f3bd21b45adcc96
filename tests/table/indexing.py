"""Indexing, against loops over the indices in NumPy."""

import functools

import jax.numpy as jnp
import numpy as np

from tests.table.spec import FLOATS, INTS, Case, Entry, Raises, draw

COMBINE = {
    "set": lambda _, new: new,
    "add": np.add,
    "sum": np.add,
    "mul": np.multiply,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def targets(indices, shape, batch_dims=0, mode="drop", wrap_negative=True, **_):
    """Each point that is not dropped, in order, with the coordinates that it addresses."""
    for point in np.ndindex(indices.shape[:-1]):
        coordinates, inside = [], True
        for i, size in zip(indices[point].tolist(), shape[batch_dims:], strict=False):
            i += size if wrap_negative and i < 0 else 0
            coordinates.append(min(max(i, 0), size - 1) if mode == "clip" else i)
            inside &= 0 <= coordinates[-1] < size
        if inside:
            yield point, (*point[:batch_dims], *coordinates)


def wide(x):
    return x.astype(np.float64 if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype)


def gather_nd(x, indices, fill_value=0, **options):
    window = x.shape[options.get("batch_dims", 0) + indices.shape[-1] :]
    result = np.full(indices.shape[:-1] + window, fill_value, x.dtype)
    for point, target in targets(indices, x.shape, **options):
        result[point] = x[target]
    return result


def float_dtype(x):
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.dtype
    return np.float64 if x.itemsize == 8 else np.float32


def exact(x):
    return wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(object)


def combined(x, placed, reduce, include_self=True):
    """`x` after pairs of coordinates and an update."""
    groups = {}
    for target, update in placed:
        groups.setdefault(target, [x[target]] * include_self).append(update)
    result = x.astype(float_dtype(x) if reduce == "mean" else x.dtype)
    for target, terms in groups.items():
        terms = np.array(terms, x.dtype)
        if reduce == "mean":
            result[target] = exact(terms).sum(0) / len(terms)
        else:
            result[target] = functools.reduce(COMBINE[reduce], wide(terms))
    return result


def scatter_along_axis(x, indices, updates, axis, reduce="set", include_self=True, **options):
    axis, updates = axis % x.ndim, np.broadcast_to(updates, indices.shape)
    placed = [
        ((*point[:axis], i, *point[axis + 1 :]), updates[point])
        for point, (i,) in targets(indices[..., None], x.shape[axis:], **options)
    ]
    return combined(x, placed, reduce, include_self)


def scatter_nd_update(x, indices, updates, reduce="set", **options):
    points = targets(indices, x.shape, **options)
    if reduce == "mean":
        return combined(x, [(target, updates[point]) for point, target in points], reduce)
    result, updates = wide(x), wide(updates)
    for point, target in points:
        result[target] = COMBINE[reduce](result[target], updates[point if updates.ndim else ()])
    return result.astype(x.dtype)


def scatter_nd(indices, updates, shape, **options):
    return scatter_nd_update(np.zeros(shape, updates.dtype), indices, updates, "add", **options)


def segment_statistic(x, ids, num_segments, reduce, fill_value):
    empty = fill_value or (-np.inf if reduce == "logsumexp" else 0)
    result = np.full((num_segments, *x.shape[ids.ndim :]), empty, np.float64)
    for segment in set(ids.flat) & set(range(num_segments)):
        rows = x.astype(np.float64)[ids == segment]
        statistic = np.logaddexp.reduce if reduce == "logsumexp" else getattr(np, reduce)
        result[segment] = statistic(rows, 0)
    return result.astype(float_dtype(x))


def segment_softmax(x, ids, num_segments, **_):
    result = np.zeros(x.shape)
    for segment in set(ids.flat) & set(range(num_segments)):
        rows = exact(x)[ids == segment]
        terms = np.exp((rows - rows.max(0)).astype(np.float64))
        result[ids == segment] = terms / terms.sum(0)
    return result.astype(float_dtype(x))


def segment_place(x, ids, num_segments, reduce):
    result = np.full((num_segments, *x.shape[ids.ndim :]), -1, np.int32)
    for segment in set(ids.flat) & set(range(num_segments)):
        places = np.flatnonzero(ids == segment)
        result[segment] = places[getattr(np, reduce)(wide(x)[ids == segment], 0)]
    return result


def segment_scan(x, ids, reduce="sum", reverse=False, exclusive=False):
    dtype = float_dtype(x) if reduce == "logsumexp" else x.dtype
    rows = wide(x.astype(dtype)).reshape(ids.size, *x.shape[ids.ndim :])
    low, high = (-np.inf, np.inf)
    if jnp.issubdtype(dtype, jnp.integer):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    start = {"prod": 1, "mul": 1, "min": high, "max": low, "logsumexp": low}.get(reduce, 0)
    combine = np.logaddexp if reduce == "logsumexp" else COMBINE[reduce]
    result, totals = np.zeros_like(rows), {}
    for i, segment in list(enumerate(ids.flat))[:: -1 if reverse else 1]:
        before = totals.get(segment, np.array(start, rows.dtype))
        totals[segment] = combine(before, rows[i])
        result[i] = before if exclusive else totals[segment]
    return result.reshape(x.shape).astype(dtype)


def segment_reduce(x, ids, num_segments, reduce="sum", fill_value=None, **_):
    reduce = {"add": "sum", "mul": "prod"}.get(reduce, reduce)
    if reduce in ("argmin", "argmax"):
        return segment_place(x, ids, num_segments, reduce)
    if reduce in ("logsumexp", "var", "std"):
        return segment_statistic(x, ids, num_segments, reduce, fill_value)
    integer = jnp.issubdtype(x.dtype, jnp.integer)
    low, high = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if integer else (-np.inf, np.inf)
    if fill_value is None:
        fill_value = {"prod": 1, "min": high, "max": low}.get(reduce, 0)
    dtype = x.dtype
    if integer and reduce == "mean":
        x, dtype = x.astype(object), np.float64 if x.itemsize == 8 else np.float32
    result = np.full((num_segments, *x.shape[ids.ndim :]), fill_value, dtype)
    for segment in range(num_segments):
        if len(rows := (x if x.dtype == object else wide(x))[ids == segment]):
            value = rows.sum(0) / len(rows) if reduce == "mean" else getattr(rows, reduce)(0)
            result[segment] = np.asarray(value).astype(dtype)
    return result


def remove_padding(x, mask, size):
    real = mask != 0
    rows = np.zeros((size, *x.shape[mask.ndim :]), x.dtype)
    indices = np.full((size, mask.ndim), -1, np.int32)
    rows[: real.sum()], indices[: real.sum()] = x[real], np.argwhere(real)
    return rows, indices, np.int32(real.sum())


def restore_padding(rows, indices, shape):
    result, used = np.zeros(shape, rows.dtype), indices[:, 0] >= 0
    result[tuple(indices[used].T)] = rows[used]
    return result


# Duplicates, a negative that wraps onto another index, and both ways out of range.
ROWS = [[1], [3], [-3], [4], [1], [-5]]
BATCHED = [ROWS, [[0], [0], [-1], [2], [9], [3]]]
ALONG = np.squeeze(BATCHED).tolist()
PAIRS = [[[0, 1], [3, -1], [0, 1]], [[4, 0], [-1, 2], [1, -4]]]
NONE = np.zeros((0, 1), np.int32)
IDS = [2, 0, 2, -1, 4, 2]
MASK = [[True, True, False], [False, True, False]]
PACKED = [[0, 0], [0, 1], [1, 1], [-1, -1]]


def _index_errors(case):
    """The faults in the indices of a table of shape (4, 3), given a maker of cases."""
    return [
        Raises(TypeError, "must hold integers", case([[1.0]])),
        Raises(ValueError, "must hold 1 to 2 coordinates", case([[0, 0, 0]])),
        Raises(ValueError, "must start with the 1 batch axes", case([[0]], batch_dims=1)),
        Raises(ValueError, "at least 0", case([[0]], batch_dims=-1)),
        Raises(ValueError, "'drop', 'clip', 'error'", case([[0]], mode="fill")),
        Raises(IndexError, r"got \[4\] at position \[0\]", case([[4]], mode="error"), False),
        Raises(TypeError, "must be a PartitionSpec", case([[0]], out_sharding="x")),
    ]


ENTRIES = [
    Entry(
        "xops.gather_nd",
        gather_nd,
        [
            Case(draw(2, 4, 3), BATCHED, batch_dims=1),
            Case(draw(4, 3), ROWS, fill_value=np.nan, wrap_negative=False),
            Case(draw(4, 3, 2), PAIRS, mode="clip", precise=True),
            Case(draw(4, 3), [1, 2]),
            Case(draw(4, 3), NONE),
            Case(draw(0, 3), ROWS, fill_value=7, mode="clip"),
        ],
        [
            *_index_errors(lambda indices, **options: Case(draw(4, 3), indices, **options)),
            Raises(ValueError, "must be a scalar", Case(draw(4), ROWS, fill_value=[1, 2])),
            Raises(ValueError, "must fit", Case([1, 2], ROWS, fill_value=np.nan)),
            Raises(ValueError, "must fit", Case(np.uint8([1]), ROWS, fill_value=-1)),
        ],
        FLOATS + INTS,
        exact=True,
        batch=(0, 1),
    ),
    Entry(
        "xops.scatter_nd",
        scatter_nd,
        [
            Case(ROWS, draw(6, 3), shape=(4, 3)),
            Case(BATCHED, draw(2, 6), shape=(2, 4), batch_dims=1, deterministic=True),
            Case(PAIRS, draw(2, 3, 2), shape=(4, 3, 2), mode="clip", deterministic=True),
            Case(ROWS, draw(), shape=4, wrap_negative=False, precise=True),
            Case(NONE, draw(0, 3), shape=(4, 3), deterministic=True),
            Case(ROWS, draw(6), shape=(0,), mode="clip"),
        ],
        [
            *_index_errors(lambda indices, **options: Case(indices, 1.0, shape=(4, 3), **options)),
            Raises(ValueError, r"must have shape \(6, 3\)", Case(ROWS, draw(3), shape=(4, 3))),
            Raises(ValueError, "at least 0", Case(ROWS, draw(6), shape=(-1,))),
            Raises(TypeError, "must be an integer", Case(ROWS, draw(6), shape=(4.5,))),
        ],
        FLOATS + INTS,
        batch=(),  # `shape` holds the batch size. tests/xops/indexing splits and exports it.
    ),
    Entry(
        "xops.scatter_nd_update",
        scatter_nd_update,
        [
            Case(draw(2, 4, 3), BATCHED, draw(2, 6, 3), batch_dims=1),
            Case(draw(4, 3), ROWS, draw(6, 3), reduce="add", precise=True),
            Case(draw(4, 3), PAIRS, draw(2, 3), reduce="mul", deterministic=True),
            Case(draw(4, 3), ROWS, draw(6, 3), reduce="min", mode="clip"),
            Case(draw(4), ROWS, draw(), reduce="max", wrap_negative=False),
            Case(draw(4, 3), NONE, draw(0, 3)),
            Case(draw(4, 3), ROWS, draw(6, 3), reduce="mean"),
            Case(draw(4, 3), ROWS, draw(6, 3), reduce="sum"),
            Case(draw(4, 3), ROWS, draw(6, 3), reduce="prod"),
        ],
        [
            *_index_errors(lambda indices, **options: Case(draw(4, 3), indices, 1.0, **options)),
            Raises(ValueError, "'set', 'add'", Case(draw(4), ROWS, draw(6), reduce="var")),
            Raises(TypeError, "must be real", Case(np.complex64([1]), ROWS, 1.0, reduce="max")),
        ],
        FLOATS + INTS,
        batch=(0, 1, 2),
    ),
    Entry(
        "xops.segment_reduce",
        segment_reduce,
        [
            Case(draw(6, 2), IDS, num_segments=4, reduce="mean"),
            Case(draw(6, 2), IDS, num_segments=4, fill_value=-1, deterministic=True),
            Case(draw(6), IDS, num_segments=4, reduce="prod"),
            Case(draw(6), IDS, num_segments=4, reduce="min"),
            Case(draw(2, 3, 2), [IDS[:3], IDS[3:]], num_segments=4, reduce="max", fill_value=0),
            Case(draw(0, 2), NONE[:, 0], num_segments=2, reduce="max"),
            Case(draw(6), IDS, num_segments=0),
            Case(draw(6, 2), IDS, num_segments=4, reduce="std", laws=True),
            Case(draw(6), IDS, num_segments=4, reduce="var", fill_value=-1, deterministic=True),
            Case(draw(6), IDS, num_segments=4, reduce="logsumexp", fill_value=-1),
            Case(draw(0, 2), NONE[:, 0], num_segments=2, reduce="logsumexp"),
            Case(draw(6, 2), IDS, num_segments=4, reduce="argmax", laws=True),
            Case(draw(2, 3), [IDS[:3], IDS[3:]], num_segments=4, reduce="argmin"),
            Case(draw(6), IDS, num_segments=4, reduce="add"),
            Case(draw(6), IDS, num_segments=4, reduce="mul"),
        ],
        [
            Raises(ValueError, "leading axes", Case(draw(5), IDS, num_segments=4)),
            Raises(ValueError, "'sum', 'mean'", Case(draw(6), IDS, num_segments=4, reduce="set")),
            Raises(ValueError, "at least 0", Case(draw(6), IDS, num_segments=-1)),
            Raises(TypeError, "must hold integers", Case(draw(1), [0.0], num_segments=1)),
            Raises(ValueError, "must fit", Case(IDS, IDS, num_segments=4, fill_value=0.5)),
        ],
        FLOATS + INTS,
        batch=(),
    ),
    Entry(
        "xops.segment_softmax",
        segment_softmax,
        [
            Case(draw(6, 2), IDS, num_segments=4),
            Case(draw(2, 3), [IDS[:3], IDS[3:]], num_segments=5, deterministic=True),
            Case(draw(0, 2), NONE[:, 0], num_segments=2),
            Case(draw(6), IDS, num_segments=0),
        ],
        [
            Raises(ValueError, "leading axes", Case(draw(5), IDS, num_segments=4)),
            Raises(TypeError, "must be real", Case(np.complex64([1]), [0], num_segments=1)),
            Raises(TypeError, "must hold integers", Case(draw(1), [0.0], num_segments=1)),
        ],
        (*FLOATS, np.int32, np.uint8, np.int64),
        batch=(),
    ),
    Entry(
        "xops.segment_scan",
        segment_scan,
        [
            Case(draw(6, 2), IDS),
            Case(draw(12, low=-2, high=2), IDS * 2, reduce="prod", reverse=True, laws=True),
            Case(draw(6), IDS, reduce="max", laws=True),
            Case(draw(6), IDS, reduce="logsumexp", laws=True),
            Case(draw(2, 3, 2), [IDS[:3], IDS[3:]], reduce="min", exclusive=True),
            Case(draw(70), sorted(IDS * 12)[2:], reduce="add", reverse=True, exclusive=True),
            Case(draw(0, 2), NONE[:, 0], reduce="mul"),
            Case(draw(2), 3, reduce="logsumexp", exclusive=True),
        ],
        [
            Raises(ValueError, "leading axes", Case(draw(5), IDS)),
            Raises(ValueError, "'sum', 'prod'", Case(draw(6), IDS, reduce="mean")),
            Raises(TypeError, "must hold integers", Case(draw(1), [0.0])),
            Raises(TypeError, "must be real", Case(np.complex64([1]), [0], reduce="max")),
        ],
        (*FLOATS, np.int32, np.uint8, np.int64),
        batch=(),
    ),
    Entry(
        "xops.scatter_along_axis",
        scatter_along_axis,
        [
            Case(draw(2, 4), ALONG, draw(2, 6), axis=1, reduce="mean"),
            Case(draw(3, 7), ALONG, draw(2, 6), axis=0),
            Case(draw(3, 4), ALONG, draw(), axis=-1, reduce="add", mode="clip", precise=True),
            Case(draw(2, 4), ALONG, draw(2, 6), axis=1, reduce="max", include_self=False),
            Case(draw(2, 4), ALONG, draw(2, 6), axis=1, reduce="mul", wrap_negative=False),
            Case(draw(2, 4, 3), PAIRS, draw(2, 3, 2), axis=1, reduce="mean", include_self=False),
            Case(draw(2, 4), ALONG, draw(2, 6), axis=1, reduce="sum", include_self=False),
            Case(draw(2, 4), ALONG, draw(2, 6), axis=1, reduce="prod"),
            Case(draw(4, 3), NONE, draw(0, 1), axis=0, reduce="min", deterministic=True),
        ],
        [
            Raises(ValueError, "must be an axis", Case(draw(2, 4), ALONG, 1.0, axis=2)),
            Raises(ValueError, "the rank of `x`", Case(draw(4), ALONG, 1.0, axis=0)),
            Raises(ValueError, "no longer than", Case(draw(2, 4), ALONG, 1.0, axis=0)),
            Raises(ValueError, "broadcast_to", Case(draw(3, 2), [[0], [2]], draw(2, 1), axis=0)),
            Raises(ValueError, "broadcast_to", Case(draw(2, 3, 2), [[[0, 1]]], 1.0, axis=-1)),
            Raises(ValueError, "shape of `indices`", Case(draw(2, 4), ALONG, draw(6), axis=1)),
            Raises(ValueError, "'max', 'mean'", Case(draw(4), IDS, 1.0, axis=0, reduce="var")),
            Raises(TypeError, "must hold integers", Case(draw(4), [0.0], 1.0, axis=0)),
            Raises(IndexError, r"got \[4\]", Case(draw(4), IDS, 1.0, axis=0, mode="error"), False),
        ],
        (*FLOATS, np.int32, np.uint8, np.int64),
        batch=(0, 1, 2),
    ),
    Entry(
        "xops.remove_padding",
        remove_padding,
        [
            Case(draw(2, 3, 2), MASK, size=4),
            Case(draw(4), [0, 1, 2, 0], size=2),
            Case(draw(2, 3), np.zeros(2, bool), size=0),
            Case(draw(0, 3, 2), np.zeros((0, 3), bool), size=2),
        ],
        [
            Raises(ValueError, "size=2 and 3 real", Case(draw(2, 3), MASK, size=2), False),
            Raises(ValueError, "leading axes", Case(draw(3, 2), MASK, size=4)),
            Raises(TypeError, "bools or integers", Case(draw(2), draw(2), size=2)),
        ],
        FLOATS + INTS,
        exact=True,
        batch=(),
    ),
    Entry(
        "xops.restore_padding",
        restore_padding,
        [Case(draw(4, 2), PACKED, shape=(2, 3, 2)), Case(draw(0), NONE, shape=(3,))],
        [Raises(ValueError, "`rows` must have shape", Case(draw(4, 2), PACKED, shape=(2, 3)))],
        FLOATS + INTS,
        exact=True,
        batch=(),
    ),
]
