"""An encoder's size and accuracy under `quant.convert`, and under AI Edge Quantizer's recipes.

    pip install . --group embeddings
    python -m venv --upgrade-deps .venv-quantizer
    .venv-quantizer/bin/pip install --group quantizer
    python examples/compare_encoders.py minilm .venv-quantizer/bin/python

The quantizer gets the float32 file that `convert` writes, and the same calibration inputs.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import dinov2
import minilm
import numpy as np
from embeddings import convert, cosines, in_jax, in_litert

ENCODERS = {"minilm": minilm, "dinov2": dinov2}
# Each precision, and the recipe that asks for the same dtypes.
RECIPES = {"dynamic": "dynamic_wi8_afp32", "int16": "static_wi8_ai16", "int8": "static_wi8_ai8"}
QUANTIZER = Path(__file__).with_name("edge_quantizer.py")


def compare(encoder, python, folder):
    fn, seen, unseen = encoder.load([])
    expected = in_jax(fn, unseen)
    floats, calibration = folder / "float32.tflite", folder / "calibration.npz"
    np.savez(calibration, **{f"input_{i}": x for i, x in enumerate(seen)})

    def report(path):
        size, found = path.stat().st_size, cosines(in_litert(path, unseen), expected)
        sizes = f"{size / 1e6:.1f} | {size / floats.stat().st_size:.3f}"
        print(f"| {path.stem} | {sizes} | {found.mean():.4f} | {found.min():.4f} |", flush=True)

    print(f"{len(seen[0])} inputs to calibrate on, and {len(expected)} to measure on.\n")
    print("| File | MB | Of float | Mean cosine | Least cosine |\n|---|--:|--:|--:|--:|")
    convert(fn, seen, floats, precision="float32")
    report(floats)
    convert(fn, seen, automatic := folder / "auto.tflite")
    report(automatic)
    for precision, recipe in RECIPES.items():
        ours, theirs = folder / f"{precision}.tflite", folder / f"{recipe}.tflite"
        convert(fn, seen, ours, precision=precision)
        report(ours)
        subprocess.run([python, QUANTIZER, floats, calibration, recipe, theirs], check=True)
        report(theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", choices=ENCODERS)
    parser.add_argument("python", help="the interpreter of the quantizer's environment")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(ENCODERS[arguments.encoder], arguments.python, Path(folder))
