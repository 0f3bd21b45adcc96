"""Convolutions and matrix products."""

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    NARROW,
    RELU,
    RELU6,
    UNIT,
    Bias,
    Case,
    Kernel,
    Operator,
    X,
)


def conv(name, kernel, *results, bias=True, **options):
    operands = [X, Kernel(kernel), Bias()] if bias else [X, Kernel(kernel)]
    return Case(name, operands, *results, **{"strideH": 1, "strideW": 1} | options)


def depthwise(name, kernel, *results, bias=True, **options):
    weights = Kernel(kernel, axis=3)
    operands = [X, weights, Bias(axis=3)] if bias else [X, weights]
    defaults = {"strideH": 1, "strideW": 1, "depthMultiplier": kernel[3] // X.shape[3]}
    return Case(name, operands, *results, **defaults | options)


OPERATORS = {
    "CONV_2D": Operator(
        reference.conv,
        [
            conv("strided", (5, 3, 2, 4), strideH=2, **RELU6),
            conv("dilated", (3, 2, 3, 4), NARROW, padding="VALID", dilationHFactor=2),
            conv("grouped pointwise", (6, 1, 1, 2), **UNIT),
            conv("grouped", (4, 2, 2, 2), strideW=2, dilationWFactor=2, **RELU),
            conv("no bias", (2, 3, 3, 4), bias=False, in_litert=False),
        ],
    ),
    "DEPTHWISE_CONV_2D": Operator(
        reference.depthwise_conv,
        [
            depthwise("multiplier", (1, 3, 3, 8), NARROW, strideH=2, strideW=2),
            depthwise("dilated", (1, 2, 2, 4), dilationWFactor=3, **RELU),
            depthwise("no bias", (1, 2, 3, 4), bias=False, padding="VALID", strideH=2, **RELU6),
        ],
    ),
    "FULLY_CONNECTED": Operator(
        reference.fully_connected,
        [
            Case("flattening", [X, Kernel((5, 168)), Bias()], **RELU),
            Case("no bias", [X, Kernel((5, 4)), None], NARROW, keepNumDims=True),
            Case("kept axes", [X, Kernel((3, 4)), Bias()], keepNumDims=True, **UNIT),
        ],
    ),
}
