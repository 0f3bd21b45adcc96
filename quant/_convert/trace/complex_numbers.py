"""Primitives on complex numbers, spelled with their real and imaginary parts.

Each formula here reads its operands by `real` and `imag`, and joins its result by `lax.complex`,
or uses simpler complex primitives. The tracing cancels those three against each other, so that
only real arrays are left. A Fourier transform becomes products with constant matrices.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import isqrt
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from quant._jaxpr.walker import bind, type_of

# A longer transform takes two steps, whose matrices have about as many entries as it has points.
_LONGEST_IN_ONE_STEP = 512
LONGEST_PRIME_TRANSFORM = 2048

# These do to each part what they do to the whole.
_LINEAR = {
    *("add", "add_any", "broadcast_in_dim", "concatenate", "cumsum", "dynamic_slice"),
    *("dynamic_update_slice", "gather", "neg", "pad", "reduce_sum", "reshape", "rev", "scatter"),
    *("scatter-add", "select_n", "slice", "split", "squeeze", "stack", "sub", "tile", "transpose"),
    "unstack",
}
PRODUCTS = {"conv_general_dilated", "dot_general", "mul"}


def formula(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    """The function to trace in place of an equation, if that has complex numbers and one exists."""
    name, params = equation.primitive.name, equation.params
    if not any(_is_complex(type_of(x)) for x in (*equation.invars, *equation.outvars)):
        return None
    if name in _LINEAR:
        return partial(_by_parts, equation)
    if name in PRODUCTS:
        return partial(_product, equation)
    if name == "complex" and len({type_of(x).shape for x in equation.invars}) > 1:
        return lambda *parts: lax.complex(*jnp.broadcast_arrays(*parts))
    if name == "convert_element_type":
        return _as_complex if _is_complex(type_of(equation.outvars[0])) else None
    if name == "integer_pow" and params["y"]:
        return partial(_power, params["y"])
    if name == "fft" and all(map(_is_affordable, params["fft_lengths"])):
        return partial(_fourier, params["fft_type"], params["fft_lengths"])
    return _FUNCTIONS.get(name)


def _is_complex(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.complexfloating)


def _as_complex(x: Array) -> Array:
    return x if _is_complex(x) else lax.complex(x.astype(np.float32), jnp.zeros(x.shape, "f"))


def _by_parts(equation: core.JaxprEqn, *operands: Array) -> list[Array]:
    def of(part: Callable[[Any], Any]) -> list[Array]:
        fill = equation.params.get("fill_value")
        changes = {} if fill is None else {"fill_value": float(part(np.complex64(fill)))}
        return bind(equation, *(part(x) if _is_complex(x) else x for x in operands), **changes)

    return list(map(lax.complex, of(lambda z: z.real), of(lambda z: z.imag)))


def _product(equation: core.JaxprEqn, a: Array, b: Array) -> Array:
    # The dtype that the equation asks for is complex.
    changes = {key: None for key in equation.params if key.endswith(("element_type", "dtype"))}

    def times(x: Array, y: Array) -> Array:
        return bind(equation, x, y, **changes)[0]

    a, b = _as_complex(a), _as_complex(b)
    (p, q), (r, s) = (a.real, a.imag), (b.real, b.imag)
    return lax.complex(times(p, r) - times(q, s), times(p, s) + times(q, r))


def _energy(z: Array) -> Array:
    return z.real**2 + z.imag**2


def _divide(a: Array, b: Array) -> Array:
    return a * lax.complex(b.real / (energy := _energy(b)), -b.imag / energy)


def _exp(z: Array) -> Array:
    return lax.complex((size := jnp.exp(z.real)) * jnp.cos(z.imag), size * jnp.sin(z.imag))


def _power(exponent: int, z: Array) -> Array:
    power = reduce(jnp.multiply, [z] * abs(exponent))
    return power if exponent > 0 else 1 / power


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": lambda z: jnp.sqrt(_energy(z)),
    "conj": lambda z: lax.complex(z.real, -z.imag),
    "div": _divide,
    "exp": _exp,
    "square": partial(_power, 2),
}


def _fourier(kind: lax.FftType, lengths: Sequence[int], x: Array) -> Array:
    """Any of the four transforms of `lax.fft`, over the last axes."""
    *others, last = lengths
    sign = 1 if kind in (lax.FftType.IFFT, lax.FftType.IRFFT) else -1
    z = _as_complex(x)
    if kind != lax.FftType.IRFFT:
        z = _transform(z, last, last // 2 + 1 if kind == lax.FftType.RFFT else last, sign)
    for axis, length in enumerate(others, -len(lengths)):
        z = _transform(z.swapaxes(axis, -1), length, length, sign).swapaxes(axis, -1)
    if kind != lax.FftType.IRFFT:
        return z
    # A bin stands for its mirror image too, unless it is its own.
    counts = np.where(2 * np.arange(z.shape[-1]) % last, 2, 1)
    return _transform(z * counts.astype(np.complex64), last, last, sign).real


def _transform(z: Array, length: int, bins: int, sign: int) -> Array:
    """The first `bins` of a transform along the last axis, which zeros fill up to `length`.

    `sign` is that of the exponent. The inverse, where it is 1, also divides by the length.
    """

    def phases(rows: int, columns: int, period: int, divisor: int = 1) -> np.ndarray:
        turns = np.outer(np.arange(rows), np.arange(columns)) % period / period
        waves = np.exp(sign * 2j * np.pi * turns).round(12)  # Some are exactly zero.
        return (waves / (divisor if sign > 0 else 1)).astype(np.complex64)

    *leading, cells = z.shape
    if length <= _LONGEST_IN_ONE_STEP or (rows := _largest_factor(length)) == 1:
        return z @ phases(cells, bins, length, length)
    # Cooley and Tukey's split: transform the columns of a matrix, turn them, transform the rows.
    columns = length // rows
    z = jnp.pad(z, [(0, 0)] * len(leading) + [(0, length - cells)]) if cells < length else z
    z = z.reshape(*leading, rows, columns).swapaxes(-1, -2) @ phases(rows, rows, rows)
    z = (z * phases(columns, rows, length).reshape(*[1] * len(leading), columns, rows)).mT
    z = z @ phases(columns, -(-bins // rows), columns, length)
    return z.mT.reshape(*leading, -1)[..., :bins]


def _largest_factor(length: int) -> int:
    """The largest divisor that is no larger than the square root."""
    return max(i for i in range(1, isqrt(length) + 1) if length % i == 0)


def _is_affordable(length: int) -> bool:
    return length > 0 and length // _largest_factor(length) <= LONGEST_PRIME_TRANSFORM
