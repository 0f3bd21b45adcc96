"""The rules that turn traced primitives into layers. Importing a family registers its rules."""

from quant._convert.rules import activations, arithmetic, layout, linear, pools, reductions, resizes
from quant._convert.rules.registry import ViewOf, rules_for

__all__ = [
    "ViewOf",
    "activations",
    "arithmetic",
    "layout",
    "linear",
    "pools",
    "reductions",
    "resizes",
    "rules_for",
]
