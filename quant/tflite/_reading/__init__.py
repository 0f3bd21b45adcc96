"""From one of a file's graphs to a `Graph` and its constants.

What is damaged raises `ValueError`, and what is not supported raises `NotImplementedError`.
"""

from quant.tflite._reading.reader import read_graph
from quant.tflite._reading.support import SUPPORTED

__all__ = ["SUPPORTED", "read_graph"]
