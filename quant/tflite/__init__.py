"""Reading and writing `.tflite` files, without TensorFlow. Needs the `tflite` extra."""

from quant.tflite._read import load
from quant.tflite._write import save

__all__ = ["load", "save"]
