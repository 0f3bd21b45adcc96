"""`missing`: list all that a graph needs and that is not supported, before any of it is read."""

from collections.abc import Iterator

from quant._litert.dtypes import COMPUTED
from quant._litert.target import LITERT
from quant.tflite._composites import COMPOSITE
from quant.tflite._operators import OPERATORS
from quant.tflite._read import variables
from quant.tflite._read.constants import FROM_SHAPES, KNOWN
from quant.tflite._schema import Table, freeze, read_options
from quant.tflite._subgraph import Subgraph, inputs_of

SUPPORTED = (*OPERATORS, *KNOWN, *variables.OPERATORS, COMPOSITE)
"""The name of every operator that a file may use."""

_ONLY_STORED = ("float16", "int4")


def missing(main: Subgraph) -> Iterator[str]:
    """What is missing for a graph and for those that it calls, with repeats."""
    seen, waiting = {main.index}, [main]
    while waiting:
        subgraph = waiting.pop()
        yield from _in_subgraph(subgraph)
        called = {index for operator in subgraph.operators for index in _called(operator)}
        waiting += [Subgraph(main.file, index) for index in sorted(called - seen)]
        seen |= called


def has_right_ports(name: str, operator: Table) -> bool:
    """Whether an operator has as many inputs and outputs as its layer can."""
    entry, outputs = OPERATORS[name], len(freeze(operator.outputs))
    enough_outputs = outputs >= 1 if entry.layer.multiple_results else outputs == 1
    return enough_outputs and entry.takes(inputs_of(operator))


def _called(operator: Table) -> Iterator[int]:
    for options in (operator.builtinOptions, operator.builtinOptions2):
        fields = vars(options) if options is not None else {}
        yield from (index for field, index in fields.items() if field.endswith("SubgraphIndex"))


def _in_subgraph(subgraph: Subgraph) -> Iterator[str]:
    varying = {i for i, entry in enumerate(subgraph.entries) if entry.isVariable}
    varying.update(subgraph.inputs)
    for index in (*subgraph.inputs, *subgraph.outputs):
        yield from _in_tensor(subgraph, index, COMPUTED)
    for operator in subgraph.operators:
        name, outputs = subgraph.operator_name(operator), freeze(operator.outputs)
        inputs = [index for index in inputs_of(operator) if index is not None]
        varies = not varying.isdisjoint(inputs) and name not in FROM_SHAPES
        if name in OPERATORS:
            yield from _in_layer(subgraph, operator, varying)
        elif name not in SUPPORTED:
            yield name
        elif name in KNOWN and varies:
            yield f"{name} of computed values"

        for index in {*inputs, *outputs}:
            if subgraph.blocks(index) and not _reads_blocks(subgraph, operator, index):
                yield f"{name} with blockwise scales"

        handles = {"VAR_HANDLE": outputs, "READ_VARIABLE": inputs, "ASSIGN_VARIABLE": inputs[:1]}
        for index in (*inputs, *outputs):
            if index not in handles.get(name, ()):
                is_stored = name == "DENSIFY" or (index in inputs and index not in varying)
                may_be_narrow = is_stored and name not in variables.OPERATORS
                yield from _in_tensor(subgraph, index, COMPUTED + _ONLY_STORED * may_be_narrow)
        if varies or name == "READ_VARIABLE":
            varying.update(outputs)


def _in_layer(subgraph: Subgraph, operator: Table, varying: set[int]) -> Iterator[str]:
    name = subgraph.operator_name(operator)
    try:
        read_options(name, operator)
    except NotImplementedError as error:
        yield str(error)
    except ValueError:
        pass  # Reading the operator will say where the damage is.
    operands, settings = OPERATORS[name].name_inputs(inputs_of(operator))
    yield from (f"{name} with a computed {what}" for what, i in settings.items() if i in varying)

    kinds = {role: subgraph.kind(index) for role, index in operands.items()}
    results = list(map(subgraph.kind, freeze(operator.outputs)))
    is_known = {*kinds.values(), *results} <= {*COMPUTED, *_ONLY_STORED}
    can_be_asked = is_known and has_right_ports(name, operator)
    if can_be_asked and not LITERT.accepts(OPERATORS[name].layer, kinds, results):
        yield f"{name} from {', '.join(kinds.values())} to {', '.join(results)}"
    # Other kernels ignore sparsity, or round in a way of their own when they meet it.
    reads_sparse = name == "FULLY_CONNECTED" and kinds.get("weights") == "float32"
    for role, index in operands.items():
        if subgraph.entry(index).sparsity is not None and not (reads_sparse and role == "weights"):
            yield f"{name} with sparse {kinds[role]} {role}"


def _in_tensor(subgraph: Subgraph, index: int, kinds: tuple[str, ...]) -> Iterator[str]:
    entry, kind = subgraph.entry(index), subgraph.kind(index)
    if blocks := subgraph.blocks(index):
        yield from _in_blocks(subgraph, index, blocks)
    elif getattr(entry.quantization, "details", None):
        yield "custom quantization"
    elif kind not in kinds:
        yield f"computed {kind} tensors" if kind in _ONLY_STORED else f"{kind} tensors"
    if entry.externalBuffer != 0:
        yield "weights in another file"


def _reads_blocks(subgraph: Subgraph, operator: Table, index: int) -> bool:
    """Whether an operator has a kernel for blockwise scales in this one of its tensors."""
    has_kernel = subgraph.operator_name(operator) in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")
    gives_floats = list(map(subgraph.kind, freeze(operator.outputs))) == ["float32"]
    return has_kernel and gives_floats and inputs_of(operator)[1:2] == [index]


def _in_blocks(subgraph: Subgraph, index: int, blocks: Table) -> Iterator[str]:
    if subgraph.dtype(index) != "int4" or not subgraph.is_stored(index):
        yield "blockwise scales on anything but stored int4 weights"
    if (dtype := subgraph.dtype(subgraph.block_scales(index))) != "float16":
        yield f"blockwise scales of {dtype}"
    if blocks.zeroPoints > 0:  # Writers that have none put -1, or leave the default of 0.
        yield "blockwise zero points"
    along_rows = freeze(blocks.blockShape) in ((), (1, blocks.blockSize))
    if not along_rows or subgraph.entry(index).quantization.quantizedDimension != 0:
        yield "blocks that do not lie along the rows of a matrix"
