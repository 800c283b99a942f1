"""What `history` returns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkeep.core.lines import as_html
from tensorkeep.core.report import Line, Report, count_text, headed_table, note_lines, number_text
from tensorkeep.tools.describe import shortened
from tensorkeep.tools.history.divergence import Divergence
from tensorkeep.tools.history.plot import page

_MOST_COLUMNS, _MOST_ROWS = 8, 100


@dataclass(frozen=True, repr=False)
class HistoryReport(Report):
    run: str
    ok: bool
    """Whether nothing went wrong, and every checkpoint could be read."""
    steps: list[int]
    files: list[list[str]]
    """For each step, the checkpoints that its weights came from."""
    norms: dict[str, list[float | None]]
    """For each layer, its norm at each step. NaN or infinite if a value is, and None if absent."""
    first_wrong: Divergence | None
    wrong: list[Divergence]
    """The first thing that went wrong in each layer, earliest first."""
    unreadable: dict[str, str]
    notes: list[str]

    def to_html(self) -> str:
        """One self-contained page with a plot of the norms."""
        remarks = as_html([*self._verdict(), *note_lines(self.notes)])
        return page(self._title(), remarks, self.steps, self.norms, self.wrong)

    def _title(self) -> str:
        layers, steps = count_text(len(self.norms), "layer"), count_text(len(self.steps), "step")
        return f"{self.run}: the norms of {layers} at {steps}"

    def _lines(self) -> Iterator[str | Line]:
        shown = self._shown_columns()
        marks = {each.layer: f"! at step {each.step}" for each in self.wrong}
        rows = []
        for name in dict.fromkeys([*marks, *self.norms]):
            norms = (number_text(self.norms[name][at]) for at in shown)
            rows.append([shortened(name, 200), *norms, marks.get(name, "")])
        header = ["step", *(str(self.steps[at]) for at in shown), ""]
        yield from (Line(self._title(), "heading"), "")
        yield from headed_table(header, rows, f"<{'>' * len(shown)}<", _MOST_ROWS, len(marks))
        yield ""
        if len(shown) < len(self.steps):
            yield Line(f"These are {len(shown)} of the steps. --html and --json have all.", "faint")
        yield from note_lines(self.notes)
        yield from self._verdict()

    def _verdict(self) -> Iterator[Line]:
        for path, cause in self.unreadable.items():
            yield Line(f"{path or self.run} could not be read: {cause}", "bad")
        if not (first := self.first_wrong):
            yield Line("Nothing went wrong in the weights that were read.", "good")
            return
        yield Line(f"It first went wrong at step {first.step}, in {first.layer}:", "bad")
        yield Line(f"  {first.cause}.", "bad")
        if others := sum(each.step == first.step for each in self.wrong) - 1:
            yield Line(f"{count_text(others, 'other layer')} went wrong by the same step.")
        if at := self.steps.index(first.step):
            yield Line(f"The checkpoint before it is {', '.join(self.files[at - 1])}.")

    def _shown_columns(self) -> list[int]:
        """Both ends and the steps around the first wrong one, and others evenly between."""
        last = len(self.steps) - 1
        wrong = self.steps.index(self.first_wrong.step) if self.first_wrong else 0
        evenly = (round(last * part / (_MOST_COLUMNS - 1)) for part in range(_MOST_COLUMNS))
        wanted = dict.fromkeys([0, last, wrong, max(wrong - 1, 0), *evenly])
        return sorted(list(wanted)[:_MOST_COLUMNS]) if self.steps else []
