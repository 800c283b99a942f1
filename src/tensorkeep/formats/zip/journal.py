"""The notes that `create` writes before each entry, by which an unfinished file can be read.

A checkpoint's pickle can only be written last, when all shapes are known. So each entry is preceded
by a record `.journal/N`, a small pickle of its own:

- `{key: value}` sets an entry. Its storages are the next records in `data/`.
- `(key, dtype, shape)` says that the next record in `data/` holds more rows of that shape.
"""

from __future__ import annotations

import pickle
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count, takewhile
from math import prod
from typing import Any

from zlib_ng.zlib_ng import crc32_combine

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MemoryStorage, Origin, Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import ATOMS, Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import FileSink
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange, checksum_failure
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.layout import DESCRIPTOR, DESCRIPTOR_64, LOCAL
from tensorkeep.formats.zip.records import TorchZip
from tensorkeep.formats.zip.writer import ROOT, STORAGE_NAME, ZipStream
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.writer import Pickled

FOLDER = layout.FIRST_NOTE[:-1].decode()


class SegmentedStorage(Storage):
    """Ranges of one file, one after another. They may be millions, so each costs two numbers."""

    __slots__ = ("_ends", "_starts", "crc", "source")
    source: Source  # set once the file can be read

    def __init__(self, location: str = "cpu", dtype: DType | None = None) -> None:
        super().__init__(0, location, dtype)
        self.crc: int | None = 0
        self._starts, self._ends = array("q"), array("q")  # in the file; in the storage

    @property
    def has_segments(self) -> bool:
        return bool(self._starts)

    def extend(self, start: int, size: int, crc: int | None) -> None:
        last_size = self.nbytes - (self._ends[-2] if len(self._ends) > 1 else 0)
        self.nbytes += size
        if self._starts and self._starts[-1] + last_size == start:
            self._ends[-1] = self.nbytes
        else:
            self._starts.append(start)
            self._ends.append(self.nbytes)
        self.crc = None if crc is None or self.crc is None else crc32_combine(self.crc, crc, size)

    @property
    def origin(self) -> Origin:
        return self.source.origin

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            at = bisect_right(self._ends, offset)
            size = min(len(out), self._ends[at] - offset)
            skip = offset - (self._ends[at - 1] if at else 0)
            self.source.read_into(self._starts[at] + skip, out[:size])
            offset, out = offset + size, out[size:]

    @property
    def checksummed(self) -> bool:
        return self.crc is not None

    def confirm(self, crc: int) -> None:
        if self.crc is not None and crc != self.crc:
            raise self.damaged(checksum_failure(crc, self.crc))


class Rows:
    """A tensor that grows along its first dimension."""

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype, self.shape = dtype, shape  # of one row
        self.row_bytes = prod(shape) * dtype.itemsize
        self.count = 0
        self.storage = SegmentedStorage()

    def tensor(self) -> Tensor:
        return Tensor.contiguous(self.storage, self.dtype, (self.count, *self.shape))


class JournalWriter(ExitStack):
    """Each call returns once the system has all of its bytes, so that a kill cannot lose them."""

    def __init__(self, sink: FileSink) -> None:
        super().__init__()
        self._sink = sink
        self._output = self.enter_context(Output(sink, None))
        self._zip = ZipStream(self._output)
        self._notes = self._records = 0
        self._storages: list[SegmentedStorage] = []
        self._growing: Rows | None = None  # whose record is open

    def add_entry(self, note: bytes, storages: Sequence[Storage]) -> list[SegmentedStorage]:
        """Returns the storages as this file has them."""
        self._sink.reserve(sum(storage.nbytes for storage in storages))
        self._add_note(note)
        written = [SegmentedStorage(storage.location, storage.dtype) for storage in storages]
        for storage, copy in zip(storages, written, strict=True):
            self._begin_record()
            self._extend(copy, storage)
            self._zip.end()
        self._storages += written
        self._output.flush()
        return written

    def add_rows(self, key: object, rows: Rows, storage: Storage) -> None:
        self._sink.reserve(storage.nbytes)
        if self._growing is not rows:
            self._add_note(pickle.dumps((key, rows.dtype.name, rows.shape), 2))
            self._begin_record()
            self._growing = rows
            if rows.storage.has_segments:
                self._zip.forget_records()  # the file will be written again, with no use for them
            else:
                self._storages.append(rows.storage)
        self._extend(rows.storage, storage)
        self._output.flush()

    def finish(self, pickled: Pickled) -> bool:
        """Make it a whole zip file, if its records are just the storages of `pickled`."""
        self._end_rows()
        is_whole = pickled.storages == self._storages and self._records == len(self._storages)
        if is_whole:
            self._zip.describe(pickled.data)
            self._zip.finish()
        self.close()
        return is_whole

    def read_from(self, source: Source) -> None:
        for storage in self._storages:
            storage.source = source

    def _add_note(self, note: bytes) -> None:
        self._end_rows()
        self._zip.add(ROOT + f"{FOLDER}{self._notes}".encode(), MemoryStorage(memoryview(note)))
        self._notes += 1

    def _begin_record(self) -> None:
        self._zip.begin(STORAGE_NAME % self._records)
        self._records += 1

    def _extend(self, copy: SegmentedStorage, storage: Storage) -> None:
        start, crc = self._zip.extend(storage)
        copy.extend(start, storage.nbytes, crc)

    def _end_rows(self) -> None:
        if self._growing:
            self._growing = None
            self._zip.end()


def replay(source: Source, archive: TorchZip, reading: Reading) -> dict[Any, Node]:
    """The entries as they were when the writer stopped. Rows end where the first are missing."""
    entries: dict[Any, Node | Rows] = {}
    cut: set[Rows] = set()
    names = list(takewhile(archive.__contains__, (f"{FOLDER}{number}" for number in count())))
    first = 0  # the number of the next record in `data/`
    for name in names:
        note_end = archive.end_of(name)
        note, declared = _parse(archive.read(name), archive, reading, first)
        match note:
            case dict():
                entries.update(note)
                first += declared
            case (key, str(dtype), tuple(shape)) if _are_rows(key, dtype, shape):
                if type(rows := entries.get(key)) is not Rows:
                    rows = entries[key] = Rows(DTYPES[dtype], shape)
                    rows.storage.source = source
                is_open = name == names[-1] and f"data/{first}" not in archive
                segment = _open_record(source, note_end) if is_open else _record(archive, first)
                first += 1
                if segment is None or (rows.dtype.name, rows.shape) != (dtype, shape):
                    cut.add(rows)
                elif rows not in cut and rows.row_bytes:
                    added = segment.nbytes // rows.row_bytes
                    rows.storage.extend(segment.start, added * rows.row_bytes, segment.crc)
                    rows.count += added
            case _:
                raise CorruptError(f"the record {name!r} does not describe an entry")
    return {key: each.tensor() if isinstance(each, Rows) else each for key, each in entries.items()}


def _parse(note: bytes, archive: TorchZip, reading: Reading, first: int) -> tuple[Node, int]:
    """The note, and how many storages it declares. Its own numbers start at 0."""
    load, keys = archive.persistent_loader("data/"), set()

    def renumbered(identity: Any) -> Storage:
        tag, kind, key, location, size = identity
        keys.add(key)
        return load((tag, kind, str(first + int(key)), location, size))

    return read_pickle(note, reading, renumbered)[0], len(keys)


def _are_rows(key: Node, dtype: str, shape: tuple[Node, ...]) -> bool:
    is_shape = all(type(size) is int and size >= 0 for size in shape)
    return type(key) in ATOMS and dtype in DTYPES and is_shape


def _record(archive: TorchZip, number: int) -> StoredRange | None:
    name = f"data/{number}"
    storage = archive.storage(name, None, archive.size_of(name) or 0, "cpu")
    return storage if isinstance(storage, StoredRange) else None


def _open_record(source: Source, note_end: int) -> StoredRange | None:
    """The record after the last note, which runs to the end of the file and has no checksum."""
    at = note_end + DESCRIPTOR.size
    header = source.peek(min(at, source.size), LOCAL.size)
    if len(header) < LOCAL.size or not header.startswith(layout.LOCAL_MARK):
        return None
    start = at + LOCAL.size + sum(LOCAL.unpack(header)[-2:])
    tail_at = max(source.size - DESCRIPTOR_64.size, start)
    tail = source.peek(min(tail_at, source.size), DESCRIPTOR_64.size)
    # The file may end inside the record's descriptor, whose bytes are not rows.
    begun = (i for i in range(len(tail)) if layout.DESCRIPTOR_MARK.startswith(tail[i : i + 4]))
    return StoredRange(source, start, tail_at + next(begun, len(tail)) - start)
