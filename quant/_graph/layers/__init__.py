"""The types of layer, with a file for each family."""

# ruff: noqa: F401, I001
# fmt: off
from quant._graph.layers.activations import (
    Elu, Gelu, HardSwish, LeakyRelu, Logistic, LogSoftmax, Relu, Relu6, ReluMinusOneToOne,
    ReluZeroToOne, Softmax, Tanh,
)
from quant._graph.layers.arithmetic import (
    Add, Additive, AddMany, Atan2, Binary, Divide, FloorDivide, FloorModulo, Maximum, Minimum,
    Multiply, Power, Prelu, SquaredDifference, Subtract,
)
from quant._graph.layers.base import Fusing, Layer, Moving, Weighted, Windowed
from quant._graph.layers.casts import Cast, Dequantize, Quantize
from quant._graph.layers.convolutions import Conv, DepthwiseConv, TransposedConv
from quant._graph.layers.dense import BatchMatMul, Dense
from quant._graph.layers.detection import Detect
from quant._graph.layers.functions import (
    Absolute, Ceil, Cos, Exp, Floor, Log, Negate, Round, Rsqrt, Sign, Sin, Sqrt, Square,
)
from quant._graph.layers.images import (
    AveragePool, BatchToSpace, DepthToSpace, MaxPool, Pool, ResizeBilinear, ResizeNearest,
    SpaceToBatch, SpaceToDepth,
)
from quant._graph.layers.indexing import (
    EmbeddingLookup, Gather, GatherNd, Indexing, OneHot, ScatterNd, Select, SelectRows,
)
from quant._graph.layers.layout import (
    BroadcastTo, Concatenate, ExpandDims, Fill, MirrorPad, Pack, Pad, Padding, PadWith, Reshape,
    Reverse, Squeeze, Tile, Transpose,
)
from quant._graph.layers.logic import (
    And, Equal, Greater, GreaterEqual, Less, LessEqual, Not, NotEqual, Or, Ordering, Predicate,
)
from quant._graph.layers.recurrent import BidirectionalLstm, Gated, Lstm, LstmStep, Svdf
from quant._graph.layers.reductions import (
    AllTrue, AnyTrue, ArgMax, ArgMin, CumulativeSum, Extreme, L2Normalize, Max, Mean, Min, Product,
    Reduction, Sum, TopK,
)
from quant._graph.layers.slices import (
    Slice, Split, Splitting, SplitUnevenly, StridedSlice, Unpack, UpdateSlice,
)
from quant._graph.layers.spectra import ImaginaryPart, Magnitude, RealFft, RealPart
# fmt: on

LAYERS: dict[str, type[Layer]] = {
    layer.label: layer for layer in list(globals().values()) if hasattr(layer, "label")
}
"""Every type of layer that a model may hold, by its label: those imported above that have one."""
