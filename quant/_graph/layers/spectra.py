"""The Fourier transform, and the layers that make its complex numbers real."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from quant._graph.layers.base import Function, Layer, require, require_sizes
from quant._graph.tensor import Shape


@dataclass(frozen=True)
class RealFft(Layer):
    """The Fourier transform of the last two axes of a real `x`, as `numpy.fft.rfft2` gives it.

    Attributes:
        lengths: What those axes are first cropped to, or padded to with zeros. A transform of one
            axis has the lengths `(1, n)`.
    """

    label = "RFFT2D"

    lengths: Shape

    def shape(self, x: Shape) -> Shape:
        require(len(x) >= 2, "the input must have at least 2 axes", x)
        require_sizes("the lengths", self.lengths, 2, least=1)
        height, width = self.lengths
        return (*x[:-2], height, width // 2 + 1)

    def in_float(self, x: Array) -> Array:
        return jnp.fft.rfft2(x, self.lengths)

    def keeps_examples_apart(self, operand: str, shapes: Mapping[str, Shape]) -> bool:
        return len(shapes["x"]) > 2


class Magnitude(Function):
    """`abs(x)` of complex numbers."""

    label = "COMPLEX_ABS"
    of_floats = jnp.abs


class RealPart(Function):
    """`x.real`."""

    label = "REAL"
    of_floats = jnp.real


class ImaginaryPart(Function):
    """`x.imag`."""

    label = "IMAG"
    of_floats = jnp.imag
