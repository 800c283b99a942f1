"""An open folder of shards: its index, its files, and what each extent of them holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.limits import Budget
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.files.stored import checksum_failure
from tensorkeep.formats import containers
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.zip import layout
from tensorkeep.pickling.reader import Reading
from tensorkeep.sharded.dcp.metadata import METADATA, RANK_METADATA, Extent, Index, read_index


def index_names(names: Iterable[str], first_rank: int = 0) -> list[str]:
    """The index among the files of a folder, or else the index of each rank."""
    names = list(names)
    if METADATA in names:
        return [METADATA]
    ranks = {name: int(found[1]) for name in names if (found := RANK_METADATA.fullmatch(name))}
    return sorted(ranks, key=lambda name: (ranks[name] != first_rank, ranks[name]))


def read_indexes(folder: Folder, names: list[str]) -> tuple[Index, int]:
    """One index from the files of these names, and their size."""
    if not names:
        raise FormatError(f"it has no {METADATA}, so no sharded save has finished there")
    indexes, size = [], 0
    for name in names:
        with closing(folder.open(name)) as source:
            indexes.append(read_index(source))
            size += source.size
    for other in indexes[1:]:
        indexes[0].add_rank(other)
    return indexes[0], size


class DataFiles(Source):
    """The files that hold `extents`. Its size is theirs together, and closing it closes them."""

    def __init__(self, folder: Folder, extents: Iterable[Extent], index_bytes: int) -> None:
        super().__init__(folder.name, index_bytes)
        self._files: dict[str, Source | None] = {}
        self._opened: list[Source] = []
        self.checksummed = True  # as far as it has been read

        try:
            for name in dict.fromkeys(extent.file for extent in extents):
                self._files[name] = self._open(folder, name)
        except BaseException:
            self.close()
            raise
        self.stored_size = self.size
        self.budget = Budget(self.size)
        self.lacks_files = None in self._files.values()

    def fault(self, extent: Extent) -> str | None:
        """Why the extent cannot be read, as far as is known without reading."""
        file, end = self._files[extent.file], extent.offset + extent.length
        if file is None:
            return f"the file {extent.file!r:.200} is missing"
        if end > file.size:
            return f"the file {extent.file!r:.200} is truncated: {file.size:,} of {end:,} bytes"
        return None

    def bytes_of(self, extent: Extent) -> bytes:
        """All bytes of a value, checked if our writer recorded a checksum for them."""
        data = self._slice(extent).read(0, extent.length)
        if extent.crc is None:
            self.checksummed = False
        elif (found := crc32(data)) != extent.crc:
            raise CorruptError(checksum_failure(found, extent.crc))
        return data

    def is_zip(self, extent: Extent) -> bool:
        """By either end, so that a damaged zip does not pass for a planner's own bytes."""
        source = self._slice(extent)
        return source.peek(0, 4) == layout.LOCAL_MARK or (
            source.peek(max(extent.length - layout.END.size, 0), 4) == layout.END_MARK
        )

    def tree_of(self, extent: Extent, reading: Reading | None = None) -> Node:
        """What `torch.save` wrote in the extent. Its storages are still in the file."""
        options = _SharedReading(shared=reading or Reading(self.budget))
        try:
            document = containers.ZIP.read(self._slice(extent), options)
        except FormatError as error:
            raise CorruptError(error.cause) from None
        self._opened += document.sources[1:]
        document.check()
        if not document.checksummed:
            if extent.crc is None:
                self.checksummed = False
            else:
                self.bytes_of(extent)
        return document.tree

    def look_for_checksums(self, shards: Iterable[Extent]) -> None:
        """torch turns them off for a whole process, so one shard tells for all of its file."""
        for extent in {extent.file: extent for extent in shards}.values():
            with suppress(CorruptError):  # which is reported with the shard's tensor
                self.tree_of(extent)

    def close(self) -> None:
        super().close()
        for source in self._opened:
            source.close()

    def _slice(self, extent: Extent) -> Source:
        self.check_usable()
        if fault := self.fault(extent):
            raise TruncatedError(fault)
        file = self._files[extent.file]
        assert file
        return SliceSource(file, extent.offset, extent.length)

    def _open(self, folder: Folder, name: str) -> Source | None:
        try:
            source = folder.open(name)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        source.origin = self.origin
        self._opened.append(source)
        self.size += source.size
        return source


@contextmanager
def naming_damage(name: str, extent: Extent) -> Iterator[None]:
    """Say which entry a `CorruptError` is about, and which file holds it."""
    try:
        yield
    except CorruptError as error:
        advice = f"Fetch {extent.file!r:.200} again"
        raise CorruptError(f"{name!r:.200} is damaged: {error.cause}", advice) from None


def check_apart(extents: Iterable[Extent]) -> None:
    """Bytes that served many shards would let a small folder describe a huge checkpoint."""
    places = sorted(extent[:3] for extent in extents)
    for (file, offset, size), (next_file, next_offset, _) in pairwise(places):
        if file == next_file and offset + size > next_offset:
            raise CorruptError(
                f"its {METADATA} is damaged: two shards overlap at byte {next_offset:,} of "
                f"{file!r:.200}",
                "Fetch it again",
            )


@dataclass(frozen=True)
class _SharedReading(ReadOptions):
    """Makes all zips of a folder draw on one budget."""

    shared: Reading = field(kw_only=True)

    def reading(self, source: Source) -> Reading:
        return self.shared
