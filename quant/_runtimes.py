"""Each runtime's arithmetic, as data. A name's rules never change."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Runtime:
    """The rounding rules of one runtime.

    Each field but the first three is a key of an op's table of rules. Where a runtime has no
    kernel for an op or a dtype, it is given the nearest that exists.

    The ops from `matmul` to `requantize` multiply an integer by a ratio of scales in these ways:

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
    mean: str
    softmax: str
    avg_pool: str
    bilinear: str
    nearest: str
    concatenate: str
    logistic: str
    tanh: str
    hard_swish: str
    leaky_relu: str
    relu6: str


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
    mean="fixed_point",
    softmax="fixed_point",
    avg_pool="integer",
    bilinear="10_bit_step",
    nearest="multiply",
    concatenate="affine",
    logistic="libm",
    tanh="libm",
    hard_swish="float32_ratios",
    leaky_relu="fixed_point",
    relu6="rescale",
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
        mean="affine",
        softmax="reciprocal",
        avg_pool="integer",
        bilinear="11_bit_weights",
        nearest="16_bit_step",
        concatenate="affine",
        logistic="float64",
        tanh="libm_shifted",
        hard_swish="float32_ratios",
        leaky_relu="8_bit_slopes",
        relu6="rescale",
    ),
    "tflite_micro": replace(
        _REFERENCE,
        matmul="double",
        logistic="fixed_point",
        tanh="fixed_point",
        hard_swish="float64_ratios",
        relu6="clamp",
    ),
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
        mean="float32",
        softmax="divide",
        avg_pool="float32",
        bilinear="10_bit_weights",
        nearest="divide",
        concatenate="float32",
        logistic="rational",
        tanh="libm",
        hard_swish="float32_ratios",
        leaky_relu="float32",
        relu6="rescale",
    ),
}
