"""The node test cases that ship with ONNX, as plain records."""

import importlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest


@dataclass(frozen=True)
class NodeCase:
    """One call of one operator. An omitted optional input is `None`, or absent if it is last."""

    name: str
    op_type: str
    attributes: dict
    inputs: list
    outputs: list
    rtol: float
    atol: float


def node_cases(*op_types):
    """ONNX's single-node cases for these operators. Call it inside a test: it imports `onnx`."""
    onnx = pytest.importorskip("onnx")
    package = importlib.import_module("onnx.backend.test.case.node")
    # Importing a module registers its cases, once. Importing them all would take far longer.
    for path in sorted(Path(package.__file__).parent.glob("[!_]*.py")):
        source = path.read_text(encoding="utf-8")
        if any(f'"{op_type}"' in source for op_type in op_types):
            with np.errstate(all="ignore"):
                importlib.import_module(f"{package.__name__}.{path.stem}")
    cases = [
        _record(onnx, case)
        for case in package._NodeTestCases
        if "_expanded" not in case.name
        and len(case.model.graph.node) == 1
        and case.model.graph.node[0].op_type in op_types
    ]
    assert {case.op_type for case in cases} == set(op_types)
    return cases


def _record(onnx, case):
    def array(value):
        is_proto = isinstance(value, onnx.TensorProto)
        return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)

    def attribute(proto):
        value = onnx.helper.get_attribute_value(proto)
        return value.decode() if isinstance(value, bytes) else value

    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    given = map(array, inputs)
    return NodeCase(
        case.name,
        node.op_type,
        {proto.name: attribute(proto) for proto in node.attribute},
        [next(given) if name else None for name in node.input],
        [array(y) for y in outputs],
        case.rtol,
        case.atol,
    )
