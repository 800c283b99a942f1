"""The files, folders and symlinks of an archive: how they are listed, found and written."""

from __future__ import annotations

import posixpath
import stat
import struct
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.tka import frames
from tensorkeep.archiving.tka.chunks import FileMap
from tensorkeep.archiving.tka.frames import (
    GROUP,
    HEAD_SIZE,
    SECTOR,
    FrameKind,
    FrameReader,
    FrameSpan,
    Parity,
    matches,
)
from tensorkeep.core import limits
from tensorkeep.core.limits import Budget, Limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError, FormatError, TruncatedError, UnsafeError
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.values.coding.fields import Fields, malformed, needs_upgrade
from tensorkeep.values.coding.transforms import (
    compress,
    declared_size,
    decompress,
)

_ENTRY = struct.Struct("<IqIQQIHH")
_COST_OF_AN_ENTRY = 8  # in objects
_LONGEST_NAME = 255  # bytes of one step in a path, on most file systems
START = FrameSpan(len(frames.SIGNATURE), HEAD_SIZE + frames.START_BODY.size)
# A run may hold one frozen model a thousand times, so all files together may grow further than one.
FILES_AT_THE_LIMIT = 8
EXTRACT_THE_REST = "Fetch the archive again, or get the intact files with `tensorkeep extract`"
_FREE_ITEMS = 2000  # that the limit on objects allows in an archive of any size
_BYTES_FOR_AN_ITEM = 64


class Item(NamedTuple):
    name: str  # from the top of the archive, with slashes
    mode: int  # as POSIX has it, with the kind of file
    mtime_ns: int
    size: int = 0
    map: FrameSpan | None = None
    target: str = ""  # of a symlink

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def target_inside(self) -> str | None:
        """Where a symlink leads, from the top of the archive. None if that is outside it."""
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.name), self.target))
        return None if path.partition("/")[0] in ("", "..") else path

    @property
    def is_announced(self) -> bool:
        """Whether only its name is known, because its content was still to be written."""
        return bool(self.size) and self.map is None


def pack_items(items: Iterable[Item]) -> bytes:
    parts = []
    for item in items:
        name, target = (
            text.encode("utf-8", "surrogateescape") for text in (item.name, item.target)
        )
        time, span = divmod(item.mtime_ns, 10**9), item.map or (0, 0)
        fields = _ENTRY.pack(item.mode, *time, item.size, *span, len(name), len(target))
        parts += [fields, name, target]
    return compress(b"".join(parts))


def unpack_items(data: bytes, budget: Budget) -> Iterator[Item]:
    fields = Fields(data)
    while fields.rest:
        mode, seconds, nanoseconds, size, offset, length, *lengths = fields.unpack(_ENTRY)
        name, target = (str(fields.take(each), "utf-8", "surrogateescape") for each in lengths)
        budget.spend(_COST_OF_AN_ENTRY * (1 + name.count("/")) + sum(lengths) // 64)
        if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise UnsafeError(f"it names the file {name!r:.200}, which is outside its folder")
        if mode >> 16 or nanoseconds >= 10**9:
            raise malformed(f"{name!r:.200} has an impossible mode or time")
        span = FrameSpan(offset, length) if length else None
        item = Item(name, mode, seconds * 10**9 + nanoseconds, size, span, target)
        is_known = item.is_file or (not size and (item.is_folder or item.is_link))
        if not is_known or item.is_link != bool(target) or "\0" in target or (span and not size):
            raise malformed(f"{name!r:.200} is neither a file, a folder nor a symlink")
        yield item


def backup_name(name: str, taken: Container[str]) -> str:
    """For an earlier version of a file, as `cp --backup=numbered` would name it."""
    folder, slash, file = name.rpartition("/")

    def numbered(number: int) -> str:
        stem, suffix = file, f".~{number}~"
        while len((stem + suffix).encode("utf-8", "surrogateescape")) > _LONGEST_NAME:
            stem = stem[: min(len(stem), _LONGEST_NAME) - 1]
        return folder + slash + stem + suffix

    return next(backup for backup in map(numbered, count(1)) if backup not in taken)


class TkaContents:
    """An open archive. Closing its source is left to the caller."""

    def __init__(self, source: Source) -> None:
        self.source, self.frames = source, FrameReader(source)
        self.items: dict[str, Item] = {}
        self.index: FrameSpan | None = None  # None if it is lost
        self.damage: CorruptError | None = None  # why it is lost
        self._budget = limits.Budget(source.stored_size)
        with suppress(CorruptError):  # the end has the version too
            _check_version(self.frames.frame(START, FrameKind.START))
        try:
            self._read_index()
        except CorruptError as error:
            self._read_listings()
            if not self.index:
                kind = TruncatedError if isinstance(error, TruncatedError) else CorruptError
                self.damage = kind(error.cause, EXTRACT_THE_REST, file=source.name)
        limits.check("records", len(self.items), "files")
        _check_parents(self.items)

    def map_of(self, item: Item) -> FileMap:
        """For a file that is not empty."""
        if item.map is None:
            raise TruncatedError("the part of the archive that held it is lost")
        budget = limits.Budget(self.source.stored_size)
        return FileMap.unpack(self._inflate(item.map, FrameKind.MAP, budget), item.size)

    def check_expansion(self, items: Iterable[Item]) -> None:
        """Call this before decoding many files."""
        stored, sizes = self.source.stored_size, [item.size for item in items if item.map]
        limits.check_expansion(stored, max(sizes, default=0), "one of its files")
        if sum(sizes) > FILES_AT_THE_LIMIT * limits.most_expanded(stored):
            finding = f"its files would grow from {stored:,} to {sum(sizes):,} bytes"
            raise limits.exceeded("expansion", finding)

    def _read_index(self) -> None:
        try:
            end = FrameSpan(max(self.source.size - frames.END_LENGTH, 0), frames.END_LENGTH)
            body = self.frames.frame(end, FrameKind.END)
        except CorruptError:
            raise TruncatedError("the end of the archive is lost or damaged") from None
        _check_version(body)
        self._take_index(FrameSpan(*Fields(body).unpack(frames.END_BODY)[1:]))

    def _take_index(self, index: FrameSpan) -> None:
        try:
            self.items = {item.name: item for item in self._listed(index, FrameKind.INDEX)}
        except CorruptError as error:
            raise CorruptError(f"its index is damaged ({error.cause})") from None
        self.index = index

    def _read_listings(self) -> None:
        """Later entries replace earlier ones, but a file whose new version is lost is kept."""
        kinds = (FrameKind.LISTING, FrameKind.INDEX)
        lists = [(kind, span) for kind, span in self.frames.scan() if kind and kind in kinds]
        if lists and lists[-1][0] == FrameKind.INDEX:
            with suppress(CorruptError):
                self._take_index(lists[-1][1])
                return
        written: dict[str, Item] = {}
        for item in self._sound_items(lists):
            self.items[item.name] = item
            if not item.is_announced:
                written[item.name] = item
        kept = {item.map for item in self.items.values()}
        for name, item in written.items():
            if self.items[name].is_announced and item.map and item.map not in kept:
                backup = backup_name(name, self.items)
                self.items[backup] = item._replace(name=backup)

    def _sound_items(self, lists: list[tuple[FrameKind, FrameSpan]]) -> Iterator[Item]:
        for kind, span in lists:
            with suppress(CorruptError):
                yield from self._listed(span, kind)

    def _listed(self, span: FrameSpan, kind: int) -> list[Item]:
        return list(unpack_items(self._inflate(span, kind, self._budget), self._budget))

    def _inflate(self, span: FrameSpan, kind: int, budget: limits.Budget) -> bytes:
        body = self.frames.frame(span, kind)
        size = declared_size(body)
        limits.check("header_bytes", size, "bytes in one of its tables")
        budget.spend(max(size, 0) // 16)
        return decompress(body, size)


def is_archive(source: Source) -> bool:
    return matches(FrameReader(source).salvage(FrameSpan(0, START.end)).tobytes(), source)


def open_contents(source: Source) -> TkaContents:
    """For a file that the user says is an archive, even if its beginning is damaged."""
    contents = TkaContents(source)
    if contents.damage and not contents.items and not is_archive(source):
        raise FormatError("it is not a tensorkeep archive", "`tensorkeep archive` makes those")
    return contents


def _check_version(body: memoryview) -> None:
    (version,) = Fields(body).unpack(frames.START_BODY)
    if version != frames.VERSION:
        raise needs_upgrade(f"version {version} of the format")


def _check_parents(items: dict[str, Item]) -> None:
    """A file below a symlink would be written wherever the link leads."""
    for parent in {name.rpartition("/")[0] for name in items}:
        while parent:
            if parent in items and not items[parent].is_folder:
                raise UnsafeError(f"it has files below {parent!r:.200}, which is not a folder")
            parent = parent.rpartition("/")[0]


class ArchiveWriter:
    def __init__(self, sink: Sink, written: Source, old: TkaContents | None = None) -> None:
        """`written` reads what `sink` takes. An `old` archive is copied up to its index."""
        self._sink, self._written = sink, written
        self.size = self.crc = 0  # of all that was written
        self._next_group = 0  # the offset of the first that may still lack its parity
        self._group = np.empty(GROUP, np.uint8).data  # used again, as fresh pages are slow
        self._old_parity: set[int] = set()  # the offsets of the groups whose parity was copied
        self.items = dict(old.items) if old else {}
        self._largest = max((item.size for item in self.items.values()), default=0)
        self._total = sum(item.size for item in self.items.values())
        if old and old.index:
            self._copy(old.frames, old.index.offset)
        else:
            self._write(frames.SIGNATURE)
            self.frame(FrameKind.START, frames.START_BODY.pack(frames.VERSION))

    def frame(self, kind: FrameKind, body: bytes) -> FrameSpan:
        span = self._frame(kind, body)
        # One lost sector must not take both a group's end and its parity.
        while self._next_group + GROUP + SECTOR <= self.size:
            self._write_parity(GROUP)
        return span

    def record(self, items: Collection[Item]) -> None:
        """List items where a reader finds them even if the index is lost."""
        for item in items:
            if not item.is_announced:
                self.items[item.name] = item
                self._largest, self._total = max(self._largest, item.size), self._total + item.size
        self._pad(len(self.items) + len(items))
        self.frame(FrameKind.LISTING, pack_items(items))

    def finish(self) -> None:
        index = self._frame(FrameKind.INDEX, pack_items(self.items.values()))
        self._frame(FrameKind.PADDING, bytes(SECTOR))
        while self._next_group < index.end:
            self._write_parity(min(index.end - self._next_group, GROUP))
        self._frame(FrameKind.END, frames.END_BODY.pack(frames.VERSION, *index))

    def _frame(self, kind: FrameKind, body: bytes) -> FrameSpan:
        offset = self.size
        self._write(frames.head_of(kind, body, offset) + body)
        return FrameSpan(offset, self.size - offset)

    def _write_parity(self, size: int) -> None:
        start, self._next_group = self._next_group, self._next_group + GROUP
        if start not in self._old_parity:
            self._written.read_into(start, group := self._group[:size])
            self._frame(FrameKind.PARITY, Parity.of(start, group).pack())

    def _pad(self, item_count: int) -> None:
        """Keep each archive that we write, even of zeros, within a reader's default limits."""
        limits, least = Limits(), (item_count - _FREE_ITEMS) * _BYTES_FOR_AN_ITEM
        expanded = max(self._largest, -(-self._total // FILES_AT_THE_LIMIT))
        if expanded > limits.expansion_floor:
            least = max(least, -(-expanded // limits.expansion))
        while self.size < least:
            self.frame(FrameKind.PADDING, bytes(min(least - self.size, CHUNK)))

    def _copy(self, old: FrameReader, size: int) -> None:
        """Each frame is checked first, so that the copy has what parity can rebuild."""
        for kind, span in old.scan():
            if span.offset >= size:
                break
            with suppress(CorruptError):
                body = old.frame(span, kind) if kind else None
                if body and kind == FrameKind.PARITY:
                    self._old_parity.add(Parity.unpack(body, span.offset).start)
        while self.size < size:
            self._write(old.read(FrameSpan(self.size, min(size - self.size, CHUNK))))

    def _write(self, data: bytes | memoryview) -> None:
        self._sink.write(memoryview(data))
        self.size, self.crc = self.size + len(data), crc32(data, self.crc)
