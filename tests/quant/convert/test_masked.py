"""The extremes and logarithms of masked logits, which spend no codes on the fill."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn

import quant
from tests.quant.convert.checking import assert_faithful, batch

pytestmark = pytest.mark.slow

X = batch(4, 6)
MASK = np.random.default_rng(0).random(X.shape) < 0.5
MASK[..., 3] = True
LEAST = np.finfo(np.float32).min

SPELLINGS = {
    "-inf": lambda x, m: jnp.where(m, x, -jnp.inf),
    "-1e9 first": lambda x, m: jnp.where(~m, -1e9, x),
    "least": lambda x, m: jnp.where(m, x, LEAST),
    "added": lambda x, m: x + jnp.where(m, 0, -jnp.inf),
    "a product": lambda x, m: x + (1 - m.astype(x.dtype)) * LEAST,
    "subtracted": lambda x, m: x - 1e9 * ~m,
    "a logarithm": lambda x, m: x + jnp.log(m.astype(x.dtype)),
    "constant": lambda x, _: x + np.where(np.tri(4, 6), 0, -1e9),
    "by column": lambda x, m: jnp.where(m[:, :1], x, -1e9),
}


def assert_shown_agree(got, want, sqnr_db):
    """Hidden cells, which are huge in `want`, must be far below the others."""
    got, want = np.asarray(quant.dequantize(got)), np.asarray(want)
    shown = want > -1e4
    assert quant.compare(got[shown], want[shown]).sqnr_db > sqnr_db
    assert (got[~shown] < -15).all()


@pytest.mark.parametrize("name", SPELLINGS)
def test_reductions(name, tmp_path):
    def fn(x, mask):
        def masked():
            return SPELLINGS[name](x, mask)

        return (
            masked().max(-1),
            masked().max((1, 2)),
            masked().argmax(-1),
            nn.logsumexp(masked(), 2),
        )

    model = quant.convert(fn, [(X, MASK)], precision="int8")
    assert_faithful(model, fn, (X, MASK), tmp_path / "model.tflite", 24)


@pytest.mark.parametrize("name", SPELLINGS)
def test_log_softmax(name):
    def fn(x, mask):
        logits = SPELLINGS[name](x, mask)
        return nn.log_softmax(logits), logits - nn.logsumexp(logits, -1, keepdims=True)

    model = quant.convert(fn, [(X, MASK)], precision="int8")
    for got, want in zip(model(X, MASK), fn(X, MASK), strict=True):
        assert_shown_agree(got, want, 22)


def test_a_temperature_or_a_reshape_may_follow_the_mask(tmp_path):
    def fn(x, mask):
        masked = jnp.where(mask, x, -1e9)
        return (
            jnp.exp(nn.log_softmax(masked / 0.7)),
            nn.softmax(masked.swapaxes(1, 2) * 2, 1),
            masked.reshape(len(x), -1).argmax(1),
            (-2 * jnp.where(~mask, LEAST, x)).min(-1),
        )

    model = quant.convert(fn, [(X, MASK)], precision="int8")
    assert_faithful(model, fn, (X, MASK), tmp_path / "model.tflite", 20)


def test_where_and_minima(tmp_path):
    def fn(x, mask):
        return (
            x.max(-1, where=mask, initial=-jnp.inf),
            x.min(-1, where=mask, initial=jnp.inf),
            jnp.where(mask, x, 1e9).argmin(-1),
            nn.logsumexp(x, -1, where=mask),
            jnp.exp(nn.log_softmax(x, where=mask)),
            jnp.log(jnp.exp(jnp.where(mask, x, -jnp.inf)).sum(-1)),
        )

    model = quant.convert(fn, [(X, MASK)], precision="int8")
    assert_faithful(model, fn, (X, MASK), tmp_path / "model.tflite", 20)


@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
def test_argmax_never_picks_a_hidden_cell(size):
    def fn(x, mask):
        return jnp.where(mask, x, -jnp.inf).argmax(-1)

    model = quant.convert(fn, [(size * X, MASK)], precision="int8")
    assert np.mean(model(size * X, MASK) == fn(X, MASK)) > 0.9
    np.testing.assert_array_equal(model(0 * X, MASK), MASK.argmax(-1))
    only_the_least = X.min(-1, keepdims=True) == X
    np.testing.assert_array_equal(model(size * X, only_the_least), X.argmin(-1))


def test_rows_that_are_all_hidden():
    def fn(x, mask):
        masked = jnp.where(mask, x, -jnp.inf)
        return (
            jnp.where(mask, x, -1e9).max(-1),
            masked.argmax(-1),
            nn.log_softmax(masked),
            nn.logsumexp(x, -1, where=mask),
            x.max(-1, where=mask, initial=-1),
        )

    mask = MASK & (np.arange(4) > 0)[:, None]
    model = quant.convert(fn, [(X, mask)], precision="float32")
    largest, place, logs, total, initial = jax.tree.map(lambda y: y[:, 0], model(X, mask))
    np.testing.assert_allclose(largest, X[:, 0].min(-1), atol=1e-5)
    np.testing.assert_allclose(logs, -np.log(6), atol=1e-5)
    assert not place.any() and (initial == -1).all()
    assert np.isfinite(total).all() and (total < -15).all()


def test_min_sqnr_db_goes_by_the_cells_that_are_shown():
    def fn(x, mask):
        return nn.log_softmax(x, where=mask)

    model = quant.convert(fn, [(X, MASK)], min_sqnr_db=50, io="float32")
    assert quant.compare(model(X, MASK)[MASK], fn(X, MASK)[MASK]).sqnr_db > 35


def test_a_fill_that_counts_is_refused():
    with pytest.raises(ValueError, match="would take all the codes"):
        quant.convert(lambda x, m: jnp.where(m, x, -1e9).min(-1), [(X, MASK)])


def test_the_logarithm_of_a_prior_is_no_mask(tmp_path):
    def fn(x, prior):
        return (x + jnp.log(prior)).max(-1)

    inputs = X, nn.sigmoid(X[::-1])
    assert_faithful(quant.convert(fn, [inputs]), fn, inputs, tmp_path / "model.tflite")
