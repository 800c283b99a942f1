"""Writes a tree as the zip file that stock torch reads.

A record's size is known before its first byte, and its checksum follows it. So nothing is
ever sought or patched, and a path, a pipe and an upload all get the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import UsageError
from tensorkeep.files.chunk_sums import MOST_CHECKED_WHOLE, RunningSum
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.layout import (
    CENTRAL,
    CENTRAL_MARK,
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
_CHUNK_TABLE = ROOT + layout.CHUNK_TABLE
_FLAGS = layout.HAS_DESCRIPTOR | layout.UTF8_NAME
_VERSION = 45  # of the specification: the first with zip64
_NEW_YEAR_1980 = 0x21 << 16  # the earliest valid date
_SMALL = 8 << 10  # up to here, one more copy costs less than three more calls
_Placed = tuple[bytes, Storage, int, bytes]  # name, storage, offset, local header


class ZipFile:
    """A file that is laid out, and so has a `size`, but is not yet written."""

    def __init__(
        self,
        pickled: Pickled,
        *,
        extras: Mapping[str, Storage] | None = None,
        alignment: int = 64,
        byteorder_record: bool = True,
    ) -> None:
        records = description(pickled.data, alignment, byteorder_record)
        records += [(STORAGE_NAME % key, storage) for key, storage in enumerate(pickled.storages)]
        records += _extra_records(extras or {}, len(pickled.storages))
        self._layout = _Layout(alignment)
        self._records = self._layout.place(records)
        finished = copy(self._layout)
        if large := [
            storage.nbytes
            for name, storage in records
            if storage.nbytes > MOST_CHECKED_WHOLE and name.startswith(_STORAGES)
        ]:
            finished.place([(_CHUNK_TABLE, Storage(layout.chunk_table_size(large)))])
        self.size = finished.size

    @classmethod
    def of(
        cls, tree: Node, table: Table | None = None, *, protocol: int = 2, **options: Any
    ) -> ZipFile:
        return cls(write_pickle(tree, table, protocol=protocol), **options)

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            stream = ZipStream(output, copy(self._layout))
            stream.write_placed(self._records)
            stream.finish()


def lay_out(tree: Node, annex: Annex) -> ZipFile:
    return ZipFile.of(tree, protocol=max(annex.protocol, 2), extras=annex.extras)


class ZipStream:
    """Takes records one at a time, for a file whose size is not known before its end."""

    def __init__(self, output: Output, layout: _Layout | None = None) -> None:
        self._output = output
        self._layout = layout or _Layout(64)
        self._directory: list[bytes] = []
        self._chunk_table = bytearray()

    def add(self, name: bytes, storage: Storage) -> None:
        self.write_placed(self._layout.place([(name, storage)]))

    def begin(self, name: bytes) -> None:
        """Start a record of any length, for `extend` to fill and `end` to close."""
        header, self._overhead = self._layout.header_of_open_record(name)
        self._output.write(header)
        self._name, self._start, self._summed = name, self._layout.end + len(header), RunningSum()

    def extend(self, storage: Storage) -> tuple[int, int]:
        """Returns where in the file its bytes are, and their CRC-32."""
        start = self._start + self._summed.size
        return start, self._output.copy(storage, self._summed)

    def end(self) -> None:
        crc, size = self._summed.crc, self._summed.size
        self._output.write(DESCRIPTOR_64.pack(DESCRIPTOR_MARK, crc, size, size))
        self._directory.append(_central(self._name, crc, size, self._layout.end))
        self._layout.close_record(self._overhead + size, len(self._directory[-1]))
        self._keep_sums(self._name, self._summed)

    def forget_records(self) -> None:
        """Free the directory of a file that will never be finished."""
        self._directory.clear()
        self._chunk_table.clear()

    def write_placed(self, records: Iterable[_Placed]) -> None:
        output, directory = self._output, self._directory
        for name, storage, offset, header in records:
            size = storage.nbytes
            if size <= _SMALL:
                data = storage.read()
                crc = crc32(data)
                output.write(header + data + DESCRIPTOR.pack(DESCRIPTOR_MARK, crc, size, size))
            else:
                output.write(header)
                crc = output.copy(storage, summed := RunningSum())
                self._keep_sums(name, summed)
                descriptor = DESCRIPTOR if size < OVERFLOW else DESCRIPTOR_64
                output.write(descriptor.pack(DESCRIPTOR_MARK, crc, size, size))
            directory.append(_central(name, crc, size, offset))

    def finish(self) -> None:
        if self._chunk_table:
            self.add(_CHUNK_TABLE, MemoryStorage(memoryview(self._chunk_table)))
        self._output.write(b"".join(self._directory))
        self._output.write(self._layout.end_records())

    def _keep_sums(self, name: bytes, summed: RunningSum) -> None:
        if summed.size > MOST_CHECKED_WHOLE and name.startswith(_STORAGES):
            self._chunk_table += layout.chunk_entry(summed)


def stream_size(records: Iterable[tuple[bytes, Storage]]) -> int:
    """The size of the file that a `ZipStream` makes of these records."""
    placed = _Layout(64)
    placed.place(records)
    return placed.size


def description(
    pickle: bytes, alignment: int = 64, byteorder_record: bool = True
) -> list[tuple[bytes, Storage]]:
    """The records that stock needs beside the storages. They may stand anywhere in the file."""
    # No `.format_version`: it would promise stock a layout from which to compute offsets.
    notes = {b"data.pkl": pickle, b"version": b"3\n", b".storage_alignment": b"%d" % alignment}
    if byteorder_record:
        notes[b"byteorder"] = b"little"
    return [(ROOT + name, MemoryStorage(memoryview(data))) for name, data in notes.items()]


def _extra_records(extras: Mapping[str, Storage], storages: int) -> Iterator[tuple[bytes, Storage]]:
    taken = {f"data/{key}" for key in range(storages)} if extras else ()
    for name, storage in extras.items():
        if name.startswith("../") or name.lower() in taken:
            raise UsageError(
                f"its extra record {name!r} has no place in the new file",
                "`tensorkeep convert` writes the checkpoint without it",
            )
        yield ROOT + name.encode("utf-8", "surrogateescape"), storage


class _Layout:
    """Where each record goes, and where the directory follows them."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._count = self._directory_offset = self._directory_size = 0

    @property
    def size(self) -> int:
        return self._directory_offset + self._directory_size + len(self.end_records())

    @property
    def end(self) -> int:
        """Of the records so far."""
        return self._directory_offset

    def header_of_open_record(self, name: bytes) -> tuple[bytes, int]:
        """With room for any size. Also returns the record's size in the file, less its data's."""
        at = self.end % self._alignment
        before, after, rest = _local_header(len(name), at, self._alignment, True)
        return before + name + after, rest

    def close_record(self, size: int, directory_size: int) -> None:
        self._count += 1
        self._directory_offset += size
        self._directory_size += directory_size

    def place(self, records: Iterable[tuple[bytes, Storage]]) -> list[_Placed]:
        offset, directory_size, placed = self._directory_offset, self._directory_size, []
        for name, storage in records:
            size, name_size = storage.nbytes, len(name)
            is_wide = size >= OVERFLOW
            step = self._alignment if size else 1
            before, after, rest = _local_header(name_size, offset % step, step, is_wide)
            placed.append((name, storage, offset, before + name + after))
            directory_size += CENTRAL.size + name_size
            if is_wide or offset >= OVERFLOW:
                directory_size += len(_overflowed(size, offset))
            offset += size + rest
        self._count += len(placed)
        self._directory_offset, self._directory_size = offset, directory_size
        return placed

    def end_records(self) -> bytes:
        count, size, offset = self._count, self._directory_size, self._directory_offset
        narrow = (
            min(count, 0xFFFF),
            min(count, 0xFFFF),
            min(size, OVERFLOW),
            min(offset, OVERFLOW),
        )
        end = END.pack(layout.END_MARK, *narrow, 0)
        if count < 0xFFFF and offset + size < OVERFLOW:
            return end
        head = (layout.END_64_MARK, END_64.size - 12, _VERSION, _VERSION)
        wide = END_64.pack(*head, count, count, size, offset)
        return wide + LOCATOR.pack(layout.LOCATOR_MARK, offset + size, 1) + end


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


def _central(name: bytes, crc: int, size: int, offset: int) -> bytes:
    extra = b""
    if size >= OVERFLOW or offset >= OVERFLOW:
        extra, size, offset = _overflowed(size, offset), min(size, OVERFLOW), min(offset, OVERFLOW)
    return CENTRAL.pack(
        CENTRAL_MARK, _VERSION, _VERSION, _FLAGS, STORED, _NEW_YEAR_1980,
        crc, size, size, len(name), len(extra), 0, offset,
    ) + name + extra  # fmt: skip


def _overflowed(size: int, offset: int) -> bytes:
    return _wide(*(field for field in (size, size, offset) if field >= OVERFLOW))


def _wide(*fields: int) -> bytes:
    return EXTRA.pack(layout.EXTRA_64, 8 * len(fields)) + struct.pack(f"<{len(fields)}Q", *fields)
