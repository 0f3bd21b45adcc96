"""The LiteRT operator for each type of layer. Reading and writing both go by this table."""

from quant._graph.layers import Layer
from quant.tflite._operators import arithmetic, detection, images, layout, recurrent
from quant.tflite._operators.base import Operator, Options

OPERATORS: dict[str, Operator] = {
    **arithmetic.OPERATORS,
    **images.OPERATORS,
    **layout.OPERATORS,
    **recurrent.OPERATORS,
    **detection.OPERATORS,
}

NAMES: dict[type[Layer], str] = {entry.layer: name for name, entry in OPERATORS.items()}
"""The operator that each type of layer is written as."""

__all__ = ["NAMES", "OPERATORS", "Operator", "Options"]
