"""What each layer type is. Reading, writing, running and converting all go by this table."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import xops
from quant import _ops
from quant._model import computations as compute
from quant._model import shapes
from quant._model.graph import Shape
from quant._ops import activations, normalizing, resizing
from quant._tensor.qarray import dequantize

_CODES = ("int8", "uint8")
_KEPT = {dtype: (dtype,) for dtype in ("float32", *_CODES)}


@dataclass(frozen=True)
class LayerType:
    """A kind of layer, under LiteRT's name for it.

    Attributes:
        shape: Gives the output's shape from the inputs' shapes and the options.
        real: Computes on float arrays, without the fused activation.
        integer: Computes on `QArray`s, taking `out` unless the output is the "input's". `None`
            if `real` does that too.
        table: The name of LiteRT's table of options.
        options: The options in that table that matter.
        settings: The options that LiteRT passes as constant operands, after the input.
        arity: How many other operands there may be.
        channel_axis: If the operands are an input, weights and a bias, the weights' output axis.
        output: Its parameters: its "own"; the "input's"; "shared" with all inputs in a converted
            model; or a fixed int8 scale and zero point there.
        dtypes: For each dtype of the input, those that the output may have.
        version: The operator version that LiteRT's int8 kernel needs.
    """

    shape: Callable[..., Shape]
    real: Callable[..., Any]
    integer: Callable[..., Any] | None = None
    table: str = ""
    options: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    arity: Collection[int] = (1,)
    channel_axis: int = -1
    output: str | tuple[float, int] = "own"
    dtypes: Mapping[str, Sequence[str]] = field(default_factory=lambda: _KEPT)
    version: int = 2

    @property
    def weighted(self) -> bool:
        return self.channel_axis >= 0


_weighted = partial(LayerType, arity=(2, 3))
_elementwise = partial(LayerType, shapes.unchanged)
_moving = partial(LayerType, output="input's", dtypes=_KEPT | {t: (t,) for t in ("int32", "int64")})
_resize = partial(
    LayerType,
    shapes.resize,
    options=("align_corners", "half_pixel_centers"),
    settings=("size",),
    output="input's",
    version=3,
)
_WINDOW = ("strides", "padding", "activation")


def _binary(real: Callable[..., Any], integer: Callable[..., Any], table: str) -> LayerType:
    both = map(compute.broadcasting, (real, integer))
    return LayerType(shapes.broadcast, next(both), next(both), table, ("activation",), arity=(2,))


def _pool(real: Callable[..., Any], integer: Callable[..., Any]) -> LayerType:
    options = ("window", *_WINDOW)
    return LayerType(
        shapes.pool, real, compute.activated(integer), "Pool2D", options, output="input's"
    )


def _reshaping(rule: Callable[..., Shape], **fields: Any) -> LayerType:
    return _moving(rule, compute.reshaping(rule), version=1, **fields)


LAYER_TYPES: dict[str, LayerType] = {
    "CONV_2D": _weighted(
        shapes.conv,
        compute.conv,
        compute.integer_conv,
        "Conv2D",
        (*_WINDOW, "dilation"),
        channel_axis=0,
        version=3,
    ),
    "DEPTHWISE_CONV_2D": _weighted(
        shapes.depthwise_conv,
        compute.depthwise,
        compute.integer_depthwise,
        "DepthwiseConv2D",
        (*_WINDOW, "dilation", "depth_multiplier"),
        channel_axis=3,
        version=3,
    ),
    "FULLY_CONNECTED": _weighted(
        shapes.dense,
        compute.dense,
        compute.integer_dense,
        "FullyConnected",
        ("activation", "keep_num_dims"),
        channel_axis=0,
        version=5,
    ),
    "ADD": _binary(jnp.add, _ops.add, "Add"),
    "SUB": _binary(jnp.subtract, _ops.sub, "Sub"),
    "MUL": _binary(jnp.multiply, _ops.mul, "Mul"),
    "AVERAGE_POOL_2D": _pool(xops.avg_pool, _ops.avg_pool),
    "MAX_POOL_2D": _pool(xops.max_pool, _ops.max_pool),
    "MEAN": LayerType(
        shapes.mean, compute.mean, compute.mean, "Reducer", ("keep_dims",), ("axes",)
    ),
    "SOFTMAX": LayerType(
        shapes.softmax,
        compute.softmax,
        normalizing.softmax_layer,
        "Softmax",
        ("beta",),
        output=(1 / 256, -128),
    ),
    "LOGISTIC": _elementwise(jax.nn.sigmoid, activations.logistic, output=(1 / 256, -128)),
    "TANH": _elementwise(jnp.tanh, activations.tanh, output=(1 / 128, 0)),
    "HARD_SWISH": _elementwise(jax.nn.hard_swish, activations.hard_swish, version=1),
    "RELU": _elementwise(jax.nn.relu, activations.relu),
    # TFLite Micro's kernel only clamps, whatever the output's parameters are.
    "RELU6": _elementwise(jax.nn.relu6, activations.relu6, output="shared"),
    "LEAKY_RELU": _elementwise(
        lambda x, alpha: jax.nn.leaky_relu(x, alpha),
        activations.leaky_relu,
        "LeakyRelu",
        ("alpha",),
    ),
    "RESHAPE": _reshaping(
        shapes.reshape, table="Reshape", options=("new_shape",), settings=("new_shape",)
    ),
    "SQUEEZE": _reshaping(shapes.squeeze, table="Squeeze", options=("squeeze_dims",)),
    "EXPAND_DIMS": _reshaping(shapes.expand_dims, settings=("axis",)),
    "TRANSPOSE": _moving(shapes.transpose, compute.transpose, settings=("permutation",)),
    "PAD": _moving(shapes.pad, compute.pad, settings=("widths",)),
    "CONCATENATION": LayerType(
        shapes.concatenation,
        compute.concatenate,
        compute.activated(compute.concatenate),
        "Concatenation",
        ("axis", "activation"),
        arity=range(1, 2**16),
        output="shared",
    ),
    "RESIZE_BILINEAR": _resize(compute.resize_bilinear, resizing.resize_bilinear, "ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _resize(resizing.resize_nearest, None, "ResizeNearestNeighbor"),
    "ARG_MAX": LayerType(
        shapes.arg_max,
        compute.arg_max,
        table="ArgMax",
        settings=("axis",),
        dtypes=dict.fromkeys(_KEPT, ("int32", "int64")),
    ),
    "QUANTIZE": _elementwise(
        lambda x: x, compute.integer_quantize, dtypes=dict.fromkeys(_KEPT, _CODES), version=1
    ),
    "DEQUANTIZE": _elementwise(lambda x: x, dequantize, dtypes=dict.fromkeys(_CODES, ("float32",))),
}
