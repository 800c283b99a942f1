"""`history`: each layer's norm over the steps of a run, and where that went wrong."""

from __future__ import annotations

import html
import math
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from string import Template
from typing import Literal, NamedTuple

from tensorkeep.analysis.classify import classify
from tensorkeep.analysis.statistics import measure
from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import (
    Line,
    Report,
    as_html,
    count_text,
    headed_table,
    note_lines,
    number_text,
)
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import UsageError, about, listing, printable
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import StorageOptions, name_of, resolve
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.held import open_held
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.archives.paths import open_place
from tensorkeep.interop.search import Found
from tensorkeep.tools.describe import shortened
from tensorkeep.tools.folders import Position, each_checkpoint, failure_text, position_of
from tensorkeep.values.statistics import Statistics

_MOST_COLUMNS, _MOST_ROWS = 8, 100
_STEP_KEYS = ("global_step", "step", "iteration", "epoch")
_JUMP = 10  # times its size at the checkpoint before
_DRIFT = 100  # times its smallest size so far
_COLLAPSE = 1000
# These follow activations, which ordinary training takes far from their starting values.
_RUNNING_STATISTICS, _RUNNING_ALLOWANCE = ("running_mean", "running_var"), 1000
Norms = Sequence[float | None]
_MOST_LAYERS = 2000
_MOST_TICKS = 10
_PLOT = (60, 36, 1180, 390)  # left, top, right and bottom, within the template's viewBox
_SPARKLINE = (4, 4, 236, 22)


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
        return _page(self._title(), remarks, self.steps, self.norms, self.wrong)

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


def history(
    run: str | os.PathLike[str],
    patterns: Patterns = (),
    *,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> HistoryReport:
    """Follow each weight through a run's folder or archive, and name the first that went wrong.

    Wrong is a NaN or an infinity, or a norm that leaps, keeps growing or collapses.

    Args:
        patterns: Shell patterns over the paths of the weights to follow. By default, all.
    """
    options = ReadOptions()
    with reporting(progress), about(name_of(run)):
        opened = open_place(resolve(run, storage_options))
        with opened if isinstance(opened, Folder) else open_content(opened, options) as folder:
            if not isinstance(folder, Folder):
                raise UsageError(
                    "it is one checkpoint, and not a run",
                    "Name the folder or archive that it is in, or use `tensorkeep inspect --stats`",
                )
            found = _measure_run(folder, options, Matcher(patterns))
    wrong = _divergences(found)
    norms = {
        name: [_norm(steps.get(step)) for step in found.files]
        for name, steps in found.layers.items()
    }
    return HistoryReport(
        run=folder.name,
        ok=not (wrong or found.unreadable),
        steps=list(found.files),
        files=list(found.files.values()),
        norms=norms,
        first_wrong=wrong[0] if wrong else None,
        wrong=wrong,
        unreadable=found.unreadable,
        notes=found.notes,
    )


def _norm(found: Statistics | None) -> float | None:
    if found is None:
        return None
    return math.nan if found.nans else math.inf if found.infs else found.norm


@dataclass
class _Measurements:
    files: dict[int, list[str]] = field(default_factory=dict)  # by step, in order
    layers: dict[str, dict[int, Statistics]] = field(default_factory=dict)  # by path, then by step
    matrices: set[str] = field(default_factory=set)  # the layers with two dimensions or more
    unreadable: dict[str, str] = field(default_factory=dict)  # the cause, by path
    notes: list[str] = field(default_factory=list)


class _Candidate(NamedTuple):
    path: str
    position: Position
    saved_step: int | None  # as the checkpoint itself says
    nbytes: int


def _measure_run(folder: Folder, options: ReadOptions, matcher: Matcher) -> _Measurements:
    """A first pass reads only structures, so that no tensor outside the run is read."""
    run = _Measurements()
    candidates = _candidates(folder, options, matcher, run)
    steps = _steps(candidates, run)
    chosen = {each.path: each for each in candidates if each.path in steps}
    has_several_series = len({each.position.series for each in chosen.values()}) > 1
    meter = Meter(sum(each.nbytes for each in chosen.values()), "measuring")

    def measure_weights(found: Found) -> None:
        if found.path not in chosen or not found.document:
            return
        step, weights = steps[found.path], _weights(found.document, matcher)
        with meter.part(found.nbytes):
            measured = measure(weights.values())
        run.files.setdefault(step, []).append(found.path)
        pattern = re.sub(rf"(?<!\d)0*{step}(?!\d)|\d+\.\d+", "*", found.path)
        for path, tensor in weights.items():
            layer = f"{pattern}: {path}" if has_several_series else path
            run.layers.setdefault(layer, {})[step] = measured[tensor]
            run.matrices.update([layer] if len(tensor.shape) > 1 else [])

    failures = each_checkpoint(folder, options, measure_weights).failures
    run.unreadable |= {each.path: failure_text(each.error) for each in failures}
    run.files = dict(sorted(run.files.items()))
    return run


def _candidates(
    folder: Folder, options: ReadOptions, matcher: Matcher, run: _Measurements
) -> list[_Candidate]:
    paths: set[str] = set()

    def candidate(found: Found) -> _Candidate | None:
        assert found.document
        paths.update(_weights(found.document, Matcher(())))
        if not _weights(found.document, matcher):
            return None
        return _Candidate(found.path, position_of(found), _saved_step(found.document), found.nbytes)

    survey = each_checkpoint(folder, options, candidate)
    run.unreadable |= {each.path: failure_text(each.error) for each in survey.failures}
    if survey.format == "folder" and not (paths or run.unreadable):
        raise survey.nothing_found()
    matcher.require_all_used("path", sorted(paths))
    return survey.results


def _steps(candidates: list[_Candidate], run: _Measurements) -> dict[str, int]:
    """The step of each checkpoint in a series. Series numbered by name are preferred."""
    by_series: dict[Hashable, list[_Candidate]] = {}
    for each in sorted(candidates, key=lambda each: (each.position.modified or 0, each.path)):
        by_series.setdefault(each.position.series, []).append(each)
    series = [members for members in by_series.values() if len(members) > 1]
    series = [members for members in series if members[0].position.step is not None] or series
    if len(runs := sorted({members[0].position.run or "." for members in series})) > 1:
        raise UsageError(f"it holds several runs: {listing(runs)}", "Name the folder of one")
    if not series:
        found = f"only {listing(each.path for each in candidates)}" if candidates else "none"
        damage = "".join(f"; {path!r}: {cause}" for path, cause in [*run.unreadable.items()][:1])
        raise UsageError(
            f"it has no two checkpoints with the weights of one model, but {found}{damage}",
            "For one checkpoint, use `tensorkeep inspect --stats`",
        )
    steps: dict[str, int] = {}
    for members in series:
        by_step = dict(zip(_numbers(members, run), members, strict=True))
        steps.update((each.path, step) for step, each in by_step.items())
    if others := [each.path for each in candidates if each.path not in steps]:
        run.notes.append(f"left out, as they have no step of their own here: {listing(others, 4)}")
    return steps


def _numbers(members: list[_Candidate], run: _Measurements) -> list[int]:
    named = [each.position.step for each in members if each.position.step is not None]
    saved = [each.saved_step for each in members if each.saved_step is not None]
    if len(named) == len(members) or len(set(saved)) == len(members):
        return named or saved
    run.notes.append("the files name no steps, so they are numbered in the order of their times")
    return list(range(1, len(members) + 1))


def _saved_step(document: Document) -> int | None:
    fields = document.tree if isinstance(document.tree, dict) else {}
    return next((fields[key] for key in _STEP_KEYS if type(fields.get(key)) is int), None)


def _weights(document: Document, matcher: Matcher) -> dict[str, AnyTensor]:
    """The floating-point parameters and buffers. A scalar among them is usually a metric."""
    return {
        visit.path: visit.value
        for visit, use, _ in classify(open_held(document).tree)
        if use == "weight"
        and is_tensor(visit.value)
        and visit.value.dtype.kind in ("float", "complex", "quantized")
        and (visit.value.shape or visit.value.parameter or "." in visit.path)
        and not any(view.is_meta for view in visit.value.views())
        and (not matcher or matcher(visit.path))
    }


@dataclass(frozen=True)
class Divergence:
    step: int
    layer: str
    kind: Literal["non-finite", "grew", "collapsed"]
    cause: str
    factor: float | None = None  # by which its norm changed


def _divergences(run: _Measurements) -> list[Divergence]:
    """The first of each layer, earliest first.

    At one step, a layer that grew is a likelier cause than the NaN of the others, which is how
    an overflow spreads. Layers with NaN stay in the order of the file.
    """
    usual = _usual_size(run)
    firsts = (next(_of_layer(name, steps, usual), None) for name, steps in run.layers.items())
    found = [each for each in firsts if each]
    return sorted(found, key=lambda each: (each.step, -(each.factor or 0)))


def _usual_size(run: _Measurements) -> float:
    """Of one value in a weight matrix, when the run begins."""
    first = {name: steps[min(steps)].rms for name, steps in run.layers.items()}
    sizes = [size for name, size in first.items() if size and name in run.matrices]
    return median_low(sizes or [size for size in first.values() if size] or [0])


def _of_layer(name: str, steps: dict[int, Statistics], usual: float) -> Iterator[Divergence]:
    """A bias may start at zero, so growth counts only beyond the usual size of a weight."""
    allowance = _RUNNING_ALLOWANCE if name.endswith(_RUNNING_STATISTICS) else 1
    ordered = sorted(steps.items())
    # A mask holds the same infinities, and the same finite values, from start to end.
    is_mask = len(steps) > 1 and len(set(steps.values())) == 1
    before = smallest = ordered[0]
    for step, now in ordered:
        if now.nans or (now.infs and not is_mask):
            yield Divergence(step, name, "non-finite", f"its values include {now.non_finite_text}")
        for (then, was), most in ((before, _JUMP), (smallest, _DRIFT)):
            if now.rms > allowance * most * max(was.rms, usual) > 0:
                cause = f"its norm grew from {was.norm:.4g} at step {then} to {now.norm:.4g}"
                yield Divergence(step, name, "grew", cause, now.rms / (was.rms or usual))
        then, was = before
        if now.finite > 1 and now.rms * _COLLAPSE * allowance < was.rms:
            cause = f"its norm fell from {was.norm:.4g} at step {then} to {now.norm:.4g}"
            yield Divergence(step, name, "collapsed", cause, now.rms / was.rms)
        before = (step, now)
        smallest = min(smallest, before, key=lambda pair: pair[1].rms)


def _page(
    title: str,
    remarks_html: str,
    steps: Sequence[int],
    norms: Mapping[str, Norms],
    wrong: Sequence[Divergence],
) -> str:
    """Fills in `history.html`, which has no script."""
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
