"""`Report`: where error enters a model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from quant import _text_tables
from quant._tensor.comparison import Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Report(_text_tables.Table[Comparison]):
    """The result of `quant.compare` for each tensor of a model, by name and in running order.

    It prints as a table, in a notebook too.
    """

    _labels = 2

    def __init__(self, comparisons: Mapping[str, Comparison], kinds: Mapping[str, str]):
        super().__init__(comparisons)
        self._kinds = dict(kinds)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_comparisons" in state:  # Format version 1.
            state = {"_entries": state["_comparisons"], "_kinds": state["_kinds"]}
        vars(self).update(state)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each layer's signal-to-noise ratio on Matplotlib axes, and return them."""
        if ax is None:
            try:
                import matplotlib.pyplot as plt
            except ImportError:
                raise ImportError(
                    "Report.plot: needs Matplotlib. Run `pip install matplotlib`, or install "
                    "the `plot` extra."
                ) from None
            _, ax = plt.subplots(figsize=(max(6, len(self) / 4), 4), layout="constrained")
        ax.plot([float(c.sqnr_db) for c in self.values()], marker="o")
        ax.set_xticks(range(len(self)), [self._kinds[name] for name in self], rotation=90)
        ax.set_ylabel("SQNR against float (dB)")
        ax.grid(axis="y", alpha=0.3)
        return ax

    def _rows(self) -> _text_tables.Rows:
        header = ["layer", "tensor", "SQNR dB", "max error", "max steps", "cosine", "clipped"]
        return [header] + [
            [
                self._kinds[name],
                name,
                f"{c.sqnr_db:.1f}",
                f"{c.max_error:.3g}",
                f"{c.max_steps:.1f}",
                f"{c.cosine:.5f}",
                f"{c.clipped:.1%}",
            ]
            for name, c in self.items()
        ]
