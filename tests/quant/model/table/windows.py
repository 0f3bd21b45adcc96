"""Pools and resizes."""

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    CODES,
    OTHER,
    RELU6,
    UNIT,
    Case,
    X,
    moving,
)


def pool_cases():
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
    return [
        Case("padded", [X], **window),
        Case("valid", [X], padding="VALID", **window, **UNIT),
        Case("other parameters", [X], OTHER, dtypes=CODES, **window, **RELU6),
    ]


def resize_cases():
    return [
        Case("asymmetric", [X, [12, 4]]),
        Case("aligned corners", [X, [12, 4]], alignCorners=True),
        Case("half pixels", [X, [12, 4]], halfPixelCenters=True),
        Case("other parameters", [X, [3, 9]], OTHER, dtypes=CODES),
    ]


OPERATORS = {
    "AVERAGE_POOL_2D": moving(reference.average_pool, pool_cases(), steps=0.5),
    # A fused activation's bound is rounded to a code.
    "MAX_POOL_2D": moving(reference.max_pool, pool_cases(), steps=0.5),
    "RESIZE_BILINEAR": moving(reference.resize_bilinear, resize_cases(), steps=2),
    "RESIZE_NEAREST_NEIGHBOR": moving(reference.resize_nearest, resize_cases()),
}
