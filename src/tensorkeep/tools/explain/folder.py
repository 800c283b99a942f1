"""`explain` of a folder or an archive: its checkpoints summed, and what can be won back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.errors import listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.formats import shards
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.search import Found
from tensorkeep.tools.explain.accounting import CATEGORIES
from tensorkeep.tools.explain.findings import WASTES, Finding
from tensorkeep.tools.explain.fixes import (
    NOTHING,
    Fix,
    as_argument,
    command_fix,
    free_name,
    named_path,
)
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
_WORTH_ARCHIVING = 1 << 20
# The findings that one `shrink --in-place` fixes, with the flags that it needs besides their own.
_IN_PLACE = {"unreached": (), "optimizer": ("--keep-newest", "--force"), "scratch": ("--force",)}
_TITLES = {kind: WASTES[kind].title for kind in _IN_PLACE} | {
    "optimizer": "{} of optimizer state in all but the newest checkpoints",
    "archive": "{} saved by an archive",
}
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
        return [*map(_advice_on, self.reclaimable), *faults]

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


def explain_folder(folder: Folder, options: ReadOptions) -> FolderExplainReport:
    model, taken = shards.model_among(folder.names()), set[str]()

    def explain_one(found: Found) -> _Explained:
        assert found.document
        # Looking for equal tensors reads some, so it is done only for the folder's own model.
        is_model = found.path in ("", model)
        with collector_paused():
            report = explain_document(found.document, taken, copies=is_model)
        facts = found.nbytes, position_of(found), found.is_member, not why_not_in_place(found)
        return _Explained(found.path, replace(report, file=found.name), *facts, found.is_folder)

    survey = each_checkpoint(folder, options, explain_one)
    explained, failures = survey.results, survey.failures
    if not explained:
        raise failures[0].error if failures else survey.nothing_found()
    reports = [each.report for each in explained]
    items = _reclaimable(folder, explained)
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


def _notes(explained: list[_Explained], items: list[Reclaimable]) -> Iterator[str]:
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


def _runs(explained: list[_Explained]) -> list[RunSize]:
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


class _Explained(NamedTuple):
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


def _reclaimable(top: Folder, found: Sequence[_Explained]) -> list[Reclaimable]:
    """Largest first."""
    on_disk = [each for each in found if not each.is_member]
    items = [*_shrinks(top.name, on_disk), *_archived(top, on_disk)]
    return sorted(items, key=lambda item: -item.bytes)


def _advice_on(item: Reclaimable) -> Advice:
    size = f"About {size_text(item.bytes)}" if item.estimated else size_text(item.bytes)
    files = item.files[0] if len(item.files) == 1 else count_text(len(item.files), "file")
    title = f"{_TITLES[item.kind].format(size)}: {files}"
    return Advice(title, item.bytes, item.cause, item.fix, item.loses)


def _shrinks(folder: str, found: list[_Explained]) -> Iterator[Reclaimable]:
    resumable = (each for each in found if each.report.categories["optimizer"])
    older = superseded((each.path, each.position) for each in resumable)
    for kind, flags in _IN_PLACE.items():
        wasteful = (each for each in found if _findings([each], kind))
        concerned = [each for each in wasteful if kind != "optimizer" or each.path in older]
        waste = WASTES[kind]
        if in_place := [each for each in concerned if each.can_shrink_in_place]:
            fix = command_fix(["shrink", "--in-place", as_argument(folder), *waste.flags, *flags])
            yield _item(kind, in_place, waste.cause, fix)
        if others := [each for each in concerned if not each.can_shrink_in_place]:
            fixes = {finding.fix: finding.loses for finding in _findings(others, kind)}
            commands = [text for text in fixes if text.startswith("tensorkeep ")]
            losses = dict.fromkeys(loss for loss in fixes.values() if loss != NOTHING)
            cause = (
                f"{waste.cause} These cannot be changed in place, so the fix writes new files. "
                "Keep the old ones until your program has loaded the new."
            )
            if commands:
                fix = Fix(" && ".join(commands), " ".join(losses) or NOTHING)
                yield _item(kind, others, cause, fix)


def _findings(found: list[_Explained], kind: str) -> list[Finding]:
    return [finding for each in found for finding in each.report.findings if finding.kind == kind]


def _item(kind: str, found: list[_Explained], cause: str, fix: Fix) -> Reclaimable:
    size = sum(finding.bytes for finding in _findings(found, kind))
    return Reclaimable(kind, size, False, [each.report.file for each in found], cause, *fix)


def _archived(top: Folder, found: list[_Explained]) -> Iterator[Reclaimable]:
    sizes = [each.nbytes for each in found]
    if len(found) < 2 or sum(sizes) < _WORTH_ARCHIVING:
        return
    from tensorkeep.archiving.estimate import FolderFile, estimate_archived

    candidates = [
        FolderFile(each.path, size, each.position.modified, each.is_folder)
        for each, size in zip(found, sizes, strict=True)
        if size
    ]
    left = estimate_archived(top, candidates)
    if left > 0.95 * sum(sizes):
        return
    if places.is_remote(top.name):
        new = [f"{top.name.rstrip('/')}.tka", "--add"]  # which keeps what an earlier one holds
    else:
        new = [free_name(named_path(top.name), ".tka", set()), "--remove"]
    cause = (
        f"Estimated from samples: these checkpoints would take about {left / sum(sizes):.0%} of "
        "their size in one archive, from which tensorkeep loads them in place."
    )
    fix = command_fix(["archive", as_argument(top.name), *new])
    files = [each.report.file for each in found]
    yield Reclaimable("archive", sum(sizes) - left, True, files, cause, *fix)
