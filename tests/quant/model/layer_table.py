"""Every operator that a model may hold, with its float reference and its cases.

`test_layer_table.py` takes each case's values and gradients to the reference, and `test_layers.py`
takes its bits to LiteRT.
"""

from tests.quant.model.table import elementwise, layout, mathematics, products, windows

OPERATORS = products.OPERATORS | elementwise.OPERATORS | windows.OPERATORS | layout.OPERATORS
OPERATORS |= mathematics.OPERATORS

MOVING = """
    STRIDED_SLICE SLICE SPLIT SPLIT_V UNPACK PACK REVERSE_V2 PADV2 MIRROR_PAD FILL BROADCAST_TO TILE
    DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND GATHER GATHER_ND
    EMBEDDING_LOOKUP SCATTER_ND ONE_HOT SELECT SELECT_V2 DYNAMIC_UPDATE_SLICE
"""

STEPWISE = """
    FLOOR CEIL ROUND SIGN FLOOR_DIV CAST ARG_MIN EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER
    GREATER_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY REDUCE_ALL
"""

ELSEWHERE = {
    **dict.fromkeys(STEPWISE.split(), "model/test_kinds.py"),
    **dict.fromkeys(MOVING.split(), "model/test_moving.py"),
    **dict.fromkeys(["RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"], "model/test_spectra.py"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "recurrent/test_lstm.py",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "recurrent/test_lstm.py",
    "LSTM": "recurrent/test_lstm.py",
    "SVDF": "recurrent/test_svdf.py",
    "TFLite_Detection_PostProcess": "model/test_detection.py",
}
"""Operators that the table cannot describe, each with the file in `tests/quant` that tests it."""


def cases(dtype):
    """`(kind, operator, case)` for each case that is tried in a dtype."""
    for kind, operator in OPERATORS.items():
        for case in operator.cases:
            if dtype in case.dtypes:
                yield kind, operator, case
