"""Which kernel each runtime runs, as data. A name's rules never change."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernels:
    """For each op whose arithmetic differs between runtimes, a key of the op's table of rules.

    Where a runtime has no kernel for an op or a dtype, it is given the nearest that exists.
    """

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


KERNELS = {
    "litert_reference": Kernels(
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
    ),
    "litert_xnnpack": Kernels(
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
    "tflite_micro": Kernels(
        mean="fixed_point",
        softmax="fixed_point",
        avg_pool="integer",
        bilinear="10_bit_step",
        nearest="multiply",
        concatenate="affine",
        logistic="fixed_point",
        tanh="fixed_point",
        hard_swish="float64_ratios",
        leaky_relu="fixed_point",
        relu6="clamp",
    ),
    "onnxruntime": Kernels(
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
