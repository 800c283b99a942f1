"""Fills in `plot.html`, the page that `history --html` writes. It has no script."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from string import Template

from tensorkeep.core.report import number_text
from tensorkeep.errors import printable
from tensorkeep.tools.history.divergence import Divergence

Norms = Sequence[float | None]
_MOST_LAYERS = 2000
_MOST_TICKS = 10
_PLOT = (60, 36, 1180, 390)  # left, top, right and bottom, within the template's viewBox
_SPARKLINE = (4, 4, 236, 22)


def page(
    title: str,
    remarks_html: str,
    steps: Sequence[int],
    norms: Mapping[str, Norms],
    wrong: Sequence[Divergence],
) -> str:
    causes = {each.layer: f"Step {each.step}: {each.cause}" for each in wrong}
    names = list(dict.fromkeys([*causes, *norms]))[:_MOST_LAYERS]
    kinds = dict.fromkeys(causes, "wrong") | {each.layer: "first" for each in wrong[:1]}
    axes = _Axes(_PLOT, steps, [norm for name in names for norm in norms[name]])
    # What is drawn last lies on top.
    curves = [axes.curve(name, norms[name], kinds.get(name, "")) for name in reversed(names)]
    marker = axes.marker(wrong[0].step) if wrong else ""
    rows = [_row(name, steps, norms[name], kinds.get(name, ""), causes) for name in names]
    more = len(norms) - len(names)
    return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
        title=_text(title),
        remarks=remarks_html,
        plot="".join([*axes.grid(), marker, *curves]),
        rows="\n".join(rows),
        more=f"{more:,} more layers are left out. Name some with a pattern." if more else "",
    )


class _Axes:
    """Steps to the right, and the logarithm of the norm upwards. NaN lies along the top."""

    def __init__(self, box: tuple[int, int, int, int], steps: Sequence[int], norms: Norms) -> None:
        self._left, self._top, self._right, self._bottom = box
        self._steps = steps
        logs = [math.log10(norm) for norm in norms if norm and math.isfinite(norm)] or [0]
        self._low, self._high = min(logs) - 0.05, max(logs) + 0.05

    def curve(self, name: str, norms: Norms, kind: str) -> str:
        known = [(self._x(s), n) for s, n in zip(self._steps, norms, strict=True) if n is not None]
        line = " ".join(f"{x},{self._y(norm)}" for x, norm in known if math.isfinite(norm))
        crosses = "".join(
            f"M{x - 3:.1f} {self._top - 3}l6 6m0 -6l-6 6" for x, n in known if not math.isfinite(n)
        )
        shapes = f'<polyline points="{line}"/><path d="{crosses}"/>'
        return f'<g class="layer {kind}"><title>{_text(name)}</title>{shapes}</g>'

    def grid(self) -> Iterator[str]:
        decades = range(math.ceil(self._low), math.floor(self._high) + 1)
        ticks = [10.0**decade for decade in decades[:: len(decades) // _MOST_TICKS + 1]]
        for norm in ticks if len(ticks) > 1 else (10**self._low, 10**self._high):
            y = self._y(norm)
            yield f'<path class="grid" d="M{self._left} {y}H{self._right}"/>'
            yield f'<text x="{self._left - 8}" y="{y + 4}" text-anchor="end">{norm:.3g}</text>'
        last = -math.inf
        for step in self._steps:
            if (x := self._x(step)) - last > (self._right - self._left) / (2 * _MOST_TICKS):
                yield f'<text x="{x}" y="{self._bottom + 20}" text-anchor="middle">{step}</text>'
                last = x

    def marker(self, step: int) -> str:
        x = self._x(step)
        side = "end" if x > self._right / 2 else "start"
        label = f'<text x="{x}" y="16" text-anchor="{side}">first wrong: step {step}</text>'
        return f'<g class="marker"><path d="M{x} 22V{self._bottom}"/>{label}</g>'

    def _x(self, step: int) -> float:
        share = (step - self._steps[0]) / ((self._steps[-1] - self._steps[0]) or 1)
        return round(self._left + share * (self._right - self._left), 1)

    def _y(self, norm: float) -> float:
        share = (math.log10(norm) - self._low) / (self._high - self._low) if norm else 0
        return round(self._bottom - share * (self._bottom - self._top), 1)


def _row(
    name: str, steps: Sequence[int], norms: Norms, kind: str, causes: Mapping[str, str]
) -> str:
    curve = _Axes(_SPARKLINE, steps, norms).curve(name, norms, kind)
    cells = [
        _text(name),
        f'<svg viewBox="0 0 240 26">{curve}</svg>',
        number_text(norms[0]),
        number_text(norms[-1]),
        _text(causes.get(name, "")),
    ]
    return f'<tr class="{kind}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _text(text: str) -> str:
    return html.escape(printable(text[:400]))
