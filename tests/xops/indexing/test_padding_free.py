"""The padding-free example, against its dense block."""

import jax
import numpy as np

from examples import padding_free
from tests import helpers


def test_packed_block_matches_the_dense_one_on_real_tokens(rng):
    params = padding_free.init(jax.random.key(0), 32, 128)
    x, cotangent = rng.normal(size=(2, 3, 5, 32)).astype(np.float32)
    mask = np.arange(5) < np.array([[5], [0], [2]])

    def differentiate(block):
        result, pull = jax.vjp(block, params, x)
        return result, pull(cotangent)

    @jax.jit
    def both(mask):
        return (
            differentiate(lambda p, x: padding_free.packed_block(p, x, mask, 9)),
            differentiate(lambda p, x: padding_free.dense_block(p, x) * mask[..., None]),
        )

    with jax.default_matmul_precision("highest"):
        helpers.assert_near(*both(mask))


def test_main_reports_agreement(capsys):
    padding_free.main()
    lines = [line for line in capsys.readouterr().out.splitlines() if "difference" in line]
    assert len(lines) == 2
    assert all(float(line.split()[-1]) < 1e-3 for line in lines)
