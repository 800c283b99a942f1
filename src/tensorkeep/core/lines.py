"""The lines of a report, and their HTML for notebooks, in which all text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from itertools import groupby
from typing import Literal, NamedTuple

from tensorkeep.errors import printable

Style = Literal["plain", "heading", "good", "bad", "faint"]
_STYLES: dict[Style, str] = {
    "plain": "",
    "heading": "font-weight:600",
    "good": "color:#1a8f4c",
    "bad": "color:#d6384b",
    "faint": "opacity:.7",
}
_CELL = "padding:1px 10px;white-space:pre;font-family:monospace"
_SIDES = {"<": "left", ">": "right"}


class Line(NamedTuple):
    """A line of a report, and how a terminal may set it off."""

    text: str
    style: Style = "plain"


class Row(str):
    """An aligned line that still knows its cells, so that a notebook can show a real table."""

    cells: Sequence[str]
    align: str


def as_html(lines: Iterable[str | Line]) -> str:
    """Aligned rows become tables, and other lines stay lines."""
    styled = (line if isinstance(line, Line) else Line(line) for line in lines)
    blocks = []
    for align, group in groupby(styled, lambda line: getattr(line.text, "align", None)):
        if align:
            rows = "".join(map(_row, group))
            blocks.append(
                f'<table style="display:block;margin:4px 0;overflow-x:auto">{rows}</table>'
            )
        else:
            blocks += map(_line, group)
    # The classes keep MathJax from taking a name with dollar signs for a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def framed(page: str) -> str:
    """A whole page, whose style and script cannot reach the notebook around it."""
    style = "width:100%;height:760px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'


def _line(line: Line) -> str:
    style = f"white-space:pre-wrap;min-height:.6em;{_STYLES[line.style]}"
    return f'<div style="{style}">{escape(printable(line.text))}</div>'


def _row(line: Line) -> str:
    assert isinstance(line.text, Row)
    cells = (
        f'<td style="{_CELL};text-align:{_SIDES[side]}">{escape(cell)}</td>'
        for cell, side in zip(line.text.cells, line.text.align, strict=True)
    )
    return f'<tr style="{_STYLES[line.style]}">{"".join(cells)}</tr>'
