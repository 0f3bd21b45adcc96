"""Rule tables for the layers that only some runtimes have, in only some dtypes."""

from collections.abc import Mapping

from quant._ops.rules import Rule, RuleTable, StandIn
from quant._runtimes import RUNTIMES


def with_stand_ins(**kernels: Mapping[str, Rule]) -> RuleTable[Rule]:
    """A table of the kernels that each runtime has, with a stand-in for each that it lacks.

    That is the rule of the first runtime with the dtype. If none has uint8, it is the int8 rule.
    """
    first: dict[str, StandIn[Rule]] = {}
    for runtime, row in kernels.items():
        for dtype, rule in row.items():
            first.setdefault(dtype, StandIn(rule, f"There is no such kernel: use {runtime}'s."))
    first.setdefault("uint8", first["int8"])
    rows: dict[str, Mapping[str, Rule | StandIn[Rule]]]
    rows = {runtime: {**first, **kernels.get(runtime, {})} for runtime in RUNTIMES}
    return RuleTable(int16=None, **rows)


def in_litert(rules: Mapping[str, Rule], **others: Mapping[str, Rule]) -> RuleTable[Rule]:
    """The table of a layer that XNNPACK leaves to LiteRT's own kernels, which have these rules."""
    return with_stand_ins(litert_reference=rules, litert_xnnpack=rules, **others)
