"""Write this folder's files: small float networks under AI Edge Quantizer's recipes.

Run it from the repository's root, in an environment with ai-edge-quantizer 0.10.0 and pytest:

    python -m tests.data.quantizer.write
"""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_quantizer import quantizer, recipe

from tests.quant.oracles import Op, Tensor, build_tflite, constant

RECIPES = [
    "static_wi8_ai16",
    "dynamic_wi8_afp32",
    "dynamic_wi4_afp32",
    "weight_only_wi8_afp32",
    "weight_only_wi4_afp32",
]
IMAGE = (1, 4, 4, 3)


def network(rng):
    """Three convolutions, then attention among their pixels, then a dense layer."""
    ops = []

    def layer(kind, inputs, shape, **options):
        ops.append(Op(kind, inputs, [Tensor(shape, np.float32)], **options))
        return ops[-1].outputs[0]

    def weights(*shape, terms=8):
        return constant(np.float32(rng.normal(size=shape) / np.sqrt(terms)))

    x = Tensor(IMAGE, np.float32, name="image")
    halving, keeping = {"strideH": 2, "strideW": 2}, {"strideH": 1, "strideW": 1}
    relu = {"fusedActivationFunction": "RELU"}
    x = layer("CONV_2D", [x, weights(6, 3, 3, 3), weights(6)], (1, 2, 2, 6), **halving, **relu)
    operands = [x, weights(1, 2, 2, 6), weights(6)]
    y = layer("DEPTHWISE_CONV_2D", operands, x.shape, depthMultiplier=1, **keeping)
    x = layer("ADD", [x, y], x.shape)
    operands = [constant([1, 4, 4, 4]), weights(4, 2, 2, 6), x, weights(4)]
    x = layer("TRANSPOSE_CONV", operands, (1, 4, 4, 4), **halving)
    x = layer("RESHAPE", [x, constant([1, 16, 4])], (1, 16, 4))
    scores = layer("BATCH_MATMUL", [x, x], (1, 16, 16), adjY=True)
    x = layer("BATCH_MATMUL", [layer("SOFTMAX", [scores], scores.shape, beta=1.0), x], x.shape)
    x = layer("RESHAPE", [layer("GELU", [x], x.shape), constant([1, 64])], (1, 64))
    layer("FULLY_CONNECTED", [x, weights(5, 64, terms=64), weights(5)], (1, 5)).name = "logits"
    return with_signature(build_tflite(ops))


def decoder(rng):
    """A table of tokens, then two dense layers whose rows make two blocks of 32 and one."""

    def weights(*shape):
        return constant(np.float32(rng.normal(size=shape) / 8))

    tokens = Tensor((3,), np.int32, name="tokens")
    x, hidden, logits = (Tensor((3, n), np.float32) for n in (64, 32, 5))
    relu = {"fusedActivationFunction": "RELU"}
    ops = [
        Op("EMBEDDING_LOOKUP", [tokens, weights(6, 64)], [x]),
        Op("FULLY_CONNECTED", [x, weights(32, 64), weights(32)], [hidden], **relu),
        Op("FULLY_CONNECTED", [hidden, weights(5, 32), None], [logits]),
    ]
    return with_signature(build_tflite(ops))


def with_signature(data):
    """The quantizer calibrates through a signature."""
    model = schema.ModelT.InitFromPackedBuf(data)
    (graph,) = model.subgraphs
    inputs, outputs = (
        [schema.TensorMapT(graph.tensors[i].name, i) for i in indices]
        for indices in (graph.inputs, graph.outputs)
    )
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, signatureKey="serving_default")]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytearray(builder.Output())


def quantized(data, name, examples):
    tool = quantizer.Quantizer(data, getattr(recipe, name)())
    ranges = tool.calibrate({"serving_default": examples}) if tool.need_calibration else None
    return bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    data = network(rng)
    examples = [{"image": np.float32(rng.normal(size=IMAGE))} for _ in range(32)]
    for name in RECIPES:
        Path(__file__).with_name(f"{name}.tflite").write_bytes(quantized(data, name, examples))
    name = "dynamic_wi4b32_afp32"
    Path(__file__).with_name(f"{name}.tflite").write_bytes(quantized(decoder(rng), name, None))
