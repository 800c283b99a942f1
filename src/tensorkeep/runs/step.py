"""One step of a run: its files, whether it is sound, and whether it follows another."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Literal

from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError, EmptyFileError, FormatError, TruncatedError, listing
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder, files_below
from tensorkeep.files.sources import Source
from tensorkeep.formats.folders import RecordingFolder
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.zip.layout import END, END_MARK
from tensorkeep.interop.search import Found, find_checkpoints
from tensorkeep.runs import layouts, manifest
from tensorkeep.runs.contents import Contents, non_finite_paths
from tensorkeep.runs.header import Header
from tensorkeep.runs.layouts import Layout, matching
from tensorkeep.runs.names import StepName, compare
from tensorkeep.sharded.assembly import GATHER

Status = Literal["sound", "unfinished", "damaged", "non-finite"]
_OWN_RECORDS = 8  # at most, in the zip of a checkpoint without tensors
_LARGEST_RECORD = 1 << 20  # a larger JSON file is a tokenizer or a log


@dataclass(eq=False, repr=False)
class Step:
    """Until `check` has read it, "sound" says only that its files are all there, and whole."""

    place: str  # to open it by
    path: str  # from the top of the run; empty if the step was named itself
    folder: Folder  # its own, or the one that its files are in
    files: list[Entry]  # by their paths from `folder`
    is_folder: bool
    name: StepName
    layout: Layout = layouts.LOOSE
    status: Status = "sound"
    cause: str = ""  # of any other status
    ends_early: bool = False  # whether its damage is that a file does, or that a rank has none
    is_unknown: bool = False  # whether its damage is that a file is of no format that we know
    has_weights: bool = False
    is_model: bool = False  # whether those are named as a model's are, and so are no mere data
    has_optimizer: bool = False
    is_best: bool = False
    is_link: bool = False  # so that its bytes belong to some other folder
    is_linked_to: bool = False  # by a link such as "last.ckpt", another step, or the run's pointer
    is_abandoned: bool = False  # by a rollback
    recorded_step: int | None = None
    recorded_epoch: int | None = None
    optimizer_step: int | None = None
    settings: str = ""  # that it records of its run
    names_as_best: list[str] = field(default_factory=list)  # other steps, or itself
    header: Header | None = None
    weight_files: list[str] = field(default_factory=list)  # its checkpoints with weights, once read
    optimizer_files: list[str] = field(default_factory=list)  # those with an optimizer's state
    parts: list[str] = field(default_factory=list)  # the files that `absorb` has added
    shapes: frozenset[tuple[int, ...]] = frozenset()
    series: list[Step] = field(default_factory=list)  # itself and those named like it, in order
    _infinite: set[str] | None = None  # the weights that hold infinities, once it has been read

    @property
    def number(self) -> int | None:
        known = (self.recorded_step, self.name.number, self.recorded_epoch, self.optimizer_step)
        return next((each for each in known if each is not None), None)

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def paths(self) -> list[str]:
        return [file.name for file in self.files]

    @property
    def paths_from_top(self) -> list[str]:
        home = self.path if self.is_folder else self.parent
        return [posixpath.join(home, path) for path in self.paths]

    def place_of(self, path: str) -> str:
        """Of one of its files."""
        home = self.place if self.is_folder else places.parent(self.place)
        return reduce(places.child, filter(None, path.split("/")), home)

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def is_finished(self) -> bool:
        return self.status in ("sound", "non-finite")

    @property
    def resumable(self) -> bool:
        return self.status == "sound" and self.has_optimizer

    @property
    def has_own_end(self) -> bool:
        """Whether it shows by itself that its save came to an end."""
        return bool(self.layout.record or self.header or manifest.NAME in self.paths)

    @cached_property
    def kinds_of_files(self) -> set[str]:
        """What its save wrote, without numbers, since the ranks may change."""
        paths = (path for path in (self.paths if self.is_folder else self.parts) if path[0] != ".")
        saved = (p for p in paths if "/" not in p or manifest.holds_tensors(p))
        kinds = (re.sub(r"__\w+(?=\.distcp)|\d+", "*", path) for path in saved)
        needed = {kind for kind in kinds if not layouts.BYPRODUCT.search(kind)} - {manifest.NAME}
        return needed | (self.layout.needs.keys() & self.paths)

    def may_lack_files_of(self, earlier: Step) -> bool:
        """It may come from a smaller job or another script, or its save may not have ended."""
        if self.has_own_end or self.is_folder != earlier.is_folder:
            return False
        own, theirs = (sum(map(manifest.holds_tensors, step.paths)) for step in (self, earlier))
        is_newest = self is self.series[-1]
        return (is_newest and own < theirs) or not self.kinds_of_files >= earlier.kinds_of_files

    def is_unchanged(self) -> bool:
        """Whether its files are still those that were listed. Others may have come, or gone."""
        try:
            now = files_below(self.folder) if self.is_folder else self.folder.entries()
        except FileNotFoundError:
            return False
        listed = {file[:5] for file in self.files if self._is_judged(file.name)}
        return listed <= {file[:5] for file in now}

    def fail(self, status: Status, cause: str) -> None:
        """The first fault that is found stands."""
        if self.status == "sound":
            self.status, self.cause = status, cause

    # Order

    def evidence(self, other: Step) -> list[int]:
        """Negative for each sign that it was saved before `other`, the strongest first."""
        if self.is_abandoned != other.is_abandoned:
            return [-1 if self.is_abandoned else 1]
        by_name = self.name.compare(other.name)
        return self._recorded_evidence(other) + ([] if by_name is None else [by_name])

    def _recorded_evidence(self, other: Step) -> list[int]:
        records = [(each.recorded_epoch, each.recorded_step) for each in (self, other)]
        shared = [(a, b) for a, b in zip(*records, strict=True) if a is not None and b is not None]
        # Some scripts count steps within each epoch, and only the name has the epoch.
        is_in_names = all(s.name.counters[1:] == (s.recorded_step,) for s in (self, other))
        signs = []
        if len(shared) > is_in_names:
            signs.append(next(filter(None, (compare(*pair) for pair in shared)), 0))
        if self.optimizer_step is not None and other.optimizer_step is not None:
            signs.append(compare(self.optimizer_step, other.optimizer_step))
        return signs

    def supersedes(self, other: Step) -> bool:
        """Whether all the evidence says that it is a later state of the same run."""
        signs = self.evidence(other)
        if self.series is not other.series or 1 not in signs or -1 in signs:
            return False
        if self.name.is_labelled:
            return self.is_like(other)
        # A bare number may be a seed or a width, so the contents must agree that it counts steps.
        is_same_model = self.shapes <= other.shapes or other.shapes <= self.shapes
        return is_same_model and any(self._recorded_evidence(other) or [1])

    def is_like(self, other: Step) -> bool:
        """Whether they may hold the same model. A vocabulary or a log may have grown."""
        own, theirs = self.shapes, other.shapes
        return 2 * len(own & theirs) >= min(len(own), len(theirs))

    # Reading

    def checkpoints(self, paths: Iterable[str]) -> Iterator[Found]:
        names = sorted({path.partition("/")[0] for path in paths if self._is_judged(path)})
        return find_checkpoints(RecordingFolder(self.folder, names))

    def read_structure(self) -> None:
        """Of a folder. A step of files has `learn` called with them, as they are found."""
        paths, layout = self.paths, self.layout
        without_end: Status = "damaged" if manifest.NAME in paths else "unfinished"
        if manifest.NAME in paths:
            with self._noting_damage():
                manifest.check_sizes(manifest.read(self.folder), self.files)
        if lacking := layout.lacking(paths):
            self.fail(without_end, f"it lacks {' and '.join(lacking)}")
        if layout.record in paths:
            try:
                with closing(self.folder.open(layout.record)) as source:
                    record = Contents.of_record(source)
                self.recorded_step, self.names_as_best = record.step, record.best
            except (CorruptError, ValueError):
                self.fail(without_end, f"it lacks a whole {layout.record}")
        optimizer_files = matching(layout.optimizer, paths)
        if self.status != "sound":
            self.has_optimizer = bool(optimizer_files)
            return
        # A Trainer's files are known by their names, and their pickles are long.
        self.has_weights = self.is_model = is_known = layout is layouts.TRAINER
        records = {path: self._records_in_zip(path) for path in paths if is_known}
        in_doubt = {path for path in optimizer_files if records.get(path, 0) <= _OWN_RECORDS}
        self.optimizer_files = [path for path in optimizer_files if path not in in_doubt]
        self.has_optimizer = bool(self.optimizer_files)
        for found in self.checkpoints(p for p in paths if p in in_doubt or not records.get(p)):
            if found.error or not is_known or in_doubt.intersection(f.name for f in found.files):
                self.learn(found)

    def learn(self, found: Found) -> None:
        """Take note of one of its checkpoints."""
        with self._noting_damage(found):
            if found.error:
                raise found.error
            if found.document:
                self.take(Contents.of(found.document, found.path), found.path)

    def take(self, contents: Contents, path: str) -> None:
        self.has_optimizer |= contents.has_optimizer
        self.optimizer_files += [path] * contents.can_lose_optimizer
        if contents.shapes:
            self.has_weights = True
            self.is_model |= contents.is_model
            self.weight_files.append(path)
            self.shapes |= contents.shapes
        if not self.layout.record:
            if self.recorded_step is None or contents.header:
                self.recorded_step = contents.step
            if self.recorded_epoch is None:
                self.recorded_epoch = contents.epoch
            if contents.layout:
                self.layout, self.header = contents.layout, contents.header
                self.settings, self.names_as_best = contents.settings, contents.best
                self.name = reduce(StepName.without_metric, contents.metrics, self.name)
        is_in_name = self.name.counters[1:] == (self.recorded_step,)
        if self.optimizer_step is None and (self.recorded_step is None or is_in_name):
            self.optimizer_step = contents.optimizer_step()

    def absorb(self, part: Step) -> None:
        """Take the file that holds its optimizer."""
        self.files = [*self.files, *part.files]
        self.parts += part.paths
        self.optimizer_files += part.optimizer_files
        self.has_optimizer |= part.has_optimizer
        self.optimizer_step = self.optimizer_step or part.optimizer_step
        self.ends_early |= part.ends_early
        self.fail(part.status, part.cause and f"{part.paths[0]}: {part.cause}")

    def check(self) -> bool:
        """Read it in full, once, and say whether it is sound."""
        self.check_records()
        infinite = self._read_in_full()
        # A mask or an observer holds infinities from the start, and a diverged weight does not.
        others = (each for each in self.series if each is not self)
        first = next((each for each in others if infinite and each._is_sound_alone()), None)
        if first and (new := infinite - first._read_in_full()):
            self.fail("non-finite", f"it has infinities in {listing(sorted(new), 3)}")
        return self.status == "sound"

    def check_records(self) -> None:
        """A small file is cut short if it is empty or no JSON, and another step's is whole."""
        for path in (path for path, is_whole in self._records.items() if not is_whole):
            if any(each._records.get(path) for each in self.series):
                self.fail(
                    "damaged" if self.has_own_end else "unfinished", f"it lacks a whole {path}"
                )

    @cached_property
    def _records(self) -> dict[str, bool]:
        """Whether each file that no reader judges is whole. Evaluation may be writing its own."""
        small = (file.name for file in self.files if file.size <= _LARGEST_RECORD)
        found = {f.name: f.size > 0 for f in self.files if f.name.endswith((".pkl", ".bin"))}
        for path in matching(layouts.MODEL_CONFIG if self.has_own_end else r"[^/]*\.json", small):
            with suppress(FileNotFoundError), closing(self.folder.open(path)) as source:
                found[path] = _is_json(source)
        return {path: whole for path, whole in found.items() if not layouts.BYPRODUCT.search(path)}

    def _is_sound_alone(self) -> bool:
        self._read_in_full()
        return self.status == "sound"

    def _read_in_full(self) -> set[str]:
        if self._infinite is None and self.status == "sound":
            self.has_optimizer, self.optimizer_files = False, []
            meter, nans, infinite = Meter(self.nbytes, "checking"), list[str](), set[str]()
            with self._noting_damage():
                if self.is_folder and manifest.NAME in self.paths:
                    manifest.check_contents(manifest.read(self.folder), self.folder)
                if self.layout.record in self.paths:
                    with closing(self.folder.open(self.layout.record)) as source:
                        read_json(source, 0, source.size, self.layout.record)
            for found in self.checkpoints(self.paths):
                self.learn(found)
                with meter.part(found.nbytes), self._noting_damage(found):
                    if found.document and self.status == "sound":
                        with_nan, with_infinity = non_finite_paths(found.document)
                        nans += with_nan
                        infinite.update(with_infinity)
            meter.advance(self.nbytes)
            self._infinite = infinite
            if nans:
                self.fail("non-finite", f"it has NaN in {listing(nans, 3)}")
        return self._infinite or set()

    def _records_in_zip(self, path: str) -> int:
        """0 unless it is a checkpoint by itself, and ends as a zip does."""
        if "/" in path or not path.endswith((".pt", ".pth", ".bin")) or "-of-" in path:
            return 0
        with closing(self.folder.open(path)) as source:
            end = source.peek(max(source.size - END.size, 0), END.size)
        return END.unpack(end)[2] if len(end) == END.size and end.startswith(END_MARK) else 0

    def _is_judged(self, path: str) -> bool:
        """We keep its other files, whatever they hold."""
        return not self.is_folder or manifest.holds_tensors(path) or ".index." in path

    @contextmanager
    def _noting_damage(self, found: Found | None = None) -> Iterator[None]:
        """A file that may not be read, or a store that does not answer, is no sign of damage."""
        try:
            yield
        except (CorruptError, FormatError) as error:
            is_cut = isinstance(error, TruncatedError | EmptyFileError)
            self.ends_early |= is_cut or error.advice == GATHER
            self.is_unknown |= isinstance(error, FormatError) and not is_cut
            names_file = found and found.path and (self.is_folder or len(self.files) > 1)
            where = [found.path] if found and names_file else []
            where += [listing(error.paths, 3)] if error.paths else []
            self.fail("damaged", ": ".join([*where, error.cause]))

    def __repr__(self) -> str:
        return f"<step {places.base_name(self.place)!r}: {self.status}>"


def _is_json(source: Source) -> bool:
    try:
        json.loads(source.read(0, source.size))
    except (CorruptError, ValueError, RecursionError):
        return False
    return True
