"""Positions, masks and branches that calibration never saw give the right values."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import quant
from tests.quant.convert.checking import assert_faithful, batch, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::quant.AccuracyWarning")]

X, W = batch(8), weights(8, 8)
ZEROS, STEPS = np.zeros(16, np.int32), np.arange(16, dtype=np.int32)
RATES = np.float32([0.3, 0.1, 0.03, 0.01])
TURNS = np.exp(1j * np.arange(512)[:, None] * RATES).astype(np.complex64)
TABLE = weights(512, 8) * np.arange(1, 513, dtype=np.float32)[:, None]


def rotary(x, p):
    c, s, u, v = jnp.cos(p[:, None] * RATES), jnp.sin(p[:, None] * RATES), x[:, :4], x[:, 4:]
    return jnp.concatenate([u * c - v * s, u * s + v * c], 1)


POSITIONS = {
    "a cosine": lambda x, p: abs(x) * jnp.cos(0.01 * p[:, None]),
    "a difference": lambda x, p: x - x * jnp.cos(0.01 * p[:, None]),
    "rotary": rotary,
    "a sum": lambda x, p: 0.1 * x[:, :4] + jnp.sin(p[:, None] * RATES),
    "a later matrix": lambda x, p: (0.1 * x[:, :4] + jnp.sin(p[:, None] * RATES)) @ W[:4],
    "complex": lambda x, p: (lax.complex(x[:, :4], x[:, 4:]) * jnp.asarray(TURNS)[p]).real,
    "a table": lambda x, p: x + jnp.asarray(TABLE)[p],
    "one-hot": lambda x, p: x + nn.one_hot(p, 512) @ TABLE,
}


@pytest.mark.parametrize("name", POSITIONS)
def test_positions(name, tmp_path):
    with warnings.catch_warnings():  # The data uses so little of some ranges that int8 won't do.
        warnings.filterwarnings("ignore", ".*got more bits")
        model = quant.convert(POSITIONS[name], [(X, STEPS % 2)])
    inputs = X, 200 + 20 * STEPS
    assert_faithful(model, POSITIONS[name], inputs, tmp_path / "m.tflite", 26, has_floats=True)


def test_far_positions_do_not_widen_what_grows_with_them():
    def fn(x, p):
        return x * jnp.cos(p[:, None]) + 0.1 * p[:, None]

    assert quant.compare(quant.convert(fn, [(X, STEPS)])(X, STEPS), fn(X, STEPS)).sqnr_db > 30


def test_recalibrating_keeps_the_room():
    model = quant.convert(rotary, [(X, STEPS % 2)]).recalibrate([(X, STEPS % 2)])
    assert quant.compare(model(X, 99 * STEPS), rotary(X, 99 * STEPS)).sqnr_db > 26


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("shown", [0, 1])
def test_a_float_mask_that_never_hid_anything(fill, shown):
    def fn(x, mask):
        return nn.softmax(x + (1.0 - mask if shown else mask) * fill)

    model = quant.convert(fn, [(X, np.full_like(X, shown))])
    mask = np.float32(np.arange(8) % 2 == STEPS[:, None] % 2)
    np.testing.assert_allclose(model(X, mask).dequantize(), fn(X, mask), atol=0.03)


def test_an_input_that_is_one_number_gets_a_warning():
    with pytest.warns(quant.AccuracyWarning, match="`input_1` is 0.5 in all the calibration"):
        quant.convert(lambda x, gain: x * gain, [(X, np.full_like(X, 0.5))])


def switch(x, k):
    return jax.vmap(lambda x, k: lax.switch(k, [jnp.tanh, jnp.exp, lambda x: 3 * x @ W], x))(x, k)


def nested(x, k):
    inner = jnp.where(k[:, None] % 2 == 1, jnp.exp(x), x)
    return jnp.where(k[:, None] > 4, inner, jnp.tanh(x))


# Each function, what chose in calibration, and what chooses in use.
BRANCHES = {
    "the second": (switch, ZEROS, ZEROS + 1),
    "the last": (switch, ZEROS, ZEROS + 2),
    "between two": (switch, 2 * (STEPS % 2), ZEROS + 1),
    "nested": (nested, ZEROS, ZEROS + 7),
    "a flag": (lambda x, f: jnp.where(f[:, None], jnp.tanh(x), 5 * x @ W), ZEROS == 0, ZEROS > 0),
    "or zero": (lambda x, f: jnp.where(f[:, None], jnp.exp(x), 0) @ W, ZEROS > 0, ZEROS == 0),
    "cells": (lambda x, m: jnp.where(m, jnp.tanh(x), jnp.exp(x)), X < 9, X < 0),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_branches(name, tmp_path):
    fn, seen, unseen = BRANCHES[name]
    model = quant.convert(fn, [(X, seen)], precision="int8")
    assert_faithful(model, fn, (X, unseen), tmp_path / "model.tflite", 26)
