"""Layers with state, with random weights and scales. Nothing here uses `quant`.

A layer's kind is "float32", "hybrid", "int8" or "int16". Its operands are named by their roles.
"""

import numpy as np

from tests.quant.oracles import Op, Tensor, constant

GATES = ("input", "forget", "cell", "output")
WEIGHTS = (
    *(f"{gate}_weights" for gate in GATES),
    *(f"{gate}_recurrent" for gate in GATES),
    *(f"{gate}_peephole" for gate in ("input", "forget", "output")),
    *(f"{gate}_bias" for gate in GATES),
    *("projection", "projection_bias"),
)
ROLES = ("x", *WEIGHTS, "hidden", "cell", *(f"{gate}_norm" for gate in GATES))


def lstm(rng, kind, parts="", x=(2, 6, 5), cells=7, outputs=None, cell_bits=3, gain=1, **options):
    """A sequence LSTM, or one step if `x` has two axes.

    `parts` may hold "cifg", "peephole", "norm", "diagonal", "projection" and "projection_bias".
    """
    outputs, batch = outputs or cells, x[1] if options.get("timeMajor") else x[0]
    hidden = flowing(rng, kind, (batch, outputs), 1, variable=True)
    tensors = {"x": flowing(rng, kind, x, 2), "hidden": hidden}
    tensors["cell"] = Tensor((batch, cells), np.float32, variable=True)
    inner = []
    if kind in ("int8", "int16"):
        tensors["cell"] = Tensor((batch, cells), np.int16, 2.0 ** (cell_bits - 15), variable=True)
        inner = [Tensor((0,), np.int16, rng.uniform(2e-4, 5e-4)) for _ in GATES]
        inner.append(flowing(rng, kind, (0,), 1) if "projection" in parts else like(hidden, (0,)))
    for role, shape in _weight_shapes(parts, x[-1], cells, outputs).items():
        real = rng.normal(role.endswith("norm"), gain * np.prod(shape[1:] or 4) ** -0.5, shape)
        tensors[role] = _stored(kind, role, real, tensors, inner)
    for role, tensor in tensors.items():
        tensor.name = role
    name = "UNIDIRECTIONAL_SEQUENCE_LSTM" if len(x) == 3 else "LSTM"
    inputs, result = [tensors.get(role) for role in ROLES], like(hidden, (*x[:-1], outputs))
    options = {"fusedActivationFunction": "TANH", **options}
    return Op(name, inputs, [result], intermediates=inner, **options)


def bidirectional(
    rng, kind, parts="", x=(2, 6, 5), aux=None, crossed=False, backward_cells=7, **options
):
    """Two LSTMs. A second input has `aux` channels, and weights if `crossed`."""
    options = {"fusedActivationFunction": "TANH", "timeMajor": False, **options}
    sizes = {"forward": 7, "backward": backward_cells}
    weights, states, aux_weights, results = [], [], [], []
    for way, cells in sizes.items():
        op = lstm(rng, kind, parts, x, cells, timeMajor=options["timeMajor"])
        for tensor in filter(None, op.inputs):
            tensor.name = f"{way}_{tensor.name}"
        weights, states = weights + op.inputs[1:18], states + op.inputs[18:20]
        for gate, own in zip(GATES, op.inputs[1:5], strict=True):
            real, name = rng.normal(0, 0.5, (cells, aux or 1)), f"{way}_{gate}_aux"
            aux_weights.append(weight(real, own.dtype, name) if crossed and own else None)
        results += op.outputs
    if options.get("mergeOutputs"):
        results = [Tensor((*x[:2], sum(sizes.values())), np.float32)]
    first, second = Tensor(x, np.float32), aux and Tensor((*x[:2], aux), np.float32)
    inputs = [first, *weights, *states, second, *aux_weights]
    return Op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, results, **options)


def svdf(rng, kind, batch=2, rank=2, memory=np.int16, bias=True, **options):
    """An SVDF with 6 filters of 5 steps. On codes, its state has the dtype `memory`."""
    x, y = flowing(rng, kind, (batch, 9), 2), flowing(rng, kind, (batch, 6 // rank), 2.5)
    state = flowing(rng, np.dtype(memory).name if kind == "int8" else kind, (batch, 30), 3)
    state.name, state.variable = "memory", True
    dtype = np.float32 if kind == "float32" else np.int8
    weights = weight(rng.normal(0, 1 / 3, (6, 9)), dtype, "weights")
    dtype = memory if kind == "int8" else dtype
    time_weights = weight(rng.normal(0, 1 / 3, (6, 5)), dtype, "time_weights", steps=2000)
    real = rng.normal(size=6 // rank)
    if kind == "int8":
        offsets = _bias(real, np.int32, state.scale * time_weights.scale)
    else:
        offsets = weight(real, np.float32)
    offsets.name = "bias"
    inputs = [x, weights, time_weights, offsets if bias else None, state]
    return Op("SVDF", inputs, [y], rank=rank, **{"fusedActivationFunction": "RELU", **options})


def flowing(rng, kind, shape, reach, **others):
    """A tensor whose values reach about this far from zero."""
    if kind in ("float32", "hybrid"):
        return Tensor(shape, np.float32, **others)
    scale = np.float32(rng.uniform(0.7, 1.3) * reach / np.iinfo(kind).max)
    return Tensor(shape, kind, scale, rng.integers(-20, 20) * (kind == "int8"), **others)


def like(tensor, shape):
    return Tensor(shape, tensor.dtype, tensor.scale, tensor.zero_point)


def weight(real, dtype, name=None, steps=np.inf):
    if dtype == np.float32:
        return constant(real.astype(np.float32), name=name)
    scale = np.float32(abs(real).max() / min(steps, np.iinfo(dtype).max - 1))
    return constant(np.rint(real / scale).astype(dtype), scale, name=name)


def frames(rng, op, calls):
    """Each of a layer's inputs, over so many calls."""

    def draw(x):
        if x.scale is None:
            return rng.normal(size=(calls, *x.shape)).astype(np.float32)
        codes = np.iinfo(x.dtype)
        return rng.integers(codes.min, codes.max + 1, (calls, *x.shape)).astype(x.dtype)

    return [draw(x) for x in op.inputs if x and x.data is None and not x.variable]


def _weight_shapes(parts, inputs, cells, outputs):
    """By role, with each bias after what sets its scale."""
    recurrent = (cells,) if "diagonal" in parts else (cells, outputs)
    shapes = {"weights": (cells, inputs), "recurrent": recurrent}
    shapes |= {part: (cells,) for part in ("peephole", "norm") if part in parts} | {
        "bias": (cells,)
    }
    gates = GATES[1:] if "cifg" in parts else GATES
    shapes = {f"{gate}_{part}": shape for gate in gates for part, shape in shapes.items()}
    shapes.pop("cell_peephole", None)
    ends = {"projection": (outputs, cells), "projection_bias": (outputs,)}
    return shapes | {role: shape for role, shape in ends.items() if role in parts}


def _stored(kind, role, real, tensors, inner):
    gate, _, part = role.partition("_")
    if kind == "float32" or (kind == "hybrid" and real.ndim == 1 and part != "peephole"):
        return weight(real, np.float32)
    if part != "bias":
        return weight(real, np.int8 if real.ndim == 2 or kind == "hybrid" else np.int16)
    if gate == "projection":
        scale = inner[4].scale * tensors["projection"].scale
    elif f"{gate}_norm" in tensors:
        scale = tensors[f"{gate}_norm"].scale / 1024
    else:
        scale = tensors["x"].scale * tensors[f"{gate}_weights"].scale
    return _bias(real, np.int32 if kind == "int8" else np.int64, scale)


def _bias(real, dtype, scale):
    return constant(np.rint(real / scale).astype(dtype), scale)
