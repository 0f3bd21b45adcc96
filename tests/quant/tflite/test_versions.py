"""Operator versions, against the files and the rules of LiteRT's converter."""

import jax.numpy as jnp
import numpy as np
import pytest

import quant
from quant.tflite._subgraph import Subgraph
from quant.tflite._write import versions
from tests.quant.convert.checking import batch, weights
from tests.quant.models import public_file
from tests.quant.oracles import Op, Tensor, build_tflite, constant
from tests.quant.tflite.editing import schema, unpacked

# Each row gives the versions for these dtypes of the main operand. A dash is one without a kernel.
DTYPES = (np.float32, np.int8, np.uint8, np.int16, np.int32, np.int64, np.bool_)
BY_DTYPE = """
    1 2 1 3 1 4 -  ADD
    1 2 1 5 1 4 -  SUB
    1 2 1 4 1 5 -  MUL
    1 1 1 1 1 - -  DIV PRELU POW ATAN2 ADD_N NEG SQUARE SIN COS FLOOR CEIL ROUND CUMSUM
    1 1 1 - - - -  HARD_SWISH ELU RELU_N1_TO_1 RELU_0_TO_1 RFFT2D
    2 3 - 3 1 - -  FLOOR_DIV
    1 2 - 2 1 1 -  FLOOR_MOD EXP LOG SQRT REDUCE_PROD
    1 2 1 4 1 1 -  MAXIMUM MINIMUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    1 2 - 3 5 - -  ABS
    1 - - - 2 - -  SIGN
    1 2 1 5 1 1 1  EQUAL
    1 2 1 4 1 1 1  NOT_EQUAL SLICE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND
    1 2 1 3 1 1 1  LESS GREATER_EQUAL MEAN REDUCE_MAX REDUCE_MIN CONCATENATION PACK MIRROR_PAD
    1 2 1 3 - - -  SOFTMAX RSQRT AVERAGE_POOL_2D MAX_POOL_2D LOGISTIC TANH RELU6 DEQUANTIZE
    1 2 1 3 1 1 -  TOPK_V2 BATCH_MATMUL
    1 2 1 1 1 1 -  GREATER LESS_EQUAL SQUARED_DIFFERENCE SUM SPLIT_V DEPTH_TO_SPACE SPACE_TO_DEPTH
    1 2 1 - - - -  LOG_SOFTMAX L2_NORMALIZATION
    1 2 1 - 1 - 3  ARG_MAX ARG_MIN
    1 2 2 3 - - -  RELU
    1 1 1 2 - - -  LEAKY_RELU QUANTIZE
    1 2 2 - - - -  GELU
    1 3 1 1 1 1 1  CAST TILE
    1 2 1 5 1 1 3  TRANSPOSE
    1 3 1 1 1 1 2  REVERSE_V2
    1 2 1 1 1 1 3  STRIDED_SLICE
    1 1 1 4 1 - 1  DYNAMIC_UPDATE_SLICE
    1 2 1 4 3 1 -  SPLIT
    1 2 2 4 1 - 3  UNPACK
    1 2 1 3 1 1 5  PAD PADV2
    1 3 - 3 1 1 2  FILL
    2 3 2 3 2 2 2  BROADCAST_TO
    1 2 1 4 1 1 3  GATHER
    1 1 1 3 1 1 5  GATHER_ND
    1 1 1 1 1 1 1  RESHAPE SQUEEZE EXPAND_DIMS SELECT SELECT_V2 SCATTER_ND ONE_HOT EMBEDDING_LOOKUP
    - - - - - - 1  LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL
    1 3 1 1 - - -  CONV_2D DEPTHWISE_CONV_2D
    1 4 1 7 - - -  FULLY_CONNECTED
    3 3 3 3 - - -  TRANSPOSE_CONV
"""
ROWS = {name: row.split()[:7] for row in BY_DTYPE.splitlines() for name in row.split()[7:]}


def tensor(dtype, rank=4, scale=0.5, last=2):
    has_codes = np.dtype(dtype).name in ("int4", "int8", "uint8", "int16")
    return Tensor((*[2] * (rank - 1), last), dtype, scale if has_codes else None)


def version_of(name, operands, result, **options):
    subgraph = Subgraph(unpacked(build_tflite([Op(name, operands, [result], **options)])), 0)
    return versions.version(subgraph, subgraph.operators[0])


@pytest.mark.parametrize("name", ROWS)
def test_versions_by_dtype(name):
    roles = versions.OPERATORS[name].inputs or ("x", "b")
    options = {"potScaleInt16": False} if name in ("ADD", "SUB") else {}
    for dtype, expected in zip(DTYPES, ROWS[name], strict=True):
        own = dict.fromkeys(["x", "a", "b", "weights", "update"], dtype) | {"condition": np.bool_}
        operands = [tensor(own.get(role, np.int32)) for role in roles]
        found = version_of(name, operands, tensor(dtype), **options)
        assert expected in ("-", str(found)), dtype


def test_every_operator_that_can_be_built_has_a_row():
    only_read = {name for name in versions.OPERATORS if "LSTM" in name or not name.isupper()}
    assert versions.OPERATORS.keys() - ROWS == only_read | {"SVDF", "COMPLEX_ABS", "REAL", "IMAG"}


F32, I4, I8, I16, I32, I64 = map(
    tensor, [np.float32, jnp.int4, np.int8, np.int16, np.int32, np.int64]
)
CHANNELS, FIVE = tensor(np.int8, scale=[0.5, 0.25]), tensor(np.int8, rank=5)
PLAIN_I16 = tensor(np.int16, scale=None)


@pytest.mark.parametrize(
    ("name", "operands", "options", "expected"),
    [
        ("CONV_2D", [F32, I8], {}, 2),
        ("CONV_2D", [F32, CHANNELS], {}, 5),
        ("CONV_2D", [I8, tensor(np.int8, last=1)], {}, 6),
        ("CONV_2D", [I8, I4], {}, 7),
        ("CONV_2D", [I16, I8], {"quantizedBiasType": "INT64"}, 8),
        ("DEPTHWISE_CONV_2D", [F32, F32], {"dilationWFactor": 2}, 2),
        ("DEPTHWISE_CONV_2D", [F32, I8], {}, 4),
        ("DEPTHWISE_CONV_2D", [F32, CHANNELS], {}, 6),
        ("DEPTHWISE_CONV_2D", [I8, I4], {}, 7),
        ("TRANSPOSE_CONV", [I32, F32, F32, None], {}, 1),
        ("TRANSPOSE_CONV", [I32, I8, I8], {}, 2),
        ("TRANSPOSE_CONV", [I32, I8, I8, I32], {"fusedActivationFunction": "RELU"}, 4),
        ("FULLY_CONNECTED", [F32, I8, F32], {}, 3),
        ("FULLY_CONNECTED", [I8, I8, None], {}, 4),
        ("FULLY_CONNECTED", [I8, I8, I32], {"keepNumDims": True}, 5),
        ("FULLY_CONNECTED", [I8, I8], {}, 6),
        ("FULLY_CONNECTED", [F32, I8, F32], {"asymmetricQuantizeInputs": True}, 9),
        ("FULLY_CONNECTED", [I8, I4, I32], {}, 10),
        ("FULLY_CONNECTED", [I16, I8, I64], {"quantizedBiasType": "INT64"}, 11),
        ("FULLY_CONNECTED", [F32, CHANNELS, F32], {"keepNumDims": True}, 12),
        ("FULLY_CONNECTED", [I16, I4, I64], {}, 13),
        ("BATCH_MATMUL", [F32, I8], {"asymmetricQuantizeInputs": True}, 4),
        ("ADD", [I16, I16], {"potScaleInt16": True}, 1),
        ("ADD", [PLAIN_I16, PLAIN_I16], {}, 5),
        ("SUB", [FIVE, FIVE], {}, 2),
        ("SUB", [FIVE, I8], {}, 3),
        ("DIV", [F32, tensor(np.float32, rank=5)], {}, 2),
        ("MAXIMUM", [I8, FIVE], {}, 3),
        ("MUL", [I8, tensor(np.int8, scale=1.0)], {}, 3),
        ("MUL", [tensor(np.complex64)] * 2, {}, 6),
        ("MUL", [PLAIN_I16, PLAIN_I16], {}, 7),
        ("ABS", [PLAIN_I16], {}, 4),
        ("RESIZE_BILINEAR", [F32, I32], {"alignCorners": True}, 1),
        ("RESIZE_BILINEAR", [F32, I32], {"halfPixelCenters": True}, 3),
        ("RESIZE_NEAREST_NEIGHBOR", [I8, I32], {"alignCorners": True}, 3),
        ("DEQUANTIZE", [tensor(np.float16)], {}, 3),
        ("DEQUANTIZE", [CHANNELS], {}, 5),
        ("DEQUANTIZE", [I4], {}, 6),
        ("TRANSPOSE", [FIVE, I32], {}, 4),
        ("TRANSPOSE", [tensor(np.int16, rank=6), I32], {}, 6),
        ("SPACE_TO_BATCH_ND", [tensor(np.int8, rank=3), I32, I32], {}, 3),
        ("STRIDED_SLICE", [FIVE, I32, I32, I32], {}, 4),
        ("STRIDED_SLICE", [I8, I32, I32, I32], {"newAxisMask": 2}, 6),
        ("SLICE", [FIVE, I32, I32], {}, 5),
        ("PAD", [FIVE, I32], {}, 4),
        ("DYNAMIC_UPDATE_SLICE", [I8, I8, I64], {}, 2),
        ("GATHER", [I8, I32], {"batchDims": 1}, 5),
        ("GATHER", [I8, PLAIN_I16], {}, 6),
        ("GATHER_ND", [I8, PLAIN_I16], {}, 4),
        ("EMBEDDING_LOOKUP", [I32, CHANNELS], {}, 4),
        ("SELECT", [tensor(np.bool_), FIVE, FIVE], {}, 3),
    ],
)
def test_versions_by_weights_ranks_and_options(name, operands, options, expected):
    assert version_of(name, operands, tensor(operands[0].dtype), **options) == expected


@pytest.mark.parametrize("resolver", ["BUILTIN_REF", "AUTO"])
def test_litert_knows_every_version(resolver):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    pairs = {(name, n) for name, entries in versions._VERSIONS.items() for n in entries.values()}
    data = build_tflite([Op(name, [constant([1])], [Tensor((1,))], n) for name, n in sorted(pairs)])
    kernels = getattr(litert.OpResolverType, resolver)
    interpreter = litert.Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    assert len(interpreter.get_output_details()) == len(pairs)


@pytest.mark.parametrize(
    "name",
    [
        *("kws_ref_model", "vww_96_float", "deeplabv3_mnv2_dm05_pascal_quant"),
        *("tf2_mobilenet_v2_1.0_224_ptq", "wider/basic_lstm_quantized_large", "wider/lyragan"),
        *("wider/mbnet96_0.25_q", "wider/model_quant_2", "wider/movie_review", "wider/nmp"),
        *("wider/okay_nabu", "wider/vad", "wider/face_detection_full_range_sparse"),
    ],
)
def test_versions_are_those_in_the_converter_s_files(name):
    file = unpacked(public_file(f"{name}.tflite").read_bytes())
    expected = [code.version for code in file.operatorCodes]
    for code in file.operatorCodes:
        code.version = 1
    for index in range(len(file.subgraphs)):
        versions.raise_versions(Subgraph(file, index))
    assert [code.version for code in file.operatorCodes] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ("float32", {"FULLY_CONNECTED": 1, "MUL": 1, "ADD": 1, "TANH": 1}),
        ("dynamic", {"FULLY_CONNECTED": 12, "MUL": 1, "ADD": 1, "TANH": 1}),
        ("int8", {"FULLY_CONNECTED": 4, "MUL": 2, "ADD": 2, "TANH": 2}),
        ("int16", {"FULLY_CONNECTED": 1, "MUL": 4, "ADD": 3, "TANH": 3}),
    ],
)
def test_a_converted_model_is_saved_with_them(precision, expected, tmp_path):
    def fn(x):
        return jnp.tanh(x @ weights(64, 64)) * x + x

    quant.tflite.save(quant.convert(fn, [batch(64)], precision=precision), tmp_path / "m.tflite")
    codes = unpacked((tmp_path / "m.tflite").read_bytes()).operatorCodes
    found = {code.builtinCode: code.version for code in codes}
    assert {name: found[getattr(schema().BuiltinOperator, name)] for name in expected} == expected
