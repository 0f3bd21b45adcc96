"""`convert`, which runs the stages of a conversion in order. Each stage has a folder here."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from quant._calibration.ranges import Method
from quant._convert.accuracy.warnings import AccuracyWarning
from quant._convert.calibrate.calibration import calibrate_model
from quant._convert.options import Feedback, IoDtype, Options, Precision
from quant._convert.precision.choice import choose_precisions, requested_plan
from quant._convert.recognize.float_graph import recognize_model
from quant._convert.trace.function import trace_function
from quant._litert.target import LITERT
from quant._model.model import Model, new_model
from quant._tensor.params import Runtime


def convert(
    fn: Callable[..., Any],
    calibration: Iterable[Any],
    *,
    runtime: Runtime = "litert_reference",
    method: Method = "minmax",
    precision: Precision | Callable[[str, str], str] = "auto",
    min_sqnr_db: float | None = None,
    io: IoDtype | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    feedback: Feedback | None = None,
) -> Model:
    """Turn a float JAX function into a quantized `Model`.

    Weights become per-channel symmetric and activations affine, except that whatever went
    through `fake_quantize` keeps the parameters it was given. The recognized graph is checked
    against `fn` on the first batch, and the runtime's kernels on a sample of all batches: an
    `AccuracyWarning` says if the model is ruined, and why.

    Args:
        fn: Takes one or more arrays with the batch first, and returns one or more.
        calibration: An iterable of typical input batches: arrays, dicts of arrays, or tuples of
            such arguments. It is read once, a batch at a time.
        runtime: Whose arithmetic the model reproduces.
        method: How to choose each activation's range, as in `calibrate`.
        precision: `"auto"` is int8 wherever int8 holds. Otherwise it raises few layers to int16 or
            float32, and one `AccuracyWarning` says which. The others are `"int8"`; `"int16"`
            activations with int8 weights; `"dynamic"`, which is float activations with int8
            weights; `"float32"`; or a function from a layer's name and type, such as
            `("conv_2d_0", "CONV_2D")`, to one of these.
        min_sqnr_db: Raise the precision of few layers, until every output has this SQNR against
            `fn` on the sample. An `AccuracyWarning` says if no precision gives it.
        io: The dtype of the real inputs and outputs: `"int8"`, `"uint8"` or `"float32"`. By
            default it is that of the layers beside them.
        input_names: One for each input. By default a dict's keys, sorted, or `input_0` and so on.
            A name that is a key goes to that entry, and the others rename the rest in order.
        output_names: The same for the outputs, which the fields of a namedtuple also name.
        feedback: From an input's name or index to that of the output which is fed to it on the
            next call. The two get the same dtype and parameters.

    Raises:
        ValueError: Naming each operation that has no layer, and the line that calls it; or
            if the calibration data is empty or not finite.

    Examples:
        >>> x = np.linspace(-1, 1, 40, dtype=np.float32).reshape(10, 4)
        >>> model = quant.convert(lambda x: jax.nn.relu(x @ jnp.ones((4, 2)) + 1), [x])
        >>> model(x).values.dtype, model(x).shape
        (dtype('int8'), (10, 2))
    """
    options = Options(
        LITERT, runtime, method, precision, min_sqnr_db, io, input_names, output_names, feedback
    )
    traced = trace_function(fn, calibration, options)
    recognized = recognize_model(traced, options)
    request = requested_plan(recognized, options)  # A refusal comes before the slow stages.
    has_int8 = "int8" in request.plan.precisions.values()
    calibrated = calibrate_model(
        recognized.model, recognized.batches, method, traced.batch_size, has_int8
    )
    choice = choose_precisions(calibrated, request, traced.function, options)

    for message in choice.warnings:
        warnings.warn(f"convert: {message}", AccuracyWarning, stacklevel=2)
    return new_model(choice.quantized.graph, choice.quantized.stored)
