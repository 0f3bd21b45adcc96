"""`load`: from a `.tflite` file to a `Model`."""

import os
from pathlib import Path

from quant._model.model import Model, new_model
from quant._tensor.params import RUNTIMES, Runtime
from quant.tflite import _container
from quant.tflite._read.reader import read_graph
from quant.tflite._schema import Table, text
from quant.tflite._subgraph import Subgraph
from quant.tflite._usage import read_usage
from xops import extend


def load(
    path_or_bytes: str | os.PathLike[str] | bytes,
    runtime: Runtime = "litert_reference",
    *,
    signature: str | None = None,
) -> Model:
    """Open a model as a JAX function.

    Args:
        path_or_bytes: The file, or its contents.
        runtime: Whose arithmetic to reproduce: "litert_reference", "litert_xnnpack",
            "tflite_micro" or "onnxruntime".
        signature: Which of the file's functions to open. By default it is the first graph, which
            is the one that an interpreter's `invoke` runs.

    Returns:
        A `Model` that computes what `runtime` does.

    Raises:
        ValueError: If the file is damaged or no TFLite file, naming the cause; if it needs
            layers or tensor types that are not supported, listing them all; or if it says
            something that `runtime` would ignore or refuse.

    Examples:
        >>> import pathlib, tempfile
        >>> x = np.float32([[0, 1], [2, 3]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.tflite")
        ...     quant.tflite.save(quant.convert(lambda x: 2 * x + 1, [x]), path)
        ...     model = quant.tflite.load(path, "tflite_micro")
        >>> model(x).dequantize().round(1)
        Array([[1., 3.],
               [5., 7.]], dtype=float32)
    """
    extend.check_choice("load", "runtime", runtime, RUNTIMES)
    if isinstance(path_or_bytes, bytes | bytearray | memoryview):
        label, data = "the data", bytes(path_or_bytes)
    elif isinstance(path_or_bytes, str | os.PathLike):
        label, data = repr(os.fspath(path_or_bytes)), Path(path_or_bytes).read_bytes()
    else:
        raise TypeError(f"load: expected a path or bytes, got {type(path_or_bytes).__name__}.")
    try:
        file = _container.unpack(data)
    except ValueError as error:
        raise ValueError(f"load: {label} {error}.") from None
    part = 0 if signature is None else _graph_of(file, signature, label)
    try:
        if not file.subgraphs:
            raise ValueError("it has no graph")
        graph, constants, contradictions = read_graph(Subgraph(file, part), runtime, data)
        model = new_model(read_usage(file, graph, constants), constants)
    except NotImplementedError as error:
        raise ValueError(
            f"load: {label} needs what is not supported: {error}. The manual's page on model "
            "files lists what is."
        ) from None
    except ValueError as error:
        raise ValueError(f"load: {label} is corrupt: {error}.") from None
    if contradictions:
        raise ValueError(
            f"load: {label} has what {runtime} would ignore or refuse: "
            f"{'; '.join(dict.fromkeys(contradictions))}. Convert the model again."
        )
    return model


def _graph_of(file: Table, signature: str, label: str) -> int:
    parts = {text(entry.signatureKey): entry.subgraphIndex for entry in file.signatureDefs or []}
    if not isinstance(signature, str) or signature not in parts:
        found = ", ".join(map(repr, parts)) or "none"
        raise ValueError(f"load: {label} has no signature {signature!r}. It has {found}.")
    return parts[signature]
