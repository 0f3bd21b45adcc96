"""Window ops, against loops over the cells of each window in NumPy and exact fractions."""

import itertools
import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from tests.table.spec import FLOATS, Case, Entry, Raises, draw

HALF = Fraction(1, 2)
ROUNDINGS = {
    "half_away": lambda q: math.floor(q + HALF) if q >= 0 else math.ceil(q - HALF),
    "half_even": round,
    "half_up": lambda q: math.floor(q + HALF),
    "floor": math.floor,
    "trunc": math.trunc,
}


def to_planes(x, rank, channels_first):
    """`x` as `(*spatial, *batch, channels)`."""
    start = x.ndim - rank - (not channels_first)
    return np.moveaxis(x, range(start, start + rank), range(rank))


def from_planes(y, rank, channels_first):
    start = y.ndim - rank - (not channels_first)
    return np.moveaxis(y, range(rank), range(start, start + rank))


def sliding_windows(size, window, strides, padding, dilation, ceil_mode=False):
    """For each axis and window, the coordinates that do not overhang the padding."""

    def each(value):
        return value if isinstance(value, tuple | list) else [value] * len(size)

    axes = []
    for n, k, s, p, d in zip(
        size, window, *map(each, [strides or window, padding, dilation]), strict=True
    ):
        span = (k - 1) * d + 1
        if isinstance(p, str):
            total = max((math.ceil(n / s) - 1) * s + span - n, 0) * (p.lower() == "same")
            p = (total // 2, total - total // 2)
        before, after = p if isinstance(p, tuple | list) else (p, p)
        starts = list(range(-before, n + after - span + 1 + (s - 1) * ceil_mode, s))
        if ceil_mode and starts[-1] >= n:
            starts.pop()
        axes.append([range(start, min(start + span, n + after), d) for start in starts])
    return axes


def adaptive_windows(size, output):
    return [
        [range(i * n // m, math.ceil(Fraction((i + 1) * n, m))) for i in range(m)]
        for n, m in zip(size, output, strict=True)
    ]


def cells_of(windows, size):
    """Each output position, with the coordinates of its window and those inside the input."""
    for position in np.ndindex(*map(len, windows)):
        cells = list(
            itertools.product(*[axis[i] for axis, i in zip(windows, position, strict=True)])
        )
        yield (
            position,
            cells,
            [c for c in cells if all(0 <= i < n for i, n in zip(c, size, strict=True))],
        )


def mean_over(x, windows, include_pad=False, rounding="half_away"):
    rank, is_integer = len(windows), jnp.issubdtype(x.dtype, jnp.integer)
    exact = x.astype(object if is_integer else np.float64)
    y = np.zeros((*map(len, windows), *x.shape[rank:]), exact.dtype)
    for position, cells, inside in cells_of(windows, x.shape[:rank]):
        if inside:
            total, count = sum(exact[c] for c in inside), len(cells if include_pad else inside)
            divide = np.frompyfunc(lambda t, n: ROUNDINGS[rounding](Fraction(t, n)), 2, 1)
            y[position] = divide(total, count) if is_integer else total / count
    return y.astype(x.dtype)


def max_over(x, windows):
    rank = len(windows)
    lowest = np.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    y = np.full((*map(len, windows), *x.shape[rank:]), lowest, x.dtype)
    indices = np.full(y.shape, -1, np.int32)
    for position, _, inside in cells_of(windows, x.shape[:rank]):
        for c in inside:
            wins = (x[c] > y[position]) | (x[c] != x[c]) | (indices[position] < 0)
            y[position][wins] = x[c][wins]
            indices[position][wins] = np.ravel_multi_index(c, x.shape[:rank])
    return y, indices


def avg_pool(
    x,
    window,
    strides=None,
    padding="valid",
    dilation=1,
    ceil_mode=False,
    count_include_pad=False,
    rounding="half_away",
    channels_first=False,
):
    rank = len(window)
    x = to_planes(x, rank, channels_first)
    windows = sliding_windows(x.shape[:rank], window, strides, padding, dilation, ceil_mode)
    return from_planes(mean_over(x, windows, count_include_pad, rounding), rank, channels_first)


def adaptive_avg_pool(x, size, channels_first=False):
    x = to_planes(x, len(size), channels_first)
    y = mean_over(x, adaptive_windows(x.shape[: len(size)], size))
    return from_planes(y, len(size), channels_first)


def max_pool(
    x,
    window,
    strides=None,
    padding="valid",
    dilation=1,
    ceil_mode=False,
    return_indices=False,
    channels_first=False,
):
    rank = len(window)
    x = to_planes(x, rank, channels_first)
    windows = sliding_windows(x.shape[:rank], window, strides, padding, dilation, ceil_mode)
    results = [from_planes(y, rank, channels_first) for y in max_over(x, windows)]
    return results if return_indices else results[0]


def adaptive_max_pool(x, size, return_indices=False, channels_first=False):
    x = to_planes(x, len(size), channels_first)
    results = max_over(x, adaptive_windows(x.shape[: len(size)], size))
    results = [from_planes(y, len(size), channels_first) for y in results]
    return results if return_indices else results[0]


def max_unpool(x, indices, size, channels_first=False):
    rank = len(size)
    x, indices = (to_planes(v, rank, channels_first) for v in (x, indices))
    y = np.zeros((*size, *x.shape[rank:]), x.dtype)
    for at in np.ndindex(x.shape):
        if 0 <= int(indices[at]) < math.prod(size):
            y[*np.unravel_index(int(indices[at]), size), *at[rank:]] = x[at]
    return from_planes(y, rank, channels_first)


def depthwise_conv(x, kernel, strides=1, padding="valid", dilation=1, channels_first=False):
    rank, dtype = kernel.ndim - 2, x.dtype
    exact = np.float64
    if jnp.issubdtype(dtype, jnp.integer):  # These wrap, so the result is right modulo its range.
        exact = dtype = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
    x, kernel = to_planes(x, rank, channels_first).astype(exact), kernel.astype(exact)
    windows = sliding_windows(x.shape[:rank], kernel.shape[:rank], strides, padding, dilation)
    y = np.zeros((*map(len, windows), *x.shape[rank:], kernel.shape[-1]), exact)
    for position, cells, inside in cells_of(windows, x.shape[:rank]):
        for tap, c in zip(np.ndindex(kernel.shape[:rank]), cells, strict=True):
            if c in inside:
                y[position] += x[c][..., None] * kernel[tap]
    y = y.reshape(*y.shape[:-2], math.prod(y.shape[-2:]))
    return from_planes(y, rank, channels_first).astype(dtype)


def resize_matrix(n, m, scale, method, coordinates, antialias):
    """The dense weights along one axis, from exact positions."""
    step = Fraction(n, m) if scale is None else 1 / Fraction(scale)
    stretch, a = (max(step, 1), -0.5) if antialias else (1, -0.75)

    def kernel(d):
        if method == "linear":
            return max(1 - d, 0)
        inner, outer = [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a]
        return np.polyval(inner if d < 1 else outer, float(d)) * (d < 2)

    matrix = np.zeros((m, n))
    for i in range(m):
        center = {
            "half_pixel": (i + HALF) * step - HALF,
            "align_corners": Fraction(i * (n - 1), max(m - 1, 1)),
            "asymmetric": i * step,
        }[coordinates]
        if method == "nearest":
            matrix[i, math.floor(center + HALF * (coordinates != "asymmetric"))] = 1
            continue
        for j in range(n) if antialias else range(-3, n + 3):
            matrix[i, np.clip(j, 0, n - 1)] += kernel(abs(j - center) / stretch)
    return matrix / matrix.sum(1, keepdims=True)


def resize(
    x,
    size=None,
    scale=None,
    method="linear",
    coordinates=None,
    antialias=False,
    channels_first=False,
):
    rank = len(size or scale)
    keeps = method == "nearest" or jnp.issubdtype(x.dtype, jnp.floating)
    coordinates = coordinates or ("asymmetric" if method == "nearest" else "half_pixel")
    y = to_planes(x, rank, channels_first).astype(np.float64)
    for axis, n in enumerate(y.shape[:rank]):
        m, factor = (size[axis], None) if size else (int(n * scale[axis]), scale[axis])
        matrix = resize_matrix(n, m, factor, method, coordinates, antialias)
        y = np.moveaxis(np.tensordot(matrix, y, (1, axis)), 0, axis)
    return from_planes(y, rank, channels_first).astype(x.dtype if keeps else np.float32)


IMAGE, COMPLEX = draw(4, 4, 1), np.ones((4, 4, 1), np.complex64)
WINDOW_ERRORS = [
    Raises(ValueError, "`window` must be a tuple", Case(IMAGE, window=2)),
    Raises(ValueError, "channel axis", Case(draw(4, 4), window=(2, 2))),
    Raises(ValueError, "`strides` must be", Case(IMAGE, window=(2, 2), strides=0)),
    Raises(ValueError, "`dilation` must be", Case(IMAGE, window=(2, 2), dilation=(1, 1, 1))),
    Raises(ValueError, "`padding` must be", Case(IMAGE, window=(2, 2), padding="full")),
    Raises(ValueError, "must fit", Case(IMAGE, window=(5, 2))),
    Raises(TypeError, "must be real", Case(COMPLEX, window=(2, 2))),
]
SIZE_ERRORS = [
    Raises(ValueError, "`size` must be a tuple", Case(IMAGE, size=2)),
    Raises(ValueError, "positive integers", Case(IMAGE, size=(2, 0))),
    Raises(ValueError, "channel axis", Case(draw(4, 4), size=(2, 2))),
    Raises(ValueError, "must not be empty", Case(draw(0, 4, 1), size=(2, 2))),
    Raises(TypeError, "must be real", Case(COMPLEX, size=(2, 2))),
]


def pool_cases(**options):
    return [
        Case(draw(2, 5, 4, 2), window=(3, 2), strides=2, padding=(1, 0), **options),
        Case(draw(2, 1, 3, 9), window=(3,), dilation=2, padding="SAME", channels_first=True),
        Case(draw(3, 4, 5, 2), window=(2, 2, 2), ceil_mode=True, **options),
        Case(draw(2, 1), window=(2,), strides=1, padding=((3, 2),), **options),  # Only padding.
        Case(draw(40, 2), window=(30,), strides=3, padding=2, ceil_mode=True, **options),
        Case(draw(2, 7, 6, 2), window=(7, 6), **options),
        Case(draw(0, 4, 2), window=(2,), **options),
        Case(draw(2, 0, 2), window=(2,), **options),
    ]


def adaptive_cases(**options):
    return [
        Case(draw(2, 5, 4, 2), size=(3, 2), **options),
        Case(draw(2, 1, 2, 3), size=(7,), channels_first=True),
        Case(draw(3, 4, 5, 2), size=(1, 1, 1), **options),
        Case(draw(0, 5, 2), size=(2,), **options),
    ]


def indices(*shape, high):
    return lambda rng, _: rng.integers(-1, high + 1, shape, np.int32)


DTYPES = (np.float32, jnp.bfloat16, np.float64, np.int8, np.uint32, np.int64)

ENTRIES = [
    Entry(
        "xops.avg_pool",
        avg_pool,
        [
            *pool_cases(),
            Case(draw(6, 2), window=(3,), padding=1, ceil_mode=True, count_include_pad=True),
        ],
        [
            *WINDOW_ERRORS,
            Raises(ValueError, "'floor', 'trunc'", Case(IMAGE, window=(2, 2), rounding="up")),
        ],
        DTYPES,
    ),
    Entry(
        "xops.max_pool",
        max_pool,
        pool_cases(return_indices=True),
        WINDOW_ERRORS,
        DTYPES,
        exact=True,
    ),
    Entry("xops.adaptive_avg_pool", adaptive_avg_pool, adaptive_cases(), SIZE_ERRORS, DTYPES),
    Entry(
        "xops.adaptive_max_pool",
        adaptive_max_pool,
        adaptive_cases(return_indices=True),
        SIZE_ERRORS,
        DTYPES,
        exact=True,
    ),
    Entry(
        "xops.max_unpool",
        max_unpool,
        [
            Case(draw(2, 3, 2, 2), indices(2, 3, 2, 2, high=12), size=(4, 3)),
            Case(draw(2, 1, 2, 3), indices(2, 1, 2, 3, high=5), size=(5,), channels_first=True),
            Case(draw(2, 2, 2, 1), indices(2, 2, 2, 1, high=8), size=(2, 2, 2)),
            Case(draw(0, 2, 1), indices(0, 2, 1, high=4), size=(4,)),
            Case(draw(0, 1), indices(0, 1, high=4), size=(4,)),
        ],
        [
            Raises(TypeError, "must be integers", Case(IMAGE, IMAGE, size=(8, 8))),
            Raises(ValueError, "shape of `x`", Case(IMAGE, indices(4, 1, high=1), size=(8, 8))),
            Raises(ValueError, "`size` must", Case(IMAGE, indices(4, 4, 1, high=1), size=8)),
            Raises(ValueError, "int32", Case(IMAGE, indices(4, 4, 1, high=1), size=(2**16, 2**16))),
        ],
        DTYPES,
        exact=True,
        batch=(0, 1),
    ),
    Entry(
        "xops.resize",
        resize,
        [
            Case(draw(2, 3, 5, 2), size=(5, 2)),
            Case(draw(2, 1, 2, 4), scale=(1.7,), method="cubic", channels_first=True),
            Case(draw(2, 3, 4, 1), size=(3, 1, 7), coordinates="align_corners"),
            Case(draw(4, 2), size=(7,), method="cubic", coordinates="asymmetric"),
            Case(draw(4, 2), size=(7,), coordinates="asymmetric"),
            Case(draw(40, 5, 2), size=(3, 8), method="cubic", antialias=True),
            Case(draw(9, 2), size=(4,), coordinates="asymmetric", antialias=True),
            Case(draw(3, 5, 2), size=(7, 2), method="nearest"),
            Case(draw(3, 5, 2), size=(7, 2), method="nearest", coordinates="half_pixel"),
            Case(draw(3, 5, 2), size=(5, 1), method="nearest", coordinates="align_corners"),
            Case(draw(3, 2), size=(3,)),
            Case(draw(0, 3, 2), size=(4,)),
        ],
        [
            *SIZE_ERRORS,
            Raises(ValueError, "exactly one", Case(IMAGE)),
            Raises(ValueError, "exactly one", Case(IMAGE, size=(2, 2), scale=(2, 2))),
            Raises(ValueError, "`scale` must be a tuple", Case(IMAGE, scale=2)),
            Raises(ValueError, "must leave a cell", Case(IMAGE, scale=(0.1, 1))),
            Raises(ValueError, "'linear', 'cubic'", Case(IMAGE, size=(2, 2), method="bilinear")),
            Raises(ValueError, "'half_pixel'", Case(IMAGE, size=(2, 2), coordinates="center")),
            Raises(ValueError, "needs", Case(IMAGE, size=(2, 2), method="nearest", antialias=True)),
        ],
        (*FLOATS, np.uint8),
    ),
    Entry(
        "xops.depthwise_conv",
        depthwise_conv,
        [
            Case(draw(2, 4, 5, 2), draw(2, 2, 2, 2), strides=(1, 2), padding="same"),
            Case(draw(2, 1, 3, 9), draw(3, 3, 1), dilation=2, padding=5, channels_first=True),
            Case(draw(3, 4, 3, 2), draw(2, 1, 2, 2, 1)),
            Case(draw(2, 9, 10, 2), draw(8, 7, 2, 2), strides=2, padding=1),
            Case(draw(0, 4, 2), draw(2, 2, 3)),
        ],
        [
            Raises(ValueError, "1 to 3 window axes", Case(IMAGE, draw(2, 2))),
            Raises(ValueError, "the 1 channels", Case(IMAGE, draw(2, 2, 3, 1))),
            Raises(ValueError, "must fit", Case(IMAGE, draw(5, 2, 1, 1))),
            Raises(TypeError, "`kernel` must be real", Case(IMAGE, COMPLEX)),
        ],
        DTYPES,
    ),
]
