"""Gradients that you choose for discrete ops, and tools that check gradients."""

from xops_grad._check_gradients import check_gradients
from xops_grad._check_op import check_op
from xops_grad._surrogate import ceil, clip, floor, round, straight_through, surrogate

__all__ = [
    "ceil",
    "check_gradients",
    "check_op",
    "clip",
    "floor",
    "round",
    "straight_through",
    "surrogate",
]
