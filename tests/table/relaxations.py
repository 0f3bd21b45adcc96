"""Relaxations against their formulas in float64, and the identities with a chosen gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.table.binning import digitize, edge_errors, edges
from tests.table.spec import Case, Entry, Raises, draw


def steps(x, bins, temperature):
    """The sigmoid of each value at each edge."""
    x, bins = x.astype(np.float64), bins.astype(np.float64)
    sign = -1 if bins.size and bins[0] > bins[-1] else 1
    return (1 + np.tanh(sign * (x[..., None] - bins) / temperature / 2)) / 2


def soft_digitize(x, bins, temperature, hard=False):
    return (digitize(x, bins) if hard else steps(x, bins, temperature).sum(-1)).astype(x.dtype)


def soft_histogram(x, bins, temperature):
    return -np.diff(steps(x.ravel(), bins, temperature)).sum(0).astype(x.dtype)


def _clipping_twin(x, limit):
    identity = jax.custom_vjp(lambda x, limit: x)
    identity.defvjp(
        lambda x, limit: (x, limit),
        lambda limit, ct: (jnp.sign(ct) * jnp.minimum(abs(ct), limit), None),
    )
    return identity(x, limit)


_ERRORS = [
    *edge_errors(temperature=1.0),
    Raises(ValueError, "must be positive", Case(draw(2), edges(2), temperature=0)),
    Raises(ValueError, "must be a scalar", Case(draw(2), edges(2), temperature=[1, 2])),
]

ENTRIES = [
    Entry(
        "xops_grad.soft_digitize",
        soft_digitize,
        [
            Case(draw(4, 5), edges(6), temperature=0.7),
            Case(draw(9), edges(40, falling=True), temperature=2),
            Case(draw(9), edges(4, falling=True), temperature=2, hard=True),
            Case(draw(0), edges(2), temperature=1),
            Case(draw(), edges(0), temperature=1),
        ],
        _ERRORS,
    ),
    Entry(
        "xops_grad.soft_histogram",
        soft_histogram,
        [
            Case(draw(4, 5), edges(6), temperature=0.7),
            Case(draw(90), edges(40, falling=True), temperature=2),
            Case(draw(0), edges(2), temperature=1),
            Case(draw(), edges(1), temperature=1),
        ],
        _ERRORS,
        batch=(),
    ),
    Entry(
        "xops_grad.scale_gradient",
        lambda x, factor: x,
        [Case(draw(4, 5), draw(5)), Case(draw(0), 2.0), Case([1, 2], 0.5)],
        [Raises(ValueError, "must broadcast", Case(draw(2), draw(3, 2)))],
        exact=True,
        twin=lambda x, factor: x * jax.lax.stop_gradient(factor),
    ),
    Entry(
        "xops_grad.clip_gradient",
        lambda x, limit: x,
        [Case(draw(4, 5), draw(5, low=0.1, high=1)), Case(draw(0), 2.0), Case([1, 2], 0.5)],
        [
            Raises(ValueError, "must broadcast", Case(draw(2), draw(3, low=1))),
            Raises(ValueError, "zero or more", Case(draw(2), -1.0), traced=False),
        ],
        exact=True,
        twin=_clipping_twin,
        skips=("forward mode",),
    ),
]
