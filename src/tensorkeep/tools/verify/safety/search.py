"""Goes through every byte range that some loader could unpickle, and fails closed.

The readers of checkpoints look at what `load` needs and forgive the rest. This looks at all of
it, and what it cannot account for is a hazard.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Set
from contextlib import closing, contextmanager
from typing import Literal, NamedTuple

from tensorkeep.core import limits
from tensorkeep.errors import FormatError, TensorkeepError
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import MemorySource, SliceSource, Source
from tensorkeep.files.walk import Listed, walk
from tensorkeep.formats import catalog, shards, wrong_files
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.tar import tar_members
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import read_zip
from tensorkeep.frameworks.gate import Permissions
from tensorkeep.interop.archives.folder import Archive, ArchiveFolder
from tensorkeep.interop.archives.tar import TarArchive
from tensorkeep.interop.archives.zip import ZipArchive
from tensorkeep.interop.compression import codec_of, decompress
from tensorkeep.interop.search import Failure
from tensorkeep.interop.t7 import reader as t7
from tensorkeep.interop.t7.layout import FUNCTION, LEGACY_FUNCTION
from tensorkeep.pickling.reader import Reading, Transcript
from tensorkeep.sharded.dcp import index_names, read_indexes
from tensorkeep.sharded.dcp_index import RANK_METADATA
from tensorkeep.tools.folders import failure_text
from tensorkeep.tools.verify.safety import containers as checks
from tensorkeep.tools.verify.safety.names import held_bytes, objections
from tensorkeep.tools.verify.safety.opcodes import would_use_a_name
from tensorkeep.tools.verify.safety.pickles import Embedded, read_all, read_tar_checkpoint

# "loaded" must be of a format that we know, "anything" need not be, and "numbers" may begin as
# any format does, by chance.
Expected = Literal["loaded", "anything", "numbers"]

_DEEPEST = 8
_PROTOCOL = re.compile(rb"\x80[\x02-\x05]")
_PICKLE = re.compile(rb"\x80([\x02\x03][]}(c]|[\x04\x05]\x95)")
_LOADED_NAME = re.compile(r".*\.(pkl|pickle|dill|joblib|npy|npz)(\.\w+)?", re.IGNORECASE)
_STORAGE_RECORD = re.compile(r"[^/]+/(data|constants)/\d+")
_CLOSED = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a|....PTMF", re.DOTALL)
_TAR_CHECKPOINT = {"storages", "tensors", "pickle"}
_SHORTEST_PROGRAM = 6  # bytes that name something and use it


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
        for cause in checks.programs_in(records):
            self._add(name, cause)
        if not checks.has_one_directory(source, records):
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
        if is_tar := checks.opens_as_tar(head):
            self._tar(_view(source, name), name)
        is_safetensors = catalog.SAFETENSORS.matches(
            head, source
        )  # whose first bytes can be any mark
        if (catalog.LEGACY.matches(head, source) or _PICKLE.match(head)) and not is_safetensors:
            self._pickles(source, name)
            return
        if would_use_a_name(source):
            self._pickles(source, name)
            expected = "anything"
        if head.startswith(layout.LOCAL_MARK):
            self._zip(source, name)
        elif head.startswith(checks.NPY_MARK):
            self.has_arrays = True
            if (start := checks.pickle_in_npy(source)) is not None:
                self._pickles(SliceSource(source, start, source.size - start), name)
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
            for data in checks.pickles_in_json(source):
                self._file(MemorySource(data), name, "loaded")
        elif _CLOSED.match(head):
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
