"""`explain` of a folder or an archive: its checkpoints summed, and what can be won back."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress
from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.errors import listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.formats import shards
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.search import Found
from tensorkeep.tools.explain.accounting import CATEGORIES
from tensorkeep.tools.explain.findings import WASTES
from tensorkeep.tools.explain.report import Advice, ExplainReport, explain_document
from tensorkeep.tools.folders import (
    OtherFile,
    Position,
    each_checkpoint,
    failure_text,
    position_of,
    superseded,
    why_not_in_place,
)

_MOST_ROWS = 12
_SUSPECT = ("all_meta", "some_meta", "all_empty")  # many a sound file of a run has no tensors


@dataclass(frozen=True)
class RunSize:
    path: str
    """Of its folder, from the one that was named."""
    bytes: int
    categories: dict[str, int]
    files: list[str]


@dataclass(frozen=True)
class Unreadable:
    file: str
    bytes: int
    cause: str


@dataclass(frozen=True, repr=False)
class FolderExplainReport(ExplainReport):
    """Its bytes, categories and findings are those of all its readable checkpoints."""

    files: list[ExplainReport]
    runs: list[RunSize]  # largest first
    reclaimable: list[Reclaimable]  # largest first
    unreadable: list[Unreadable]
    not_looked_at: list[OtherFile]

    def _title(self) -> str:
        if len(self.files) == 1:
            return f"{self.files[0].file}: {size_text(self.file_bytes)} ({self.format})"
        runs = f" of {len(self.runs):,} runs" if len(self.runs) > 1 else ""
        count = count_text(len(self.files), "checkpoint")
        return f"{self.file}: {size_text(self.file_bytes)} in {count}{runs}"

    def _advice(self) -> list[Advice]:
        faults = [
            Advice(f"Unreadable: {each.file}", 0, each.cause, "", "") for each in self.unreadable
        ]
        if len(self.files) == 1:
            return faults + super()._advice()
        faults += [
            Advice(f"Is something missing? {report.file}", 0, found.cause, found.fix, "")
            for report in self.files
            for found in report.findings
            if found.kind in _SUSPECT
        ]
        return [*map(advice_on, self.reclaimable), *faults]

    def _all_clear(self) -> str:
        if len(self.files) == 1:
            return "Nothing in this checkpoint is wasted."
        return "Nothing to reclaim was found in these checkpoints."

    def _breakdown(self) -> Iterator[str | Line]:
        if len(self.runs) > 1:
            rows = [
                _row(run.path or ".", run.categories, count_text(len(run.files), "checkpoint"))
                for run in self.runs
            ]
            yield from ("", Line("Runs", "heading"), *table(rows, "<>><", _MOST_ROWS))
        elif len(self.files) > 1:
            largest = sorted(self.files, key=lambda report: -report.file_bytes)
            rows = [_row(each.file, each.categories, each.format) for each in largest]
            yield from ("", Line("Checkpoints", "heading"), *table(rows, "<><<", _MOST_ROWS))


def explain_folder(folder: Folder, options: ReadOptions, progress: Progress) -> FolderExplainReport:
    model = shards.model_among(folder.names())

    def explain_one(found: Found, _: Progress) -> Explained:
        assert found.document
        # Looking for equal tensors reads some, so it is done only for the folder's own model.
        with collector_paused():
            report = explain_document(found.document, progress, found.path in ("", model))
        facts = found.nbytes, position_of(found), found.is_member, not why_not_in_place(found)
        return Explained(found.path, replace(report, file=found.name), *facts, found.is_folder)

    survey = each_checkpoint(folder, options, explain_one)
    explained, failures = survey.results, survey.failures
    if not explained:
        raise failures[0].error if failures else survey.nothing_found()
    reports = [each.report for each in explained]
    items = reclaimable(folder, explained)
    findings = [finding for report in reports for finding in report.findings]
    notes = reports[0].notes if len(reports) == 1 else list(_notes(explained, items))
    return FolderExplainReport(
        file=folder.name,
        format=survey.format or reports[0].format,
        file_bytes=sum(report.file_bytes for report in reports),
        categories=_summed(reports),
        findings=sorted(findings, key=lambda finding: -finding.bytes),
        notes=[*notes, *(f"{note}." for note in survey.notes())],
        _tiles=[
            tile._replace(file=each.path) if len(reports) > 1 else tile
            for each in explained
            for tile in each.report._tiles
        ],
        files=reports,
        runs=_runs(explained),
        reclaimable=items,
        unreadable=[Unreadable(f.name, f.nbytes, failure_text(f.error)) for f in failures],
        not_looked_at=survey.passed_over,
    )


def _notes(explained: list[Explained], items: list[Reclaimable]) -> Iterator[str]:
    if len(items) > 1:
        yield "These savings may overlap, so they do not add up."
    if any(each.is_member for each in explained):
        yield "No fix is offered for checkpoints in an archive, which may take less room than this."
    told = {item.kind for item in items} | {"optimizer"}
    rest: Counter[str] = Counter()
    for each in explained:
        for finding in each.report.findings:
            if finding.kind in WASTES and finding.kind not in told:
                rest[each.path] += finding.bytes
    if rest:
        names = listing((path for path, _ in rest.most_common()), 3)
        yield f"{size_text(rest.total())} more may be spared in {names}. Explain each to see how."
    yield "Equal tensors within one file show when you explain that file."


def _runs(explained: list[Explained]) -> list[RunSize]:
    by_run: dict[str, list[ExplainReport]] = {}
    for each in explained:
        by_run.setdefault(each.position.run, []).append(each.report)
    runs = [
        RunSize(
            path, sum(r.file_bytes for r in reports), _summed(reports), [r.file for r in reports]
        )
        for path, reports in by_run.items()
    ]
    return sorted(runs, key=lambda run: -run.bytes)


def _summed(reports: Iterable[ExplainReport]) -> dict[str, int]:
    total = dict.fromkeys(CATEGORIES, 0)
    for report in reports:
        for category, nbytes in report.categories.items():
            total[category] += nbytes
    return total


def _row(name: str, categories: dict[str, int], detail: str) -> tuple[str, ...]:
    whole = sum(categories.values())
    largest = [(key, n) for key, n in Counter(categories).most_common(3) if n > whole // 20]
    shares = ", ".join(f"{n / whole:.0%} {CATEGORIES[key]}" for key, n in largest)
    return name, size_text(whole), detail, shares


class Explained(NamedTuple):
    """One checkpoint of a folder."""

    path: str
    report: ExplainReport
    nbytes: int  # of its files
    position: Position
    is_member: bool  # of an archive, in which nothing can be changed
    can_shrink_in_place: bool
    is_folder: bool


@dataclass(frozen=True)
class Reclaimable:
    kind: str
    bytes: int
    estimated: bool
    files: list[str]
    cause: str
    fix: str
    loses: str


class _Shrink(NamedTuple):
    kind: str  # of the findings that it fixes
    flags: tuple[str, ...]
    title: str
    loses: str = ""  # if it differs from what it loses in one file


_SHRINKS = [
    _Shrink("unreached", (), "{} that no tensor reaches"),
    _Shrink(
        "optimizer",
        ("--drop-optimizer", "--keep-newest", "--force"),
        "{} of optimizer state in all but the newest checkpoints",
        "The ability to resume exactly from any but the newest checkpoint of each run.",
    ),
    _Shrink("scratch", ("--drop-scratch", "--force"), "{} of scratch"),
]
_TITLES = {each.kind: each.title for each in _SHRINKS} | {
    "archive": "{} saved by an archive",
}
_WORTH_ARCHIVING = 1 << 20


def reclaimable(top: Folder, found: Sequence[Explained]) -> list[Reclaimable]:
    """Largest first."""
    on_disk = [each for each in found if not each.is_member]
    items = [*_shrinks(top.name, on_disk), *_archived(top, on_disk)]
    return sorted(items, key=lambda item: -item.bytes)


def advice_on(item: Reclaimable) -> Advice:
    size = f"About {size_text(item.bytes)}" if item.estimated else size_text(item.bytes)
    files = item.files[0] if len(item.files) == 1 else count_text(len(item.files), "file")
    title = f"{_TITLES[item.kind].format(size)}: {files}"
    return Advice(title, item.bytes, item.cause, item.fix, item.loses)


def _shrinks(folder: str, found: list[Explained]) -> Iterator[Reclaimable]:
    resumable = (each for each in found if each.report.categories["optimizer"])
    older = superseded((each.path, each.position) for each in resumable)
    for shrink in _SHRINKS:
        concerned = [
            each
            for each in found
            if _wasted(each, shrink) and (shrink.kind != "optimizer" or each.path in older)
        ]
        waste = WASTES[shrink.kind]
        loses = shrink.loses or waste.loses
        if in_place := [each for each in concerned if each.can_shrink_in_place]:
            fix = shlex.join(
                ["tensorkeep", "shrink", "--in-place", _argument(folder), *shrink.flags]
            )
            yield _item(shrink, in_place, waste.cause, fix, loses)
        if others := [each for each in concerned if not each.can_shrink_in_place]:
            findings = (finding for each in others for finding in each.report.findings)
            fix = " && ".join({f.fix: None for f in findings if f.kind == shrink.kind})
            cause = f"{waste.cause} This cannot be fixed in place, so delete the old files after."
            yield _item(shrink, others, cause, fix, loses)


def _wasted(checkpoint: Explained, shrink: _Shrink) -> int:
    return sum(each.bytes for each in checkpoint.report.findings if each.kind == shrink.kind)


def _item(shrink: _Shrink, found: list[Explained], cause: str, fix: str, loses: str) -> Reclaimable:
    size, files = sum(_wasted(each, shrink) for each in found), [each.report.file for each in found]
    return Reclaimable(shrink.kind, size, False, files, cause, fix, loses)


def _archived(top: Folder, found: list[Explained]) -> Iterator[Reclaimable]:
    sizes = [each.nbytes for each in found]
    if len(found) < 2 or sum(sizes) < _WORTH_ARCHIVING:
        return
    from tensorkeep.archiving.estimate import Candidate, estimate_archived

    candidates = [
        Candidate(each.path, size, each.position.modified, each.is_folder)
        for each, size in zip(found, sizes, strict=True)
        if size
    ]
    left = estimate_archived(top, candidates)
    if left > 0.95 * sum(sizes):
        return
    words = ["tensorkeep", "archive", _argument(top.name)]
    if places.is_remote(top.name):
        words.append(f"{top.name.rstrip('/')}.tka")
    else:
        place = os.path.normpath(top.name)
        is_named = os.path.basename(place) not in ("", ".", "..")
        words += [_argument(f"{place if is_named else os.path.abspath(place)}.tka"), "--remove"]
    cause = (
        f"Estimated from samples: these checkpoints would take about {left / sum(sizes):.0%} of "
        "their size in one archive, from which tensorkeep loads them in place."
    )
    loses = "No bytes, but other programs can read the files only after `tensorkeep extract`."
    files = [each.report.file for each in found]
    yield Reclaimable("archive", sum(sizes) - left, True, files, cause, shlex.join(words), loses)


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
