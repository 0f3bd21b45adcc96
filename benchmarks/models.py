"""Whole int8 models against LiteRT. `XOPS_MODELS` names the folder that holds them."""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import quant
from benchmarks.harness import Race, jitted, normal, peer

TINY = {
    "anomaly detection": "ad01_int8",
    "keyword spotting": "kws_ref_model",
    "ResNet-8": "pretrainedResnet_quant",
    "visual wake words": "vww_96_int8",
}
MOBILENET = "tf2_mobilenet_v2_1.0_224_ptq"


def path(name):
    return str(Path(os.environ["XOPS_MODELS"]) / f"{name}.tflite")


def available():
    found = "XOPS_MODELS" in os.environ and importlib.util.find_spec("ai_edge_litert")
    if not found:
        print("Skipped the public models, which need XOPS_MODELS and LiteRT.", file=sys.stderr)
    return bool(found)


def interpreter(litert, file, kernels, shape, threads=2):
    """A function from an input of this shape to LiteRT's output, or to a list of several."""
    runner = litert.Interpreter(
        model_content=Path(file).read_bytes(),
        num_threads=threads,
        experimental_op_resolver_type=getattr(litert.OpResolverType, kernels),
    )
    source = runner.get_input_details()[0]["index"]
    results = [output["index"] for output in runner.get_output_details()]
    runner.resize_tensor_input(source, shape)
    runner.allocate_tensors()

    def run(x):
        runner.set_tensor(source, x)
        runner.invoke()
        outputs = [runner.get_tensor(result) for result in results]
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def random_codes(port, batch):
    return np.random.default_rng(0).integers(0, 256, (batch, *port.shape[1:])).astype(port.dtype)


def inference(label, name, batch):
    """One race for each of LiteRT's kernel sets, with xops giving that set's bits."""
    for runtime, kernels, rival in [
        ("litert_reference", "BUILTIN_REF", "LiteRT reference"),
        ("litert_xnnpack", "AUTO", "XNNPACK"),
    ]:
        model = quant.tflite.load(path(name), runtime)
        codes = random_codes(model.inputs[0], batch)
        contenders = {"xops": jitted(lambda x, model=model: model(x).values, codes)}
        if litert := peer("ai_edge_litert.interpreter"):
            contenders[rival] = partial(
                interpreter(litert, path(name), kernels, codes.shape), codes
            )
        yield Race(f"{label}, batch {batch}, {runtime}", contenders)


def training(label, quantized, floats, scale):
    def step(name):
        model = quant.tflite.load(path(name))

        def update(weights, x):
            gradient = jax.grad(lambda w: (jnp.asarray(model.with_weights(w)(x)) ** 2).sum())
            return jax.tree.map(lambda w, g: w - 1e-4 * g, weights, gradient(weights))

        return jitted(update, model.weights(), scale * abs(normal(32, *model.inputs[0].shape[1:])))

    contenders = {"xops": step(quantized), "JAX": step(floats)}
    return Race(f"{label}, fine-tuning step against float, batch 32", contenders, unlike={"JAX"})


def races():
    if not available():
        return
    for batch in (256, 1):
        for label, name in TINY.items():
            yield from inference(label, name, batch)
    yield from inference("MobileNetV2", MOBILENET, 1)
    yield training("ResNet-8", TINY["ResNet-8"], "pretrainedResnet", 100)
    yield training("visual wake words", TINY["visual wake words"], "vww_96_float", 0.4)
