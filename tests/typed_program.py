"""A user's program, which `make lint` has mypy check. It is never run.

A call that a type checker must refuse has a `type: ignore`, which mypy reports if it is unused.
"""

from typing import assert_type

import jax
import numpy as np
from jax import Array

import quant
import xops
import xops_grad
from quant import QArray
from xops import extend
from xops.typing import Interpolation


class Variable:
    """Like a variable of Keras or NNX."""

    def __jax_array__(self) -> Array:
        return jax.numpy.ones(3)


def operands(x: Array, q: QArray) -> None:
    assert_type(xops.floor(x), Array)
    assert_type(xops.floor(q), Array)
    assert_type(xops.floor(Variable()), Array)
    assert_type(xops.floor(np.ones(3)), Array)
    assert_type(xops.divmod([[1, 2], [3, 4]], 2), tuple[Array, Array])
    assert_type(xops_grad.round(q), Array)
    xops.floor({"x": x})  # type: ignore[arg-type]
    xops.floor(None)  # type: ignore[arg-type]
    xops.floor(x, 2)  # type: ignore[call-arg]
    xops.remainder(x, divisor=2)  # type: ignore[call-arg]


def results_that_depend_on_a_flag(x: Array, flag: bool) -> None:
    assert_type(xops.max_pool(x, (2, 2)), Array)
    assert_type(xops.max_pool(x, (2, 2), return_indices=True), tuple[Array, Array])
    assert_type(xops.max_pool(x, (2, 2), return_indices=flag), Array | tuple[Array, Array])
    assert_type(xops.adaptive_max_pool(x, (2, 2)), Array)
    assert_type(xops.adaptive_max_pool(x, (2, 2), return_indices=True), tuple[Array, Array])


def options(x: Array, method: Interpolation) -> None:
    assert_type(xops.resize(x, (4, 4), method=method, coordinates="align_corners"), Array)
    assert_type(xops.avg_pool(x, (2, 2), 1, "same", rounding="floor"), Array)
    assert_type(xops.unfold(x, [2, 2], padding=[1, (0, 1)]), Array)
    xops.resize(x, (4, 4), method="bilinear")  # type: ignore[arg-type]
    xops.resize(x, (4, 4), coordinates="corners")  # type: ignore[arg-type]
    xops.avg_pool(x, (2, 2), padding="full")  # type: ignore[arg-type]
    xops.avg_pool(x, (2, 2), rounding="ceil")  # type: ignore[arg-type]
    xops.grid_sample(x, x, padding="same")  # type: ignore[arg-type]
    xops.round(x, mode="floor")  # type: ignore[arg-type]
    xops.searchsorted(x, x, "middle")  # type: ignore[arg-type]
    xops.discretize(x, x, output="onehot")  # type: ignore[arg-type]
    xops.gather_nd(x, x, mode="fill")  # type: ignore[arg-type]
    xops.scatter_nd_update(x, x, x, reduce="var")  # type: ignore[arg-type]
    xops.segment_reduce(x, x, 3, reduce="set")  # type: ignore[arg-type]
    xops.quantile(x, 0.5, method="median")  # type: ignore[arg-type]
    xops.nearest_neighbors(x, x, 1, metric="l2")  # type: ignore[arg-type]
    xops_grad.round(x, mode="floor")  # type: ignore[arg-type]
    xops_grad.check_op(xops.floor, x, skip=["grad"])  # type: ignore[list-item]


def wrappers_keep_signatures(x: Array) -> None:
    @extend.public("x")
    def tile(x: extend.ArrayLike, repeats: int) -> Array:
        return jax.numpy.tile(jax.numpy.asarray(x), repeats)

    assert_type(tile([1, 2], 2), Array)
    assert_type(xops_grad.straight_through(tile)(x, 2), Array)
    assert_type(xops_grad.surrogate(xops.floor, jax.nn.sigmoid)(x), Array)
    assert_type(xops_grad.scale_gradient(x, 0.5), Array)
    tile(x, "twice")  # type: ignore[arg-type]
    xops_grad.straight_through(tile)(x)  # type: ignore[call-arg]


def quantized(x: Array, q: QArray) -> None:
    assert_type(quant.quantize(x), QArray)
    assert_type(q.dequantize(), Array)
    assert_type(quant.avg_pool(q, (2, 2)), QArray)
    assert_type(quant.resize(q, (4, 4), method="nearest"), QArray)
    quant.resize(q, (4, 4), method="bilinear")  # type: ignore[arg-type]
    quant.avg_pool(q, (2, 2), padding="full")  # type: ignore[arg-type]
    assert_type(quant.max_pool(q, (2, 2)), QArray)
    assert_type(quant.max_pool(q, (2, 2), return_indices=True), tuple[QArray, Array])
    assert_type(quant.conv(q, q, activation="relu6"), QArray)
    assert_type(quant.pad(q, 1, "reflect", reflect_type="odd"), QArray)
    assert_type(quant.einsum("ij,jk", x, q), Array)
    quant.add(q, q, activation="gelu")  # type: ignore[arg-type]
    quant.pad(q, 1, "mirror")  # type: ignore[arg-type]
