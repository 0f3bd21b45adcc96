"""`convert`: trace, recognize, simplify, check, calibrate and quantize."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from quant._convert import ends
from quant._convert.accuracy.warnings import AccuracyWarning
from quant._convert.calibrate import feedback as feeding
from quant._convert.calibrate.calibration import calibrate_activations
from quant._convert.calibrate.equalization import equalize
from quant._convert.calibrate.repairs import subtract_before_scaling, unshare
from quant._convert.checking import check_against
from quant._convert.data import Batch, Sample, Stream, on_host
from quant._convert.float_model import INT8
from quant._convert.kernels import Kernels, rectify_operand
from quant._convert.precision.choice import raised
from quant._convert.quantize import plan as precisions
from quant._convert.quantize.plan import Precision
from quant._convert.quantize.quantization import Job, complaints
from quant._convert.recognize import integers
from quant._convert.recognize.float_graph import build
from quant._convert.recognize.recognition import recognize, simplify
from quant._convert.recognize.rules.fake_quantize import pin
from quant._convert.trace.primitives import Tracing
from quant._convert.trace.state import stateless
from quant._graph.rewriter import rewrite
from quant._model.model import Model, new_model
from quant._tensor.params import RUNTIMES
from quant._tensor.qarray import QArray
from quant.tflite._limits.target import LITERT
from xops import extend


def convert(
    fn: Callable[..., Any],
    calibration: Iterable[Any],
    *,
    runtime: str = "litert_reference",
    method: str = "minmax",
    precision: Precision = "int8",
    min_sqnr_db: float | None = None,
    io: str | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    feedback: Mapping[int, int] | None = None,
) -> Model:
    """Turn a float JAX function into a quantized `Model`.

    Weights become per-channel symmetric and activations affine, except that whatever went
    through `fake_quantize` keeps the parameters it was given. The recognized graph is checked
    against `fn` on the first batch, and the quantized one on a sample of all batches: an
    `AccuracyWarning` says if it is ruined, and why.

    Args:
        fn: Takes one or more arrays with the batch first, and returns one or more.
        calibration: An iterable of typical input batches: arrays, tuples of arguments, or dicts
            of arrays that `fn` takes as one argument. It is read once, a batch at a time.
        runtime: Whose arithmetic the model reproduces.
        method: How to choose each activation's range, as in `calibrate`.
        precision: `"int8"`; `"int16"` activations with int8 weights; `"dynamic"`, which is float
            activations with int8 weights; `"float32"`; or a function from a layer's name and
            type, such as `("conv_2d_0", "CONV_2D")`, to one of these.
        min_sqnr_db: Raise the precision of few layers, until every output has this SQNR against
            `fn` on the sample. An `AccuracyWarning` says if no precision gives it.
        io: The dtype of the real inputs and outputs: `"int8"`, `"uint8"` or `"float32"`. By
            default it is that of the layers beside them.
        input_names: One for each input. By default a dict's keys, sorted, or `input_0` and so on.
        output_names: One for each output. A dict's come in the order of its sorted keys.
        feedback: From an input's index to that of the output which is fed to it on the next call.
            The two get the same dtype and parameters.

    Raises:
        ValueError: Naming each operation that has no layer, and the line that calls it; or
            if the calibration data is empty or not finite.

    Examples:
        >>> x = np.linspace(-1, 1, 40, dtype=np.float32).reshape(10, 4)
        >>> model = quant.convert(lambda x: jax.nn.relu(x @ jnp.ones((4, 2)) + 1), [x])
        >>> model(x).values.dtype, model(x).shape
        (dtype('int8'), (10, 2))
    """
    extend.check_choice("convert", "runtime", runtime, RUNTIMES)
    extend.check_choice("convert", "method", method, ["minmax", "percentile", "mse"])
    precisions.check(precision)
    is_number = isinstance(min_sqnr_db, Real) and not isinstance(min_sqnr_db, bool)
    if min_sqnr_db is not None and not (is_number and np.isfinite(min_sqnr_db)):
        raise ValueError(f"convert: `min_sqnr_db` must be a finite number, got {min_sqnr_db!r}.")
    if io is not None:
        extend.check_choice("convert", "io", io, ["int8", "uint8", "float32"])
    stream = Stream("convert", calibration)
    batches = iter(stream)
    first = next(batches)
    numbered = [f"input_{i}" for i in range(len(first))]
    names = ends.checked_names("input", input_names, stream.keys or numbered)
    kernels = Kernels(runtime, LITERT.limits(runtime), precision, min_sqnr_db is not None)
    try:
        tracing, flat_fn, examples = _trace(_positional(stateless(fn), stream.keys), first)
        inputs, outputs = recognize(tracing.inputs, tracing.outputs, kernels.objection)
    except (TypeError, ValueError) as error:
        if hasattr(calibration, "shape"):
            error.add_note(
                "`calibration` is one array, so its rows were taken as batches: pass [x]."
            )
        raise
    numbered = [f"output_{i}" for i in range(len(outputs))]
    names += ends.checked_names("output", output_names, numbered)

    outputs = simplify(kernels.respelled(outputs), LITERT)
    outputs = rewrite(outputs, [subtract_before_scaling, rectify_operand])
    outputs, pinned = pin(outputs, LITERT)
    fed_back = feeding.checked("convert", feedback, tracing.inputs, tracing.outputs)
    model = build(inputs, outputs, pinned, LITERT, runtime, names, fed_back)
    plan = kernels.feasible(model, precisions.plan_for(model.graph, precision, LITERT))
    if io == "float32":
        plan = {**plan, **dict.fromkeys(ends.last_joins(model), "float32")}
    batches = integers.within_bounds(itertools.chain([first], batches), tracing.inputs)
    first = next(batches)
    check_against(flat_fn, model, examples, tracing.lossy)

    sample = Sample(len(examples[0]))
    batches = sample.drawn_from(feeding.with_later_calls(model, itertools.chain([first], batches)))
    calibrated = calibrate_activations(model, batches, method, LITERT)
    calibrated = feeding.widen_inputs(model, calibrated, LITERT)
    model, calibrated = equalize(model, calibrated, LITERT)
    model, calibrated = unshare(model, calibrated, LITERT)

    pixels = (x for x, t in zip(names, tracing.inputs, strict=False) if integers.is_pixels(t))
    dtypes = ends.dtypes_of_ends(model.graph, io, pixels)
    for node in precisions.flat_softmaxes(model, calibrated, LITERT):
        if plan[node.results[0]] == "int8":  # Only the layer is widened, and not the file's ends.
            plan = {**plan, node.results[0]: "int16"}
            beside = {node.operands["x"], *node.results}.intersection(names)
            dtypes = dict.fromkeys(beside, INT8) | dtypes
    job = Job(model, calibrated, dtypes, LITERT)
    faults: list[str] = []
    if min_sqnr_db is not None:
        plan, faults = raised(job, plan, float(min_sqnr_db), flat_fn, sample)
    placement, finished = job.follow(plan)
    converted = new_model(finished.graph, finished.stored)
    jax.eval_shape(converted, *examples)  # A sum too long for int32 is refused now, not later.
    faults += complaints(placement.model, placement.calibration, finished, sample, LITERT)
    for fault in faults:
        warnings.warn(f"convert: {fault}", AccuracyWarning, stacklevel=2)
    return converted


def _positional(fn: Callable[..., Any], keys: Sequence[str] | None) -> Callable[..., Any]:
    """`fn`, taking its arrays one after another even if it takes a dict with these keys."""
    return fn if keys is None else lambda *xs: fn(dict(zip(keys, xs, strict=True)))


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

    @extend.classic_scan()
    def flat(*inputs: Array) -> list[Array]:
        outputs = jax.tree.leaves(fn(*inputs), lambda y: isinstance(y, QArray))
        if any(isinstance(y, QArray) for y in outputs):
            raise TypeError(
                "convert: `fn` must compute in floats, got a QArray among its outputs. Mark "
                "learned parameters with `fake_quantize`."
            )
        return outputs

    return flat
