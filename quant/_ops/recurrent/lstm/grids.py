"""The known parameters of the codes that pass through an integer LSTM."""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._arithmetic import ratio32
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray


class Inner(NamedTuple):
    """The parameters of values that never leave the layer.

    Attributes:
        gate_scales: Of what each gate's layer norm takes, if there is one.
        gated_scale: Of the gated activation of the cell state.
        gated_zero_point: Of the same.
    """

    gate_scales: Mapping[str, float]
    gated_scale: float
    gated_zero_point: int


class Grid(NamedTuple):
    """A scale, a zero point, and the codes at which values are clamped."""

    scale: float
    zero_point: int = 0
    low: int = -(2**15)
    high: int = 2**15 - 1

    @classmethod
    def of(cls, params: QParams) -> "Grid":
        scale, zero_point = np.asarray(params.scale).item(), np.asarray(params.zero_point).item()
        return cls(scale, zero_point, params.qmin, params.qmax)

    def clipped(self, limit: float, scale: float) -> "Grid":
        """With codes up to `limit / scale` in size, counted from zero whatever the zero point."""
        steps = int(min(ratio32(limit, 1.0, scale).item(), self.high))
        return self._replace(low=-steps, high=steps) if limit else self

    def clamp(self, codes: Array) -> Array:
        return jnp.clip(codes, self.low, self.high)


def scale_of(q: QArray) -> float:
    """The one scale of an array."""
    return Grid.of(q._params).scale


def to_int16(x: Array) -> Array:
    """int32 values, saturated to the range of int16."""
    return jnp.clip(x, -(2**15), 2**15 - 1)
