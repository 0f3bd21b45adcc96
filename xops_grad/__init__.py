"""Gradients that you choose for discrete ops, and tools that check gradients."""

from xops_grad._check_gradients import check_gradients
from xops_grad._check_op import check_op
from xops_grad._relaxations import soft_digitize, soft_histogram
from xops_grad._scale_and_clip import clip_gradient, scale_gradient
from xops_grad._stochastic import stochastic_round
from xops_grad._straight_through import ceil, clip, floor, round, straight_through
from xops_grad._surrogate import surrogate

__all__ = [
    "ceil",
    "check_gradients",
    "check_op",
    "clip",
    "clip_gradient",
    "floor",
    "round",
    "scale_gradient",
    "soft_digitize",
    "soft_histogram",
    "stochastic_round",
    "straight_through",
    "surrogate",
]
