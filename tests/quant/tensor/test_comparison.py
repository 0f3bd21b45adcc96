"""`compare` and `assert_close`."""

import jax
import numpy as np
import pytest

import quant
from quant import QArray, QParams


def numbers(actual, expected):
    return [float(x) for x in jax.tree.leaves(quant.compare(actual, expected))]


def test_equal_values_under_different_parameters_are_equal():
    a, b = QArray([2, 4, 6], QParams(0.5, 0)), QArray([11, 12, 13], QParams(1.0, 10, np.uint8))
    assert numbers(a, b) == [0, 0, np.inf, 1, 0]
    quant.assert_close(a, b, steps=0)
    with pytest.raises(AssertionError):
        quant.assert_close(a, QArray(a.values, QParams(1.0, 0)))


def test_codes_one_apart_are_exactly_one_step_apart():
    codes, params = np.arange(-128, 126, dtype=np.int8), QParams(0.1, -77)
    a, b, c = (QArray(codes + k, params) for k in range(3))
    assert quant.compare(a, b).max_steps == 1
    quant.assert_close(a, b)
    quant.assert_close(a.dequantize(), b)
    quant.assert_close(a, c, atol=0.1)
    with pytest.raises(AssertionError, match="254 of 254"):
        quant.assert_close(a, c, steps=1.99)


def test_steps_are_the_coarser_sides_in_each_channel():
    q = QArray([[0, 0]], QParams([1.0, 10.0], 0))
    assert quant.compare([[2.0, 10.0]], q).max_steps == 2
    assert quant.compare(QArray([[1, 10]], QParams(4.0, 0)), q).max_steps == 4
    with pytest.raises(AssertionError, match=r"1 of 2 .* \[0, 0\] is 0.0, expected 2.0"):
        quant.assert_close(q, [[2.0, 10.0]])


def test_clipped_is_the_share_outside_the_quantized_range():
    x = np.float32([-1000, -127.5, 127.5, 129])
    q = quant.quantize(x, QParams(1.0, 0))
    assert quant.compare(q, x).clipped == quant.compare(x, q).clipped == 0.5


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_ratios_hold_at_any_magnitude(size):
    *_, sqnr_db, cosine, _ = numbers(np.float32([3, 4.5]) * size, np.float32([3, 4]) * size)
    np.testing.assert_allclose([sqnr_db, cosine], [20, 27 / 5 / np.hypot(3, 4.5)], rtol=1e-5)


def test_zeros_empties_and_values_that_are_not_finite():
    for x in [[0.0, 0.0], [], [np.nan, np.inf]]:
        assert numbers(x, x) == [0, 0, np.inf, 1, 0]
        quant.assert_close(x, x)
    np.testing.assert_equal(numbers([1.0, 0.0], [0.0, 0.0]), [1, np.nan, -np.inf, 0, 0])
    q = quant.quantize([0.0, 1.0])
    assert np.isnan(numbers(q, [np.nan, 1.0])[:4]).all()
    for bad in [np.nan, np.inf]:
        with pytest.raises(AssertionError, match=r"Element \[0\]"):
            quant.assert_close(q, [bad, 1.0], steps=1000)


def test_between_floats_only_atol_counts():
    quant.assert_close([1.0], [1.25], atol=0.25)
    with pytest.raises(AssertionError):
        quant.assert_close([1.0], [1.25], steps=100)


def test_html_shows_every_number():
    table = quant.compare(QArray([1, 2], QParams(0.5, 0)), [0.5, 1.25])._repr_html_()
    assert "<th>max_error</th><th>max_steps</th>" in table
    assert "<td>0.25</td><td>0.5</td>" in table


def test_assert_close_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match=r"assert_close: .* one shape"):
        quant.assert_close([1.0, 1.0], [1.0])
    with pytest.raises(ValueError, match="negative"):
        quant.assert_close(1.0, 1.0, steps=-1)
    with pytest.raises(TypeError, match="must be known"):
        jax.jit(quant.assert_close)(1.0, 1.0)
