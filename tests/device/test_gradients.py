"""Every op's gradient as a GPU computes it. The laws hold the CPU's to finite differences."""

import jax
import pytest

from tests import helpers
from tests.table import ENTRIES
from tests.test_laws import each, first_call, pull_back

pytestmark = pytest.mark.slow


def has_floats(entry):
    return any(x.dtype.kind == "f" for x in first_call(entry)[1])


@each([entry for entry in ENTRIES if has_floats(entry)])
def test_the_gradient_is_the_cpus(entry):
    f, arrays = first_call(entry)
    gradient = jax.jit(lambda *xs: pull_back(f, xs))
    platform = "tpu" if jax.default_backend() == "tpu" else "cuda"
    actual, expected = (helpers.run_lowering(gradient, p, *arrays) for p in (platform, "cpu"))
    helpers.assert_near(actual, expected)
