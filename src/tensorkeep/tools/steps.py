"""`steps`, `latest` and the `list` command: what a run holds, and where to resume it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkeep.core.progress import Progress, reporting
from tensorkeep.core.report import Line, Report, columns, count_text, size_text, table
from tensorkeep.errors import UsageError
from tensorkeep.files import places
from tensorkeep.files.folders import files_below
from tensorkeep.files.places import Path, StorageOptions
from tensorkeep.runs.run import Run, read_run
from tensorkeep.runs.step import Status, Step


@dataclass(frozen=True)
class ListedStep:
    path: str
    number: int | None
    nbytes: int
    status: Status
    resumable: bool
    """Whether it is sound and has its optimizer's state."""
    cause: str
    """Why it is not sound."""
    best: bool
    layout: str

    @classmethod
    def of(cls, step: Step) -> ListedStep:
        facts = (step.number, step.nbytes, step.status, step.resumable, step.cause, step.is_best)
        return cls(step.place, *facts, step.layout.name)

    @property
    def remark(self) -> str:
        kind = "resumable" if self.resumable else "weights only"
        return f"{self.cause or kind}{', best' * self.best}"


@dataclass(frozen=True)
class ListedFile:
    path: str
    nbytes: int


@dataclass(frozen=True, repr=False)
class ListReport(Report):
    run: str
    steps: list[ListedStep]
    files: list[ListedFile]
    """Those that belong to no step."""
    verified: bool

    def _lines(self) -> Iterator[str | Line]:
        counts = ", ".join(f"{n:,} {s}" for s, n in Counter(s.status for s in self.steps).items())
        size = size_text(sum(step.nbytes for step in self.steps))
        summary = f"{count_text(len(self.steps), 'step')}, {size} ({counts})"
        yield Line(f"{self.run}: {summary if self.steps else 'no steps'}", "heading")
        rows = [
            (
                "" if step.number is None else str(step.number),
                places.name_of(step.path),
                size_text(step.nbytes),
                step.status,
                step.remark,
            )
            for step in self.steps
        ]
        for step, line in zip(self.steps, columns(rows, "><><<"), strict=True):
            yield Line(line, "plain" if step.status == "sound" else "bad")
        if self.files:
            size = size_text(sum(file.nbytes for file in self.files))
            yield Line(f"{count_text(len(self.files), 'other file')}, {size}", "heading")
            yield from table([(file.path, size_text(file.nbytes)) for file in self.files], "<>")
        if self.steps and not self.verified:
            yield Line("No tensor was read. --verify also finds changed bytes and NaN.", "faint")


def steps(
    run: Path,
    *,
    verify: bool = False,
    progress: Progress = False,
    storage_options: StorageOptions = None,
) -> list[ListedStep]:
    """The steps of a run's folder or archive, oldest first.

    Args:
        verify: Read each in full. Otherwise no tensor is read, and a step whose bytes have
            changed, or that holds a NaN, is still "sound".
    """
    with reporting(progress), read_run(place_of_run(run, storage_options)) as found:
        return _listed(found, verify)


def list_run(
    run: Path, *, verify: bool, progress: Progress, storage_options: StorageOptions
) -> ListReport:
    with (
        reporting(progress),
        read_run(place_of_run(run, storage_options), nested=True) as found,
    ):
        owned = {path for step in found.steps for path in step.paths_from_top}
        files = files_below(found.top) if found.top else []
        others = [ListedFile(file.name, file.size) for file in files if file.name not in owned]
        return ListReport(found.name, _listed(found, verify), others, verify)


def latest(
    run: Path, *, progress: Progress = False, storage_options: StorageOptions = None
) -> str | None:
    """The path of the newest step that is finished, sound and finite. It is read in full.

    None if no step was ever finished, or if there is no such folder yet. If steps were finished
    and none of them is sound, it raises, so that no job starts again from nothing.
    """
    place = place_of_run(run, storage_options)
    try:
        with reporting(progress), read_run(place) as found:
            return step.place if (step := found.latest()) else None
    except FileNotFoundError:
        if places.exists(place):
            raise
        return None


def place_of_run(run: Path, storage_options: StorageOptions) -> str:
    if not (path := places.path_of(run)):
        raise UsageError(f"a run is the path or URL of a folder or an archive, not {run!r:.80}")
    return places.resolve(path, storage_options)


def _listed(run: Run, verify: bool) -> list[ListedStep]:
    if verify:
        run.check()
    return list(map(ListedStep.of, run.steps))
