"""The transposed convolution, as an ordinary one that multiplies no inserted zeros.

Along an axis with stride `s`, cell `q * s + r` of the uncropped result is the sum over `j` of
`x[q - j] * kernel[j * s + r]`. So the cells of each phase `r` are a convolution with every `s`-th
weight, and all the phases are the channels of one convolution.
"""

from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from quant._arithmetic.ratios import multiplier, ratio32
from quant._arithmetic.rescaling import by_short_multiplier, rounded_twice
from quant._numerics import AnyArray, at_rank, namespace, on_host
from quant._ops.core.operands import shared_params
from quant._ops.core.results import Activation
from quant._ops.core.rules import RuleTable, StandIn, eight_bit, int8_only, sixteen_bit
from quant._ops.linear import accumulator
from quant._ops.linear.accumulator import Accumulator, ByBias, Rule, check_length, takes_int64
from quant._ops.linear.bias import Bias, split_bias
from quant._products.float_conv import float_conv
from quant._products.integer_conv import convolve
from quant._tensor.params import QParams
from quant._tensor.qarray import QArray
from xops.extend import Window

_OP = "transposed_conv"


def transposed_conv(
    x: QArray,
    kernel: QArray,
    bias: Array | Bias | None,
    forward: Window,
    activation: Activation | None,
    out: QParams,
    delegated: bool,
) -> QArray:
    """The transpose of `conv` over the windows `forward`, with a kernel of `(*window, in, out)`.

    Unless it is `delegated`, XNNPACK leaves it to LiteRT's optimized kernel.
    """
    reach = prod(-(-n // stride) for n, stride in zip(forward.shape, forward.strides, strict=True))
    terms = reach * kernel.shape[-2]
    check_length(_OP, terms, x, kernel)
    rule = accumulator.find_rule(_OP, _RULES, x, kernel, out)
    if accumulator.runs_on_xnnpack(x) and not delegated:
        is_uint8 = x.params.dtype == np.uint8
        rule = ByBias.always(accumulator.by_16_codes if is_uint8 else accumulator.by_8_channels)
    x_zero = shared_params(_OP, "x", x, range(1, 4)).zero_point
    kernel_zero = shared_params(_OP, "kernel", kernel, range(3)).zero_point.ravel()
    phases, parts = Phases(forward), split_bias(_OP, bias, takes_int64(x))
    total = accumulator.sum_products(phases.of_codes, x.values, x_zero, kernel.values, kernel_zero)
    sums = Accumulator(total, terms, lambda leaf: leaf, lambda leaf: leaf)
    return accumulator.rescale_sums(
        _OP, rule, phases.of_floats, x, kernel, sums, parts, activation, out
    )


_INT16 = ByBias(int32=rounded_twice, int64=by_short_multiplier, absent=by_short_multiplier)

_RULES: RuleTable[Rule] = RuleTable(
    litert_reference=eight_bit(multiplier),
    litert_xnnpack=eight_bit(ratio32),
    tflite_micro=int8_only(multiplier),
    onnxruntime=eight_bit(ratio32),
    int16=sixteen_bit(
        _INT16,
        litert_xnnpack=_INT16._replace(int32=accumulator.by_8_channels),
        tflite_micro=ByBias.always(by_short_multiplier),
        onnxruntime=StandIn(_INT16),
    ),
)


class PhaseAxis(NamedTuple):
    """One spatial axis.

    Attributes:
        phases: How many there are: the stride, or fewer if the result ends within the first.
        taps: How many weights each phase has, with zeros after the last of the kernel's.
        padding: The cells of padding before and after the input.
        kept: The cells of the interleaved phases that are the result.
    """

    phases: int
    taps: int
    padding: tuple[int, int]
    kept: slice


@dataclass(frozen=True)
class Phases:
    """The transpose of a convolution of images whose windows are `forward`, without dilation.

    A kernel has shape `(height, width, in, out)`. Unless it `keeps_all` the phases of a stride,
    those that lie wholly after the result are left out.
    """

    forward: Window
    keeps_all: bool = False

    def of_floats(self, x: Array, kernel: Array) -> Array:
        """The transposed convolution of real values."""
        by_phase = jnp.asarray(self.sort(kernel, jnp.zeros(1, kernel.dtype)))
        return self._interleave(float_conv(x, by_phase, shape=by_phase.shape, window=self.window))

    def of_codes(
        self, x: AnyArray, x_zero: AnyArray, kernel: AnyArray, kernel_zero: AnyArray
    ) -> Array:
        """The int32 sums for `x - x_zero` and `kernel - kernel_zero`, which is a vector."""
        by_phase = self.sort(on_host(kernel), kernel_zero)
        if kernel_zero.size > 1:
            repeats = by_phase.shape[-1] // kernel_zero.size
            kernel_zero = namespace(kernel_zero).tile(kernel_zero, repeats)
        sums = convolve(x, x_zero, by_phase, kernel_zero, by_phase.shape, self.window)
        return self._interleave(sums)

    def sort(self, kernel: AnyArray, zero: AnyArray) -> AnyArray:
        """The kernel of the ordinary convolution, filled up with each channel's `zero`."""
        xp, (rows, columns) = namespace(kernel, zero), self.axes
        height, width, inputs, outputs = kernel.shape
        extra = (0, rows.taps * rows.phases - height), (0, columns.taps * columns.phases - width)
        widths = (*extra, (0, 0), (0, 0))
        is_weight = xp.pad(xp.ones((height, width, 1, 1), bool), widths)
        padded = xp.where(is_weight, xp.pad(kernel, widths), at_rank(zero, 4).astype(kernel.dtype))
        split = padded.reshape(rows.taps, rows.phases, columns.taps, -1, inputs, outputs)
        flipped = xp.flip(split, (0, 2)).transpose(0, 2, 4, 1, 3, 5)
        return flipped.reshape(rows.taps, columns.taps, inputs, -1)

    def _interleave(self, y: Array) -> Array:
        """The transposed convolution, from the ordinary one."""
        rows, columns = self.axes
        _, height, width, channels = y.shape
        channels //= rows.phases * columns.phases
        tiles = _reshape_images(y, height, width, rows.phases, columns.phases, channels)
        tiles = tiles.swapaxes(2, 3)
        whole = _reshape_images(tiles, height * rows.phases, width * columns.phases, channels)
        return whole[:, rows.kept, columns.kept]

    @property
    def window(self) -> Window:
        """The windows of the ordinary convolution."""
        taps, padding = [axis.taps for axis in self.axes], [axis.padding for axis in self.axes]
        return Window.over("its window", (*self.forward.output, 1), taps, 1, padding)

    @property
    def axes(self) -> list[PhaseAxis]:
        """The layout of the rows and of the columns."""
        return [self._axis(0), self._axis(1)]

    def _axis(self, i: int) -> PhaseAxis:
        forward = self.forward
        start, end = forward.padding[i][0], forward.padding[i][0] + forward.size[i]
        phases = forward.strides[i] if self.keeps_all else min(forward.strides[i], end)
        taps = ceil(forward.shape[i] / phases)
        # The uncropped result has a block of cells for each position of the ordinary convolution.
        skipped = min(start // phases, taps - 1)
        padding = taps - 1 - skipped, max(ceil(end / phases) - forward.output[i], 0)
        kept = slice(start - skipped * phases, end - skipped * phases)
        return PhaseAxis(phases, taps, padding, kept)


def _reshape_images(x: Array, *shape: int) -> Array:
    """Reshape all but the batch. JAX cannot always tell how that is split on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    by_batch = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    out_sharding = by_batch if sharding.mesh.explicit_axes else None
    return lax.reshape(x, (x.shape[0], *shape), out_sharding=out_sharding)
