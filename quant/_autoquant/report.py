"""`sensitivity`: which weights are harmed most by a scheme."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from quant._autoquant import products
from quant._autoquant.evaluating import Evaluator
from quant._autoquant.scheme import Schemes, check_schemes
from quant._autoquant.tracing import trace
from quant._autoquant.transforms import as_weights, choose
from quant._autoquant.weights import Value, Weight, real
from quant._jaxpr import AnyJaxpr
from quant._model import tables
from quant._tensor.dispatch import is_traced
from quant._tensor.qarray import Tree, qarrays


class Effect(NamedTuple):
    """What a scheme does to one weight.

    Attributes:
        nbytes: The weight's size once it is quantized.
        float_nbytes: Its size before.
        sqnr_db: The energy of its products over that of their error, in decibels. What all the
            channels of a row have in common is not counted, since a softmax or a layer norm would
            discard it. It is infinite if no product of the weight was run.
    """

    nbytes: int
    float_nbytes: int
    sqnr_db: float


class Sensitivity(tables.Table[Effect]):
    """The `Effect` on each weight by its path, worst first. It prints as a table."""

    _labels = 1

    def __init__(self, effects: Mapping[str, Effect]):
        order = sorted(effects, key=lambda path: np.nan_to_num(effects[path].sqnr_db, nan=-np.inf))
        super().__init__({path: effects[path] for path in order})

    def _rows(self) -> tables.Rows:
        return [["weight", "SQNR dB", "bytes", "float bytes"]] + [
            [path, f"{e.sqnr_db:.1f}", f"{e.nbytes:,}", f"{e.float_nbytes:,}"]
            for path, e in self.items()
        ]


def sensitivity(
    fn: Callable[..., Any], scheme: Schemes, params: Tree, *inputs: Tree
) -> Sensitivity:
    """Measure what `scheme` does to each weight's products, to find those to leave in float.

    `fn` runs once in float, and each product is also taken as `autoquant` would take it. So no
    error is passed from one to the next. Layers that a `scan` runs count together.

    Args:
        fn: See `autoquant`.
        scheme: See `autoquant`.
        params: The float parameters.
        *inputs: Typical ones.

    Returns:
        A mapping from each quantized weight's path to its `nbytes`, `float_nbytes` and `sqnr_db`,
        with the lowest `sqnr_db` first.

    Examples:
        >>> params = {"even": jnp.eye(4) + 0.1, "spiky": jnp.eye(4) + 0.1 * jnp.tri(4) * 90}
        >>> net = lambda p, x: x @ p["even"] @ p["spiky"]
        >>> list(quant.sensitivity(net, quant.Scheme(jnp.int4), params, jnp.arange(4.0)))
        ["['spiky']", "['even']"]
    """
    check_schemes("sensitivity", scheme)
    if qarrays(params) or is_traced((params, inputs)):
        raise TypeError(
            "sensitivity: the parameters must be floats, and they and the inputs known, got "
            "QArrays or traced values. Call it outside `jit`, before `quantize_weights`."
        )
    traced = trace("sensitivity", fn, params, inputs, {})
    choices = choose("sensitivity", traced, scheme)
    values = as_weights(traced, choices, keep_originals=True)
    measurer = _Measurer()
    measurer.run(traced.jaxpr, values)
    signal, noise = measurer.totals(len(traced.paths)).T
    with np.errstate(all="ignore"):
        decibels = np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))
    return Sensitivity(
        {
            traced.paths[i]: Effect(
                q.detach().nbytes, values[i].original.nbytes, float(decibels[i])
            )
            for i in choices
            if (q := values[i].quantized) is not None
        }
    )


class _Measurer(Evaluator):
    """Goes on with the float results, and adds up each weight's signal and noise on the host."""

    def __init__(self) -> None:
        super().__init__(attention=None)
        self._records: list[tuple[Sequence[int], np.ndarray]] = []

    def totals(self, count: int) -> np.ndarray:
        """The energies of signal and noise, for each of so many parameters."""
        jax.effects_barrier()
        totals = np.zeros((count, 2))
        for parameters, energies in self._records:
            totals[list(parameters)] += energies
        return totals

    def product(self, equation: JaxprEqn, operands: Sequence[Value]) -> Array:
        (exact,) = self._as_written(equation, operands)
        rounded = super().product(equation, operands)
        for i, x in enumerate(operands):
            if isinstance(x, Weight):
                self._add(x, exact, rounded, products.channel_axes(equation, i))
        return exact

    def look_up(self, equation: JaxprEqn, rows: Weight) -> Array:
        exact = real(rows, equation.outvars[0])
        if rows.quantized is not None:
            self._add(rows, exact, rows.quantized.dequantize(), [])
        return exact

    def keeping_derivative(
        self, equation: JaxprEqn, callee: AnyJaxpr, operands: list[Value]
    ) -> Sequence[Value]:
        return self.run(callee, operands)

    def _add(self, weight: Weight, exact: Array, rounded: Array, channels: Sequence[int]) -> None:
        signal, noise = (
            exact.astype(jnp.float32),
            rounded.astype(jnp.float32) - exact.astype(jnp.float32),
        )
        if any(exact.shape[axis] > 1 for axis in channels):
            signal, noise = (x - x.mean(channels, keepdims=True) for x in (signal, noise))
        # A callback reaches out of loops and branches, and from each device of a `shard_map`.
        jax.debug.callback(
            lambda energies: self._records.append((weight.parameters, np.array(energies))),
            jnp.stack([(signal**2).sum(), (noise**2).sum()]),
        )
