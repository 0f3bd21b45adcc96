"""The types of layer, with a file for each family."""

# ruff: noqa: F401

from quant._graph.layers.activations import (
    Elu,
    Gelu,
    HardSwish,
    LeakyRelu,
    Logistic,
    Relu,
    Relu6,
    ReluMinusOneToOne,
    ReluZeroToOne,
    Tanh,
)
from quant._graph.layers.arithmetic import (
    Add,
    Additive,
    AddMany,
    Atan2,
    Binary,
    Divide,
    FloorDivide,
    FloorModulo,
    Maximum,
    Minimum,
    Multiply,
    Power,
    Prelu,
    SquaredDifference,
    Subtract,
)
from quant._graph.layers.base import Fusing, Layer, Weighted, Windowed
from quant._graph.layers.casts import Cast
from quant._graph.layers.conversions import Dequantize, Quantize
from quant._graph.layers.convolutions import Conv, DepthwiseConv, TransposedConv
from quant._graph.layers.dense import BatchMatMul, Dense
from quant._graph.layers.detection import Detect
from quant._graph.layers.functions import (
    Absolute,
    Ceil,
    Cos,
    Exp,
    Floor,
    Log,
    Negate,
    Round,
    Rsqrt,
    Sign,
    Sin,
    Sqrt,
    Square,
)
from quant._graph.layers.indexing import (
    EmbeddingLookup,
    Gather,
    GatherNd,
    Indexing,
    OneHot,
    ScatterNd,
    Select,
    SelectRows,
)
from quant._graph.layers.layout import (
    Concatenate,
    ExpandDims,
    Pack,
    Reshape,
    Reverse,
    Squeeze,
    Transpose,
)
from quant._graph.layers.logic import (
    And,
    Equal,
    Greater,
    GreaterEqual,
    Less,
    LessEqual,
    Not,
    NotEqual,
    Or,
    Ordering,
    Predicate,
)
from quant._graph.layers.lstm import BidirectionalLstm, Gated, Lstm, LstmStep
from quant._graph.layers.moving import Moving
from quant._graph.layers.padding import MirrorPad, Pad, Padding, PadWith
from quant._graph.layers.pools import AveragePool, MaxPool, Pool
from quant._graph.layers.reductions import (
    AllTrue,
    AnyTrue,
    ArgMax,
    ArgMin,
    Extreme,
    Max,
    Mean,
    Min,
    Product,
    Reduction,
    Sum,
)
from quant._graph.layers.repeats import BroadcastTo, Fill, Tile
from quant._graph.layers.resizes import ResizeBilinear, ResizeNearest
from quant._graph.layers.rows import CumulativeSum, L2Normalize, LogSoftmax, Softmax, TopK
from quant._graph.layers.slicing import Slice, Split, Splitting, SplitUnevenly, StridedSlice, Unpack
from quant._graph.layers.svdf import Svdf
from quant._graph.layers.tiles import BatchToSpace, DepthToSpace, SpaceToBatch, SpaceToDepth

LAYERS: dict[str, type[Layer]] = {
    layer.label: layer for layer in list(globals().values()) if hasattr(layer, "label")
}
"""Every type of layer that a model may hold, by its label: those imported above that have one."""
