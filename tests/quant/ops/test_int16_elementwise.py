"""Elementwise ops on int16 codes, against the live runtimes."""

import numpy as np
import pytest

import quant
from quant import QArray
from tests.quant.ops.int16 import EVERY_CODE, assert_codes, live, params, runtimes, scales


@runtimes
@pytest.mark.parametrize(
    ("source", "target"), [("int16", "int16"), ("int16", "int8"), ("int8", "int16")]
)
def test_requantize(runtime, source, target, rng):
    x = EVERY_CODE if source == "int16" else np.int8(EVERY_CODE[:, :256])
    for trial in range(9):
        zeros = (0, 0) if source == target else rng.integers(-128, 128, 2)
        scale, middle = (
            scales(rng, -12, -4),
            8 * (np.dtype(source).itemsize - np.dtype(target).itemsize),
        )
        ratio = scales(rng, middle - 2, middle + 2) if trial % 3 else 2.0 ** (middle + trial // 3)
        q = QArray(x, params(scale, runtime, zeros[0], source))
        out = params(scale * ratio, runtime, zeros[1], target)
        assert_codes(quant.requantize(q, out), live("QUANTIZE", [q], out))
