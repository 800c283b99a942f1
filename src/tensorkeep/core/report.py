"""The base of every report: data for programs, text for people, and HTML for notebooks."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import groupby
from typing import Any, Literal, NamedTuple

from tensorkeep.errors import listing, printable

DRY_RUN = "Dry run: nothing was written"
_MOST_ROWS = 60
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


class Report:
    """What a call found or did. Print it, read its fields, or get them from `to_dict`.

    Subclasses are `@dataclass(frozen=True, repr=False)`, and write their text in `_lines`.
    """

    def to_dict(self) -> dict[str, Any]:
        """Its public fields as JSON data: what the command prints with `--json`."""
        return as_json(self)  # type: ignore[no-any-return]

    def _lines(self) -> Iterable[str | Line]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(line.text for line in lines_of(self))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        """A report that has a page of its own shows as that."""
        to_html = getattr(self, "to_html", None)
        return _framed(to_html()) if to_html else as_html(self._lines())


def lines_of(report: Report) -> Iterator[Line]:
    """Its text, in which no name from a file can steer a terminal."""
    for line in report._lines():
        text, style = Line(line) if isinstance(line, str) else line
        yield Line(printable(text).rstrip(" "), style)


def as_json(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become "nan", "inf" and "-inf"."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
        return {name: as_json(getattr(value, name)) for name in names}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str):  # a URL shows itself without its credentials
        return getattr(value, "shown", value)
    return value if value is None or isinstance(value, int) else str(value)


def size_text(nbytes: int) -> str:
    """Three digits in decimal units: "512 B", "26.4 KB", "1.60 GB"."""
    if abs(nbytes) < 1000:
        return f"{nbytes} B"
    size = float(nbytes)
    for unit in ("KB", "MB", "GB", "TB", "PB", "EB"):  # noqa: B007 - the last one is used below
        size /= 1000
        if abs(size) < 999.5:
            break
    decimals = 2 if abs(size) < 9.995 else 1 if abs(size) < 99.95 else 0
    return f"{size:.{decimals}f} {unit}"


def share_text(part: int, whole: int) -> str:
    """A percentage that is 0 or 100 only where that is exact."""
    if part in (0, whole) or not whole:
        return "100%" if part else "0%"
    share = part / whole
    return "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def number_text(number: float | None) -> str:
    """Four digits of a measurement, or all of an integer."""
    return "" if number is None else f"{number:,}" if type(number) is int else f"{number:.4g}"


def note_lines(notes: Iterable[str], indent: str = "") -> Iterator[Line]:
    return (Line(f"{indent}Note: {note}.", "faint") for note in notes)


def table(
    rows: Sequence[Sequence[str]], align: str, most: int = _MOST_ROWS
) -> Iterator[str | Line]:
    """The first rows as `columns`, and how many more there are."""
    yield from columns(rows[:most], align)
    if len(rows) > most:
        yield Line(f"  and {len(rows) - most:,} more, which --json lists", "faint")


def section(
    title: str,
    rows: Sequence[Sequence[str]],
    align: str,
    most: int = _MOST_ROWS,
    style: Style = "plain",
) -> Iterator[str | Line]:
    """A `table` under a title, or nothing if there are no rows."""
    if rows:
        yield Line(f"{title}:", style)
        yield from table(rows, align, most)


def left_unchanged(noun: str, reasons: Mapping[str, str], usual: str = "") -> Iterator[str | Line]:
    """A count for each reason, with a few of its names unless it is the `usual` one."""
    rows = []
    for reason, count in Counter(reasons.values()).most_common():
        names = (name for name, its in reasons.items() if its == reason)
        rows.append((f"{count:,}", reason, "" if reason == usual else listing(names, 2)))
    return section(f"Left {count_text(len(reasons), noun)} unchanged", rows, "><<", 20)


def listed(title: str, names: Sequence[str], most: int = 4, style: Style = "plain") -> list[Line]:
    """A line with the first few names after a title, or nothing if there are none."""
    return [Line(f"{title}: {listing(names, most)}", style)] if names else []


def headed_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], align: str, most: int, bad: int
) -> Iterator[str | Line]:
    """A `table` under a header, with its first `bad` rows set off."""
    for at, line in enumerate(table([header, *rows], align, most + 1)):
        if isinstance(line, Row) and at <= bad:
            yield Line(line, "bad" if at else "heading")
        else:
            yield line


def columns(rows: Iterable[Sequence[str]], align: str, indent: str = "  ") -> list[str]:
    """Rows as aligned lines. `align` has a "<" or ">" for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    # One very long cell does not get to push all the other rows apart.
    widths = [
        max((len(cell) for cell in column if len(cell) <= 64), default=0)
        for column in zip(*cells, strict=True)
    ]
    lines: list[str] = []
    for row in cells:
        padded = (
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, align, widths, strict=True)
            if width or cell
        )
        line = Row(indent + "  ".join(padded).rstrip())
        line.cells, line.align = row, align
        lines.append(line)
    return lines


class Line(NamedTuple):
    """A line of a report, and how a terminal may set it off."""

    text: str
    style: Style = "plain"


class Row(str):
    """An aligned line that still knows its cells, so that a notebook can show a real table."""

    cells: Sequence[str]
    align: str


def as_html(lines: Iterable[str | Line]) -> str:
    """Aligned rows become tables, and other lines stay lines. All text stays text."""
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


def _framed(page: str) -> str:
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
