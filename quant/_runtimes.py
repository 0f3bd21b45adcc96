"""Each runtime's arithmetic, as data. A name's rules never change."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Runtime:
    """The rounding rules of one runtime.

    An op multiplies an integer by a ratio of scales in one of these ways:

    - `"double"`: by a 31-bit multiplier, rounding the product and then the shift after it.
    - `"single"`: by a short multiplier, rounding once with ties up.
    - `"float64"`: in float64, with ties away from zero.
    - `"float32"`: in float32, with ties to even.
    - `"offset"`: like `"float32"`, but the zero point is added before rounding.
    - `"fused"`: like `"offset"`, with fused multiply-adds on the raw codes.
    - `"real"`: there is no integer kernel, so dequantize, compute in float32 and quantize.

    Attributes:
        tie: Where quantizing a float sends a tie, as a mode of `xops.round`.
        reciprocal: Whether quantizing multiplies by `1 / scale` instead of dividing.
        bound: How a fused activation's bound becomes a code: a tie rule, or `"offset"`.
        matmul: The way of the dense layer.
        conv: The way of convolutions, depthwise or not.
        add: The way of sums.
        sub: The way of differences.
        mul: The way of elementwise products.
        requantize: The way of a change of parameters.
    """

    tie: str
    reciprocal: bool
    bound: str
    matmul: str
    conv: str
    add: str
    sub: str
    mul: str
    requantize: str


_REFERENCE = Runtime(
    tie="half_away",
    reciprocal=False,
    bound="half_away",
    matmul="float64",
    conv="double",
    add="double",
    sub="double",
    mul="double",
    requantize="double",
)

RUNTIMES = {
    "litert_reference": _REFERENCE,
    "litert_xnnpack": Runtime(
        tie="half_even",
        reciprocal=True,
        bound="offset",
        matmul="float32",
        conv="float32",
        add="single",
        sub="single",
        mul="float32",
        requantize="single",
    ),
    "tflite_micro": replace(_REFERENCE, matmul="double"),
    "onnxruntime": Runtime(
        tie="half_even",
        reciprocal=False,
        bound="half_even",
        matmul="float32",
        conv="float32",
        add="fused",
        sub="real",
        mul="offset",
        requantize="real",
    ),
}
