"""The interpolated int16 table, through LiteRT's EXP."""

import jax
import numpy as np

from quant import QArray, QParams
from quant._arithmetic import libm
from quant._ops.core.tables import interpolated, look_up
from tests.quant.ops.int16 import EVERY_CODE, live, params, scales

_EXP = interpolated(libm.expf)


def test_every_code_has_the_bits_of_litert(rng):
    exp = jax.jit(lambda x, out: look_up(_EXP, x, out))
    for _ in range(20):
        x, out = QArray(EVERY_CODE, params(scales(rng, -15, -11))), params(scales(rng, -15, -4))
        np.testing.assert_array_equal(exp(x, out), live("EXP", [x], out))


def test_parameters_may_vary_by_channel():
    scale = np.float32([[1e-4], [2e-4]])
    codes, out = np.tile(EVERY_CODE[:, ::37], (2, 1)), params(1e-3)
    both = look_up(_EXP, QArray(codes, QParams(scale, 0, np.int16)), params(np.full((1, 1), 1e-3)))
    expected = [live("EXP", [QArray(codes[:1], params(s))], out)[0] for s in scale[:, 0]]
    np.testing.assert_array_equal(both, expected)
