"""Operators for arithmetic, matrix products, reductions, activations, spectra and casts."""

from collections.abc import Mapping
from dataclasses import replace

from quant._graph import layers
from quant._graph.layers.base import require, require_sizes
from quant._graph.tensor import Shape, Tensor
from quant.tflite._operators.base import Operator, Options, with_settings

_ADDITIVE = ("activation", "pot_scale_int16")


class _Additive(Operator):
    """Files ask for shifts by default, but only int16 has a kernel for them."""

    def with_types(
        self, layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor
    ) -> layers.Layer:
        assert isinstance(layer, layers.Additive)
        return layer if result.kind == "int16" else replace(layer, shifts=False)


class _Cast(Operator):
    """Runtimes go by the tensors' types, and ignore those among the options."""

    def with_types(
        self, layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor
    ) -> layers.Layer:
        source, target = (
            (tensor.scale[0], tensor.zero_point[0]) if tensor.is_quantized else None
            for tensor in (operands["x"], result)
        )
        return layers.Cast(result.dtype.name, source, target)


class _Dense(Operator):
    """Blockwise weights have kernels of their own, even if a row is one block."""

    def with_types(
        self, layer: layers.Layer, operands: Mapping[str, Tensor], result: Tensor
    ) -> layers.Layer:
        assert isinstance(layer, layers.Dense)
        return replace(layer, blockwise=operands["weights"].block > 0)


class _Atan2(Operator):
    """LiteRT does not broadcast its inputs."""

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        require(shapes["a"] == shapes["b"], "the inputs must have one shape", *shapes.values())
        return super().to_layer(options, shapes)


class _RealFft(Operator):
    """LiteRT takes only powers of two, and gives wrong values for a width of 1."""

    def to_layer(self, options: Options, shapes: Mapping[str, Shape]) -> layers.Layer:
        lengths = options["lengths"]
        require_sizes("the lengths", lengths, 2, least=1)
        fits = all(length.bit_count() == 1 for length in lengths) and lengths[1] > 1
        require(fits, "the lengths must be powers of two, and the second at least 2", lengths)
        return super().to_layer(options, shapes)


def _binary(layer: type[layers.Layer]) -> Operator:
    return Operator(layer, ("a", "b"))


def _reducer(layer: type[layers.Layer]) -> Operator:
    return with_settings(layer, "axes", table="Reducer", options=("keep_dims",))


OPERATORS: dict[str, Operator] = {
    "ADD": _Additive(layers.Add, ("a", "b"), table="Add", options=_ADDITIVE),
    "SUB": _Additive(layers.Subtract, ("a", "b"), table="Sub", options=_ADDITIVE),
    "MUL": Operator(layers.Multiply, ("a", "b"), table="Mul", options=("activation",)),
    "DIV": Operator(layers.Divide, ("a", "b"), table="Div", options=("activation",)),
    "FLOOR_DIV": _binary(layers.FloorDivide),
    "FLOOR_MOD": _binary(layers.FloorModulo),
    "POW": _binary(layers.Power),
    "ATAN2": _Atan2(layers.Atan2, ("a", "b")),
    "SQUARED_DIFFERENCE": _binary(layers.SquaredDifference),
    "MAXIMUM": _binary(layers.Maximum),
    "MINIMUM": _binary(layers.Minimum),
    "PRELU": _binary(layers.Prelu),
    "ADD_N": Operator(layers.AddMany, inputs=None),
    "FULLY_CONNECTED": _Dense(
        layers.Dense,
        ("x", "weights", "bias"),
        optional=("bias",),
        table="FullyConnected",
        options=(
            "activation",
            "keep_num_dims",
            "asymmetric_quantize_inputs",
            "quantized_bias_type",
        ),
    ),
    "BATCH_MATMUL": Operator(
        layers.BatchMatMul,
        ("a", "b"),
        table="BatchMatMul",
        options=("adj_x", "adj_y", "asymmetric_quantize_inputs"),
    ),
    "NEG": Operator(layers.Negate),
    "ABS": Operator(layers.Absolute),
    "SIGN": Operator(layers.Sign),
    "SQUARE": Operator(layers.Square),
    "SQRT": Operator(layers.Sqrt),
    "RSQRT": Operator(layers.Rsqrt),
    "EXP": Operator(layers.Exp),
    "LOG": Operator(layers.Log),
    "SIN": Operator(layers.Sin),
    "COS": Operator(layers.Cos),
    "FLOOR": Operator(layers.Floor),
    "CEIL": Operator(layers.Ceil),
    "ROUND": Operator(layers.Round),
    "EQUAL": _binary(layers.Equal),
    "NOT_EQUAL": _binary(layers.NotEqual),
    "LESS": _binary(layers.Less),
    "LESS_EQUAL": _binary(layers.LessEqual),
    "GREATER": _binary(layers.Greater),
    "GREATER_EQUAL": _binary(layers.GreaterEqual),
    "LOGICAL_AND": _binary(layers.And),
    "LOGICAL_OR": _binary(layers.Or),
    "LOGICAL_NOT": Operator(layers.Not),
    "MEAN": _reducer(layers.Mean),
    "SUM": _reducer(layers.Sum),
    "REDUCE_PROD": _reducer(layers.Product),
    "REDUCE_MAX": _reducer(layers.Max),
    "REDUCE_MIN": _reducer(layers.Min),
    "REDUCE_ANY": _reducer(layers.AnyTrue),
    "REDUCE_ALL": _reducer(layers.AllTrue),
    "ARG_MAX": with_settings(layers.ArgMax, "axis", table="ArgMax"),
    "ARG_MIN": with_settings(layers.ArgMin, "axis", table="ArgMin"),
    "SOFTMAX": Operator(layers.Softmax, table="Softmax", options=("beta",)),
    "LOG_SOFTMAX": Operator(layers.LogSoftmax),
    "L2_NORMALIZATION": Operator(layers.L2Normalize, table="L2Norm", options=("activation",)),
    "TOPK_V2": with_settings(layers.TopK, "k"),
    "CUMSUM": with_settings(
        layers.CumulativeSum, "axis", table="Cumsum", options=("exclusive", "reverse")
    ),
    "LOGISTIC": Operator(layers.Logistic),
    "TANH": Operator(layers.Tanh),
    "HARD_SWISH": Operator(layers.HardSwish),
    "RELU": Operator(layers.Relu),
    "RELU6": Operator(layers.Relu6),
    "RELU_N1_TO_1": Operator(layers.ReluMinusOneToOne),
    "RELU_0_TO_1": Operator(layers.ReluZeroToOne),
    "LEAKY_RELU": Operator(layers.LeakyRelu, table="LeakyRelu", options=("alpha",)),
    "ELU": Operator(layers.Elu),
    "GELU": Operator(layers.Gelu, table="Gelu", options=("approximate",)),
    "RFFT2D": _RealFft(layers.RealFft, ("x", "lengths"), settings=("lengths",)),
    "COMPLEX_ABS": Operator(layers.Magnitude),
    "REAL": Operator(layers.RealPart),
    "IMAG": Operator(layers.ImaginaryPart),
    "CAST": _Cast(layers.Cast),
    "QUANTIZE": Operator(layers.Quantize),
    "DEQUANTIZE": Operator(layers.Dequantize),
}
