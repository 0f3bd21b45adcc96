"""What a runtime ignores or refuses in the layers that have state."""

import math
from collections.abc import Iterator, Mapping

from quant._graph import layers
from quant._graph.tensor import Tensor

Operands = Mapping[str, Tensor]


def of_lstm(layer: layers.Gated, operands: Operands, runtime: str) -> Iterator[str]:
    """ONNX Runtime lends no arithmetic here, so it has the limits of LiteRT."""
    x = operands["x"]
    yield from _of_zero_points(operands)
    if layer.activation is None:  # LiteRT then reads a buffer that it has not written.
        yield "no activation"
    elif layer.activation != "tanh" and (x.is_quantized or runtime == "tflite_micro"):
        yield f"the activation {layer.activation}"
    if runtime == "tflite_micro":
        yield from _of_micro_lstm(layer, operands)
    elif x.kind == "int16":
        yield "int16 activations, which only tflite_micro runs"
    for role, tensor in operands.items():
        if role.endswith("recurrent"):
            weights, diagonal = (
                operands[role.replace("recurrent", "weights")],
                len(tensor.shape) == 1,
            )
            if diagonal and (tensor.is_quantized or type(layer) is not layers.Lstm):
                yield "diagonal recurrent weights"
            elif not diagonal and tensor.dtype != weights.dtype:
                yield "weights of several types"
    if isinstance(layer, layers.Lstm) and x.is_quantized:
        yield from _of_integer_lstm(layer, operands, runtime)
    if isinstance(layer, layers.BidirectionalLstm):
        yield from _of_both_directions(layer, operands)


def of_svdf(layer: layers.Svdf, operands: Operands, runtime: str) -> Iterator[str]:
    x = operands["x"]
    yield from _of_zero_points(operands)
    if runtime == "tflite_micro":
        if operands["weights"].dtype != x.dtype:
            yield "hybrid weights"
        if "bias" not in operands:
            yield "no bias"
    elif x.is_quantized:
        if operands["memory"].kind == "int8":
            yield "an int8 state, which only tflite_micro runs"
        if layer.activation != "relu":
            yield "codes and an activation other than relu"


def _of_zero_points(operands: Operands) -> Iterator[str]:
    for role, tensor in operands.items():
        may_have_one = tensor.kind == "int8" and role in ("x", "hidden", "memory")
        if tensor.is_quantized and any(tensor.zero_point) and not may_have_one:
            yield f"a zero point in its {role}"


def _of_both_directions(layer: layers.BidirectionalLstm, operands: Operands) -> Iterator[str]:
    x = operands["x"]
    if operands["forward_cell_recurrent"].shape != operands["backward_cell_recurrent"].shape:
        yield "directions of two sizes"
    # LiteRT steps through the second input by the size of the first.
    if not layer.time_major and operands.get("aux_x", x).shape != x.shape:
        yield "batch-major inputs of two sizes"
    # It steps through the state by the size of the output.
    if not layer.time_major and layer.merge_outputs and x.shape[0] > 1:
        yield "merged outputs for a batch-major batch"


def _of_micro_lstm(layer: layers.Gated, operands: Operands) -> Iterator[str]:
    if type(layer) is not layers.Lstm:
        yield "any operands, for lack of a kernel"
        return
    extras = {
        "forget_peephole": "peepholes",
        "forget_norm": "layer norm",
        "projection": "a projection",
    }
    yield from (what for role, what in extras.items() if role in operands)
    if "input_weights" not in operands:
        yield "no input gate"
    if len(operands["forget_recurrent"].shape) == 1:
        yield "diagonal recurrent weights"
    if operands["forget_weights"].is_quantized and not operands["x"].is_quantized:
        yield "hybrid weights"


def _of_integer_lstm(layer: layers.Lstm, operands: Operands, runtime: str) -> Iterator[str]:
    (scale,) = operands["cell"].scale
    bits = 15 + math.log2(scale)
    integer_bits = range(-4, 11) if runtime == "tflite_micro" else range(7)
    if abs(bits - round(bits)) > 1e-3 or round(bits) not in integer_bits:
        yield f"a cell state of scale {scale:g}"
    if "forget_peephole" in operands:  # LiteRT takes their rows to be as long as the output's.
        cells, outputs = operands["output_weights"].shape[0], operands["output_recurrent"].shape[-1]
        x = operands["x"].shape
        rows_at_once = x[-2] if layer.time_major or len(x) == 2 else 1
        if outputs > cells or (outputs < cells and rows_at_once > 1):
            yield f"peepholes on codes, {cells} cells and {outputs} outputs"
    finest = operands["hidden"].scale[0] if "projection" in operands else 0
    if 0 < layer.cell_clip < scale or 0 < layer.projection_clip < finest:
        yield "a clip of less than a step"
    if runtime != "tflite_micro":
        named = zip(("input", "forget", "cell", "output"), layer.gate_scales, strict=False)
        scales = [layer.gated_scale, *(s for gate, s in named if f"{gate}_norm" in operands)]
        if not all(1e-30 < s < 1e30 for s in scales) or not -128 <= layer.gated_zero_point < 128:
            yield "intermediate tensors that lack usable scales or zero points"
