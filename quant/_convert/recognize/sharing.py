"""Which constants of a draft are one weight, such as a matrix that each step of a loop reads."""

import hashlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quant._graph import draft
from quant._graph.constant import Constant
from quant._graph.draft import Operation, Value
from quant._graph.graph import Holder, Weight
from quant._graph.layers import Reshape, Transpose, Weighted
from quant._graph.passes.affine import Affine


def keeping_shared(
    simplify: Callable[[list[Value]], list[Value]], outputs: list[Value]
) -> list[Value]:
    """`simplify` a draft, but fold nothing into a shared weight if its copies would then differ.

    Only a vector that normalizes several inputs, such as a mean, may fold into different layers.
    """
    uses = Counter(origin for x in _constants(outputs) for origin in x.origins)
    shared = {origin for origin, count in uses.items() if count > 1}
    inner = shared & {origin for x in _constants(outputs, of_inputs=False) for origin in x.origins}
    if not inner:
        return simplify(outputs)
    rigid: set[int] = set()
    while True:
        simplified = simplify(_copy(outputs, rigid))
        constants = [x for x in _constants(simplified) if x.origins & shared]
        parted = {
            origin
            for copies in _equal_constants(constants)
            for origin in constants[min(copies)].origins & shared
            if len(copies) < uses[origin]
        }
        if parted <= rigid or not (rigid or parted & inner):
            return simplified
        rigid |= parted


def find_weights(operations: Sequence[Operation], names: Mapping[Value, str]) -> tuple[Weight, ...]:
    """The weights among the constants that some operations read."""
    read = dict.fromkeys(x for operation in operations for x in operation.operands.values())
    trained = [x for x in read if x.constant and x.constant.trains]
    constants = [x.constant for x in trained if x.constant]
    groups = {min(group): group for group in _equal_constants(constants)}
    holders = {
        first: [Holder(names[trained[i]], transposed) for i, transposed in group.items()]
        for first, group in groups.items()
    }
    for part, whole, start in _parts({first: constants[first] for first in groups}):
        holders[whole] += [x._replace(start=start) for x in holders.pop(part)]
    weights = {
        trained[first]: Weight.of(own.name, constants[first].tangent == 0, tuple(copies))
        for first, (own, *copies) in holders.items()
    }

    # A layer that was written without a bias has one of zeros, which trains along with its kernel.
    # That of a shared kernel stays zero, since the first step of a loop may lack it.
    for operation in operations:
        if isinstance(operation.layer, Weighted) and "bias" in operation.operands:
            kernel, bias = operation.operands["weights"], operation.operands["bias"]
            is_own = kernel in weights and not weights[kernel].copies
            if is_own and kernel.constant and bias.constant and bias.constant.is_zero:
                rows = np.moveaxis(kernel.constant.tangent, operation.layer.channel_axis, 0)
                weights[bias] = Weight.of(
                    names[bias], np.asarray(~rows.reshape(len(rows), -1).any(1))
                )
    return tuple(sorted(weights.values()))


def _equal_constants(constants: Sequence[Constant]) -> Iterable[dict[int, bool]]:
    """Groups of the indices of equal constants. Each says whether it is the first's transpose."""
    groups: dict[bytes, dict[int, bool]] = {}
    for i, constant in enumerate(constants):
        key, transposed = _digest(constant), False
        if key not in groups and len(constant.shape) == 2:
            other = _digest(constant.map(np.transpose))
            key, transposed = (other, True) if other in groups else (key, False)
        groups.setdefault(key, {})[i] = transposed
    return groups.values()


def _parts(constants: Mapping[int, Constant]) -> Iterator[tuple[int, int, int]]:
    """Each vector that is a run of a longer one's entries, with that one and the run's start.

    The first step of an LSTM adds each gate's part of the bias alone, since its state is zero.
    """
    vectors = {
        i: np.array([x.tangent.ravel(), x.values.ravel()], np.float32)
        for i, x in constants.items()
        if x.values.size in x.shape
    }
    places: dict[float, tuple[int, int]] = {}
    for i, vector in sorted(vectors.items(), key=lambda entry: -entry[1].size):
        whole, start = places.get(float(vector[0, 0]), (i, 0))
        if whole != i and np.array_equal(vectors[whole][:, start:][:, : vector.shape[1]], vector):
            yield i, whole, start
        else:
            for place, tangent in enumerate(vector[0].tolist()):
                places.setdefault(tangent, (i, place))


def _digest(constant: Constant) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for array in constant.values, constant.tangent:
        digest.update((np.asarray(array, np.float32) + np.float32(0)).tobytes())  # -0 is 0.
    return digest.digest()


def _constants(outputs: Sequence[Value], of_inputs: bool = True) -> Iterator[Constant]:
    """The constants of a draft, with or without the terms that scale and shift its inputs."""
    for operation in draft.in_order(outputs):
        yield from (x.constant for x in operation.operands.values() if x.constant)
        if isinstance(operation.layer, Affine) and (of_inputs or not _is_input(operation.x)):
            yield from (operation.layer.scale, operation.layer.offset)


def _is_input(x: Value) -> bool:
    """Whether a value is an input, apart from scales, shifts and the order of its axes."""
    while x.maker and isinstance(x.maker.layer, Affine | Reshape | Transpose):
        x = x.maker.x
    return x.maker is None


def _copy(outputs: Sequence[Value], rigid: Container[int]) -> list[Value]:
    """A copy of a draft, in which the constants of some origins are rigid."""

    def marked(x: Constant) -> Constant:
        return replace(x, is_rigid=any(origin in rigid for origin in x.origins))

    def copy_of(x: Value) -> Value:
        return replace(x, constant=marked(x.constant)) if x.constant else copies.get(x, x)

    copies: dict[Value, Value] = {}
    for operation in draft.in_order(outputs):
        layer = operation.layer
        if isinstance(layer, Affine):
            layer = Affine(marked(layer.scale), marked(layer.offset))
        operands = {role: copy_of(x) for role, x in operation.operands.items()}
        results = Operation(layer, operands, operation.line).results
        copies.update(zip(operation.results, results, strict=True))
    return list(map(copy_of, outputs))
