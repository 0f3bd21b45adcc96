"""Layers that change the dtype: quantize, dequantize and cast."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

import xops_grad
from quant._graph.layers.base import Elementwise, Result
from quant._graph.tensor import Shape
from quant._ops.quantize import quantize_layer, requantize
from quant._tensor.layout import fit
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray, assemble

_round = xops_grad.surrogate(jnp.round, lambda x: x)


class Quantize(Elementwise):
    """From floats to codes, or from codes to codes under other parameters."""

    label = "QUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: Array | QArray, *, out: QParams) -> QArray:
        return requantize(x, out) if isinstance(x, QArray) else quantize_layer(x, out)


class Dequantize(Elementwise):
    """From codes, or from constants of float16, to float32."""

    label = "DEQUANTIZE"

    def in_float(self, x: Array) -> Array:
        return x

    def in_integers(self, x: QArray, *, out: None) -> Array:
        return x.dequantize()

    def channel_axes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Container[int]]:
        return {"x": range(len(shapes["x"]))}


@dataclass(frozen=True)
class Cast(Elementwise):
    """`x` as `dtype`. A float is rounded towards zero and saturates, and an integer wraps around.

    A complex number loses its imaginary part. The layer reads and writes codes as if they were
    plain integers. Its float form gets real values, so it needs their parameters to find the codes.

    Attributes:
        dtype: The name of the result's dtype.
        source: The scale and zero point of `x`, if it is quantized.
        target: Those of the result.
    """

    label = "CAST"

    dtype: str = "float32"
    source: tuple[float, int] | None = None
    target: tuple[float, int] | None = None

    def in_float(self, x: Array) -> Array:
        held = self._held(x)
        if self.target is None:
            return held
        scale, zero_point = self.target
        return (held.astype(jnp.float32) - zero_point) * scale

    def in_integers(self, x: Result, *, out: QParams | None) -> Result:
        held = self._held(x.dequantize() if isinstance(x, QArray) else x)
        return held if out is None else assemble(held, fit(self.label, out, held.shape), None)

    def _held(self, x: Array) -> Array:
        """What a runtime holds for the result, from the real values of `x`."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        if jnp.iscomplexobj(x) and self.dtype != "complex64":
            x = x.real
        if self.source is not None:
            scale, zero_point = self.source
            codes = _round(x / scale) + zero_point
            x = codes if self.dtype == "float32" else codes.astype(jnp.int32)
        if jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
            x = jnp.where(jnp.isnan(x), jnp.inf, x)  # As in LiteRT.
        return x.astype(dtype)
