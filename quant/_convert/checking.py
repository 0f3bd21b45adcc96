"""The last guard against a misread function: its float graph must compute the same."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from quant._convert.accuracy.simulation import simulate
from quant._convert.float_model import FloatModel


def check_against(
    fn: Callable[..., list[Array]], model: FloatModel, sample: Sequence[np.ndarray], lossy: bool
) -> None:
    """Raise a `ValueError` unless the model's outputs on a sample are those of `fn`.

    Where `fn` is `lossy`, a difference in a last bit can flip a whole step, so more is allowed.
    """
    with jax.default_matmul_precision("highest"):
        expected = fn(*map(jnp.asarray, sample))
    results = simulate(model, {}, [sample])
    actual = [results[name] for name in model.graph.outputs]
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if not np.isfinite(np.asarray(want, np.float64)).all():
            raise ValueError(f"convert: output {i} of `fn` is not finite on the first batch.")
        error = _relative_error(got, want)
        if not error <= (5e-2 if lossy else 1e-3):
            raise ValueError(
                f"convert: output {i} of the recognized graph differs from that of `fn` on the "
                f"first batch (relative error {error:.2g}). If `fn` has a custom primitive or "
                "depends on hidden state, rewrite it in plain operations."
            )


def _relative_error(actual: np.ndarray, expected: Array) -> float:
    got, want = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if got.shape != want.shape:
        return np.inf
    if jnp.issubdtype(actual.dtype, jnp.integer):
        return float(np.mean(got != want)) / 10  # A near tie may fall either way.
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-30))
