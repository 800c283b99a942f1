"""Looks for damage in one checkpoint, or in each below a folder, and reports it."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, cast, get_args

from tensorkeep.analysis.damage import (
    Damage,
    doubt_notes,
    has_one_stream,
    is_padding,
    recovery_marks,
)
from tensorkeep.analysis.statistics import measure
from tensorkeep.core.report import Line, Report, columns, count_text, note_lines, size_text
from tensorkeep.core.tree.copier import without_plain_lists
from tensorkeep.core.tree.nodes import Table
from tensorkeep.errors import (
    FETCH_OR_RECOVER,
    CorruptError,
    FormatError,
    LimitError,
    TensorkeepError,
)
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.held import open_held
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.archive_folder import ArchiveFolder, MemberSource
from tensorkeep.interop.search import Failure, Found
from tensorkeep.runs import manifest
from tensorkeep.runs.names import in_natural_order
from tensorkeep.runs.step import Step
from tensorkeep.tools.folders import OtherFile, Survey, each_checkpoint, failure_text, steps_below
from tensorkeep.tools.items import list_contents

Status = Literal[
    "unsafe", "damaged", "unreadable", "unfinished", "non-finite", "readable", "verified"
]
Reopen = Callable[[], Place | Source | Folder]
_WORST_FIRST: tuple[Status, ...] = get_args(Status)
_MOST_SOUND_FILES = 30  # that get a line each


@dataclass(frozen=True)
class Problem:
    kind: Literal["structure", "tensor", "record", "non-finite", "unsafe"]
    path: str
    """Of the tensor, or the name of the record. Empty for the structure."""
    cause: str


@dataclass(frozen=True, repr=False)
class VerifyReport(Report):
    file: str
    format: str | None
    """None if the file is too damaged to open."""
    status: Status
    """It is "readable" where nothing is wrong, but no checksums vouch for the values.

    A recovered file's checksums cover only what `recover` found. A file in a folder is
    "unreadable" where the same file alone would raise.
    """
    ok: bool
    checksummed: bool
    """Whether checksums cover everything that was read."""
    tensors: int
    problems: list[Problem]
    notes: list[str]
    _has_advice: bool = False  # in the cause of some problem
    safe: bool | None = None
    """Whether a full unpickle would run only plain data and allowed names. None if not asked."""

    def _lines(self) -> Iterator[str | Line]:
        yield from self._file_lines()
        yield from self._safety_lines()

    def _safety_lines(self) -> Iterator[Line]:
        if self.safe:
            yield Line("  Safe: unpickling runs nothing but plain data and allowed names.", "good")

    def _file_lines(self) -> Iterator[str | Line]:
        what = f"{self.format}, {count_text(self.tensors, 'tensor')}"
        damaged = sum(problem.kind == "tensor" for problem in self.problems)
        if self.status == "verified":
            yield Line(f"{self.file}: verified ({what}; all checksums match)", "good")
        elif self.status == "readable" and self.format is None:
            yield f"{self.file}: holds NumPy arrays, which were searched only for code"
        elif self.status == "readable" and self.checksummed:
            yield f"{self.file}: readable ({what}), but recovered from a file that may be damaged"
        elif self.status == "readable":
            yield f"{self.file}: readable ({what}), but without checksums to show changed values"
        elif self.status == "non-finite":
            count = count_text(len(self.problems), "tensor")
            yield Line(f"{self.file}: NaN or infinity in {count} of {self.tensors:,}", "bad")
        elif self.status == "unfinished":
            yield Line(f"{self.file}: unfinished: {self.problems[0].cause}", "bad")
            return
        else:
            extent = f" ({damaged:,} of {count_text(self.tensors, 'tensor')})" if damaged else ""
            yield Line(f"{self.file}: {self.status}{extent}", "bad")
        yield from columns(((_subject(problem), problem.cause) for problem in self.problems), "<<")
        yield from note_lines(self.notes, "  ")
        if 0 < damaged < self.tensors and not self._has_advice:
            yield f"  {FETCH_OR_RECOVER}."


class Audit:
    """The check of one checkpoint."""

    def __init__(self, finite: bool) -> None:
        self._finite = finite
        self._problems: list[Problem] = []
        self._refusals: list[CorruptError] = []  # of opening
        self._notes: list[str] = []
        self._tensors = 0
        self._checksummed = True
        self._is_recovered = False
        self._is_vouched = False  # by a manifest, for which all of its files have been read

    def open(self, source: Source, again: Reopen) -> Document | Folder | None:
        """As `load` would, since salvaging overlooks some damage. Then salvage, to name tensors."""
        try:
            return open_content(source, ReadOptions())
        except CorruptError as error:
            return self.salvage(error, again)

    def salvage(self, refusal: CorruptError, again: Reopen) -> Document | Folder | None:
        self._refusals.append(refusal)
        try:
            return open_content(again(), ReadOptions(salvage=True))
        except (CorruptError, FormatError):
            self._checksummed = False
            return None

    def use_manifest(self, files: list[str], listed: manifest.Files, folder: Folder) -> bool:
        """Read those of its files that have a checksum there. Says whether all do, and match."""
        try:
            manifest.check_contents({path: listed.get(path, {}) for path in files}, folder)
        except CorruptError as error:
            self._problems.append(Problem("structure", "", error.args[0]))
            return False
        data = [path for path in files if manifest.holds_tensors(path) or len(files) == 1]
        self._is_vouched = bool(data) and all("crc32" in listed.get(path, {}) for path in data)
        return self._is_vouched

    def use_manifest_beside(self, document: Document) -> None:
        with suppress(OSError, TensorkeepError):  # as a rule there is none
            if folder := places.folder_of(document.sources[0]):
                names = dict.fromkeys(places.base_name(each.name) for each in document.sources)
                self.use_manifest(list(names), manifest.read(folder), folder)

    def finish(self, name: str, document: Document | None) -> VerifyReport:
        """Check what could be opened, and close it."""
        if document:
            with document:
                self.check(document)
                self.check_rest_of_stream(document)
                self._check_members(document)
        return self.report(name, document.format.name if document else None)

    def _check_members(self, document: Document) -> None:
        """An archive may have a checksum of a whole file that has none of its own."""
        members = [source for source in document.sources if isinstance(source, MemberSource)]
        if not members or self._problems or self._refusals or self._is_vouched:
            return
        try:
            self._checksummed |= all([member.verify() for member in members])  # noqa: C419
        except CorruptError as error:
            self._problems.append(Problem("structure", "", error.cause))

    def check(self, document: Document, prefix: str = "") -> None:
        held = open_held(document)
        table = Table.of(held.tree) if held.paths else document.table
        self._problems += [
            Problem("record", prefix + at, e.cause) for at, e in held.damaged.items()
        ]
        items = list_contents(without_plain_lists(held.tree)).values()
        tensors = [(i.path, i.content.value) for i in items if i.content.kind == "tensor"]
        records = {**document.extras, **document.bookkeeping}
        self._tensors += len(tensors)
        self._checksummed &= document.checksummed or self._is_vouched
        self._is_recovered |= bool(recovery_marks(document))
        self._notes += doubt_notes(document)

        damage = Damage([*table.by_storage(), *records.values()], checksums_only=self._is_vouched)
        views = [view for _, tensor in tensors for view in tensor.views() if not view.is_meta]
        reached = {view.storage for view in views}
        inexact = (t for _, t in tensors if self._finite and t.dtype.kind not in ("int", "bool"))
        statistics = measure(t for t in inexact if not damage.of_tensor(t))
        for path, tensor in tensors:
            if cause := damage.of_tensor(tensor):
                self._problems.append(Problem("tensor", prefix + path, cause))
            elif tensor in statistics and (cause := statistics[tensor].non_finite_text):
                self._problems.append(Problem("non-finite", prefix + path, cause))
        for name, storage in records.items():
            if cause := damage.of_storage(storage):
                self._problems.append(Problem("record", prefix + name, cause))
        for storage in table.by_storage():  # such as those of tensors that have no path
            if storage not in reached and (cause := damage.of_storage(storage)):
                self._problems.append(Problem("structure", "", cause))

    def check_rest_of_stream(self, first: Document) -> None:
        """Saving to one file object several times leaves several checkpoints in the file."""
        source, left, number = first.sources[0], first.trailing_bytes, 1
        if left and not has_one_stream(first):
            self._notes.append(f"its files end in {size_text(left)} that are no part of it")
            self._checksummed = False
            return
        while left:
            number += 1
            if is_padding(first, left):
                self._notes.append(f"the last {size_text(left)} are zeros, like padding")
                return
            rest = partial(SliceSource, source, source.size - left, left)
            try:
                document = self.open(rest(), rest)
                if isinstance(document, Folder):
                    document.close()
                    raise FormatError
            except FormatError:
                self._notes.append(f"the last {size_text(left)} are not a checkpoint")
                self._checksummed = False
                return
            if not document:
                return
            with document:
                self.check(document, f"<checkpoint {number}>.")
            left = document.trailing_bytes

    def report(self, name: str, format_name: str | None) -> VerifyReport:
        # Opening stops at the first damaged tensor, which is by now listed with the others.
        lists_tensors = any(problem.kind == "tensor" for problem in self._problems)
        refusals = [error for error in self._refusals if not (error.paths and lists_tensors)]
        problems = [Problem("structure", "", error.args[0]) for error in refusals] + self._problems
        status: Status = "verified" if self._checksummed and not self._is_recovered else "readable"
        if problems:
            status = "non-finite" if {p.kind for p in problems} == {"non-finite"} else "damaged"
        has_advice = any(error.advice == FETCH_OR_RECOVER for error in refusals)
        facts = (self._checksummed, self._tensors, problems, self._notes)
        return VerifyReport(name, format_name, status, not problems, *facts, has_advice)


def _subject(problem: Problem) -> str:
    if problem.kind == "unsafe":
        return problem.path
    if problem.kind == "structure":
        return "(structure)"
    if problem.kind == "record":
        return f"(record {problem.path})"
    return problem.path or "(the tensor)"


@dataclass(frozen=True)
class FileProblem(Problem):
    file: str


@dataclass(frozen=True, repr=False)
class FolderVerifyReport(VerifyReport):
    """It has the worst status of its files and steps, and all their tensors and problems."""

    files: list[VerifyReport] = field(default_factory=list)
    not_looked_at: list[OtherFile] = field(default_factory=list)
    faulty_steps: list[VerifyReport] = field(default_factory=list)
    """Those that are unfinished, or lack what their manifests list."""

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
        for report in self.faulty_steps:
            yield from report._file_lines()
        of_files = {note for report in self.files for note in report.notes}
        yield from note_lines(note for note in self.notes if note not in of_files)
        yield from self._safety_lines()


def verify_folder(folder: Folder, place: Place, finite: bool) -> FolderVerifyReport:
    notes: list[str] = []
    steps = steps_below(folder, place, notes)
    listed = dict(_in_manifests(steps))

    def check(found: Found) -> VerifyReport | Literal[True] | None:
        audit, files = Audit(finite), [file.name for file in found.files]
        if found.is_checkpoint:
            audit.use_manifest(files, listed, folder)
        elif not found.same_as and "crc32" in listed.get(found.path, {}):
            return audit.use_manifest(files, listed, folder) or audit.report(found.name, None)
        return _check_file(found, audit)

    survey = each_checkpoint(folder, ReadOptions(), check, every_file=True)
    reports = [each for each in survey.results if each is not True]
    intact = len(survey.results) - len(reports)  # other files, by an archive's or a manifest's sums
    reports += [_failed(each.name, each.error) for each in survey.failures]
    if isinstance(folder, ArchiveFolder) and folder.is_top:
        reports += _rest_of_archive(folder, reports, survey)
    faults = list(_faulty_steps(steps, {report.file for report in reports if not report.ok}))
    files = sorted(reports, key=lambda report: in_natural_order(report.file))
    if not (reports := files + faults):
        raise survey.nothing_found()
    statuses = {report.status for report in reports}
    notes += [note for report in reports for note in report.notes]
    if intact:
        notes.append(f"checksums also match for {count_text(intact, 'other file')}")
    return FolderVerifyReport(
        file=folder.name,
        format=survey.format,
        status=next(status for status in _WORST_FIRST if status in statuses),
        ok=all(report.ok for report in reports),
        checksummed=all(report.checksummed for report in reports),
        tensors=sum(report.tensors for report in reports),
        problems=problems_of(reports),
        notes=[*notes, *survey.notes()],
        files=files,
        faulty_steps=faults,
        not_looked_at=survey.passed_over,
    )


def problems_of(reports: Iterable[VerifyReport]) -> list[Problem]:
    return [FileProblem(**vars(p), file=each.file) for each in reports for p in each.problems]


def _in_manifests(steps: list[Step]) -> Iterator[tuple[str, dict[str, Any]]]:
    for step in steps:
        if step.is_folder and manifest.NAME in step.paths:
            with suppress(CorruptError, FormatError, FileNotFoundError):  # its status tells
                for path, facts in manifest.read(step.folder).items():
                    yield posixpath.join(step.path, path), facts


def _faulty_steps(steps: list[Step], failed: set[str]) -> Iterator[VerifyReport]:
    """What the reports of their files do not tell."""
    for step in (each for each in steps if each.status != "sound"):
        name = step.folder.name
        if not step.is_folder:
            name = places.child(name, posixpath.basename(step.path))
        inside = tuple(places.child(step.folder.name, path) for path in step.paths)
        is_told = step.status == "damaged" and not failed.isdisjoint(inside)
        if name not in failed and not is_told:
            yield _faulty(name, cast(Status, step.status), step.cause)


def _check_file(found: Found, audit: Audit) -> VerifyReport | Literal[True] | None:
    """True for a file that is no checkpoint, but matches its archive's checksum."""
    if found.document:
        return audit.finish(found.name, found.document)
    if isinstance(found.error, CorruptError) and found.files:
        content = audit.salvage(found.error, found.reopen)
        if not isinstance(content, Folder):
            return audit.finish(found.name, content)
        content.close()
    if found.error or found.same_as or not (found.is_member and found.files[0].kind == "file"):
        return None
    # A member that we cannot unpack, such as an encrypted one, is listed as not looked at.
    with suppress(FormatError, LimitError), closing(found.reopen()) as member:
        assert isinstance(member, MemberSource)
        return member.verify() or None
    return None


def _rest_of_archive(
    folder: ArchiveFolder, reports: list[VerifyReport], survey: Survey[Any]
) -> list[VerifyReport]:
    """What checking every byte of an archive adds to the reports of its checkpoints."""
    if (damage := folder.contents.find_damage()) is None:
        return []
    survey.passed_over.clear()
    if not (reports or damage):
        return [VerifyReport(folder.name, None, "verified", True, True, 0, [], [])]
    known = {report.file for report in reports if not report.ok}
    named = {places.child(folder.name, k) if k else folder.name: v for k, v in damage.items()}
    return [_failed(name, error) for name, error in named.items() if name not in known]


def _failed(name: str, error: Failure) -> VerifyReport:
    status: Status = "damaged" if isinstance(error, CorruptError) else "unreadable"
    return _faulty(name, status, failure_text(error))


def _faulty(name: str, status: Status, cause: str) -> VerifyReport:
    return VerifyReport(name, None, status, False, False, 0, [Problem("structure", "", cause)], [])
