"""Rows of text, laid out for a terminal or a notebook."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]

_WIDEST = 40


def as_text(rows: Rows, labels: int) -> str:
    """Aligned columns under the first row. The first `labels` are flush left, the rest right."""
    cells = [[shorten(cell) for cell in row] for row in rows]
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
            f"{escape(shorten(cell))}</{tag}>"
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def shorten(text: str) -> str:
    """Converters join the names of fused ops into one, so the two ends say the most."""
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST // 2]}…{text[1 - _WIDEST // 2 :]}"
