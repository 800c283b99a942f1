"""`verify --safe`: searches all bytes that some loader could unpickle, and fails closed.

The readers of checkpoints look at what `load` needs and forgive the rest. This looks at all of
it, and what it cannot account for is a hazard.
"""

from __future__ import annotations

import base64
import re
import tarfile
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from tensorkeep.core import limits
from tensorkeep.core.tree.opaque import allow_advice
from tensorkeep.errors import CorruptError, FormatError, TensorkeepError
from tensorkeep.files import places
from tensorkeep.files.folders import Folder, Listed, walk
from tensorkeep.files.sources import MemorySource, SliceSource, Source
from tensorkeep.formats import catalog, shards, wrong_files
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.tar import tar_members
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record, has_one_directory, read_zip
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.interop import npy
from tensorkeep.interop import t7_reader as t7
from tensorkeep.interop.archive_folder import Archive, ArchiveFolder
from tensorkeep.interop.compression import codec_of, decompress
from tensorkeep.interop.search import Failure
from tensorkeep.interop.t7_layout import FUNCTION, LEGACY_FUNCTION
from tensorkeep.interop.zip_and_tar import TarArchive, ZipArchive
from tensorkeep.pickling.reader import Reading, Transcript
from tensorkeep.sharded.dcp import RANK_METADATA, index_names, read_indexes
from tensorkeep.tools.folders import failure_text
from tensorkeep.tools.verify.audit import FolderVerifyReport, Problem, VerifyReport, problems_of
from tensorkeep.tools.verify.pickles import (
    Embedded,
    held_bytes,
    objections,
    read_all,
    read_tar_checkpoint,
    would_use_a_name,
)

Expected = Literal[
    "loaded",  # some loader will open it, so it must be of a format that we know
    "anything",  # it is judged only if it turns out to be of such a format
    "numbers",  # a tensor's bytes, which may begin as any format does, by chance
]

_DEEPEST = 8
_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")
_PICKLE = re.compile(rb"\x80([\x02\x03][]}(c]|[\x04\x05]\x95)")
_LOADED_NAME = re.compile(r".*\.(pkl|pickle|dill|joblib|npy|npz)(\.\w+)?", re.IGNORECASE)
_STORAGE_RECORD = re.compile(r"[^/]+/(data|constants)/\d+")
_UNREADABLE_ARCHIVE = re.compile(
    rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|....PTMF", re.DOTALL
)
_TAR_CHECKPOINT = {"storages", "tensors", "pickle"}
_SHORTEST_PROGRAM = 6  # bytes that name something and use it
_SERIALIZED = ":serialized:"
# A record that marks the format, and what its loader does. torch ignores the case of names.
_PROGRAMS = {
    r"[^/]+/(constants\.pkl|bytecode\.pkl|code/.*\.debug_pkl)": "TorchScript code",
    r"[^/]+/\.data/extern_modules": "the code of a torch.package",
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": "a torch.export program",
}
_R = TypeVar("_R", bound=VerifyReport)


class Hazard(NamedTuple):
    file: str  # with the members of archives that lead to it
    name: str  # that could be allowed; empty if it is not about one
    cause: str


class HazardSearch:
    def __init__(self, permissions: Permissions) -> None:
        self.hazards: dict[Hazard, None] = {}  # in order, each once
        self.has_arrays = False  # in .npy files, which are no checkpoints but can be judged
        self._permissions = permissions
        self._depth = self._stored = self._unpacked = 0

    def start(self, opened: Source | Folder) -> None:
        """An index stands for the files that it names."""
        with self._failing_closed(opened.name):
            if isinstance(opened, Folder):
                self._folder(opened)
                return
            self._file(opened, opened.name, "loaded")
            if not (folder := places.folder_of(opened)):
                return
            if index_names([places.base_name(opened.name)]):
                self._extents(folder, places.base_name(opened.name))
            elif shards.matches(opened.peek(0, HEAD), opened):
                homes = read_json(opened, 0, opened.size, "index").get("weight_map")
                for name in dict.fromkeys(map(str, homes.values() if type(homes) is dict else ())):
                    with closing(folder.open(name)) as shard:
                        self._file(shard, shard.name, "loaded")

    def could_not_check(self, file: str, error: Failure) -> None:
        cause = error.cause if isinstance(error, TensorkeepError) else failure_text(error)
        self._add(file, f"it could not be checked: {cause}")

    def _add(self, file: str, cause: str, name: str = "") -> None:
        self.hazards[Hazard(file, name, cause)] = None

    @contextmanager
    def _failing_closed(self, file: str) -> Iterator[None]:
        try:
            yield
        except (TensorkeepError, OSError) as error:
            self.could_not_check(file, error)

    # Folders and archives

    def _folder(
        self, top: Folder, *, has_storages: bool = False, done: Set[str] = frozenset()
    ) -> int:
        """Returns the number of its files. Those in `done` have been examined."""
        count = 0
        for listed in walk(top):
            if listed.error:
                self.could_not_check(listed.folder.name, listed.error)
            indexed = self._indexed_files(listed)
            for entry in (entry for entry in listed.entries if entry.kind != "folder"):
                count += 1
                path = f"{listed.path}/{entry.name}".lstrip("/")
                name = places.child(listed.folder.name, entry.name)
                if entry.kind == "other":
                    self._add(name, "it could not be checked: it is not a regular file")
                elif path not in done:
                    with self._failing_closed(name), closing(listed.folder.open(entry)) as source:
                        if entry.name in indexed:
                            self._if_pickle(source, name)
                        else:
                            self._file(source, name, _expected(path, has_storages=has_storages))
        return count

    def _indexed_files(self, listed: Listed) -> set[str]:
        """The data files of a distributed checkpoint, whose parts have now been examined."""
        names = [entry.name for entry in listed.entries]
        files: set[str] = set()
        for index in {*index_names(names), *filter(RANK_METADATA.fullmatch, names)}:
            with self._failing_closed(places.child(listed.folder.name, index)):
                files |= self._extents(listed.folder, index)
        return files

    def _extents(self, folder: Folder, index: str) -> set[str]:
        by_file: dict[str, list[tuple[int, int]]] = {}
        for extent in read_indexes(folder, [index])[0].extents():
            by_file.setdefault(extent.file, []).append((extent.offset, extent.length))
        for file, extents in by_file.items():
            with closing(folder.open(file)) as source:
                for offset, length in dict.fromkeys(extents):
                    source.require(offset, length)
                    self._file(SliceSource(source, offset, length), source.name, "anything")
        return set(by_file)

    def _archive(
        self, archive: Archive, name: str, members: int, done: Set[str] = frozenset()
    ) -> None:
        has_storages = any(path.endswith("/data.pkl") for path in archive.members)
        with ArchiveFolder.of(archive) as folder:
            if self._folder(folder, has_storages=has_storages, done=done) < members:
                self._add(name, "some of its members have one name, and so hide one another")
        if archive.damage:
            raise archive.damage

    def _zip(self, source: Source, name: str) -> None:
        records, _ = read_zip(source)
        for cause in _programs_in(records):
            self._add(name, cause)
        if not has_one_directory(source, records):
            self._add(name, "more follows its zip directory, so loaders may see other records")
        members = sum(not record.path.endswith(b"/") for record in records)
        self._archive(ZipArchive(source), name, members)

    def _tar(self, source: Source, name: str) -> None:
        archive = TarArchive(source)
        is_checkpoint = _TAR_CHECKPOINT.issubset(
            path.removeprefix("./") for path in archive.members
        )
        if is_checkpoint:
            with self._judged(source, name) as reading:
                read_tar_checkpoint(_view(source, name), reading)
        headers = () if archive.damage else tar_members(source)
        members = sum(not member.header.isdir() for member in headers)
        self._archive(archive, name, members, _TAR_CHECKPOINT if is_checkpoint else frozenset())

    # Files

    def _file(self, source: Source, name: str, expected: Expected) -> None:
        if not self._depth:
            self._stored, self._unpacked = source.stored_size, 0
        self._depth += 1
        try:
            with self._failing_closed(name):
                self._unpacked += source.size + HEAD
                limits.check_expansion(self._stored, self._unpacked, "the files within it")
                if self._depth > _DEEPEST:
                    raise FormatError(f"it lies within {_DEEPEST} other files")
                self._by_content(_view(source, name), name, expected)
        finally:
            self._depth -= 1

    def _by_content(self, source: Source, name: str, expected: Expected) -> None:
        head = source.peek(0, HEAD)
        if expected == "numbers":
            if _PROTOCOL.match(head):
                self._if_pickle(source, name)
            return
        # One file can be of several formats at once, and each loader sees its own.
        if is_tar := _opens_as_tar(head):
            self._tar(_view(source, name), name)
        # Safetensors begins with a length, which can spell any other mark.
        is_safetensors = catalog.SAFETENSORS.matches(head, source)
        if (catalog.LEGACY.matches(head, source) or _PICKLE.match(head)) and not is_safetensors:
            self._pickles(source, name)
            return
        if would_use_a_name(source):
            self._pickles(source, name)
            expected = "anything"
        if head.startswith(layout.LOCAL_MARK):
            self._zip(source, name)
        elif catalog.NPY.matches(head, source):
            self.has_arrays = True
            header, raw = npy.read_header(partial(source.peek, 0))
            if header.data_bytes is None:  # an array of objects, whose data is a pickle
                self._pickles(SliceSource(source, len(raw), source.size - len(raw)), name)
        elif not (is_tar or is_safetensors):
            self._other_file(source, head, name, expected)

    def _other_file(self, source: Source, head: bytes, name: str, expected: Expected) -> None:
        if codec := codec_of(head):
            inner, _, damage = decompress(source, codec)
            with closing(inner):
                self._file(inner, name, expected)
            if damage:
                raise damage
        elif kind := catalog.format_of(head, source, catalog.ARCHIVES):
            archive = kind.read(source, ReadOptions()).contents
            self._archive(archive, name, len(archive.members))
        elif places.base_name(name) == "data" and head.lstrip().startswith(b"{"):
            for data in _pickles_in_json(source):
                self._file(MemorySource(data), name, "loaded")
        elif _UNREADABLE_ARCHIVE.match(head):
            raise wrong_files.by_signature(head) or FormatError("it is an unknown kind of archive")
        elif expected == "loaded" and not shards.matches(head, source):
            self._unmarked(source, head, name)

    def _unmarked(self, source: Source, head: bytes, name: str) -> None:
        if _PROTOCOL.match(head) or catalog.PICKLE.matches(head, source) or name.endswith(".pkl"):
            self._pickles(source, name)
        elif not t7.matches(head, source):
            raise wrong_files.other_file(head, source)
        elif {FUNCTION, LEGACY_FUNCTION} & {*t7.read(source, ReadOptions()).table.others}:
            self._add(name, "it holds Lua functions, which Torch7 would run")

    # Pickles

    def _if_pickle(self, source: Source, name: str) -> None:
        if would_use_a_name(source):
            self._pickles(source, name)

    def _pickles(self, source: Source, name: str) -> None:
        embedded: Embedded = {}
        with self._judged(source, name, embedded) as reading:
            read_all(source, reading, embedded)

    @contextmanager
    def _judged(
        self, source: Source, name: str, embedded: Embedded | None = None
    ) -> Iterator[Reading]:
        """What is read in the block is judged, also if the reading fails midway."""
        transcript = Transcript()
        reading = Reading(limits.Budget(source.stored_size), transcript=transcript)
        with self._failing_closed(name):
            yield reading
        for subject, cause in objections(reading, transcript, self._permissions):
            self._add(name, cause, subject)
        within = f"{name} (bytes held in it)"
        for argument in embedded or ():  # Python 2's are text
            data = argument.encode("latin-1", "replace") if isinstance(argument, str) else argument
            self._file(MemorySource(data), within, "loaded")
        for data in held_bytes(transcript):
            if len(data) >= _SHORTEST_PROGRAM:
                self._file(MemorySource(data), within, "anything")


def _expected(path: str, *, has_storages: bool) -> Expected:
    if has_storages and _STORAGE_RECORD.fullmatch(path):
        return "numbers"
    is_loaded = wrong_files.is_named_as_checkpoint(path) or _LOADED_NAME.fullmatch(path)
    return "loaded" if is_loaded and not path.rpartition("/")[2].startswith("._") else "anything"


def _view(source: Source, name: str) -> Source:
    """Readers close what they are given, and name it in their errors."""
    view = SliceSource(source, 0, source.size)
    view.name, view.stored_size = name, source.stored_size
    return view


def _programs_in(records: list[Record]) -> Iterator[str]:
    paths = [record.path.decode("utf-8", "replace").lower() for record in records]
    found = [what for mark, what in _PROGRAMS.items() if any(re.fullmatch(mark, p) for p in paths)]
    below_root = {path.partition("/")[2] for path in paths}
    if "version" in below_root and any(path.startswith("code/") for path in below_root):
        found.append("TorchScript code")
    return (f"it holds {what}, which runs when it is loaded" for what in dict.fromkeys(found))


def _opens_as_tar(head: bytes) -> bool:
    """As `torch.load` would find, which tries that first and needs no magic number."""
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _pickles_in_json(source: Source) -> list[bytes]:
    """Stable-Baselines3 keeps cloudpickles as text, in a member of its zip that is named "data"."""
    fields = read_json(source, 0, source.size, "data").values()
    texts = [each[_SERIALIZED] for each in fields if type(each) is dict and _SERIALIZED in each]
    try:
        return [base64.b64decode(text.encode()) for text in texts]
    except (AttributeError, ValueError):
        raise CorruptError("a pickle in it is not in base64") from None


def without_checkpoint(name: str) -> VerifyReport:
    """The report for what `verify` alone cannot read."""
    return VerifyReport(name, None, "readable", True, False, 0, [], [])


def with_hazards(report: VerifyReport, hazards: Sequence[Hazard]) -> VerifyReport:
    if not isinstance(report, FolderVerifyReport):
        return _judged(report, hazards)
    files = {each.file: each for each in report.files}
    by_file: dict[str, list[Hazard]] = {name: [] for name in files}
    for hazard in hazards:
        owner = max((n for n in files if _lies_in(hazard.file, n)), key=len, default=hazard.file)
        files.setdefault(owner, without_checkpoint(owner))
        by_file.setdefault(owner, []).append(hazard)
    judged = [_judged(files[name], found) for name, found in by_file.items()]
    problems = problems_of([*judged, *report.faulty_steps])
    notes = list(report.notes)
    if report.not_looked_at:
        notes.append("the other files were searched for code, though not for damage")
    return replace(_judged(report, hazards), files=judged, problems=problems, notes=notes)


def _judged(report: _R, hazards: Sequence[Hazard]) -> _R:
    if not hazards:
        return replace(report, safe=True)
    problems = [
        Problem("unsafe", hazard.file.removeprefix(report.file).lstrip("/\\ "), hazard.cause)
        for hazard in hazards
    ]
    names = dict.fromkeys(hazard.name for hazard in hazards if hazard.name)
    advice = allow_advice(names, "If you trust {}, name each with --allow")
    return replace(
        report,
        status="unsafe",
        ok=False,
        safe=False,
        problems=[*problems, *report.problems],
        notes=[*report.notes, advice] if advice else report.notes,
    )


def _lies_in(name: str, outer: str) -> bool:
    return name.startswith(outer) and name[len(outer) :][:1] in ("", "/", "\\", " ")
