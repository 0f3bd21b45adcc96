"""`sensitivity`: which weights are harmed most by a scheme."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from quant import _text_tables
from quant._autoquant import products
from quant._autoquant.autoquant import Choice, as_weights, choose
from quant._autoquant.evaluator import Evaluator
from quant._autoquant.scheme import Schemes, check_schemes
from quant._autoquant.traced_call import TracedCall, trace
from quant._autoquant.weight_finder import find_weights
from quant._autoquant.weights import Value, Weight, real
from quant._jaxpr.walker import AnyJaxpr
from quant._tensor.arguments import is_traced, qarrays
from xops import extend

_LARGE = 1024


class Effect(NamedTuple):
    """What a scheme does to one weight.

    Attributes:
        nbytes: The weight's size once it is quantized.
        float_nbytes: Its size before.
        sqnr_db: The energy of its products over that of their error, in decibels. What all the
            channels of a row have in common is not counted, since a softmax or a layer norm would
            discard it. If no product took the weight as it is, it is that of the weight itself.
    """

    nbytes: int
    float_nbytes: int
    sqnr_db: float


class Float(NamedTuple):
    """An array that stays in float: its size, and the reason."""

    nbytes: int
    reason: str


class Sensitivity(_text_tables.Table[Effect]):
    """The `Effect` on each weight by its path, worst first. It prints as a table.

    Attributes:
        floats: Each large array that stays in float, by its path, largest first.
    """

    _labels = 1

    def __init__(self, effects: Mapping[str, Effect], floats: Mapping[str, Float]):
        self.floats = dict(sorted(floats.items(), key=lambda item: -item[1].nbytes))
        order = sorted(effects, key=lambda path: np.nan_to_num(effects[path].sqnr_db, nan=-np.inf))
        super().__init__({path: effects[path] for path in order})

    def _rows(self) -> _text_tables.Rows:
        return [["weight", "SQNR dB", "bytes", "float bytes"]] + [
            [path, f"{e.sqnr_db:.1f}", f"{e.nbytes:,}", f"{e.float_nbytes:,}"]
            for path, e in self.items()
        ]

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *self._of_floats(_text_tables.as_text)])

    def _repr_html_(self) -> str:
        return "".join([super()._repr_html_(), *self._of_floats(_text_tables.as_html)])

    def _of_floats(self, lay_out: Callable[[_text_tables.Rows, int], str]) -> list[str]:
        rows = [[path, x.reason, f"{x.nbytes:,}"] for path, x in self.floats.items()]
        return [lay_out([["stays in float", "because", "bytes"], *rows], 2)] if rows else []


def sensitivity(
    fn: Callable[..., Any], scheme: Schemes, params: object, *inputs: object
) -> Sensitivity:
    """Measure what `scheme` does to each weight's products, to find those to leave in float.

    `fn` runs once in float, and each product is also taken as `autoquant` would take it. So no
    error is passed from one to the next. Layers that a `scan` runs count together.

    Args:
        fn: A function of `(params, *inputs)`, as for `autoquant`.
        scheme: A `Scheme`, or a function from a weight's path to a `Scheme` or to `None`.
        params: The float parameters.
        *inputs: Typical inputs, on which the errors are measured.

    Returns:
        A mapping from each quantized weight's path to its `nbytes`, `float_nbytes` and `sqnr_db`,
        with the lowest `sqnr_db` first. Its `floats` has the `nbytes` and the `reason` of each
        array that stays in float, if that has 1,024 elements or a tenth of all the parameters'.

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
    weights = find_weights(traced)
    choices = choose("sensitivity", traced, weights, scheme)
    values = as_weights(traced, choices, keep_originals=True)
    measurer = _Measurer()
    with extend.classic_scan():
        measurer.run(traced.closed, values)
    totals = measurer.totals(len(traced.paths))
    for i in choices:
        if (q := values[i].quantized) is not None and not totals[i].any():
            exact = np.asarray(values[i].original, np.float64)
            totals[i] = np.sum(exact**2), np.sum((np.asarray(q) - exact) ** 2)
    signal, noise = totals.T
    with np.errstate(all="ignore"):
        decibels = np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))
    return Sensitivity(
        {
            traced.paths[i]: Effect(
                q.detach().nbytes, values[i].original.nbytes, float(decibels[i])
            )
            for i in choices
            if (q := values[i].quantized) is not None
        },
        _large_floats(traced, weights.reasons, choices),
    )


def _large_floats(
    traced: TracedCall, reasons: dict[int, str], choices: Mapping[int, Choice]
) -> dict[str, Float]:
    reasons = reasons | {i: "its scheme is None" for i in choices if choices[i].scheme is None}
    arrays = traced.params.arrays
    found = {traced.paths[i]: (arrays[i], reason) for i, reason in reasons.items()}
    for i, x in enumerate(traced.closed.consts):
        found[f"constant {i} of shape {np.shape(x)}"] = x, "`fn` closes over it"
    large = min(_LARGE, sum(x.size for x in arrays) / 10)
    return {
        path: Float(x.size * x.dtype.itemsize, reason)
        for path, (x, reason) in found.items()
        if jnp.issubdtype(x.dtype, jnp.floating) and x.size >= large
    }


class _Measurer(Evaluator):
    """Runs in float, and adds up on the host the signal and the noise of each weight."""

    def __init__(self) -> None:
        super().__init__(attention=None)
        self._records: list[tuple[Sequence[int], np.ndarray]] = []

    def totals(self, count: int) -> np.ndarray:
        """The energies of signal and noise, for each of `count` parameters."""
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

    def pool(self, equation: JaxprEqn, operands: Sequence[Value]) -> Array:
        (exact,), table = self._as_written(equation, operands), operands[0]
        rounded = table if table.quantized is None else replace(table, original=None)
        self._add(table, exact, super().pool(equation, [rounded, *operands[1:]]), [])
        return exact

    def custom_derivative(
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
