"""The rules that turn traced primitives into layers. Importing a family registers its rules."""

from quant._convert.recognize.rules import (
    activations,
    arithmetic,
    functions,
    layout,
    linear,
    lookups,
    pieces,
    pools,
    products,
    reductions,
    resizes,
    slices,
    spellings,
    updates,
)
from quant._convert.recognize.rules.registry import ViewOf, rules_for

__all__ = [
    "ViewOf",
    "activations",
    "arithmetic",
    "functions",
    "layout",
    "linear",
    "lookups",
    "pieces",
    "pools",
    "products",
    "reductions",
    "resizes",
    "rules_for",
    "slices",
    "spellings",
    "updates",
]
