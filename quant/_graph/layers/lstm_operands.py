"""The operands of an LSTM: their names, their kinds and their shapes.

Each of the gates `input`, `forget`, `cell` and `output` has `<gate>_weights`, `<gate>_recurrent`
and `<gate>_bias`. These are optional: the whole input gate, a `<gate>_peephole` for all but `cell`,
a `<gate>_norm` or a `<gate>_aux` for all, and a `projection` with or without a `projection_bias`.
The state is `hidden` and `cell`.
"""

from collections.abc import Mapping
from math import prod
from typing import Any

from quant._graph.layers.base import require
from quant._graph.tensor import Shape
from quant._ops.recurrent import lstm

_MOST_TERMS = 2**15
"""A sum of so many products of bytes still fits int32."""

_MATRICES = ("weights", "recurrent", "aux", "projection")

# The kinds that an operand may have, by the last word of its name. The default is float32.
_HYBRID = dict.fromkeys((*_MATRICES, "peephole"), ("int8",)) | {"recurrent": ("int8", "float32")}
_INT8 = {
    **dict.fromkeys(("x", "hidden", *_MATRICES), ("int8",)),
    **dict.fromkeys(("cell", "peephole", "norm"), ("int16",)),
    "bias": ("int32",),
}
_INT16 = _INT8 | {"x": ("int16",), "hidden": ("int16",), "bias": ("int64",)}


def has_kernel(kinds: Mapping[str, str]) -> bool:
    """Whether operands of these kinds make a float, a hybrid, an int8 or an int16 LSTM."""
    return any(
        all(kind in table.get(_part(role), ["float32"]) for role, kind in kinds.items())
        for table in (_HYBRID if "int8" in kinds.values() else {}, _INT8, _INT16)
    )


def check_shapes(batch: int, inputs: int, shapes: Mapping[str, Shape], aux: int = 0) -> int:
    """The size of the output, or a `ValueError` if the weights and the state do not fit.

    Args:
        batch: How many sequences there are.
        inputs: The size of the input at one step.
        shapes: Of every operand but the inputs.
        aux: The size of the second input, if the gates read one.
    """
    _check_roles(shapes)
    matrices = shapes["output_weights"], shapes["output_recurrent"]
    require(all(matrices), "the weights must not be scalars", *matrices)
    cells, outputs = matrices[0][0], matrices[1][-1]
    sizes = inputs, aux, cells, outputs
    require(max(sizes) <= _MOST_TERMS, f"its sizes must be at most {_MOST_TERMS}", max(sizes))
    fits = "projection" in shapes or outputs == cells
    require(fits, "without a projection it must have an output for each cell", outputs, cells)

    allowed: dict[str, list[Shape]] = {
        "weights": [(cells, inputs)],
        "aux": [(cells, aux)],
        "recurrent": [(cells, outputs), (cells,)] if outputs == cells else [(cells, outputs)],
        "projection": [(outputs, cells)],
    }
    states = {"hidden": outputs, "cell": cells}
    for role, shape in shapes.items():
        if role in states:
            fits = prod(shape) == batch * states[role]
            require(fits, f"its {role} state must be {batch} x {states[role]}", shape)
        else:
            vector = (outputs,) if role == "projection_bias" else (cells,)
            choices = allowed.get(_part(role), [vector])
            require(shape in choices, f"its {role} must have shape {choices[0]}", shape)
    return outputs


def count_macs(shapes: Mapping[str, Shape]) -> int:
    """How many products the weights take part in, over all the steps of `x`."""
    factors = (*_MATRICES, "peephole")
    each_step = sum(prod(shape) for role, shape in shapes.items() if _part(role) in factors)
    return prod(shapes["x"][:-1]) * each_step


def gather(operands: Mapping[str, Any]) -> tuple[lstm.State, lstm.Weights]:
    """The state, and the weights gate by gate."""
    gates = {
        name: lstm.Gate(*(operands.get(f"{name}_{part}") for part in lstm.Gate._fields))
        for name in lstm.GATES
        if f"{name}_weights" in operands
    }
    weights = lstm.Weights(gates, operands.get("projection"), operands.get("projection_bias"))
    return lstm.State(operands["hidden"], operands["cell"]), weights


def _part(role: str) -> str:
    return role.split("_")[-1]


def _check_roles(shapes: Mapping[str, Shape]) -> None:
    """Each optional part must be there for every gate that can have it, or for none."""
    gates = lstm.GATES if "input_weights" in shapes else lstm.GATES[1:]
    parts = ["weights", "recurrent", "bias"]
    parts += [part for part in ("peephole", "norm", "aux") if f"forget_{part}" in shapes]
    roles = {f"{gate}_{part}" for gate in gates for part in parts} - {"cell_peephole"}
    if "projection" in shapes:
        roles |= {"projection", "projection_bias"} & shapes.keys()
    odd = sorted({*roles, "hidden", "cell"} ^ shapes.keys())
    require(not odd, "its optional operands must come in whole sets", f"a lack or excess of {odd}")
