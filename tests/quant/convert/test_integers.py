"""Integers are right at values that calibration did not see, in every runtime."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, layers, weights
from tests.quant.oracles import TFLITE_RUNTIMES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

SEEN = np.arange(16, dtype=np.int32) % 4 + 1
UNSEEN = np.int32([0, 5, 6, 7, 255, 280, 300, 50256, 2**31 - 1, -1, -2, -6, -7, -300, -(2**31)])
TABLE = jnp.asarray(weights(6, 4))


def assert_right(cases, seen, unseen, path, **options):
    """Each output is right for each example by itself. Integers are exact."""
    fn = jax.jit(lambda *xs: [case(*xs) for case in cases])
    model = quant.convert(fn, [seen], **options)
    outputs = jax.tree.leaves(model(*unseen), lambda y: isinstance(y, quant.QArray))
    for i, (got, want) in enumerate(zip(outputs, fn(*unseen), strict=True)):
        if want.dtype == np.int32:
            np.testing.assert_array_equal(got, want, f"case {i}", strict=True)
        else:
            real = got.dequantize() if isinstance(got, quant.QArray) else got
            np.testing.assert_allclose(real, want, 0, 0.03 * abs(want).max(), err_msg=f"case {i}")
    assert_faithful(model, fn, unseen, path / "model.tflite", has_floats="io" in options)
    return model


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_arithmetic_is_exact(runtime, tmp_path):
    cases = [
        lambda n: n + 1,
        lambda n: 3 - 70001 * n,
        lambda n: n % 5,
        lambda n: n // -3,
        lambda n: 1000 // n + 1000 % n + lax.div(n, n + 1) + lax.rem(n, n - 5),
        lambda n: abs(n) + jnp.sign(n) * n**3,
        lambda n: jnp.clip(n, -3, 290),
        lambda n: jnp.where((n > 2.5) & (n != 50256) | ~(n >= -6.5), n, -n),
        lambda n: (n.astype(float) * n.astype(float) - 9 > 0).astype(int),
        lambda n: ((n > 0) ^ (n < 300)).astype(int),
        lambda n: jnp.stack([n, n - 1, jnp.full_like(n, 2**24 + 1)], 1).repeat(2, 1),
        lambda n: (n[:, None, None] + np.arange(6).reshape(2, 3)).swapaxes(1, 2),
    ]
    assert_right(cases, (SEEN,), (UNSEEN,), tmp_path, runtime=runtime)


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_masks_from_lengths_and_ids(runtime, tmp_path):
    x = np.tile(np.linspace(-1, 1, 300, dtype=np.float32), (16, 1))
    cases = [
        lambda x, n: x * (jnp.arange(300) < n[:, None]),
        lambda x, n: x * (jnp.arange(300.0) < n[:, None]),
        lambda x, n: x * (n != 50256)[:, None],
        lambda x, n: ((n == 280) | (n < 0)).astype(float),
        lambda x, n: jnp.where(n[:, None] > 0, x, 0.5),
        lambda x, n: nn.one_hot(n, 2000),
    ]
    assert_right(cases, (x, SEEN), (x[1:], UNSEEN), tmp_path, runtime=runtime)


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_ids_wrap_clamp_and_fill(runtime, tmp_path):
    cases = [
        lambda n: TABLE[n],
        lambda n: jnp.take(TABLE, n, 0, mode="wrap"),
        lambda n: jnp.take(TABLE, n, 0, mode="clip"),
        lambda n: jnp.take(TABLE, n, 0, fill_value=0),
        lambda n: jnp.take(TABLE, n, 1, fill_value=0.5).T,
        lambda n: TABLE[n[:, None] + jnp.arange(3)],
        lambda n: TABLE[n, n % 3],
        jax.vmap(lambda n: lax.dynamic_slice_in_dim(TABLE, n, 2)),
    ]
    seen = np.arange(16, dtype=np.int32) % 6
    assert_right(cases, (seen,), (UNSEEN,), tmp_path, runtime=runtime)


def test_a_lookup_that_gives_nan_reads_the_nearest_row():
    model = quant.convert(lambda n: jnp.take(TABLE, n, 0), [SEEN], precision="float32")
    np.testing.assert_array_equal(model(np.int32([-9, -1, 6])), TABLE[np.array([0, 5, 5])])


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_position_ids_and_counts(runtime, tmp_path):
    def roberta(ids):
        mask = (ids != 1).astype(int)
        return jnp.cumsum(mask, 1) * mask + 1

    cases = [
        roberta,
        lambda ids: jnp.maximum(jnp.cumsum(ids != 1, 1) - 1, 0),
        lambda ids: lax.cumsum(ids, 1, reverse=True),
        lambda ids: (ids != 1).sum(1) - 1,
        lambda ids: (jnp.cumsum((ids != 1).astype(float), 1) - 1).astype(int),
        lambda ids: (ids != 1).astype(float).sum(1),
        lambda ids: jnp.pad(ids, [(0, 0), (1, 0)], constant_values=50256),
        lambda ids: ids.max(1) - ids.min(1),
        lambda ids: (ids == 1).any(1) + 2 * (ids > 0).all(1),
        lambda ids: jnp.asarray(weights(1102, 2))[roberta(ids)],
    ]
    ids = np.random.default_rng(0).integers(2, 2**20, (4, 1100), np.int32)
    seen, unseen = (
        np.where(np.arange(1100) < np.array(lengths)[:, None], ids, 1)
        for lengths in ([2, 3, 4, 5], [0, 257, 1099, 1100])
    )
    assert_right(cases, (seen,), (unseen,), tmp_path, runtime=runtime)


@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_masks_work_though_calibration_had_no_padding(dtype, tmp_path):
    cases = [
        lambda x, m: nn.softmax(x + (1.0 - m[:, None]) * jnp.finfo(x.dtype).min),
        lambda x, m: nn.softmax((x - 1e9 * (m[:, None] == 0)) / 2),
        lambda x, m: nn.softmax(jnp.where(m[:, None] == 0, -1e9, x)),
        lambda x, m: x * m[..., None] + (1 - m[..., None]) * x[:, ::-1],
        lambda x, m: x + jnp.where(m[..., None] == 0, x[:, ::-1], 0),
        lambda x, m: x + 0.4 * (m[..., None] == 0),
    ]
    x, mask = np.tanh(batch(6, 6)), (np.arange(6) < SEEN[:, None]).astype(dtype)
    assert_right(cases, (x, np.ones_like(mask)), (x, mask), tmp_path)


def first(n):
    return (jnp.arange(300) < n[:, None])[..., None]


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
@pytest.mark.parametrize("lengths", [(10, 128), (300, 301)], ids=["short", "whole"])
def test_a_masked_mean_is_right_at_every_length(lengths, runtime, tmp_path):
    cases = [
        lambda x, n: x.mean(1, where=first(n)),
        lambda x, n: x.mean((1, 2), where=first(n)),
        lambda x, n: x.var(1, where=first(n)),
        lambda x, n: (x * first(n)).sum(1) / n[:, None],
        lambda x, n: (x * first(n)).sum(1) * (1 / n[:, None]),
        lambda x, n: (x * first(n) / n[:, None, None]).sum(1),
        lambda x, n: (x * (first(n) / n[:, None, None])).sum(1),
        lambda x, n: jnp.where(first(n), x, 0).sum(1) / jnp.maximum(first(n).sum(1), 1),
        lambda x, n: jnp.einsum("bld,bl->bd", x, first(n)[..., 0] * 1.0) / n[:, None],
        lambda x, n: (x * first(n)).sum(1) / n[:, None] @ weights(4, 3),
        lambda x, n: (x * first(n)).sum(1) @ weights(4, 3) / n[:, None],
    ]
    x = abs(batch(300, 4))
    seen = np.random.default_rng(0).integers(*lengths, 16, np.int32)
    unseen = np.int32([1, 1, 1, 2, 2, 2, 3, 4, 7, 20, 64, 128, 200, 280, 299, 300])
    model = quant.convert(
        lambda *xs: [case(*xs) for case in cases], [(x, seen)], runtime=runtime, precision="int8"
    )
    for i, (got, case) in enumerate(zip(model(x, unseen), cases, strict=True)):
        np.testing.assert_allclose(got.dequantize(), case(x, unseen), 0, 0.05, err_msg=f"case {i}")
    fn = jax.jit(lambda *xs: [case(*xs) for case in cases])
    assert_faithful(model, fn, (x, unseen), tmp_path / "model.tflite", 28, has_floats=True)


def test_a_mean_under_a_mask_of_floats_is_right_at_every_length(tmp_path):
    cases = [
        lambda x, m: (x * m).sum(1) / jnp.maximum(m.sum(1), 1),
        lambda x, m: (x * m).sum(1) / jnp.clip(m.sum(1), 1e-9),
    ]
    x = abs(batch(300, 4))
    seen, unseen = ((x, np.float32(first(n))) for n in (10 * SEEN, 6 ** (SEEN - 1)))
    assert_right(cases, seen, unseen, tmp_path, io="float32", precision="int8")


def test_pooled_embeddings_are_right_at_every_length(tmp_path):
    def pooled(ids):
        mask = (ids != 0)[..., None]
        return (
            (jnp.asarray(1 + 4 * weights(50, 8))[ids] * mask).sum(1) / mask.sum(1) @ weights(8, 3)
        )

    ids = np.random.default_rng(0).integers(1, 50, (16, 64), np.int32)
    seen, unseen = (ids * (np.arange(64) < n[:, None]) for n in (3 * SEEN + 4, 4 ** (SEEN - 1)))
    assert_right([pooled], (seen,), (unseen,), tmp_path, io="float32")


def test_integers_are_looked_up_and_searched(tmp_path):
    cases = [
        lambda ids: ids.argmax(1),
        lambda ids: (ids == 7).argmax(1),
        lambda ids: jnp.array([5, 2**30 + 1, -3])[ids],
        lambda ids: jnp.take_along_axis(ids, ids[:, :1], 1),
        lambda ids: ids.at[jnp.arange(len(ids)), ids[:, 0]].set(ids[:, 1]),
    ]
    assert_right(cases, (SEEN[1:].reshape(5, 3),), (UNSEEN.reshape(5, 3),), tmp_path)
    with pytest.raises(ValueError, match="this runtime has no ARG_MAX for int32"):
        quant.convert(cases[0], [SEEN.reshape(4, 4)], runtime="tflite_micro")


@pytest.mark.parametrize("runtime", TFLITE_RUNTIMES)
def test_floats_from_integers(runtime, tmp_path):
    x, n = batch(4), np.int32([-300, -4, -3, 3, 280, 1000, 50256, 7] * 2)
    cases = [
        lambda x, n: n.astype(float),
        lambda x, n: jnp.tanh(n / 300),
        lambda x, n: jnp.sin(n[:, None] * np.float32([1, 0.1, 0.01, 0.001])),
        lambda x, n: x / n[:, None],
        lambda x, n: x + jnp.cos(n)[:, None],
    ]
    seen = np.tile(x, (8, 1)), np.arange(1, 9, dtype=np.int32).repeat(16)
    model = assert_right(cases, seen, (x, n), tmp_path, runtime=runtime, io=None)
    np.testing.assert_array_equal(model.recalibrate([seen])(x, n)[0], n)


def test_huge_integers_saturate_where_they_meet_codes(tmp_path):
    def fn(x, n):
        return jnp.tanh(x + n)

    x = batch()
    assert_right([fn], (x, SEEN * 5 - 12), (x[1:], UNSEEN), tmp_path)


def test_a_position_among_pixels_is_no_pixel(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 300), np.uint8)
    cases = [lambda x: x.argmax(1) + 1, lambda x: x.argmin(1) / 300]
    assert_right(cases, (pixels[:8],), (pixels,), tmp_path, io="float32")


def test_bytes_that_are_compared_are_no_pixels(tmp_path):
    cases = [lambda x, n: x * (jnp.arange(6) < n[:, None])]
    x, n = np.tile(batch(1), 6), np.uint8([0, 5, 6, 200] * 4)
    model = assert_right(cases, (x, SEEN.astype(np.uint8)), (x, n), tmp_path)
    assert "LESS" in layers(model)
