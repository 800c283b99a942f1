"""`explain` of a folder or an archive: that of a file, for each checkpoint below it, summed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.progress import Progress
from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.errors import TensorkeepError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.search import Failure, Found
from tensorkeep.tools.explain.accounting import CATEGORIES
from tensorkeep.tools.explain.file import ExplainReport, explain_document
from tensorkeep.tools.explain.findings import WASTES
from tensorkeep.tools.explain.reclaim import Explained, Reclaimable, advice_on, reclaimable
from tensorkeep.tools.explain.treemap import Advice
from tensorkeep.tools.folders.in_place import obstacle
from tensorkeep.tools.folders.runs import position_of
from tensorkeep.tools.folders.survey import OtherFile, Survey, failure_text, in_natural_order

_MOST_ROWS = 12
_SUSPECT = ("all_meta", "some_meta", "all_empty")  # many a sound file of a run has no tensors


@dataclass(frozen=True)
class Run:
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
    runs: list[Run]  # largest first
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
    survey = Survey(folder, options)
    explained, failures = _explain_each(survey, progress)
    if not explained:
        raise failures[0][1] if failures else survey.nothing_found()
    reports = [each.report for each in explained]
    items = reclaimable(folder, explained, progress)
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
        unreadable=[Unreadable(f.name, f.nbytes, failure_text(error)) for f, error in failures],
        not_looked_at=survey.others,
    )


def _explain_each(
    survey: Survey, progress: Progress
) -> tuple[list[Explained], list[tuple[Found, Failure]]]:
    explained, failures = [], []
    for found in survey:
        try:
            if found.error:
                failures.append((found, found.error))
            elif found.document:
                # Looking for copies among tensors reads some, so only the folder's model gets it.
                with collector_paused():
                    report = explain_document(
                        found.document, progress, survey.stands_for_all(found)
                    )
                facts = found.files, position_of(found), found.is_member, not obstacle(found)
                named = replace(report, file=found.name)
                explained.append(Explained(found.path, named, *facts, found.is_folder))
        except (TensorkeepError, OSError) as error:
            failures.append((found, error))
    return sorted(explained, key=lambda each: in_natural_order(each.path)), failures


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


def _runs(explained: list[Explained]) -> list[Run]:
    by_run: dict[str, list[ExplainReport]] = {}
    for each in explained:
        by_run.setdefault(each.position.run, []).append(each.report)
    runs = [
        Run(path, sum(r.file_bytes for r in reports), _summed(reports), [r.file for r in reports])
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
