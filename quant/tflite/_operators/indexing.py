"""Operators whose inputs say which values go where."""

from quant._graph import layers
from quant.tflite._operators.spelling import Operator

OPERATORS: dict[str, Operator] = {
    "GATHER": Operator(
        layers.Gather, ("x", "indices"), table="Gather", options=("axis", "batch_dims")
    ),
    "GATHER_ND": Operator(layers.GatherNd, ("x", "indices"), version=1),
    "EMBEDDING_LOOKUP": Operator(layers.EmbeddingLookup, ("indices", "x"), version=3),
    "SCATTER_ND": Operator(
        layers.ScatterNd, ("indices", "x", "new_shape"), settings=("new_shape",), version=1
    ),
    "ONE_HOT": Operator(
        layers.OneHot,
        ("indices", "depth", "on", "off"),
        settings=("depth",),
        table="OneHot",
        options=("axis",),
        version=1,
    ),
    "SELECT": Operator(layers.SelectRows, ("condition", "a", "b")),
    "SELECT_V2": Operator(layers.Select, ("condition", "a", "b"), version=1),
}
