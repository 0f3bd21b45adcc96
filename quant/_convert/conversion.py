"""`convert`: trace, recognize, simplify, check, calibrate and quantize."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from quant._convert.building import build
from quant._convert.checking import check_against
from quant._convert.finishing import finish
from quant._convert.mending import subtract_before_scaling
from quant._convert.pinning import pin
from quant._convert.recognition import recognize
from quant._convert.sampling import on_host
from quant._convert.simplifying import simplify
from quant._convert.stream import Batch, checked_batches
from quant._convert.tracing import Tracing
from quant._graph.rewriting import rewrite
from quant._model.model import Model
from quant._runtimes import RUNTIMES
from quant._tensor.qarray import QArray
from quant.tflite._target import LITERT
from xops import extend


def convert(
    fn: Callable[..., Any],
    calibration: Iterable[Any],
    *,
    runtime: str = "litert_reference",
    method: str = "minmax",
) -> Model:
    """Turn a float JAX function into an int8 `Model`.

    Weights become per-channel symmetric and activations affine, except that whatever went
    through `fake_quantize` keeps the parameters it was given. The recognized graph is checked
    against `fn` on the first batch, and the quantized one on a sample of all batches: an
    `AccuracyWarning` says if it is ruined, and why.

    Args:
        fn: Takes one or more arrays with the batch first, and returns one or more.
        calibration: An iterable of typical input batches: arrays, or tuples for several inputs.
            It is read once, a batch at a time.
        runtime: Whose arithmetic the model reproduces.
        method: How to choose each activation's range, as in `calibrate`.

    Raises:
        ValueError: Naming an operation that has no int8 layer, and the line that calls it; or
            if the calibration data is empty or not finite.

    Examples:
        >>> x = np.linspace(-1, 1, 40, dtype=np.float32).reshape(10, 4)
        >>> model = quant.convert(lambda x: jax.nn.relu(x @ jnp.ones((4, 2)) + 1), [x])
        >>> model(x).values.dtype, model(x).shape
        (dtype('int8'), (10, 2))
    """
    extend.check_choice("convert", "runtime", runtime, RUNTIMES)
    extend.check_choice("convert", "method", method, ["minmax", "percentile", "mse"])
    stream = checked_batches(calibration)
    first = next(stream)
    try:
        tracing, flat_fn, sample = _trace(fn, first)
        inputs, outputs = recognize(tracing.inputs, tracing.outputs)
    except (TypeError, ValueError) as error:
        if hasattr(calibration, "shape"):
            error.add_note(
                "`calibration` is one array, so its rows were taken as batches: pass [x]."
            )
        raise
    outputs = rewrite(simplify(outputs, LITERT), [subtract_before_scaling])
    outputs, pinned = pin(outputs, LITERT)
    model = build(inputs, outputs, pinned, LITERT, runtime)
    check_against(flat_fn, model, sample, tracing.lossy)
    converted = finish(model, itertools.chain([first], stream), method, LITERT, len(sample[0]))
    jax.eval_shape(converted, *sample)  # A sum too long for int32 is refused now, not later.
    return converted


class _Trace(NamedTuple):
    """The `tracing` of a `function`, which returns a list of arrays, on a `sample` of inputs."""

    tracing: Tracing
    function: Callable[..., list[Array]]
    sample: list[np.ndarray]


def _trace(fn: Callable[..., Any], batch: Batch) -> _Trace:
    """Trace on a few examples. With two or more, the batch axis is no unit axis."""
    count = len(batch[0])

    def one_by_one(*xs: Array) -> Any:
        def single(*examples: Array) -> Any:
            return jax.tree.map(lambda y: y[0], fn(*[x[None] for x in examples]))

        return jax.vmap(single)(*xs)

    # A function may hard-code the size of its batches.
    attempts = [(fn, min(max(count, 2), 8)), (fn, count) if count > 1 else (one_by_one, 2)]
    errors = []
    for candidate, size in attempts:
        sample = [on_host(x).take(range(size), 0, mode="wrap") for x in batch]
        try:
            closed = jax.make_jaxpr(_flat(candidate))(*sample)
        except (TypeError, ValueError) as error:
            errors.append(error)
            continue
        if not closed.out_avals:
            raise ValueError("convert: `fn` must return at least one array, got none.")
        return _Trace(Tracing(closed), _flat(candidate), sample)
    errors[0].add_note(
        f"`fn` was called on arrays of shapes {[x.shape for x in batch]}, the first calibration "
        "batch. A batch of several inputs is a tuple."
    )
    raise errors[0]


def _flat(fn: Callable[..., Any]) -> Callable[..., list[Array]]:
    """`fn`, returning the leaves of its result."""

    def flat(*inputs: Array) -> list[Array]:
        outputs = jax.tree.leaves(fn(*inputs), lambda y: isinstance(y, QArray))
        if any(isinstance(y, QArray) for y in outputs):
            raise TypeError(
                "convert: `fn` must compute in floats, got a QArray among its outputs. Mark "
                "learned parameters with `fake_quantize`."
            )
        return outputs

    return flat
