"""How commit 6a0a25e wrote `fallbacks.pickle`, of models with layers that XNNPACK does not take.

Never write the file again. The tests call the same functions for their templates.
"""

import pickle

import jax
import numpy as np

import quant
from tests.data.format_2.write import HERE, normal
from tests.quant.oracles import Op, Tensor, build_tflite, constant


def with_computed_bias():
    """A hybrid dense layer. LiteRT's own kernel gives its rows no zero points, unlike XNNPACK's."""
    x, y, bias = (Tensor(shape, np.float32) for shape in [(1, 6), (1, 3), (3,)])
    weights = constant(np.int8(40 * normal(1, 3, 6)), 0.01)
    ops = [
        Op("NEG", [constant(normal(2, 3))], [bias]),
        Op("FULLY_CONNECTED", [x, weights, bias], [y]),
    ]
    return quant.tflite.load(build_tflite(ops), "litert_xnnpack")


def in_int16(seed):
    weights, batches = normal(seed, 6, 3), [normal(seed, 20, 6)]
    return quant.convert(
        lambda x: x @ weights, batches, precision="int16", runtime="litert_xnnpack"
    )


def main():
    models = {"computed bias": with_computed_bias(), "int16": in_int16(0)}
    stored = {
        name: {
            "pickle": pickle.dumps(model, 4),
            "leaves": [np.asarray(leaf) for leaf in jax.tree.leaves(model)],
            "output": np.asarray(model(normal(0, 20, 6))),
        }
        for name, model in models.items()
    }
    (HERE / "fallbacks.pickle").write_bytes(pickle.dumps(stored, 4))


if __name__ == "__main__":
    main()
