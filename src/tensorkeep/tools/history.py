"""`history`: each layer's norm and change over the steps of a run, and where that went wrong."""

from __future__ import annotations

import html
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from string import Template
from typing import Literal

import numpy as np

from tensorkeep.analysis.classify import classify
from tensorkeep.analysis.statistics import Statistics, finite_norm, measure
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
from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.core.tree.nodes import is_tensor
from tensorkeep.core.tree.selection import Matcher, Patterns
from tensorkeep.errors import TensorkeepError, UsageError, listing, printable
from tensorkeep.files.places import StorageOptions, resolve
from tensorkeep.files.threads import cores, run_all
from tensorkeep.formats.document import Document
from tensorkeep.formats.folders import pattern_of
from tensorkeep.formats.held import open_held
from tensorkeep.formats.wrong_files import likely_checkpoints
from tensorkeep.runs.run import Run, read_run
from tensorkeep.runs.step import Step
from tensorkeep.tools.describe import shortened
from tensorkeep.tools.folders import failure_text
from tensorkeep.values.stream import Workload, in_reading_order, pieces, unrepeated

_MOST_COLUMNS, _MOST_ROWS = 8, 100
_JUMP = 10  # times its size at the checkpoint before
_DRIFT = 100  # times its smallest size so far
_COLLAPSE = 1000
# These follow activations, which ordinary training takes far from their starting values.
_RUNNING_STATISTICS, _RUNNING_ALLOWANCE = ("running_mean", "running_var"), 1000
Norms = Sequence[float | None]
_MOST_LAYERS = 2000
_MOST_WORKERS = 8
_MOST_TICKS = 10
_PLOT = (70, 36, 1180, 290)  # left, top, right and bottom, within the template's viewBox
_SPARKLINE = (4, 4, 156, 22)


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
    changes: dict[str, list[float | None]]
    """For each layer, the norm of its change since the step before, as a share of its norm then."""
    first_wrong: Divergence | None
    wrong: list[Divergence]
    """The first thing that went wrong in each layer, earliest first."""
    unreadable: dict[str, str]
    notes: list[str]

    def to_html(self) -> str:
        """One self-contained page with plots of the changes and the norms. It has no script."""
        steps, wrong = self.steps, self.wrong
        causes = {each.layer: f"Step {each.step}: {each.cause}" for each in wrong}
        names = list(dict.fromkeys([*causes, *self.norms]))[:_MOST_LAYERS]
        kinds = dict.fromkeys(names, "") | dict.fromkeys(names[: len(causes)], "wrong")
        kinds |= {each.layer: "first" for each in wrong[:1]}
        more = len(self.norms) - len(names)
        return Template(Path(__file__).with_suffix(".html").read_text("utf-8")).substitute(
            title=_text(self._title()),
            remarks=as_html([*self._verdict(), *note_lines(self.notes)]),
            changes=_plot(steps, self.changes, kinds, self.first_wrong),
            norms=_plot(steps, self.norms, kinds, self.first_wrong),
            rows="\n".join(self._row(name, kinds[name], causes.get(name, "")) for name in names),
            more=f"{more:,} more layers are left out. Name some with a pattern." if more else "",
        )

    def _row(self, name: str, kind: str, cause: str) -> str:
        cells = [f"{_text(name)}<small>{_text(cause)}</small>"]
        for values in (self.changes[name], self.norms[name]):
            curve = _Axes(_SPARKLINE, self.steps, values).curve(name, values, kind)
            known: Norms = [value for value in values if value is not None]
            ends = map(number_text, (known[0], known[-1]) if known else (None, None))
            cells += [f'<svg viewBox="0 0 160 26">{curve}</svg>', *ends]
        return f'<tr class="{kind}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'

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
    with (
        reporting(progress),
        read_run(resolve(os.fspath(run), storage_options), nested=True) as opened,
    ):
        found = _measure_run(opened, Matcher(patterns))
    wrong = _divergences(found)
    norms = {
        name: [_norm(steps.get(step)) for step in found.files]
        for name, steps in found.layers.items()
    }
    return HistoryReport(
        run=opened.name,
        ok=not (wrong or found.unreadable),
        steps=list(found.files),
        files=list(found.files.values()),
        norms=norms,
        changes={name: list(map(found.changes[name].get, found.files)) for name in norms},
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
    changes: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    paths: set[str] = field(default_factory=set)  # of all weights, followed or not
    matrices: set[str] = field(default_factory=set)  # the layers with two dimensions or more
    unreadable: dict[str, str] = field(default_factory=dict)  # the cause, by path
    notes: list[str] = field(default_factory=list)


def _measure_run(run: Run, matcher: Matcher) -> _Measurements:
    """Two steps are open at a time."""
    found = _Measurements()
    lines = _series(run, found)
    meter = Meter(sum(step.nbytes for line in lines for step in line), "measuring")
    for line in lines:
        before: dict[str, tuple[AnyTensor, Statistics]] = {}
        prefix = re.sub(r"\d*\*\d*", "*", pattern_of([step.path for step in line])) + ": "
        with ExitStack() as earlier:
            for step, number in zip(line, _numbers(line, found), strict=True):
                try:
                    with meter.part(step.nbytes), ExitStack() as files:
                        weights, paths = _step_weights(step, matcher, files, found)
                        measured = measure(weights.values())
                        now = {
                            prefix * (len(lines) > 1) + name: (t, measured[t])
                            for name, t in weights.items()
                        }
                        for layer, change in _changes(before, now).items():
                            found.changes[layer][number] = change
                        earlier.close()
                        earlier.push(files.pop_all())
                except (TensorkeepError, OSError) as error:
                    found.unreadable[step.path] = failure_text(error)
                    continue
                for layer, (tensor, statistics) in (before := now).items():
                    found.layers.setdefault(layer, {})[number] = statistics
                    found.matrices.update([layer] if len(tensor.shape) > 1 else [])
                found.files.setdefault(number, []).extend(paths)
    matcher.require_all_used("path", sorted(found.paths))
    found.files = {number: paths for number, paths in sorted(found.files.items()) if paths}
    return found


def _series(run: Run, found: _Measurements) -> list[list[Step]]:
    """The lines of steps to follow, each oldest first. One may also be best.pt and last.pt."""
    if run.top is None:
        raise UsageError(
            "it is one checkpoint, and not a run",
            "Name the folder or archive that it is in, or use `tensorkeep inspect --stats`",
        )
    for step in run.steps:
        if step.is_abandoned:
            found.notes.append(f"{step.path} is left out, as a rollback abandoned it")
        elif step.status == "unfinished" and step.is_folder:
            found.notes.append(f"{step.path} is left out, as {step.cause}")
        elif not step.is_finished:
            found.unreadable[step.path] = step.cause
    steps = [step for step in run.steps if step.is_finished and not step.is_abandoned]
    series: dict[object, list[Step]] = defaultdict(list)
    for step in steps:
        series[id(step.series)].append(step)
    if len(series) == len(steps):
        series.clear()
        for step in steps:
            if step.number is not None:
                series[step.parent, step.shapes].append(step)
    lines = [line for line in series.values() if any(any(b.evidence(a)) for a, b in pairwise(line))]
    if len(runs := sorted({line[0].parent or "." for line in lines})) > 1:
        raise UsageError(f"it holds several runs: {listing(runs)}", "Name the folder of one")
    if not lines:
        some = f"only {listing(step.path or '.' for step in steps)}" if steps else "none"
        damage = "".join(f"; {path!r}: {cause}" for path, cause in [*found.unreadable.items()][:1])
        raise UsageError(
            f"it has no two checkpoints of one model whose order is known, but {some}{damage}",
            "For one checkpoint, use `tensorkeep inspect --stats`",
        )
    owned, followed = (
        {path for step in run.steps for path in step.paths_from_top},
        {s for line in lines for s in line},
    )
    files = likely_checkpoints(each.name for each in run.top.entries() if each.kind == "file")
    others = [
        *(step.path for step in steps if step not in followed),
        *(name for name in files if name not in owned),
    ]
    if others:
        found.notes.append(
            f"left out, as they have no step of their own here: {listing(others, 4)}"
        )
    return lines


def _numbers(line: list[Step], found: _Measurements) -> list[int]:
    for numbers in ([step.number for step in line], [step.optimizer_step for step in line]):
        known = [number for number in numbers if number is not None]
        if len(known) == len(line) and all(a < b for a, b in pairwise(known)):
            return known
    found.notes.append("no number grows from each step to the next, so they are counted from 1")
    return list(range(1, len(line) + 1))


def _step_weights(
    step: Step, matcher: Matcher, files: ExitStack, found: _Measurements
) -> tuple[dict[str, AnyTensor], list[str]]:
    """By layer, and the checkpoints that they are from. Those stay open as long as `files`."""
    by_file: dict[str, dict[str, AnyTensor]] = {}
    for each in step.checkpoints(step.paths):
        if each.error:
            raise each.error
        if each.document and (weights := _weights(each.document)):
            files.enter_context(each.document)
            each.document = None  # so that the search leaves it open
            by_file[each.path] = weights
            found.paths.update(weights)
    layers, paths = dict[str, AnyTensor](), []
    for file, weights in sorted(by_file.items()):
        name = re.sub(rf"(?<!\d)0*{step.name.number}(?!\d)", "*", file)
        prefix = f"{name}: " * (len(by_file) > 1)
        if chosen := {prefix + at: t for at, t in weights.items() if not matcher or matcher(at)}:
            layers |= chosen
            paths.append(
                posixpath.join(step.path, file).rstrip("/") if step.is_folder else step.path
            )
    return layers, paths


def _changes(
    before: Mapping[str, tuple[AnyTensor, Statistics]],
    now: Mapping[str, tuple[AnyTensor, Statistics]],
) -> dict[str, float]:
    """Of the dense layers that kept their shape. They are streamed in pieces."""
    changes: dict[str, float] = {}

    def compare(layer: str, old: Tensor, new: Tensor) -> None:
        (pair, repeats), norm = unrepeated(old, new), 0.0
        Workload({old.storage, new.storage}).spend(pair)
        with np.errstate(all="ignore"):
            for tiles in in_reading_order(*pair):
                for a, b in zip(*map(pieces, tiles), strict=True):
                    gaps = np.abs(np.subtract(b, a, dtype=np.result_type(a, b, np.float64)))
                    norm = math.hypot(norm, finite_norm(gaps))
        was, stands = before[layer][1], now[layer][1]
        is_finite = not (was.nans or stands.nans) and was.infs == stands.infs
        share = norm * math.sqrt(repeats) / (was.norm or stands.norm or 1)
        changes[layer] = share if is_finite else math.nan

    pairs = ((layer, before[layer][0], new) for layer, (new, _) in now.items() if layer in before)
    jobs = [
        partial(compare, layer, old, new)
        for layer, old, new in pairs
        if type(old) is Tensor and type(new) is Tensor and old.shape == new.shape
    ]
    run_all(jobs, min(cores(), _MOST_WORKERS))
    return changes


def _weights(document: Document) -> dict[str, AnyTensor]:
    """The floating-point parameters and buffers. A scalar among them is usually a metric."""
    return {
        visit.path: visit.value
        for visit, use, _ in classify(open_held(document).tree)
        if use == "weight"
        and is_tensor(visit.value)
        and visit.value.dtype.kind in ("float", "complex", "quantized")
        and (visit.value.shape or visit.value.parameter or "." in visit.path)
        and not any(view.is_meta for view in visit.value.views())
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


def _plot(
    steps: Sequence[int],
    values: Mapping[str, Norms],
    kinds: Mapping[str, str],
    first: Divergence | None,
) -> str:
    axes = _Axes(_PLOT, steps, [value for name in kinds for value in values[name]])
    # What is drawn last lies on top.
    curves = [axes.curve(name, values[name], kind) for name, kind in reversed([*kinds.items()])]
    return "".join([*axes.grid(), axes.marker(first.step) if first else "", *curves])


class _Axes:
    """Steps to the right, and logarithms upwards. NaN lies along the top, and zero below."""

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
        # A line needs two points, and its round ends make a dot of one.
        shapes = f'<polyline points="{line} {line.rpartition(" ")[2]}"/><path d="{crosses}"/>'
        return f'<g class="layer {kind}"><title>{_text(name)}</title>{shapes}</g>'

    def grid(self) -> Iterator[str]:
        decades = range(math.ceil(self._low), math.floor(self._high) + 1)
        ticks = [10.0**decade for decade in decades[:: len(decades) // _MOST_TICKS + 1]]
        for norm in ticks if len(ticks) > 1 else (10**self._low, 10**self._high):
            y = self._y(norm)
            yield f'<path class="grid" d="M{self._left} {y}H{self._right}"/>'
            yield f'<text x="{self._left - 8}" y="{y + 4}" text-anchor="end">{norm:.4g}</text>'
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


def _text(text: str) -> str:
    return html.escape(printable(text[:400]))
