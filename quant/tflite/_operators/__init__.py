"""How each LiteRT operator spells a layer. Reading and writing both go by this table."""

from quant._graph.layers import Layer
from quant.tflite._operators import (
    detection,
    elementwise,
    indexing,
    layout,
    products,
    recurrent,
    slicing,
    windows,
)
from quant.tflite._operators.spelling import Operator, Options

OPERATORS: dict[str, Operator] = {
    **products.OPERATORS,
    **elementwise.OPERATORS,
    **windows.OPERATORS,
    **layout.OPERATORS,
    **slicing.OPERATORS,
    **indexing.OPERATORS,
    **recurrent.OPERATORS,
    **detection.OPERATORS,
}

NAMES: dict[type[Layer], str] = {entry.layer: name for name, entry in OPERATORS.items()}
"""The operator that each type of layer is written as."""

__all__ = ["NAMES", "OPERATORS", "Operator", "Options"]
