"""int16 tensors, and one layer of a live runtime on them."""

import numpy as np
import pytest

from quant import QParams
from tests.quant.ops.live import TFLITE, random_codes
from tests.quant.oracles import Op, Tensor, build_tflite, run_tflite

INT16 = np.dtype(np.int16)
EVERY_CODE = np.arange(-(2**15), 2**15).astype(INT16)[None]
_OTHERS = [pytest.param(runtime, marks=pytest.mark.slow) for runtime in TFLITE[1:]]
runtimes = pytest.mark.parametrize("runtime", [TFLITE[0], *_OTHERS])


def params(scale, runtime="litert_reference", zero_point=0, dtype=INT16):
    return QParams(scale, zero_point, dtype, runtime=runtime)


def tensor(q):
    return Tensor(q.shape, q.params.dtype, q.scale, q.zero_point)


def live(name, inputs, out, shape=None, constants=(), **options):
    """The codes that the runtime of `out` gives for one layer."""
    result = Tensor(shape or inputs[0].shape, out.dtype, out.scale, out.zero_point)
    op = Op(name, [*map(tensor, inputs), *constants], [result], **options)
    return run_tflite(build_tflite([op]), [q.values for q in inputs], out.runtime)[0]


def scales(rng, low, high, shape=()):
    """Scales whose logarithms to base 2 are spread evenly."""
    return np.float32(2.0 ** rng.uniform(low, high, shape))


def codes(rng, shape):
    """Codes of every magnitude, with the ends of the range among them."""
    x = random_codes(rng, shape, INT16) >> rng.integers(0, 14, (*shape[:-1], 1)).astype(INT16)
    x.flat[:2], x.flat[-2:] = -(2**15), 2**15 - 1
    return x


def assert_codes(q, expected, context=""):
    np.testing.assert_array_equal(q.values, expected, str(context), strict=True)
