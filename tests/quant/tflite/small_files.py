"""Small files with state, computed shapes, signatures, and weights that are packed or sparse."""

import jax.numpy as jnp
import numpy as np

from tests.quant.models import Builder, small_network
from tests.quant.oracles import Decomposition, Op, Tensor, build_tflite, composite, constant
from tests.quant.tflite.editing import edited, joined, named, schema


def streaming(dtype=np.int8):
    """A dense layer over the last three frames. A resource variable holds two of them."""
    b = Builder(dtype)
    frame = b.tensor((1, 1, 4), name="frame")
    handle, first_handle = (Tensor((), np.int32, name="handle") for _ in range(2))
    b.ops.append(Op("CALL_ONCE", [], [], initSubgraphIndex=1))
    b.ops.append(Op("VAR_HANDLE", [], [handle], sharedName=b"frames"))
    past = b.add("READ_VARIABLE", [handle], b.like(frame, (1, 2, 4)))
    past.name = "past"
    window = b.add("CONCATENATION", [past, frame], b.like(frame, (1, 3, 4)), axis=1)
    bounds = [constant([0, 1, 0]), constant([1, 2, 4])]
    b.ops.append(
        Op(
            "ASSIGN_VARIABLE",
            [handle, b.add("SLICE", [window, *bounds], b.like(frame, past.shape))],
            [],
        )
    )
    score = b.weighted("FULLY_CONNECTED", window, (2, 12), (1, 2))

    first = b.values(past.shape)
    first.scale, first.zero_point = frame.scale, frame.zero_point
    start = [
        Op("VAR_HANDLE", [], [first_handle], sharedName=b"frames"),
        Op("ASSIGN_VARIABLE", [first_handle, first], []),
    ]

    def mark_handles(file):
        for tensor in (t for graph in file.subgraphs for t in graph.tensors if t.name == b"handle"):
            tensor.type = schema().TensorType.RESOURCE

    return edited(joined(b.build(outputs=[score]), build_tflite(start, [], [])), mark_handles)


def computed_shapes(batch=1):
    """Flattens each example to a shape that it works out, and adds a range and a filled tensor."""
    b = Builder(np.float32)
    x = b.tensor((batch, 3, 2), name="x")

    def integers(kind, inputs, *shape, **options):
        return b.add(kind, inputs, Tensor(shape, np.int32), **options)

    shape = integers("SHAPE", [x], 3, outType=schema().TensorType.INT32)
    rows, height, width = (
        integers("STRIDED_SLICE", [shape, *map(constant, ([i], [i + 1], [1]))], shrinkAxisMask=1)
        for i in range(3)
    )
    cells = integers("MUL", [height, width])
    flat_shape = integers("PACK", [rows, cells], 2, valuesCount=2)
    flat = b.add("RESHAPE", [x, flat_shape], b.tensor((batch, 6)))
    counts = integers(
        "RANGE", [integers("RANK", [x]), integers("ADD", [cells, constant(3)]), constant(1)], 6
    )
    total = b.add("MUL", [flat, b.add("CAST", [counts], b.tensor((6,)))], b.tensor(flat.shape))
    filled = b.add("FILL", [flat_shape, constant(0.5, name="half")], b.tensor(flat.shape))
    total = b.add("ADD", [total, filled], b.tensor(flat.shape))
    b.add("SUB", [b.add("ZEROS_LIKE", [flat], b.tensor(flat.shape)), total], b.tensor(flat.shape))
    return b.build()


WEIGHTS = np.array([[0, 0, 1, -2], [0, 0, 0, 3], [4, -5, 0, 0], [6, 7, 0, 0]])
"""Two of its four blocks of 2x2 are empty."""


def dense_layer(dtype, sparse=None):
    """A float layer with `WEIGHTS` stored in `dtype`, whole or as sparse "rows" or "blocks"."""
    dtype = np.dtype(dtype)
    scale = [0.5, 0.25, 1, 2] if dtype.name in ("int4", "int8") else None
    stored = constant(WEIGHTS.astype(np.int8 if scale else dtype), scale, name="weights")
    x, y = Tensor((1, 4), np.float32), Tensor((1, 4), np.float32)
    ops, weights = [], stored
    if sparse:
        ops.append(Op("DENSIFY", [weights], [weights := Tensor((4, 4), stored.dtype, scale)]))
    if dtype != np.float32:
        ops.append(Op("DEQUANTIZE", [weights], [weights := Tensor((4, 4), np.float32)]))

    def store(file):
        entry, values = named(file, "weights"), stored.data
        if sparse:
            entry.sparsity, values = _by_blocks(values) if sparse == "blocks" else _by_rows(values)
        if dtype.name == "int4":
            entry.type = schema().TensorType.INT4
            values = values.ravel()[::2] & 15 | values.ravel()[1::2] << 4
        file.buffers[entry.buffer].data = np.frombuffer(values.tobytes(), np.uint8)

    return edited(build_tflite([*ops, Op("FULLY_CONNECTED", [x, weights], [y])]), store)


def _by_rows(matrix):
    ends = np.cumsum([0, *np.count_nonzero(matrix, axis=1)])
    levels = [_dense(4), _compressed(ends, np.nonzero(matrix)[1])]
    return schema().SparsityParametersT([0, 1], [], levels), matrix[matrix != 0]


def _by_blocks(matrix):
    levels = [_dense(2), _compressed([0, 1, 2], [1, 0]), _dense(2), _dense(2)]
    values = np.stack([matrix[:2, 2:], matrix[2:, :2]])
    return schema().SparsityParametersT([0, 1, 2, 3], [0, 1], levels), values


def _dense(size):
    return schema().DimensionMetadataT(schema().DimensionType.DENSE, size)


def _compressed(ends, indices):
    s = schema()
    return s.DimensionMetadataT(
        s.DimensionType.SPARSE_CSR,
        arraySegmentsType=s.SparseIndexVector.Int32Vector,
        arraySegments=s.Int32VectorT(np.int32(ends)),
        arrayIndicesType=s.SparseIndexVector.Uint8Vector,
        arrayIndices=s.Uint8VectorT(np.uint8(indices)),
    )


def two_signatures():
    """The functions "classify" and "project"."""

    def sign(file):
        s, file.signatureDefs = schema(), []
        for index, (key, graph) in enumerate(
            zip(["classify", "project"], file.subgraphs, strict=True)
        ):
            ports = [s.TensorMapT("x", graph.inputs[0])], [s.TensorMapT("y", graph.outputs[0])]
            file.signatureDefs.append(s.SignatureDefT(*ports, key, index))

    return edited(joined(small_network().build(), dense_layer(np.float32)), sign)


def blocks_in_composite():
    """A dense layer with blockwise weights, in a decomposition that is called twice."""
    x, y, first, second, third = (Tensor((1, 4), np.float32) for _ in range(5))
    weights = Tensor((4, 4), jnp.int4, np.ones((4, 2)), data=np.eye(4, dtype=int), block=2)
    graph = Decomposition([Op("FULLY_CONNECTED", [x, weights], [y])], [x], [y])
    return build_tflite([composite(graph, [first], [second]), composite(graph, [second], [third])])
