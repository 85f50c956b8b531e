"""Small tables as text and as HTML. Whatever is in a cell stays text."""

import html
import unicodedata
from collections.abc import Sequence
from numbers import Integral
from typing import Any

Rows = Sequence[Sequence[str]]


def printable(text: str) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def number_text(value: Any) -> str:
    if isinstance(value, Integral):
        return f"{int(value):,}"
    return f"{float(value):,.7g}"


def text_table(rows: Rows, align: str = ">") -> str:
    """The first column is aligned left, and the others by ``align``."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = (
        "  ".join(
            f"{cell:{align if i else '<'}{width}}"
            for i, (cell, width) in enumerate(zip(row, widths))
        )
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def html_table(rows: Rows, align: str = "right") -> str:
    """The first row is the header."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align: {align}">{html.escape(c)}</{tag}>' for c in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
