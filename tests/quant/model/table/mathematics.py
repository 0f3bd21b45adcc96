"""Quotients, roots, tables, extremes and the layers that work along rows.

Integer forms are slow to compile, so few are tried with the rest of the table. `test_kinds.py`
tries the others once, takes every layer to every runtime, and has those with no derivative.
"""

import math
from dataclasses import dataclass

import numpy as np

from tests.quant.model import layer_references as reference
from tests.quant.model.layer_cases import (
    RELU6,
    Case,
    Constant,
    Input,
    Operator,
    Scaled,
    Tied,
    Typed,
    moving,
)

FLOAT = (np.float32,)
SIGNED = (np.float32, np.int8)


@dataclass(frozen=True)
class Positive(Input):
    """An input with no negative codes, whose examples stay away from zero."""

    def make(self, b, earlier):
        return b.tensor(self.shape, 0.02, -128)

    def draw(self, rng, tensor):
        return np.float32(0.02) * rng.integers(20, 256, tensor.shape).astype(np.float32)


@dataclass(frozen=True)
class Divisor(Constant):
    """Stored values of either sign, away from zero."""

    def make(self, b, earlier):
        tensor = super().make(b, earlier)
        steps = b.rng.integers(40, 120, self.shape) * b.rng.choice([-1, 1], self.shape)
        stored = 0.02 * steps if tensor.scale is None else steps + tensor.zero_point
        tensor.data = stored.astype(tensor.dtype)
        return tensor


X, Y, P = Input("rows", (1, 12, 8)), Input("column", (1, 12, 1)), Positive("positive", (1, 12, 8))


def single(function, operands, *results, dtypes=FLOAT, **options):
    case = Case("plain", operands, *results, dtypes=dtypes, **options)
    return Operator(function, [case], clips=dtypes != FLOAT)


def reducing(function):
    return lambda x, axes, keepDims=False: function(x, tuple(axes.ravel()), keepdims=keepDims)


def gelu(x, approximate):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def top_k(x, k):
    indices = np.argsort(-x, kind="stable")[..., :k]
    return np.take_along_axis(x, indices, -1), indices


def cumulative_sum(x, axis, exclusive, reverse):
    turn = (lambda y: np.flip(y, axis)) if reverse else np.asarray
    return turn(np.cumsum(turn(x), axis)) - exclusive * x


OPERATORS = {
    "DIV": single(np.divide, [P, Divisor((8,))], Scaled(0.02, -100), **RELU6),
    "FLOOR_MOD": single(np.mod, [X, Divisor((8,))]),
    "POW": single(lambda a, b: a**b, [P, Positive("exponent", (1, 1, 8))]),
    "ATAN2": single(np.arctan2, [P, X]),
    "SQUARED_DIFFERENCE": single(lambda a, b: (a - b) ** 2, [X, Y], Scaled(0.3, -128)),
    "MAXIMUM": moving(np.maximum, [Case("other parameters", [X, Y], dtypes=SIGNED)]),
    "MINIMUM": moving(np.minimum, [Case("constant", [Constant((8,)), X], dtypes=FLOAT)]),
    "PRELU": single(
        lambda x, slope: np.where(x < 0, slope * x, x), [X, Constant((8,))], dtypes=SIGNED
    ),
    "ADD_N": single(lambda *parts: sum(parts), [X, P, X]),
    "NEG": single(np.negative, [X]),
    "ABS": single(np.abs, [X], Scaled(0.02, -128)),
    "SQUARE": single(np.square, [X]),
    "SQRT": single(np.sqrt, [P], Scaled(0.008, -128)),
    "RSQRT": single(lambda x: x**-0.5, [P], Scaled(0.005, -128)),
    "EXP": single(np.exp, [X], Scaled(0.2, -128)),
    "LOG": single(np.log, [P], Scaled(0.012, 0)),
    "SIN": single(np.sin, [X]),
    "COS": single(np.cos, [X]),
    "SUM": single(reducing(np.sum), [X, [-1]], Scaled(0.1, 0)),
    "REDUCE_PROD": single(
        reducing(np.prod), [Input("triples", (1, 20, 3)), [2]], Scaled(0.5, 0), keepDims=True
    ),
    "REDUCE_MAX": moving(reducing(np.max), [Case("plain", [X, [-1]], dtypes=FLOAT)]),
    "REDUCE_MIN": moving(reducing(np.min), [Case("kept", [X, 1], dtypes=FLOAT, keepDims=True)]),
    "LOG_SOFTMAX": single(lambda x: np.log(reference.softmax(x, 1)), [X], Scaled(1 / 16, 127)),
    "L2_NORMALIZATION": single(
        lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True), [X], Scaled(1 / 128, 0)
    ),
    "TOPK_V2": single(top_k, [X, 3], Tied(), Typed(np.int32)),
    "CUMSUM": single(cumulative_sum, [X, -2], exclusive=True, reverse=True),
    "RELU_N1_TO_1": single(lambda x: np.clip(x, -1, 1), [X]),
    "RELU_0_TO_1": single(lambda x: np.clip(x, 0, 1), [X]),
    "ELU": single(lambda x: np.where(x < 0, np.expm1(x), x), [X], Scaled(0.02, -70)),
    "GELU": Operator(
        gelu,
        [
            Case("exact", [X], Scaled(0.02, -110), dtypes=FLOAT, approximate=False),
            Case("by tanh", [X], dtypes=FLOAT, approximate=True),
        ],
        clips=False,
    ),
}
