"""`RuleTable`: how an op computes, for each runtime and each dtype of codes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from quant._tensor.params import QParams, common_runtime

Rule = TypeVar("Rule")


@dataclass(frozen=True)
class StandIn(Generic[Rule]):
    """The `rule` used where a runtime has no kernel of its own, and the `reason` for it."""

    rule: Rule
    reason: str = "There is no such kernel: use the reference's."


class RuleTable(Generic[Rule]):
    """One op's rules. Each keyword is a runtime, and maps the name of a dtype to its rule.

    `int16` adds a column, and maps each runtime to its rule for that dtype. Nothing is implied: a
    runtime or a dtype without an entry is refused.
    """

    def __init__(
        self,
        *,
        int16: Mapping[str, Rule | StandIn[Rule]] | None = None,
        **rows: Mapping[str, Rule | StandIn[Rule]],
    ):
        self.rows = {runtime: dict(row) for runtime, row in rows.items()}
        for runtime, rule in (int16 or {}).items():
            self.rows.setdefault(runtime, {})["int16"] = rule

    def find(self, op: str, first: QParams, *others: QParams | None) -> Rule:
        """The rule for an op's first operand, given the parameters of the others and the result.

        They must all name one runtime and have one width, and each dtype must have an entry.
        """
        runtime = common_runtime(op, first, *others)
        row = self.rows.get(runtime, {})
        for params in (first, *others):
            if params is not None and params.dtype.name not in row:
                raise TypeError(
                    f"{op}: under {runtime!r} there are rules for {', '.join(row) or 'no'} "
                    f"codes, got {params.dtype}. Run the float op with `quant.apply`."
                )
        for params in others:
            if params is not None and params.dtype.itemsize != first.dtype.itemsize:
                raise TypeError(
                    f"{op}: 8-bit and 16-bit codes do not mix here, got {first.dtype} and "
                    f"{params.dtype}. Convert one with `quant.requantize`."
                )
        entry = row[first.dtype.name]
        return entry.rule if isinstance(entry, StandIn) else entry


def eight_bit(rule: Rule) -> dict[str, Rule | StandIn[Rule]]:
    """The row of a runtime whose int8 and uint8 kernels have one rule."""
    return {"int8": rule, "uint8": rule}


def int8_only(rule: Rule) -> dict[str, Rule | StandIn[Rule]]:
    """The row of a runtime with no uint8 kernel, whose int8 rule stands in for one."""
    return {"int8": rule, "uint8": StandIn(rule, "There is no uint8 kernel: use the int8 rule.")}


def no_kernel(rule: Rule, reason: str = StandIn.reason) -> dict[str, Rule | StandIn[Rule]]:
    """The row of a runtime that lacks the op, with the rule that stands in for 8-bit codes."""
    return {"int8": StandIn(rule, reason), "uint8": StandIn(rule, reason)}


def sixteen_bit(
    rule: Rule, *, onnxruntime: StandIn[Rule], **others: Rule | StandIn[Rule]
) -> dict[str, Rule | StandIn[Rule]]:
    """The int16 column of an op: LiteRT's and TFLite Micro's `rule`, except in the runtimes named.

    ONNX Runtime has no int16 kernels, so every table names its stand-in.
    """
    shared = {"litert_reference": rule, "litert_xnnpack": rule, "tflite_micro": rule}
    return {**shared, "onnxruntime": onnxruntime, **others}
