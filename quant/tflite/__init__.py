"""Reading and writing `.tflite` files, without TensorFlow. Needs the `tflite` extra."""

from quant.tflite._read.load import load
from quant.tflite._write.save import save

__all__ = ["load", "save"]
