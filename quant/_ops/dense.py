"""The quantized matrix product."""

from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import lax

from quant._ops import operands
from quant._ops.accumulator import Accumulator, check_length, constant_along, rescale
from quant._ops.bias import Bias, split_bias
from quant._ops.integer_matmul import multiply
from quant._tensor.dispatch import public
from quant._tensor.params import QParams, map_leaves
from quant._tensor.qarray import QArray
from xops.extend import ArrayLike


def matmul(
    a: QArray,
    b: QArray,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: QParams | None = None,
) -> QArray:
    """`activation(a @ b + bias)`, summed in int32 and rescaled as the runtime's dense layer is.

    Batch axes broadcast and vectors work as in `jnp.matmul`. Parameters may vary along any axis
    but the summed one. A sum long enough to overflow raises: past 33,025 terms, or more where
    known zero points bound the products. The derivative is the float op's, and zero where the
    result was clipped.

    Args:
        a: Shape `(..., m, k)` or `(k,)`.
        b: Shape `(..., k, n)` or `(k,)`.
        bias: Real values as floats, or int32 codes at the scale `a.scale * b.scale`. It
            broadcasts to the result. The codes, and their sum with the products, saturate.
        activation: `"relu"`, `"relu6"`, `"relu_n1_to_1"` or `None`.
        out: The result's parameters, or `None` to calibrate on it, in the dtype of `a`.

    Examples:
        >>> a = quant.quantize([[1.0, 2.0]], quant.QParams(0.5, 3))
        >>> b = quant.quantize([[1.0, -1.0], [0.5, 0.25]], quant.QParams(0.25, 0))
        >>> out = quant.QParams(0.25, 0)
        >>> quant.matmul(a, b, [0.5, 0.0], activation="relu", out=out).dequantize()
        Array([[2.5, 0. ]], dtype=float32)
    """
    operands.check_types("matmul", out, a=a, b=b)
    check_length("matmul", prod(a.shape[-1:]), a, b)
    return _matmul(a, b, *split_bias("matmul", bias), out, activation)


@public("a", "b", "codes", "real", "out", sees_constants=True)
def _matmul(a: QArray, b: QArray, codes: Any, real: Any, out: Any, activation: Any) -> QArray:
    rule = operands.rules("matmul", out, a, b).matmul
    _check_matrices(a.shape, b.shape)
    pa = constant_along("matmul", "a", a, [a.ndim - 1])
    pb = constant_along("matmul", "b", b, [max(b.ndim - 2, 0)])
    rank = max(a.ndim, b.ndim, 2)

    def lift(x: Any, column: bool = False) -> Any:
        return operands.at_rank(x[:, None] if column else x, rank)

    def drop(x: Any) -> Any:
        return x.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))

    pa, pb = map_leaves(lift, pa), map_leaves(partial(lift, column=b.ndim == 1), pb)
    weights = lift(operands.on_host(b.values), b.ndim == 1)
    total = drop(multiply(lift(a.values), pa.zero_point, weights, pb.zero_point))
    twin = partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    sums = Accumulator(total, a.shape[-1], drop(pa.scale), drop(pb.scale))
    return rescale("matmul", rule, twin, a, b, sums, Bias(codes, real), activation, out)


def _check_matrices(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if not a or not b or a[-1] != b[max(len(b) - 2, 0)]:
        raise ValueError(
            f"matmul: `a` and `b` must have shapes (..., m, k) and (..., k, n), or (k,), got {a} "
            f"and {b}."
        )
    if any(m != n and 1 not in (m, n) for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"matmul: the batch axes must broadcast together, got shapes {a} and {b}.")
