"""Quantize a float .tflite file under one of AI Edge Quantizer's recipes, for compare_encoders.py.

    python examples/edge_quantizer.py float.tflite calibration.npz RECIPE output.tflite

The quantizer needs an older LiteRT than xops does, so it runs in an environment of its own.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_quantizer import quantizer, recipe


def main(source, calibration, recipe_name, output):
    tool = quantizer.Quantizer(source, getattr(recipe, recipe_name)())
    ranges = None
    if tool.need_calibration:
        inputs = dict(np.load(calibration))
        count = len(inputs["input_0"])
        examples = [{name: x[i : i + 1] for name, x in inputs.items()} for i in range(count)]
        ranges = tool.calibrate({"serving_default": examples})
    Path(output).write_bytes(tool.quantize(ranges, enable_progress_report=False).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
