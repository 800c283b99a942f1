"""`shrink --in-place`: one shrink, applied to many files."""

from __future__ import annotations

import inspect
import os
import pathlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import (
    DRY_RUN,
    Line,
    Report,
    count_text,
    left_unchanged,
    note_lines,
    section,
    size_text,
    table,
)
from tensorkeep.errors import TensorkeepError, UsageError, about
from tensorkeep.files import places, system
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Path, StorageOptions, resolve
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.archive_folder import MemberSource
from tensorkeep.interop.paths import open_place
from tensorkeep.interop.search import Found
from tensorkeep.runs import retention
from tensorkeep.runs.names import in_natural_order
from tensorkeep.runs.run import run_in
from tensorkeep.runs.step import Step
from tensorkeep.tools.folders import (
    each_checkpoint,
    failure_text,
    is_sharded_model,
    why_not_in_place,
)
from tensorkeep.tools.shrink import ShrinkReport, shrink
from tensorkeep.tools.transforms.dtypes import Rules

_NO_GAIN = "there is nothing to remove"


@dataclass(frozen=True)
class Unchanged:
    file: str
    reason: str


@dataclass(frozen=True, repr=False)
class ShrinkInPlaceReport(Report):
    before_bytes: int
    """Of the files that were shrunk."""
    after_bytes: int
    dry_run: bool
    ok: bool
    """Whether nothing failed."""
    files: list[ShrinkReport]
    skipped: list[Unchanged]
    failed: list[Unchanged]
    notes: list[str]

    def _lines(self) -> Iterator[str | Line]:
        count = count_text(len(self.files), "file")
        sizes = f"{size_text(self.before_bytes)} -> {size_text(self.after_bytes)}"
        yield Line(f"{'Would shrink' if self.dry_run else 'Shrank'} {count}: {sizes}", "heading")
        rows = [
            (size_text(r.before_bytes), "->", size_text(r.after_bytes), r.source, _losses(r))
            for r in self.files
        ]
        yield from table(rows, ">>><<")
        skipped = {each.file: each.reason for each in self.skipped}
        yield from left_unchanged("checkpoint", skipped, usual=_NO_GAIN)
        failed = [(each.file, each.reason) for each in self.failed]
        title = f"Failed on {count_text(len(failed), 'checkpoint')}"
        yield from section(title, failed, "<<", style="bad")
        yield from note_lines(self.notes)
        if self.dry_run:
            yield DRY_RUN
        elif self.files:
            yield "Each was read back and compared with its source"


def shrink_in_place(
    paths: Path | Iterable[Path],
    *,
    keep_newest: bool = False,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
    **options: Any,
) -> ShrinkInPlaceReport:
    """Replace each file named, and each checkpoint below each folder named, by its `shrink`.

    A file that would not get smaller is not written. A failure is reported, and the rest go on.

    Args:
        keep_newest: Change only the older steps of each run. The newest, the best and the last
            that can be resumed stay as they are, and that one is read in full first.
        force: Needed for any option that loses data.
        options: Those of `shrink`, such as `drop_optimizer` and `dtype`.
    """
    inspect.signature(shrink).bind("", **options)
    Rules(options.get("dtype"))  # a mistake must not pass for one file's refusal
    if any(options.values()) and not (force or dry_run):
        raise UsageError(
            "these options lose data, and this would replace the sources",
            "See what would go with --dry-run. With --force it is gone for good",
        )
    job = _Job(options, keep_newest, dry_run)
    with reporting(progress), ExitStack() as folders:
        for path in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
            job.add(resolve(path, storage_options), folders)
        return job.run()


class _Shrinking(NamedTuple):
    nbytes: int
    files: list[str]  # their places
    plan: retention.Plan  # by which it may change


@dataclass
class _Job:
    options: dict[str, Any]
    keep_newest: bool
    dry_run: bool
    tasks: dict[str, _Shrinking] = field(default_factory=dict)  # by the place to shrink
    skipped: list[Unchanged] = field(default_factory=list)
    failed: list[Unchanged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, place: Path, folders: ExitStack) -> None:
        """All is listed before anything is written, so that a wrong path changes nothing."""
        if (path := places.path_of(place)) is None:
            raise UsageError("a file object cannot be replaced safely", "Give a path")
        with about(places.name_of(path)), ExitStack() as stack:
            opened = stack.enter_context(closing(open_place(path)))
            if isinstance(opened, Folder):
                folders.push(stack.pop_all())
                self._add_folder(path, opened)
            elif isinstance(opened, MemberSource):
                self.skipped.append(Unchanged(opened.name, "it is in an archive"))
            elif self.keep_newest:
                raise UsageError("--keep-newest compares the files of a folder", "Name the folder")
            else:
                self.tasks[_normal(path)] = _Shrinking(opened.size, [path], retention.Plan())

    def _add_folder(self, path: str, folder: Folder) -> None:
        def candidate(found: Found) -> tuple[Found, bool] | None:
            if reason := why_not_in_place(found):
                self.skipped.append(Unchanged(found.name, reason))
            return None if reason else (found, is_sharded_model(found))

        survey = each_checkpoint(folder, ReadOptions(), candidate)
        self.failed += [Unchanged(each.name, failure_text(each.error)) for each in survey.failures]
        self.notes += survey.notes()
        steps = run_in(folder, path, nested=True).steps if self.keep_newest else []
        plan = retention.plan(steps, retention.Policy(keep_last=1))
        step_of = {file: step for step in steps for file in step.paths_from_top}
        for found, is_sharded in survey.results:
            if self.keep_newest and (reason := _why_spared(step_of.get(found.path), plan)):
                self.skipped.append(Unchanged(found.name, reason))
            else:
                files = [reduce(places.child, file.name.split("/"), path) for file in found.files]
                place = places.parent(files[0]) if is_sharded else files[0]
                self.tasks[_normal(place)] = _Shrinking(found.nbytes, files, plan)
        if not self.dry_run:
            plan.sync()

    def run(self) -> ShrinkInPlaceReport:
        meter, reports = Meter(sum(task.nbytes for task in self.tasks.values()), "shrinking"), []
        for path in sorted(self.tasks, key=in_natural_order):
            name = places.name_of(path)
            try:
                with meter.part(self.tasks[path].nbytes) as part:
                    reports.append(self._shrink(path, part))
            except UsageError as error:
                self.skipped.append(Unchanged(name, error.cause))
            except (TensorkeepError, OSError) as error:
                self.failed.append(Unchanged(name, failure_text(error)))
        return ShrinkInPlaceReport(
            before_bytes=sum(report.before_bytes for report in reports),
            after_bytes=sum(report.after_bytes for report in reports),
            dry_run=self.dry_run,
            ok=not self.failed,
            files=reports,
            skipped=sorted(self.skipped, key=lambda each: in_natural_order(each.file)),
            failed=self.failed,
            notes=self.notes,
        )

    def _shrink(self, path: str, progress: Progress) -> ShrinkReport:
        planned = shrink(path, path, dry_run=True, **self.options)
        if planned.lossless and not planned.unreachable_bytes:
            raise UsageError(_NO_GAIN)
        if self.dry_run:
            return planned
        _, files, plan = self.tasks[path]
        plan.require_current()
        times = (
            {} if places.is_remote(path) else {file: os.stat(file).st_mtime_ns for file in files}
        )
        report = shrink(path, path, force=True, progress=progress, **self.options)
        for file, time in times.items():  # scripts resume from the file that was written last
            with suppress(OSError):
                system.change_time(os.path.realpath(file), time)
        return report


def _why_spared(step: Step | None, plan: retention.Plan) -> str | None:
    if step is None:
        return "it belongs to no step of a run"
    return plan.reasons.get(step) if step.is_finished else f"its step is {step.status}"


def _normal(path: str) -> str:
    return path if places.is_remote(path) else str(pathlib.PurePath(path))


def _losses(report: ShrinkReport) -> str:
    losses = [f"dropped: {each.reason}" for each in report.dropped]
    losses += ["tied copies"] * bool(report.tied) + [f"cast to {each.new}" for each in report.cast]
    return ", ".join(dict.fromkeys(losses)) or "lossless"
