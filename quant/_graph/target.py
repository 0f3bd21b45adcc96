"""`Target`: what a file format demands of a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant._graph.draft import Operation, Value, in_order
from quant._graph.graph import Graph, Node
from quant._graph.layers import Layer
from quant._graph.rewriter import Rule, rewrite
from quant._graph.tensor import Tensor
from xops.extend import Window


class Illegal(ValueError):
    """Raised when a format cannot express an `operation`. The message says why."""

    def __init__(self, operation: Operation, reason: str):
        super().__init__(reason)
        self.operation = operation


@dataclass(frozen=True)
class Limits:
    """The numbers at which a runtime's kernels refuse a file, abort or overflow.

    Attributes:
        ratios: For some layers, how many times the result's scale an operand's may be. For a
            product it is the product of the operands' scales that counts.
        int16_ratios: The same, where an operand or the result is int16.
        logit_scale: The least scale of a softmax's operand.
        longest_rows: For a type of softmax and the dtypes of its operand and result, how many
            classes its kernel can sum, whatever their logits are.
        without_int8: The layers that compute only in floats.
        without_int16: The layers that have no kernel for int16 codes, or too coarse a one.
        non_negative: The layers whose kernels fail on a code below that of zero.
        int8_constants: The layers and roles whose constants are int8 beside int16 activations.
        through_int8: The conversions from one dtype to another that must pass through int8.
        quantize_reach: How many ranges away from zero a float may be before its code overflows.
        bias_dtypes: The dtype of a bias, for each dtype of activations.
        bias_limits: What the codes of such a bias must stay below.
        saturating_ratios: For each dtype, a ratio of scales that the kernels take, at which a
            product of one step saturates the result.
        without_int32: The layers that have no kernel for int32. `Cast` stands for one from uint8.
        absent: The layers that have no kernel at all.
        has_hybrids: Whether floats can be multiplied by quantized weights.
    """

    ratios: Mapping[type[Layer], float]
    int16_ratios: Mapping[type[Layer], float]
    logit_scale: float
    longest_rows: Mapping[tuple[type[Layer], np.dtype, np.dtype], int]
    without_int8: tuple[type[Layer], ...]
    without_int16: tuple[type[Layer], ...]
    non_negative: tuple[type[Layer], ...]
    int8_constants: tuple[tuple[type[Layer], str], ...]
    through_int8: tuple[tuple[np.dtype, np.dtype], ...]
    quantize_reach: float
    bias_dtypes: Mapping[np.dtype, np.dtype]
    bias_limits: Mapping[np.dtype, int]
    saturating_ratios: Mapping[np.dtype, float]
    without_int32: tuple[type[Layer], ...] = ()
    absent: tuple[type[Layer], ...] = ()
    has_hybrids: bool = True


@dataclass(frozen=True)
class Target:
    """The limits of a file format and of the runtimes that read it.

    Its rules may add only layers that keep their operands' parameters, so that they change no
    code. A rule raises `Illegal` where it finds no way.

    Attributes:
        size_rules: Split layers that have too many axes or operands.
        padding_rules: Spell padding as the format can.
        can_skip_padding: Whether those rules can spell a pool that skips this window's padding.
        fixed_params: The int8 scale and zero point that the results of some layers must have.
        fixed_int16_scale: The scale of those results in int16.
        shared_params: Further layers whose result must have the parameters of their operands.
        accepts: Whether a type of layer has a kernel for operands and results of these kinds, as
            `Tensor.kind` names them. The new values of its variables are not among the results.
        limits: The `Limits` of the runtime with this name.
        in_precision: A layer with the options that suit one of `convert`'s precisions.
        falls_back: The `Node.fallback` of a layer in one of those precisions.
    """

    size_rules: Sequence[Rule]
    padding_rules: Sequence[Rule]
    can_skip_padding: Callable[[Window], bool]
    fixed_params: Mapping[type[Layer], tuple[float, int]]
    fixed_int16_scale: float
    shared_params: tuple[type[Layer], ...]
    accepts: Callable[[type[Layer], Mapping[str, str], Sequence[str]], bool]
    limits: Callable[[str], Limits]
    in_precision: Callable[[Layer, str], Layer]
    falls_back: Callable[[Layer, str], bool]

    def shares_params(self, layer: Layer) -> bool:
        """Whether a layer's results must have the parameters of its operands."""
        return layer.keeps_params or isinstance(layer, self.shared_params)

    def has_free_params(self, layer: Layer) -> bool:
        """Whether a layer's results may have any parameters."""
        return not self.shares_params(layer) and type(layer) not in self.fixed_params


def legalize(graph: Graph, target: Target) -> Graph:
    """Rewrite a graph into one that the target can hold. Every tensor keeps its codes."""
    values = {name: Value(tensor.shape, tensor=tensor) for name, tensor in graph.tensors.items()}
    for node in graph.nodes:
        operands = {role: values[name] for role, name in node.operands.items()}
        results = Operation(node.layer, operands).results
        for name, result in zip(node.results, results, strict=True):
            result.tensor, values[name] = graph.tensors[name], result

    # Inputs that nothing reads and tensors that no output needs stay in the file.
    computed = [values[name] for name in graph.computed]
    computed = rewrite(computed, target.size_rules, target.padding_rules)

    tensors, nodes = dict(graph.tensors), []
    fallbacks = {node.results for node in graph.nodes if node.fallback}
    for operation in in_order(computed):
        for result in operation.results:
            if result.tensor is None or not result.tensor.name:
                result.tensor = _added_tensor(operation, result, tensors)
                tensors[result.tensor.name] = result.tensor
        operand_names = {role: _tensor(value).name for role, value in operation.operands.items()}
        result_names = tuple(_tensor(result).name for result in operation.results)
        nodes.append(Node(operation.layer, operand_names, result_names, result_names in fallbacks))
    return replace(graph, tensors=tensors, nodes=tuple(nodes))


def like_result(value: Value, operation: Operation) -> Value:
    """Mark a value that a rule adds as having the dtype and parameters of an operation's result."""
    value.tensor = replace(_tensor(operation.result), name="")
    return value


def _added_tensor(operation: Operation, result: Value, taken: Mapping[str, Tensor]) -> Tensor:
    """The tensor for a result that a rule added: like the first operand, or `like_result`."""
    first = _tensor(next(iter(operation.operands.values())))
    name = f"{first.name}/{operation.layer.label.lower()}"
    while name in taken:
        name += "'"
    return replace(result.tensor or first, name=name, shape=result.shape)


def _tensor(value: Value) -> Tensor:
    assert value.tensor is not None
    return value.tensor
