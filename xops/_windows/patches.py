"""Cutting an image into its windows, and adding windows back into an image."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from xops import extend
from xops._windows import geometry, tiling
from xops.extend import ArrayLike, Window
from xops.extend._host import magnitude, never_wraps
from xops.extend._window import Padding, PerAxis


@extend.public("x")
def unfold(
    x: ArrayLike,
    window: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    channels_first: bool = False,
) -> Array:
    """Each window of `x`: `out[*o, *k] = x[o * strides + k * dilation - padding]`.

    Padding is zero. The gradient is `fold` of the cotangent.

    Args:
        x: Array of shape `(*batch, *spatial, channels)`.
        window: A size for each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each.
        padding: `"valid"`, `"same"`, an int, or an int or `(before, after)` pair for each axis.
        dilation: The step between the cells of a window, for all axes or for each.
        channels_first: Whether `x` is `(*batch, channels, *spatial)`, and the result
            `(*batch, channels, *windows, *window)`.

    Returns:
        Array of shape `(*batch, *windows, *window, channels)` with the dtype of `x`.

    Examples:
        >>> xops.unfold(jnp.arange(1, 5)[:, None], (3,), 2, 1)[..., 0]
        Array([[0, 1, 2],
               [2, 3, 4]], dtype=int32)
    """
    x = jnp.asarray(x)
    layout = Window.over(
        "unfold", x.shape, window, strides, padding, dilation, channels_first=channels_first
    )
    geometry.check_padded("unfold", layout)
    if channels_first:  # Channels then count as a batch axis.
        return tiling.unfold(x[..., None], window=layout)[..., 0]
    return tiling.unfold(x, window=layout)


@never_wraps("patches", bound=lambda patches: patches.size * magnitude(patches))
@extend.public("patches")
def fold(
    patches: ArrayLike,
    size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "valid",
    *,
    dilation: PerAxis = 1,
    channels_first: bool = False,
) -> Array:
    """Add each patch into its window of an image of zeros. This is the transpose of `unfold`.

    It undoes `unfold` only where each cell lies in one window. For the mean of overlapping
    patches, divide by the `fold` of ones. Half precision accumulates in float32, integers wrap
    if a sum does not fit their dtype, and bools are combined by "or".

    Args:
        patches: Array of shape `(*batch, *windows, *window, channels)`.
        size: The image's size along each of the 1 to 3 spatial axes.
        strides: The step between windows, for all axes or for each.
        padding: As for `unfold`. What falls on the padding is dropped.
        dilation: The step between the cells of a window, for all axes or for each.
        channels_first: Whether `patches` is `(*batch, channels, *windows, *window)`, and the
            result `(*batch, channels, *size)`.

    Returns:
        Array of shape `(*batch, *size, channels)` with the dtype of `patches`.

    Examples:
        >>> xops.fold(jnp.array([[1, 2, 3], [10, 20, 30]])[..., None], (4,))[:, 0]
        Array([ 1, 12, 23, 30], dtype=int32)
    """
    op, patches = "fold", jnp.asarray(patches)
    is_sized = isinstance(size, tuple) and all(type(n) is int and n >= 0 for n in size)
    if not is_sized or not 1 <= len(size) <= 3:
        raise ValueError(
            f"{op}: `size` must be a tuple of 1 to 3 sizes, one for each spatial axis, got "
            f"{size!r}. Write (28, 28) for a 28x28 image."
        )
    rank = len(size)
    if patches.ndim <= 2 * rank:
        raise ValueError(
            f"{op}: `patches` must have {rank} axes of windows, {rank} of their cells and a "
            f"channel axis, got patches.shape={patches.shape}. Reshape them as `unfold` gives them."
        )
    inner = (patches.shape if channels_first else patches.shape[:-1])[-2 * rank :]
    layout = Window.over(op, (*size, 1), inner[rank:], strides, padding, dilation)
    geometry.check_padded(op, layout)
    if inner[:rank] != layout.output:
        raise ValueError(
            f"{op}: `patches` must hold {layout.output} windows, as `unfold` gives for size={size} "
            f"and a window of {layout.shape}, got {inner[:rank]} in patches.shape={patches.shape}. "
            "Check `strides`, `padding` and `channels_first`."
        )
    if channels_first:
        return tiling.fold(patches[..., None], window=layout)[..., 0]
    return tiling.fold(patches, window=layout)
