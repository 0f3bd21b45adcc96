"""The float convolution whose derivative a quantized one, or a model's layer, takes.

It is XLA's, except under a `vmap` over kernels or their gradients. JAX turns that into a grouped
convolution, which gathers a split batch onto every device. Matrix products of slices do not.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

import jax
import jax.numpy as jnp
from jax import Array, lax

import xops
import xops_grad
from quant._compiler import thresholds
from quant._products.float_matmul import float_matmul, multiply_and_sum
from xops import extend
from xops.extend import Window

_ROLES = ("x", "kernel", "y")


def float_conv(x: Array, kernel: Array, *, shape: tuple[int, ...], window: Window) -> Array:
    """Convolve `x` with `kernel`, read as `shape`, which is `(*window, in // groups, out)`."""
    if 0 in (*shape, *window.output):
        return jnp.zeros((*batch_shape(x, window), *window.output, shape[-1]), x.dtype)
    groups = x.shape[-1] // shape[-2]
    if shape[-2] == 1 and groups > 1:
        kernel = kernel.reshape(*window.shape, groups, -1)
        layout = window.strides, window.padding
        return xops.depthwise_conv(x, kernel, *layout, dilation=window.dilation)
    return _conv(x, kernel.reshape(shape), find="y", shape=shape, groups=groups, window=window)


def float_conv_layer(x: Array, kernel: Array, window: Window) -> Array:
    """XLA's convolution, which `convert` can read, with the faster derivative of `float_conv`."""
    plain = partial(_by_xla, groups=x.shape[-1] // kernel.shape[-2], window=window)
    twin = partial(float_conv, shape=kernel.shape, window=window)
    return xops_grad.surrogate(plain, twin)(x, kernel)


def batch_shape(x: Array, window: Window) -> tuple[int, ...]:
    """The axes of `x` before the spatial ones."""
    return x.shape[: -len(window.shape) - 1]


def _by_xla(x: Array, kernel: Array, groups: int, window: Window) -> Array:
    batch, spatial = batch_shape(x, window), "DHW"[-len(window.shape) :]
    y = lax.conv_general_dilated(
        x.reshape(prod(batch), *x.shape[len(batch) :]),
        kernel,
        window.strides,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
        precision=lax.Precision.HIGHEST,
    )
    return y.reshape(*batch, *y.shape[1:])


def _by_slices(x: Array, kernel: Array, groups: int, window: Window) -> Array:
    x, window = window.pad(x)
    *_, inputs, outputs = kernel.shape

    def term(tap: tuple[int, ...], matrix: Array) -> Array:
        cells = window.read(x, tap)
        cells = cells.reshape(*cells.shape[:-1], groups, inputs)
        return jnp.einsum("...gi,igo->...go", cells, matrix, precision=lax.Precision.HIGHEST)

    first, *rest = map(term, window.taps, kernel.reshape(-1, inputs, groups, outputs // groups))
    return sum(rest, first).reshape(*first.shape[:-2], outputs)


def _pointwise(x: Array, kernel: Array, groups: int, window: Window) -> Array:
    x, window = window.pad(x)
    (tap,) = window.taps
    cells, matrix = window.read(x, tap), kernel.reshape(kernel.shape[-2:])
    if 1 in matrix.shape:  # A product with a vector would add its terms one after another.
        return multiply_and_sum(cells, matrix, axis=0, batch_rank=0)
    return float_matmul(cells, matrix)


def _solve(
    method: Callable[..., Array],
    u: Array,
    v: Array,
    *,
    find: str,
    shape: tuple[int, ...],
    groups: int,
    window: Window,
) -> Array:
    """The convolution `y`, or the cotangent of `x` or `kernel`, from the two others in order."""
    conv = partial(method, groups=groups, window=window)
    if find == "y":
        return conv(u, v)
    if find == "kernel":
        return jax.linear_transpose(partial(conv, u), jnp.zeros_like(u, shape=shape))(v)[0]
    x = jnp.zeros_like(v, shape=(*batch_shape(v, window), *window.size, groups * shape[-2]))
    return jax.linear_transpose(lambda x: conv(x, u), x)(v)[0]


def _transpose(i: int, cotangent: Array, *operands: Array, find: str, **params: object) -> Array:
    roles = [role for role in _ROLES if role != find]
    given = {find: cotangent, roles[1 - i]: operands[1 - i]}
    return _conv(*(given[role] for role in _ROLES if role in given), find=roles[i], **params)


_conv = extend.Op("float_conv", partial(_solve, _by_xla))
_conv.def_transpose(0)(partial(_transpose, 0))
_conv.def_transpose(1)(partial(_transpose, 1))


@_conv.def_lowering("cpu")
def _solve_on_cpu(
    u: Array, v: Array, *, find: str, shape: tuple[int, ...], groups: int, window: Window
) -> Array:
    """XLA transposes `x` for a kernel's cotangent, and would compute `x` in that slow order."""
    is_wide = min(shape[-2:]) >= thresholds.POINTWISE_CHANNELS
    is_pointwise = prod(window.shape) == groups == 1
    is_matrix_product = is_pointwise and is_wide and find != "y"
    if is_pointwise and find == "kernel" and not is_wide:  # XLA's convolution would drift.
        return _solve(_pointwise, u, v, find=find, shape=shape, groups=groups, window=window)
    if find == "kernel" and not is_matrix_product:
        u = extend.materialize(u)
    method = _by_slices if is_matrix_product else _by_xla
    return _solve(method, u, v, find=find, shape=shape, groups=groups, window=window)


@_conv.def_batch
def _conv_batch(
    operands: Sequence[Array],
    mapped: Sequence[bool],
    *,
    find: str,
    shape: tuple[int, ...],
    groups: int,
    window: Window,
) -> Array:
    kernel_position = 1 if find == "y" else 0
    if find != "kernel" and not mapped[kernel_position]:
        # With one kernel, it is one more batch axis.
        return _conv(*operands, find=find, shape=shape, groups=groups, window=window)
    method = _by_slices if prod(window.shape) <= thresholds.SMALL_WINDOW else _by_xla
    axes = tuple(0 if is_mapped else None for is_mapped in mapped)
    solve = partial(_solve, method, find=find, shape=shape, groups=groups, window=window)
    return jax.vmap(solve, axes)(*operands)
