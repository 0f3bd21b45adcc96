"""Rows of text, laid out for a terminal or a notebook."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import ClassVar, TypeVar

Rows = Sequence[Sequence[str]]

Entry = TypeVar("Entry")

_WIDEST = 40


class Table(Mapping[str, Entry]):
    """A mapping by name that prints as its `_rows`, whose first `_labels` columns are text."""

    _labels: ClassVar[int]

    def __init__(self, entries: Mapping[str, Entry]):
        self._entries = dict(entries)

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return as_text(self._rows(), self._labels)

    def _repr_html_(self) -> str:
        return as_html(self._rows(), self._labels)

    @abstractmethod
    def _rows(self) -> Rows:
        """The heading, and a row for each entry."""


def as_text(rows: Rows, labels: int) -> str:
    """Aligned columns under the first row. The first `labels` are flush left, the rest right."""
    cells = [[_shorten(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if i < labels else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def as_html(rows: Rows, labels: int) -> str:
    """The same table in HTML."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = (
            f'<{tag} style="text-align: {"left" if i < labels else "right"}">'
            f"{escape(_shorten(cell))}</{tag}>"
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _shorten(text: str) -> str:
    """Cut the middle out of a long name. Converters join names, so the two ends say the most."""
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}…{text[1 - _WIDEST // 2 :]}"
