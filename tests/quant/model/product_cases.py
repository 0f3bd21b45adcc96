"""Layers that sum products, in every mix of kinds that a file can give them."""

import zlib
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.oracles import Op, Tensor, constant

DENSE, CONV, DEPTHWISE = "FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D"
TRANSPOSED, MATMUL = "TRANSPOSE_CONV", "BATCH_MATMUL"

_STRIDES = {"strideH": 2, "strideW": 1}

# The shapes of the input, the weights and the result, the weights' channel axis, and options.
# Eleven channels fill a vector of eight, and leave some over.
_LAYOUTS = {
    DENSE: ((1, 40, 6), (11, 6), (40, 11), 0, {}),
    CONV: ((1, 9, 8, 4), (11, 3, 2, 4), (1, 5, 8, 11), 0, _STRIDES),
    DEPTHWISE: ((1, 9, 8, 11), (1, 3, 2, 11), (1, 5, 8, 11), 3, _STRIDES | {"depthMultiplier": 1}),
    TRANSPOSED: ((1, 5, 7, 4), (11, 3, 2, 4), (1, 9, 7, 11), 0, _STRIDES),
    MATMUL: ((1, 2, 20, 6), (2, 6, 11), (1, 2, 20, 11), 2, {}),
}
_REFERENCES = {
    DENSE: reference.fully_connected,
    CONV: reference.conv,
    DEPTHWISE: reference.depthwise_conv,
    TRANSPOSED: reference.transpose_conv,
    MATMUL: reference.batch_matmul,
}
_ZERO_POINTS = {"int8": 3, "uint8": 130}


@dataclass
class Product:
    """One layer, whose scales make ties common.

    Attributes:
        kind: Its operator.
        x, weights, bias, result: Dtypes. The result's is that of `x` by default.
        per_channel: Whether the weights have a scale for each channel.
        computed: Those of "weights", "bias" and "shape" that another layer writes.
        zero_point: That of the weights, by default 128 for quantized uint8 and otherwise 0.
        shapes: Those of the input, the weights and the result, in place of the usual ones.
        options: More options.
    """

    kind: str
    x: str
    weights: str
    bias: str | None = None
    result: str | None = None
    per_channel: bool = True
    computed: tuple[str, ...] = ()
    zero_point: int | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.name = repr(self)
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        *shapes, axis, options = _LAYOUTS[self.kind]
        x_shape, w_shape, y_shape = self.shapes or shapes
        self.input = self._activation(x_shape, self.x, 0.03, "x")
        self.kernel = self._weights(rng, w_shape, axis)
        self.output = self._activation(y_shape, self.result or self.x, 0.03 * 2.0**-2, "y")
        named = {"weights": self.kernel, "shape": constant(list(y_shape))}
        if self.bias is not None:
            named["bias"] = self._bias(rng, y_shape[-1])
        self.ops = [_copy(named[role]) for role in self.computed]
        named |= {role: op.outputs[0] for role, op in zip(self.computed, self.ops, strict=True)}
        if self.kind == TRANSPOSED:
            operands = [named["shape"], named["weights"], self.input]
        else:
            operands = [self.input, named["weights"]]
        if self.bias is not None or self.kind == DENSE:
            operands.append(named.get("bias"))
        self.ops.append(Op(self.kind, operands, [self.output], **options | self.options))

    def draw(self, rng, batch):
        """A batch of inputs, of which few make the result clip."""
        shape = (batch, *self.input.shape[1:])
        if self.x == "float32":
            return np.float32(rng.normal(0.4, 1, shape) * rng.uniform(0.1, 3, (*shape[:-1], 1)))
        steps = rng.integers(-8, 9, shape) * (rng.choice([1, 201], shape) if "16" in self.x else 1)
        return (steps + self.input.zero_point).astype(self.x)

    def reference(self, x, weights):
        """The real result for a batch, without bias or activation."""
        op = self.ops[-1]
        ignored = ("asymmetricQuantizeInputs", "quantizedBiasType", "fusedActivationFunction")
        options = {name: value for name, value in op.options.items() if name not in ignored}
        operands = (self.output.shape, weights, x) if self.kind == TRANSPOSED else (x, weights)
        return _REFERENCES[self.kind](*operands, **options)

    def _activation(self, shape, dtype, scale, role):
        scale = None if dtype == "float32" else np.float32(scale)
        return Tensor(shape, dtype, scale, _ZERO_POINTS.get(dtype, 0), name=f"{role} {self.name}")

    def _weights(self, rng, shape, axis):
        limit = {"int4": 7, "int16": 3000}.get(self.weights, 60)
        usual = 128 if self.x == "uint8" else 0
        zero_point = usual if self.zero_point is None else self.zero_point
        codes = (rng.integers(-limit, limit + 1, shape) + zero_point).astype(
            jnp.dtype(self.weights)
        )
        scale = np.full(shape[axis] if self.per_channel else 1, 0.5 ** limit.bit_length())
        scale[1::3] *= rng.uniform(0.5, 1, len(scale[1::3]))
        if self.x == "float32":
            scale *= 0.9
        elif self.x == "int16" and not self.per_channel:
            scale *= 1.0001  # Which tells a short multiplier from a long one.
        axis = axis if self.per_channel else 0
        return constant(codes, np.float32(scale), zero_point, axis, name=f"weights {self.name}")

    def _bias(self, rng, channels):
        if self.bias == "float32":
            return constant(np.float32(rng.normal(size=channels)), name=f"bias {self.name}")
        codes = rng.integers(-99, 99, channels).astype(self.bias)
        return constant(codes, self.input.scale * self.kernel.scale, name=f"bias {self.name}")


def _copy(stored):
    """A layer that copies a constant, after which XNNPACK no longer knows it for one."""
    result = Tensor(stored.shape, stored.dtype, stored.scale, stored.zero_point, stored.axis)
    return Op("RESHAPE", [stored, constant(list(stored.shape))], [result])
