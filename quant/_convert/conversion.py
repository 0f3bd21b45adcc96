"""`convert`: trace, recognize, check, calibrate, quantize."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quant._convert import calibrating
from quant._convert.building import FloatModel, build
from quant._convert.quantizing import quantize_model
from quant._convert.recognition import recognize
from quant._convert.rewrites import simplify
from quant._convert.stream import checked_batches
from quant._convert.tracing import Tracing
from quant._model import batches
from quant._model.model import Model
from quant._runtimes import RUNTIMES
from quant._tensor.qarray import QArray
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
    against `fn` on the first batch.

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
        traced, fn, sample = _trace(fn, first)
        inputs, outputs = recognize(traced.inputs, traced.outputs)
    except (TypeError, ValueError) as error:
        if hasattr(calibration, "shape"):
            error.add_note(
                "`calibration` is one array, so its rows were taken as batches: pass [x]."
            )
        raise
    model = build(inputs, simplify(outputs), runtime)
    _check(model, fn, sample, traced.lossy)
    params = calibrating.calibrate_activations(model, itertools.chain([first], stream), method)
    converted = quantize_model(model, params)
    jax.eval_shape(converted, *sample)  # A sum too long for int32 is refused now, not later.
    return converted


def _trace(fn: Callable[..., Any], batch: Sequence[Any]) -> tuple[Tracing, Any, list[Any]]:
    """Trace on a few examples. With two or more, the batch axis is no unit axis."""
    count = len(batch[0])

    def one_by_one(*xs: Any) -> Any:
        def single(*examples: Any) -> Any:
            return jax.tree.map(lambda y: y[0], fn(*[x[None] for x in examples]))

        return jax.vmap(single)(*xs)

    # A function may hard-code the size of its batches.
    attempts = [(fn, min(max(count, 2), 8)), (fn, count) if count > 1 else (one_by_one, 2)]
    errors = []
    for candidate, size in attempts:
        sample = [_on_host(x).take(range(size), 0, mode="wrap") for x in batch]
        try:
            closed = jax.make_jaxpr(_flat(candidate))(*sample)
        except (TypeError, ValueError) as error:
            errors.append(error)
            continue
        if not closed.out_avals:
            raise ValueError("convert: `fn` must return at least one array, got none.")
        return Tracing(closed), _flat(candidate), sample
    errors[0].add_note(
        f"`fn` was called on arrays of shapes {[x.shape for x in batch]}, the first calibration "
        "batch. A batch of several inputs is a tuple."
    )
    raise errors[0]


def _on_host(x: Any) -> np.ndarray:
    """A batch, or this process's share of one that spans several."""
    value = extend.known(x)
    return np.asarray(x.addressable_data(0)) if value is None else value


def _flat(fn: Callable[..., Any]) -> Callable[..., list[Any]]:
    def flat(*inputs: Any) -> list[Any]:
        outputs = jax.tree.leaves(fn(*inputs), lambda y: isinstance(y, QArray))
        if any(isinstance(y, QArray) for y in outputs):
            raise TypeError(
                "convert: `fn` must compute in floats, got a QArray among its outputs. Mark "
                "learned parameters with `fake_quantize`."
            )
        return outputs

    return flat


def _check(model: FloatModel, fn: Callable[..., Any], sample: Sequence[Any], lossy: bool) -> None:
    """Raise unless the float graph computes what `fn` does."""
    graph = model.graph

    @jax.jit
    def recognized(constants: Any, inputs: Any) -> list[Any]:
        values = calibrating.run(graph, constants, model.pinned, inputs)
        return [batches.join(graph, name, values[name], inputs) for name in graph.outputs]

    with jax.default_matmul_precision("highest"):
        expected = fn(*map(jnp.asarray, sample))
    for i, pair in enumerate(zip(recognized(model.constants, sample), expected, strict=True)):
        got, want = (np.asarray(y, np.float64) for y in pair)
        if not np.isfinite(want).all():
            raise ValueError(f"convert: output {i} of `fn` is not finite on the first batch.")
        if got.shape != want.shape:
            error = np.inf
        elif jnp.issubdtype(pair[0].dtype, jnp.integer):
            error = np.mean(got != want) / 10  # A near tie may fall either way.
        else:
            error = float(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-30))
        # Where `fn` itself rounds, a last-bit difference can flip a whole step.
        if not error <= (5e-2 if lossy else 1e-3):
            raise ValueError(
                f"convert: output {i} of the recognized graph differs from that of `fn` on the "
                f"first batch (relative error {error:.2g}). If `fn` has a custom primitive or "
                "depends on hidden state, rewrite it in plain operations."
            )
