"""What minilm.py and dinov2.py share: convert an encoder, and measure its file in LiteRT."""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import quant

PRECISIONS = "auto", "float32", "dynamic", "int16", "int8"


def parse_arguments(description, output):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--precision", choices=PRECISIONS, default="auto")
    parser.add_argument("--min-sqnr-db", type=float)
    parser.add_argument("--output", type=Path, default=output)
    return parser.parse_args()


def batches(inputs, size):
    return [tuple(x[i : i + size] for x in inputs) for i in range(0, len(inputs[0]), size)]


def convert(fn, inputs, path, **options):
    """Write a file with float ends, calibrated on the inputs."""
    quant.tflite.save(quant.convert(fn, batches(inputs, 8), io="float32", **options), path)


def in_jax(fn, inputs):
    jitted = jax.jit(fn)
    return np.concatenate([jitted(*example) for example in batches(inputs, 1)])


def in_litert(path, inputs):
    """A file's embeddings under LiteRT's default kernels."""
    run = Interpreter(str(path)).get_signature_runner()
    ports, output = run.get_input_details(), run.get_output_details()["output_0"]
    named = {f"input_{i}": encode(x, ports[f"input_{i}"]) for i, x in enumerate(inputs)}
    examples = (dict(zip(named, xs, strict=True)) for xs in batches(list(named.values()), 1))
    return decode(np.concatenate([run(**example)["output_0"] for example in examples]), output)


def encode(x, port):
    """What a file's input takes for `x`: codes, if it has a scale."""
    scale, zero_point = port["quantization"]
    if not scale:
        return x
    limits = np.iinfo(port["dtype"])
    return (np.rint(x / scale) + zero_point).clip(limits.min, limits.max).astype(port["dtype"])


def decode(y, port):
    scale, zero_point = port["quantization"]
    return (np.float32(y) - zero_point) * scale if scale else y


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def convert_and_compare(fn, seen, unseen, arguments):
    """Calibrate on the `seen` inputs, and compare LiteRT with `fn` on the `unseen` ones."""
    path, start = arguments.output, time.perf_counter()
    convert(fn, seen, path, precision=arguments.precision, min_sqnr_db=arguments.min_sqnr_db)
    seconds, megabytes = time.perf_counter() - start, path.stat().st_size / 1e6
    print(f"Converted in {seconds:.0f} s to {path}, of {megabytes:.1f} MB.")

    found = cosines(in_litert(path, unseen), in_jax(fn, unseen))
    print(
        f"Cosine of LiteRT's embeddings with float on {len(found)} other inputs: "
        f"{found.mean():.4f} on average, and {found.min():.4f} at least."
    )
