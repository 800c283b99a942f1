"""`explain` of a folder or an archive: its checkpoints summed, and what can be won back."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.report import Line, count_text, size_text, table
from tensorkeep.errors import listing
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place
from tensorkeep.formats import shards
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.archive_folder import ArchiveFolder
from tensorkeep.interop.search import Found
from tensorkeep.runs import retention
from tensorkeep.runs.step import Step
from tensorkeep.tools.explain.accounting import CATEGORIES
from tensorkeep.tools.explain.findings import (
    NOTHING,
    WASTES,
    Finding,
    Fix,
    as_argument,
    command_fix,
    free_name,
    named_path,
)
from tensorkeep.tools.explain.report import Advice, ExplainReport, explain_document
from tensorkeep.tools.folders import (
    OtherFile,
    each_checkpoint,
    failure_text,
    steps_below,
    why_not_in_place,
)
from tensorkeep.tools.prune import carry_out

_MOST_ROWS = 12
_WORTH_ARCHIVING = 1 << 20
# The findings that one `shrink --in-place` fixes, with the flags that it needs besides their own.
_IN_PLACE = {"unreached": (), "scratch": ("--force",)}
_TITLES = {kind: WASTES[kind].title for kind in _IN_PLACE} | {
    "optimizer": "{} of optimizer state in older steps",
    "steps": "{} in older steps",
    "archive": "{} saved by an archive",
}
_OF_SEVERAL_PARTS = ("model_index.json", "modules.json")  # diffusers and sentence-transformers
_SUSPECT = ("all_meta", "some_meta", "all_empty")  # many a sound file of a run has no tensors


@dataclass(frozen=True)
class RunSize:
    path: str
    """Of its folder, from the one that was named."""
    bytes: int
    categories: dict[str, int]
    files: list[str]
    steps: int
    models: int
    """Those that are no steps, such as a final export."""


class _Unit(NamedTuple):
    """What people count: a step or a model, of however many files."""

    kind: str  # empty for a file without weights, such as training_args.bin
    path: str
    run: str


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
    archive_bytes: int | None
    """The size of the archive itself, if that was named."""
    _units: dict[_Unit, dict[str, int]]  # with their categories

    def _title(self) -> str:
        name, size = self.file, size_text(self.file_bytes)
        if self.archive_bytes is not None:
            size = f"{size_text(self.archive_bytes)}, an archive of {size}"
        elif len(self.files) == 1:
            name = self.files[0].file
        if len(self.files) == 1:
            return f"{name}: {size} ({self.format})"
        count = sum(run.steps > 0 for run in self.runs)
        runs = f", of {count:,} runs" if count > 1 else ""
        return f"{name}: {size} in {_counted(self._units)}{runs}"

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
            heading, rows = (
                "Folders",
                [
                    _row(
                        run.path,
                        run.categories,
                        _counted(u for u in self._units if u.run == run.path),
                    )
                    for run in self.runs
                ],
            )
        elif sum(bool(unit.kind) for unit in self._units) > 1:
            largest = sorted(self._units.items(), key=lambda pair: -sum(pair[1].values()))
            heading, rows = (
                "Largest",
                [_row(u.path, sizes, u.kind) for u, sizes in largest if u.kind],
            )
        else:
            files = sorted(self.files, key=lambda report: -report.file_bytes)
            heading, rows = (
                "Files",
                [_row(each.file, each.categories, each.format) for each in files],
            )
        if len(rows) > 1:
            yield from ("", Line(heading, "heading"), *table(rows, "<><<", _MOST_ROWS))


def explain_folder(folder: Folder, place: Place, options: ReadOptions) -> FolderExplainReport:
    names, taken, doubts = folder.names(), set[str](), list[str]()
    model, steps = shards.model_among(names), steps_below(folder, place, doubts)
    doubts += [
        f"{s.path or 'It'} is unfinished: {s.cause}" for s in steps if s.status == "unfinished"
    ]
    has_config = any(name.endswith(shards.CONFIG) for name in names)
    home = folder.name if has_config and all(step.path for step in steps) else ""

    def explain_one(found: Found) -> _Explained:
        assert found.document
        # Looking for equal tensors reads some, so it is done only for the folder's own model.
        is_model = found.path in ("", model)
        with collector_paused():
            report = explain_document(found.document, taken, copies=is_model, home=home * is_model)
        return _Explained(found, replace(report, file=found.name), not why_not_in_place(found))

    survey = each_checkpoint(folder, options, explain_one)
    explained, failures = survey.results, survey.failures
    if not explained:
        raise failures[0].error if failures else survey.nothing_found()
    reports = [each.report for each in explained]
    units = _units(folder, explained, steps, survey.passed_over)
    on_disk = [each for each in explained if not each.found.is_member]
    items = [*_shrinks(folder.name, on_disk), *_archived(folder, on_disk)]
    items += _prunes(folder.name, steps, on_disk) if on_disk else ()
    items.sort(key=lambda item: -item.bytes)
    findings = [finding for report in reports for finding in report.findings]
    notes = reports[0].notes if len(reports) == 1 else list(_notes(explained, items))
    return FolderExplainReport(
        file=folder.name,
        format=survey.format or reports[0].format,
        file_bytes=sum(report.file_bytes for report in reports),
        categories=_summed(reports),
        findings=sorted(findings, key=lambda finding: -finding.bytes),
        notes=[*notes, *(f"{note}." for note in (*doubts, *survey.notes()))],
        _tiles=[
            tile._replace(file=each.found.path) if len(reports) > 1 else tile
            for each in explained
            for tile in each.report._tiles
        ],
        files=reports,
        runs=_runs(units),
        reclaimable=items,
        unreadable=[Unreadable(f.name, f.nbytes, failure_text(f.error)) for f in failures],
        not_looked_at=survey.passed_over,
        archive_bytes=folder.contents.source.stored_size
        if isinstance(folder, ArchiveFolder) and folder.is_top
        else None,
        _units={unit: _summed(members) for unit, members in units.items()},
    )


def _notes(explained: list[_Explained], items: list[Reclaimable]) -> Iterator[str]:
    if len(items) > 1:
        yield "These savings may overlap, so they do not add up."
    if any(each.found.is_member for each in explained):
        yield "No fix is offered for checkpoints in an archive, which may take less room than this."
    told = {item.kind for item in items} | {"optimizer"}
    rest: Counter[str] = Counter()
    for each in explained:
        for finding in each.report.findings:
            if finding.kind in WASTES and finding.kind not in told:
                rest[each.found.path] += finding.bytes
    if rest:
        names = listing((path for path, _ in rest.most_common()), 3)
        yield f"{size_text(rest.total())} more may be spared in {names}. Explain each to see how."
    yield "Equal tensors within one file show when you explain that file."


def _units(
    top: Folder, explained: list[_Explained], steps: list[Step], others: list[OtherFile]
) -> dict[_Unit, list[ExplainReport]]:
    # A file of weights alone that records no position is a model, whatever lies beside it.
    steps = [s for s in steps if s.is_folder or s.has_optimizer or s.number is not None]
    own = {step: _Unit("step", step.path, step.parent) for step in steps}
    of_steps = {path: own[step] for step in steps for path in step.paths_from_top}
    runs, paths = {step.parent for step in steps}, (posixpath.split(each.path) for each in others)
    wholes = {folder for folder, name in paths if name in _OF_SEVERAL_PARTS}

    def other(found: Found, has_weights: bool) -> _Unit:
        parts = found.path.split("/")
        above = ["/".join(parts[:count]) for count in reversed(range(len(parts)))]
        is_usual = shards.is_model_folder([shards.indexed_name(parts[-1])])
        path = next(filter(wholes.__contains__, above), above[0] if is_usual else found.path)
        kind, archive = "model" * has_weights, found.document and found.document.archive
        if found.is_member and not top.archive:
            kind, path = (
                "archive",
                next((a for a in above if places.child(top.name, a) == archive), path),
            )
        return _Unit(
            kind, path, next(filter(runs.__contains__, above), min(path, above[0], key=len))
        )

    units: dict[_Unit, list[ExplainReport]] = {unit: [] for unit in own.values()}
    for found, report, _ in explained:
        has_weights = any(report.categories[key] for key in ("weights", "duplicates"))
        unit = of_steps.get(found.files[0].name) or other(found, has_weights)
        units.setdefault(unit, []).append(report)
    return units


def _counted(units: Iterable[_Unit]) -> str:
    counts = Counter(unit.kind for unit in units)
    known = [
        count_text(counts[kind], kind) for kind in ("step", "model", "archive") if counts[kind]
    ]
    *others, last = known or [count_text(counts[""], "checkpoint")]
    return f"{', '.join(others)} and {last}" if others else last


def _runs(units: dict[_Unit, list[ExplainReport]]) -> list[RunSize]:
    by_run: dict[str, list[_Unit]] = {}
    for unit in units:
        by_run.setdefault(unit.run, []).append(unit)
    runs = []
    for path, members in by_run.items():
        reports = [report for unit in members for report in units[unit]]
        sizes, kinds = _summed(reports), Counter(unit.kind for unit in members)
        files = [report.file for report in reports]
        runs.append(RunSize(path, sum(sizes.values()), sizes, files, kinds["step"], kinds["model"]))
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
    return name or ".", size_text(whole), detail, shares


class _Explained(NamedTuple):
    """One checkpoint of a folder."""

    found: Found
    report: ExplainReport
    can_shrink_in_place: bool


@dataclass(frozen=True)
class Reclaimable:
    kind: str
    bytes: int
    estimated: bool
    files: list[str]
    cause: str
    fix: str
    loses: str


def _advice_on(item: Reclaimable) -> Advice:
    size = f"About {size_text(item.bytes)}" if item.estimated else size_text(item.bytes)
    files = item.files[0] if len(item.files) == 1 else count_text(len(item.files), "file")
    title = f"{_TITLES[item.kind].format(size)}: {files}"
    return Advice(title, item.bytes, item.cause, item.fix, item.loses)


def _prunes(top: str, steps: list[Step], explained: list[_Explained]) -> Iterator[Reclaimable]:
    """By dry runs of `prune`. Whole steps are offered where their optimizer state cannot go."""
    runs = {step.parent for step in steps}
    # It looks no deeper than the first steps that it finds.
    is_nested = any(f"{a}/".startswith(f"{b}/".lstrip("/")) for a in runs for b in runs - {a})
    for kind, flag, policy, cause in (
        (
            "optimizer",
            "--keep-optimizer",
            retention.Policy(keep_optimizer=1),
            WASTES["optimizer"].cause,
        ),
        (
            "steps",
            "--keep-last",
            retention.Policy(keep_last=1),
            "Their optimizer state cannot be removed by itself.",
        ),
    ):
        plan = retention.plan(steps, policy, read=False)
        outcomes = carry_out(plan, dry_run=True)
        if freed := {step: each.freed_bytes for step, each in outcomes.items() if each.freed_bytes}:
            paths = {path for step in freed for path in step.paths_from_top}
            inside = (each.report for each in explained if each.found.files[0].name in paths)
            files = [each.file for each in inside if kind == "steps" or each.categories[kind]]
            below = sorted({step.parent for step in freed}) if is_nested else [""]
            folders = (as_argument(places.child(top, run) if run else top) for run in below)
            fix = command_fix(*(["prune", folder, flag, "1", "--force"] for folder in folders))
            yield Reclaimable(kind, sum(freed.values()), False, files, cause, *fix)
        holders = {
            each.found.files[0].name for each in explained if each.report.categories["optimizer"]
        }
        if all(
            step in freed or holders.isdisjoint(step.paths_from_top)
            for step in plan.losing_optimizer
        ):
            return


def _shrinks(folder: str, found: list[_Explained]) -> Iterator[Reclaimable]:
    for kind, flags in _IN_PLACE.items():
        concerned = [each for each in found if _findings([each], kind)]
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
    sizes = [each.found.nbytes for each in found]
    if len(found) < 2 or sum(sizes) < _WORTH_ARCHIVING:
        return
    from tensorkeep.archiving.estimate import FolderFile, estimate_archived

    candidates = [
        FolderFile(each.path, each.nbytes, each.files[0].modified, each.is_folder)
        for each, _, _ in found
        if each.nbytes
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
    fix = command_fix(["archive", as_argument(top.name), "-o", *new])
    files = [each.report.file for each in found]
    yield Reclaimable("archive", sum(sizes) - left, True, files, cause, *fix)
