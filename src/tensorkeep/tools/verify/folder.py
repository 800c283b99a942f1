"""`verify` of a folder or an archive: that of a file, for each checkpoint below it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.report import Line, count_text, note_lines
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.search import Failure, Found
from tensorkeep.interop.archives.folder import ArchiveFolder, MemberSource
from tensorkeep.tools.folders.survey import OtherFile, Survey, failure_text, in_natural_order
from tensorkeep.tools.verify.file import Audit, Problem, Status, VerifyReport

_WORST_FIRST: tuple[Status, ...] = (
    "unsafe",
    "damaged",
    "unreadable",
    "non-finite",
    "readable",
    "verified",
)
_MOST_SOUND_FILES = 30  # that get a line each

NewAudit = Callable[[Progress], Audit]


@dataclass(frozen=True)
class FileProblem(Problem):
    file: str


@dataclass(frozen=True, repr=False)
class FolderVerifyReport(VerifyReport):
    """Its status is the worst of its files', and its tensors and problems are all of theirs."""

    files: list[VerifyReport] = field(default_factory=list)
    not_looked_at: list[OtherFile] = field(default_factory=list)

    def _lines(self) -> Iterator[str | Line]:
        sound = sum(report.ok for report in self.files)
        for report in self.files:
            if not report.ok or report.notes or sound <= _MOST_SOUND_FILES:
                yield from report._file_lines()
        if len(self.files) > 1:
            counts = Counter(report.status for report in self.files)
            tally = ", ".join(f"{counts[s]:,} {s}" for s in _WORST_FIRST if s in counts)
            text = f"{self.file}: {count_text(len(self.files), 'checkpoint')}: {tally}"
            yield Line(text, "heading" if self.ok else "bad")
        of_files = {note for report in self.files for note in report.notes}
        yield from note_lines(note for note in self.notes if note not in of_files)
        yield from self._safety_lines()


def verify_folder(
    folder: Folder, options: ReadOptions, new_audit: NewAudit, progress: Progress
) -> FolderVerifyReport:
    survey, reports, meter = Survey(folder, options), [], None
    intact = 0  # other files, by their archive's checksums
    for found in survey:
        meter = meter or Meter(progress, survey.total_bytes, "checking")
        with meter.part(found.nbytes) as part:
            result = _verify(found, new_audit(part))
        if isinstance(result, VerifyReport):
            reports.append(result)
        intact += result is True
        if result:
            survey.count_as_looked_at(found)
    if isinstance(folder, ArchiveFolder) and folder.is_top:
        reports += _rest_of_archive(folder, reports, survey)
    if not reports:
        raise survey.nothing_found()
    reports.sort(key=lambda report: in_natural_order(report.file))
    statuses = {report.status for report in reports}
    notes = [note for report in reports for note in report.notes]
    if intact:
        notes.append(f"the archive's checksums also match for {count_text(intact, 'other file')}")
    return FolderVerifyReport(
        file=folder.name,
        format=survey.format,
        status=next(status for status in _WORST_FIRST if status in statuses),
        ok=all(report.ok for report in reports),
        checksummed=all(report.checksummed for report in reports),
        tensors=sum(report.tensors for report in reports),
        problems=[
            FileProblem(**vars(p), file=each.file) for each in reports for p in each.problems
        ],
        notes=[*notes, *survey.notes()],
        files=reports,
        not_looked_at=survey.others,
    )


def _verify(found: Found, audit: Audit) -> VerifyReport | bool:
    """For an undamaged file that is no checkpoint, only whether an archive vouches for it."""
    try:
        if found.document:
            return audit.finish(found.name, found.document)
        if isinstance(found.error, CorruptError) and found.files:
            content = audit.salvage(found.error, found.reopen)
            if not isinstance(content, Folder):
                return audit.finish(found.name, content)
            content.close()
        if found.error:
            return _failed(found.name, found.error)
        if found.is_member and found.files[0].kind == "file" and not found.same_as:
            with closing(found.reopen()) as member:
                assert isinstance(member, MemberSource)
                return member.verify()
    except (TensorkeepError, OSError) as error:
        if found.is_checkpoint or isinstance(error, CorruptError):
            return _failed(found.name, error)
    return False


def _rest_of_archive(
    folder: ArchiveFolder, reports: list[VerifyReport], survey: Survey
) -> list[VerifyReport]:
    """What checking every byte of an archive adds to the reports of its checkpoints."""
    if (damage := folder.contents.find_damage()) is None:
        return []
    survey.count_all_as_looked_at()
    if not (reports or damage):
        return [VerifyReport(folder.name, None, "verified", True, True, 0, [], [])]
    known = {report.file for report in reports if not report.ok}
    named = {places.child(folder.name, k) if k else folder.name: v for k, v in damage.items()}
    return [_failed(name, error) for name, error in named.items() if name not in known]


def _failed(name: str, error: Failure) -> VerifyReport:
    status: Status = "damaged" if isinstance(error, CorruptError) else "unreadable"
    problem = Problem("structure", "", failure_text(error))
    return VerifyReport(name, None, status, False, False, 0, [problem], [])
