"""`shrink --in-place`: one shrink, applied to many files."""

from __future__ import annotations

import inspect
import os
import pathlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.core.progress import Meter, Progress, reporting
from tensorkeep.core.report import (
    DRY_RUN,
    Line,
    Report,
    count_text,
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
from tensorkeep.interop.archives.folder import MemberSource
from tensorkeep.interop.archives.paths import open_place
from tensorkeep.interop.search import Found
from tensorkeep.tools.folders import (
    Position,
    each_checkpoint,
    failure_text,
    has_optimizer,
    in_natural_order,
    position_of,
    superseded,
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
        skipped = [(each.file, each.reason) for each in self.skipped]
        yield from section(
            f"Left {count_text(len(skipped), 'checkpoint')} unchanged", skipped, "<<", 20
        )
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
        keep_newest: In a folder, change only checkpoints that have a newer one in their run.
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
    for path in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
        job.add(resolve(path, storage_options))
    with reporting(progress):
        return job.run()


@dataclass
class _Job:
    options: dict[str, Any]
    keep_newest: bool
    dry_run: bool
    sizes: dict[str, int] = field(default_factory=dict)  # of the files to try, by their places
    skipped: list[Unchanged] = field(default_factory=list)
    failed: list[Unchanged] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, place: Path) -> None:
        """All is listed before anything is written, so that a wrong path changes nothing."""
        if (path := places.path_of(place)) is None:
            raise UsageError("a file object cannot be replaced safely", "Give a path")
        with about(places.name_of(path)), closing(open_place(path)) as opened:
            if isinstance(opened, Folder):
                self._add_folder(path, opened, ReadOptions())
            elif isinstance(opened, MemberSource):
                self.skipped.append(Unchanged(opened.name, "it is in an archive"))
            elif self.keep_newest:
                raise UsageError("--keep-newest compares the files of a folder", "Name the folder")
            else:
                self.sizes[_normal(path)] = opened.size

    def _add_folder(self, path: str, folder: Folder, options: ReadOptions) -> None:
        positions: dict[str, Position] = {}

        def candidate(found: Found) -> tuple[str, str, int] | None:
            assert found.document
            # The newest that training can resume from is the one to keep.
            needs_optimizer = self.options.get("drop_optimizer")
            if self.keep_newest and (not needs_optimizer or has_optimizer(found.document)):
                positions[found.path] = position_of(found)
            if reason := why_not_in_place(found):
                self.skipped.append(Unchanged(found.name, reason))
                return None
            return found.path, found.name, found.nbytes

        survey = each_checkpoint(folder, options, candidate)
        self.failed += [Unchanged(each.name, failure_text(each.error)) for each in survey.failures]
        older = superseded(positions.items())
        for below, name, size in survey.results:
            if not self.keep_newest or below in older:
                self.sizes[_normal(_descend(path, below))] = size
            else:
                reason = "it is the newest of its kind" if below in positions else _NO_GAIN
                self.skipped.append(Unchanged(name, reason))
        self.notes += survey.notes()

    def run(self) -> ShrinkInPlaceReport:
        meter, reports = Meter(sum(self.sizes.values()), "shrinking"), []
        for path in sorted(self.sizes, key=in_natural_order):
            name = places.name_of(path)
            try:
                with meter.part(self.sizes[path]) as part:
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
        before = None if places.is_remote(path) else os.stat(path)
        report = shrink(path, path, force=True, progress=progress, **self.options)
        if before:  # scripts resume from the file that was written last
            with suppress(OSError):
                system.change_time(os.path.realpath(path), before.st_mtime_ns)
        return report


def _descend(folder: str, path: str) -> str:
    for step in path.split("/"):
        folder = places.child(folder, step)
    return folder


def _normal(path: str) -> str:
    return path if places.is_remote(path) else str(pathlib.PurePath(path))


def _losses(report: ShrinkReport) -> str:
    losses = [f"dropped: {each.reason}" for each in report.dropped]
    losses += ["tied copies"] * bool(report.tied) + [f"cast to {each.new}" for each in report.cast]
    return ", ".join(dict.fromkeys(losses)) or "lossless"
