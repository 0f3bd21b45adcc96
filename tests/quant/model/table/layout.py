"""Reshaping, padding and joining."""

import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    CODES,
    OTHER,
    Case,
    Constant,
    Input,
    Operator,
    Scaled,
    Tied,
    X,
    Y,
    moving,
)

OPERATORS = {
    "RESHAPE": moving(
        reference.reshape,
        [
            Case("other parameters", [X], OTHER, newShape=[-1, 168]),
            Case("shape operand", [X, [1, -1, 8]]),
        ],
    ),
    "SQUEEZE": moving(
        lambda x, squeezeDims: x.squeeze(tuple(squeezeDims)),
        [
            Case("one axis", [Y], squeezeDims=[-3]),
            Case("other parameters", [Y], OTHER, dtypes=CODES, squeezeDims=[1, 3]),
        ],
    ),
    "EXPAND_DIMS": moving(
        lambda x, axis: np.expand_dims(x, axis.item()), [Case("negative axis", [X, -2])]
    ),
    "TRANSPOSE": moving(
        np.transpose,
        [
            Case("channels first", [X, [0, 3, 1, 2]]),
            Case("other parameters", [X, [0, 2, 1, 3]], OTHER, dtypes=CODES),
        ],
    ),
    "PAD": moving(
        np.pad,
        [
            Case("uneven", [X, [[0, 0], [1, 0], [2, 1], [0, 3]]]),
            Case("other parameters", [X, [[0, 0], [0, 1], [1, 0], [0, 0]]], OTHER, dtypes=CODES),
        ],
    ),
    "CONCATENATION": Operator(
        lambda *parts, axis: np.concatenate(parts, axis),
        [
            Case("repeated", [X, Constant((1, 2, 6, 4), tied=True), X], Tied(), axis=-3),
            Case("two inputs", [X, Input("z", (1, 7, 6, 2), tied=True)], Tied(), axis=3),
            # Only the uint8 kernel rescales.
            Case("in part", [X, Constant((1, 2, 6, 4)), X], Tied(), dtypes=[np.uint8], axis=-3),
            Case("rescaled", [Constant((1, 7, 1, 4)), X], Scaled(0.04), dtypes=[np.uint8], axis=2),
        ],
    ),
}
