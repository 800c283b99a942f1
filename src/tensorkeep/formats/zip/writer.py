"""Writes a tree as the zip file that stock torch reads.

A record's size is known before its first byte, and its checksum follows it. So nothing is
ever sought or patched, and a path, a pipe and an upload all get the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import UsageError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.files.stored import MOST_CHECKED_WHOLE, RunningSum
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.layout import (
    CENTRAL,
    DESCRIPTOR,
    DESCRIPTOR_64,
    DESCRIPTOR_MARK,
    END,
    END_64,
    EXTRA,
    LOCAL,
    LOCATOR,
    OVERFLOW,
    STORED,
)
from tensorkeep.pickling.writer import Pickled, write_pickle

if TYPE_CHECKING:
    from tensorkeep.formats.catalog import Annex

ROOT = b"archive/"  # never the file's name, so that the bytes do not depend on it
_STORAGES = ROOT + b"data/"
STORAGE_NAME = _STORAGES + b"%d"
_PICKLE, _CHUNK_TABLE = ROOT + b"data.pkl", ROOT + layout.CHUNK_TABLE
_FLAGS = layout.HAS_DESCRIPTOR | layout.UTF8_NAME
_VERSION = 45  # of the specification: the first with zip64
_NEW_YEAR_1980 = 0x21 << 16  # the earliest valid date
_SMALL = 32 << 10  # up to here, two more copies cost less than the calls that avoid them
_ALIGNMENT = 64
# A directory entry is `_ENTRY_START`, CRC, both sizes, name and extra lengths, and the offset.
_ENTRY = struct.Struct("<16sIIIHH10xI")
_ENTRY_START = CENTRAL.pack(
    layout.CENTRAL_MARK, _VERSION, _VERSION, _FLAGS, STORED, _NEW_YEAR_1980, *[0] * 7
)[:16]
_Placed = tuple[bytes, Storage, int, bytes]  # name, storage, offset, local header


class _Description(NamedTuple):
    pickle_header: bytes
    notes: bytes  # the whole records that follow the pickle's
    note_entries: list[bytes]
    end: int
    directory_size: int


class ZipFile:
    """A file that is laid out, and so has a `size`, but is not yet written."""

    def __init__(
        self,
        pickled: Pickled,
        *,
        extras: Mapping[str, Storage] | None = None,
        alignment: int = _ALIGNMENT,
        byteorder_record: bool = True,
    ) -> None:
        records, large = [], []
        for key, storage in enumerate(pickled.storages):
            records.append((STORAGE_NAME % key, storage))
            if storage.nbytes > MOST_CHECKED_WHOLE:
                large.append(storage.nbytes)
        for name, storage in _extra_records(extras, len(pickled.storages)) if extras else ():
            records.append((name, storage))
            if storage.nbytes > MOST_CHECKED_WHOLE and name.startswith(_STORAGES):
                large.append(storage.nbytes)
        self._pickle, self._alignment, self._byteorder = pickled.data, alignment, byteorder_record
        head = _description(0, len(pickled.data), alignment, byteorder_record)
        self._placed, self._end, directory_size = _place(records, head.end, alignment)
        count, end = 1 + len(head.note_entries) + len(records), self._end
        directory_size += head.directory_size
        if large:
            table = Storage(layout.chunk_table_size(large))
            _, end, entry_size = _place([(_CHUNK_TABLE, table)], end, alignment)
            count, directory_size = count + 1, directory_size + entry_size
        self.size = end + directory_size + len(_end_records(count, directory_size, end))

    @classmethod
    def of(
        cls, tree: Node, table: Table | None = None, *, protocol: int = 2, **options: Any
    ) -> ZipFile:
        return cls(write_pickle(tree, table, protocol=protocol), **options)

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            stream = ZipStream(output, self._alignment)
            stream.describe(self._pickle, self._byteorder)
            stream.write_placed(self._placed, self._end)
            stream.finish()


def lay_out(tree: Node, annex: Annex) -> ZipFile:
    return ZipFile.of(tree, protocol=max(annex.protocol, 2), extras=annex.extras)


class ZipStream:
    """Takes records one at a time, for a file whose size is not known before its end."""

    def __init__(self, output: Output, alignment: int = _ALIGNMENT) -> None:
        self._output, self._alignment = output, alignment
        self._end = 0  # of the records so far
        self._directory: list[bytes] = []
        self._chunk_table = bytearray()

    def add(self, name: bytes, storage: Storage) -> None:
        self.write_placed(*_place([(name, storage)], self._end, self._alignment)[:2])

    def describe(self, pickle: bytes, byteorder_record: bool = True) -> None:
        """Add the records that stock needs beside the storages. They may stand anywhere."""
        head = _description(self._end, len(pickle), self._alignment, byteorder_record)
        record = (_PICKLE, MemoryStorage(memoryview(pickle)), self._end, head.pickle_header)
        self.write_placed([record], head.end)
        self._output.write(head.notes)
        self._directory += head.note_entries

    def begin(self, name: bytes) -> None:
        """Start a record of any length, for `extend` to fill and `end` to close."""
        step = self._alignment
        before, after, self._overhead = _local_header(len(name), self._end % step, step, True)
        self._output.write(header := before + name + after)
        self._name, self._start, self._summed = name, self._end + len(header), RunningSum()

    def extend(self, storage: Storage) -> tuple[int, int]:
        """Returns where in the file its bytes are, and their CRC-32."""
        start = self._start + self._summed.size
        return start, self._output.copy(storage, self._summed)

    def end(self) -> None:
        crc, size = self._summed.crc, self._summed.size
        self._output.write(DESCRIPTOR_64.pack(DESCRIPTOR_MARK, crc, size, size))
        self._directory.append(_entry(self._name, crc, size, self._end))
        self._end += self._overhead + size
        self._keep_sums(self._name, self._summed)

    def forget_records(self) -> None:
        """Free the directory of a file that will never be finished."""
        self._directory.clear()
        self._chunk_table.clear()

    def write_placed(self, records: Iterable[_Placed], end: int) -> None:
        output, directory, self._end = self._output, self._directory, end
        for name, storage, offset, header in records:
            size = storage.nbytes
            if size <= _SMALL:
                crc = crc32(data := storage.read())
                output.write(header + data + DESCRIPTOR.pack(DESCRIPTOR_MARK, crc, size, size))
            else:
                output.write(header)
                crc = output.copy(storage, summed := RunningSum())
                self._keep_sums(name, summed)
                descriptor = DESCRIPTOR if size < OVERFLOW else DESCRIPTOR_64
                output.write(descriptor.pack(DESCRIPTOR_MARK, crc, size, size))
            directory.append(_entry(name, crc, size, offset))

    def finish(self) -> None:
        if self._chunk_table:
            self.add(_CHUNK_TABLE, MemoryStorage(memoryview(self._chunk_table)))
        entries = b"".join(self._directory)
        self._output.write(entries + _end_records(len(self._directory), len(entries), self._end))

    def _keep_sums(self, name: bytes, summed: RunningSum) -> None:
        if summed.size > MOST_CHECKED_WHOLE and name.startswith(_STORAGES):
            self._chunk_table += layout.chunk_entry(summed)


def stream_size(records: Iterable[tuple[bytes, Storage]]) -> int:
    """The size of the file that a `ZipStream` makes of these records."""
    placed, end, directory_size = _place(records, 0, _ALIGNMENT)
    return end + directory_size + len(_end_records(len(placed), directory_size, end))


@lru_cache(maxsize=256)
def _description(offset: int, pickle_size: int, alignment: int, byteorder: bool) -> _Description:
    """Most of a small file's records are these, and they depend only on the pickle's size."""
    # No `.format_version`: it would promise stock a layout from which to compute offsets.
    notes = {b"version": b"3\n", b".storage_alignment": b"%d" % alignment}
    notes |= {b"byteorder": b"little"} if byteorder else {}
    records = [(ROOT + name, MemoryStorage(memoryview(text))) for name, text in notes.items()]
    placed, end, size = _place([(_PICKLE, Storage(pickle_size)), *records], offset, alignment)
    data, entries = b"", []
    for name, note, at, header in placed[1:]:
        crc = crc32(text := note.read())
        data += header + text + DESCRIPTOR.pack(DESCRIPTOR_MARK, crc, len(text), len(text))
        entries.append(_entry(name, crc, len(text), at))
    return _Description(placed[0][3], data, entries, end, size)


def _extra_records(extras: Mapping[str, Storage], storages: int) -> Iterator[tuple[bytes, Storage]]:
    taken = {f"data/{key}" for key in range(storages)}
    for name, storage in extras.items():
        if name.startswith("../") or name.lower() in taken:
            raise UsageError(
                f"its extra record {name!r} has no place in the new file",
                "`tensorkeep convert` writes the checkpoint without it",
            )
        yield ROOT + name.encode("utf-8", "surrogateescape"), storage


def _place(
    records: Iterable[tuple[bytes, Storage]], offset: int, alignment: int
) -> tuple[list[_Placed], int, int]:
    """Where each record goes, where they end, and the size of their entries in the directory."""
    placed, directory_size = [], 0
    for name, storage in records:
        size, name_size = storage.nbytes, len(name)
        step = alignment if size else 1
        before, after, rest = _local_header(name_size, offset % step, step, size >= OVERFLOW)
        placed.append((name, storage, offset, before + name + after))
        directory_size += name_size
        if size >= OVERFLOW or offset >= OVERFLOW:
            directory_size += len(_overflowed(size, offset))
        offset += size + rest
    return placed, offset, directory_size + len(placed) * CENTRAL.size


def _end_records(count: int, size: int, offset: int) -> bytes:
    """After a directory of `size` bytes at `offset`."""
    if count < 0xFFFF and offset + size < OVERFLOW:
        return END.pack(layout.END_MARK, count, count, size, offset, 0)
    narrow = min(count, 0xFFFF), min(count, 0xFFFF), min(size, OVERFLOW), min(offset, OVERFLOW)
    head = (layout.END_64_MARK, END_64.size - 12, _VERSION, _VERSION)
    wide = END_64.pack(*head, count, count, size, offset)
    locator = LOCATOR.pack(layout.LOCATOR_MARK, offset + size, 1)
    return wide + locator + END.pack(layout.END_MARK, *narrow, 0)


@lru_cache(maxsize=1024)
def _local_header(
    name_size: int, at: int, alignment: int, is_wide: bool
) -> tuple[bytes, bytes, int]:
    """The bytes before and after a record's name, and its size in the file less its data's."""
    extra = _wide(0, 0) if is_wide else b""  # announces the wide descriptor
    gap = -(at + LOCAL.size + name_size + len(extra)) % alignment
    if gap < EXTRA.size:  # too little for a field, and readers skip it, as after Android's zipalign
        extra += bytes(gap)
    else:
        extra += EXTRA.pack(layout.EXTRA_PADDING, gap - EXTRA.size) + b"Z" * (gap - EXTRA.size)
    fields = (_VERSION, _FLAGS, STORED, _NEW_YEAR_1980, 0, 0, 0, name_size, len(extra))
    descriptor = DESCRIPTOR_64 if is_wide else DESCRIPTOR
    size = LOCAL.size + name_size + len(extra) + descriptor.size
    return LOCAL.pack(layout.LOCAL_MARK, *fields), extra, size


def _entry(name: bytes, crc: int, size: int, offset: int) -> bytes:
    extra = b""
    if size >= OVERFLOW or offset >= OVERFLOW:
        extra, size, offset = _overflowed(size, offset), min(size, OVERFLOW), min(offset, OVERFLOW)
    return _ENTRY.pack(_ENTRY_START, crc, size, size, len(name), len(extra), offset) + name + extra


def _overflowed(size: int, offset: int) -> bytes:
    return _wide(*(field for field in (size, size, offset) if field >= OVERFLOW))


def _wide(*fields: int) -> bytes:
    return EXTRA.pack(layout.EXTRA_64, 8 * len(fields)) + struct.pack(f"<{len(fields)}Q", *fields)
