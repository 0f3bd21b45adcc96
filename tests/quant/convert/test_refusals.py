"""A refusal names what the user wrote, once, with the cause and what to write instead."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quant
import xops
from tests.quant.convert.checking import batch

X, FLAGS = batch(4, 4), np.arange(16) % 2 == 0

CASES = [
    (lambda x, _: jnp.median(x, 1), "jnp.median", "no layer sorts"),
    (lambda x, _: jnp.percentile(x, 30, axis=1), "jnp.percentile", "no layer sorts"),
    (lambda x, _: jnp.take_along_axis(x, x.argsort(1), 1), "x.argsort", "no layer sorts"),
    (lambda x, _: lax.top_k(x, 2)[0], "lax.top_k", "`argmax` convert"),
    (lambda x, _: lax.while_loop(jnp.any, jnp.floor, x), "lax.while_loop", "with `lax.scan`"),
    (lambda x, flag: lax.cond(flag[0], jnp.tanh, abs, x), "lax.cond", "`jax.vmap` it"),
    (lambda x, _: jnp.linalg.inv(x), "jnp.linalg.inv", "solves or factors"),
    (lambda x, _: jnp.linalg.det(x), "jnp.linalg.det", "solves or factors"),
    (lambda x, _: x.prod(1), "x.prod", "a sum of `log`"),
    (lambda x, _: x % 2, "x % 2", "jnp.floor(x / y)"),
    (lambda x, _: xops.remainder(x, 2), "xops.remainder", "jnp.floor(x / y)"),
    (lambda x, _: xops.round(x, mode="half_up"), "xops.round", "ties to even"),
    (lambda x, _: xops.quantile(x, 0.3, axis=1), "xops.quantile", "no layer sorts"),
    (lambda x, flag: xops.gather_nd(X[0], 1 * flag[:, None]), "xops.gather_nd", "`table[ids]`"),
    (lambda x, _: jnp.interp(x, X[0, 0], X[0, 1]), "jnp.interp", "shifted relus"),
    (lambda x, _: lax.map(jnp.tanh, x), "lax.map", "Use `jax.vmap`"),
    (lambda x, _: x - x.mean(), "x.mean", "Keep to the other axes"),
    (lambda x, _: jax.pure_callback(np.sin, x, x), "jax.pure_callback", "cannot call Python"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "name", "advice"), CASES, ids=[name for _, name, _ in CASES])
def test_a_call_is_refused_once_by_its_name(fn, name, advice):
    with pytest.raises(ValueError, match="cannot convert") as caught:
        quant.convert(fn, [(X, FLAGS)])
    reason, _source = str(caught.value).splitlines()
    place = f"{__file__}:{fn.__code__.co_firstlineno}"
    assert reason.startswith(f"convert: cannot convert `{name}` at {place}: ") and advice in reason


def test_a_line_shows_once():
    with pytest.raises(ValueError, match=r"(?s)2 operations.*`jnp.sort` at.*Also `jnp.prod`") as e:
        quant.convert(lambda x: jnp.prod(jnp.sort(x), 1), [X])
    assert str(e.value).count(__file__) == 1


def test_a_function_without_source_is_named_too():
    with pytest.raises(ValueError, match="cannot convert `median` at <string>:1"):
        quant.convert(eval("lambda x: jnp.median(x, 1)"), [X])
