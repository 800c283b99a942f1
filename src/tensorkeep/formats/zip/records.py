"""The records of a zip file as storages."""

from __future__ import annotations

import tempfile
import threading

from zlib_ng import zlib_ng

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import CHUNK, DerivedStorage, LostStorage, Storage
from tensorkeep.errors import FormatError
from tensorkeep.files.chunk_sums import MOST_CHECKED_WHOLE, ChunkCheckedStorage, ChunkSums
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange, checksum_failure
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.chunk_table import ChunkTable
from tensorkeep.formats.zip.directory import Record
from tensorkeep.formats.zip.layout import LOCAL

_LOCAL_SIZE = LOCAL.size
_LONGEST_HEADER = _LOCAL_SIZE + 2 * 0xFFFF


class Records(Source):
    """Makes storages of one file's records. Closing it frees what was inflated."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.name, 0)
        self._source = source
        self._inflated = 0
        self._spool: tempfile.SpooledTemporaryFile[bytes] | None = None
        self._lock = threading.Lock()
        self._chunk_table = ChunkTable()

    def use_chunk_table(self, record: Record) -> None:
        if record.method == layout.STORED:  # if it was deflated, so were the storages
            self._chunk_table = ChunkTable(self.storage(record))

    def storage(self, record: Record, location: str = "cpu", dtype: DType | None = None) -> Storage:
        header, name, method, recorded, stored_size, size, limit = record
        end = limit if limit < self._source.size else self._source.size
        room = end - header - _LOCAL_SIZE - len(name)
        if stored_size > room:
            cause = f"its record has room for {max(room, 0):,} of {record.stored_size:,} bytes"
            return LostStorage(record.size, location, dtype, cause)
        # Stock writes 0 where it skips the checksum. Real data can have that too, so it must pass.
        if method == layout.STORED and size == stored_size:
            stored = _Stored(self._source, record, end, location, dtype, recorded or None)
            stored.chunk_table = self._chunk_table
            return stored
        if record.method == layout.STORED:
            return LostStorage(record.size, location, dtype, "its record has two different sizes")
        if record.method != layout.DEFLATED:
            raise FormatError(
                f"a record is compressed by zip method {record.method}, which torch does not use",
                "Unpack the file and zip it again with deflate or no compression",
            )
        self._inflated += record.size
        limits.check_expansion(self._source.stored_size, self._inflated, "its deflated records")
        return _Deflated(
            _Stored(self._source, record, end, location, None, None), record, dtype, self
        )

    def read_inflated(self, storage: _Deflated, offset: int, out: memoryview) -> None:
        """Deflate has no random access, so each record is inflated once, into a temporary file."""
        with self._lock:
            self.check_usable()
            self._spool = self._spool or tempfile.SpooledTemporaryFile(CHUNK)  # noqa: SIM115
            if storage.spooled_at is None:
                start = self._spool.seek(0, 2)
                storage.inflate_to(self._spool)
                storage.spooled_at = start
            self._spool.seek(storage.spooled_at + offset)
            for at in range(0, len(out), CHUNK):
                out[at : at + CHUNK] = self._spool.read(min(CHUNK, len(out) - at))

    def close(self) -> None:
        with self._lock:
            super().close()
            if self._spool:
                self._spool.close()


def has_header(source: Source, record: Record) -> bool:
    """Whether the record begins where the directory says, and has the same name there."""
    header = source.peek(min(record.header, source.size), LOCAL.size + len(record.name))
    return header.startswith(layout.LOCAL_MARK) and header[LOCAL.size :] == record.name


class _Stored(StoredRange):
    __slots__ = ("_chunks", "_name", "_start", "chunk_table")
    chunk_table: ChunkTable

    def __init__(
        self,
        source: Source,
        record: Record,
        end: int,
        location: str,
        dtype: DType | None,
        crc: int | None,
    ) -> None:
        StoredRange.__init__(self, source, record.header, record.stored_size, location, dtype, crc)
        self.high = end if end < self.high + _LONGEST_HEADER else self.high + _LONGEST_HEADER
        self._name = record.name
        self._start: int | None = None
        self._chunks: tuple[ChunkSums, bytearray] | None = None

    def for_partial_reads(self) -> Storage:
        if self._chunks is None and self.crc is not None:
            sums: ChunkSums | None = ChunkSums(MOST_CHECKED_WHOLE, [self.crc])
            if self.nbytes > MOST_CHECKED_WHOLE:
                sums = self.chunk_table.sums_of(self.nbytes, self.crc)
            if sums:
                self._chunks = (sums, bytearray(len(sums.sums)))
        if self._chunks is None:
            return super().for_partial_reads()
        return ChunkCheckedStorage(self, *self._chunks)

    @property
    def start(self) -> int:
        if self._start is None:
            header = self.source.read(self.low, LOCAL.size + len(self._name))
            self._start = self.low + self.find(memoryview(header), 0)
        return self._start

    def find(self, window: memoryview, at: int) -> int:
        fields = LOCAL.unpack_from(window, at)
        name_end = at + _LOCAL_SIZE + fields[-2]
        start: int = name_end + fields[-1]
        if fields[0] != layout.LOCAL_MARK or window[at + _LOCAL_SIZE : name_end] != self._name:
            raise self.damaged("its record's header is not where the zip's directory says")
        if start - at + self.nbytes > self.high - self.low:
            raise self.damaged("its record runs into the next one")
        return start


class _Deflated(DerivedStorage):
    __slots__ = ("_crc", "_records", "spooled_at")

    def __init__(self, raw: Storage, record: Record, dtype: DType | None, records: Records) -> None:
        super().__init__(raw, record.size, dtype)
        self._crc = record.crc or None
        self._records = records
        self.spooled_at: int | None = None

    def read_into(self, offset: int, out: memoryview) -> None:
        self._records.read_inflated(self, offset, out)

    def inflate_to(self, spool: tempfile.SpooledTemporaryFile[bytes]) -> None:
        inflater, size = zlib_ng.decompressobj(-15), 0
        try:
            for chunk in self.parent.chunks():
                rest: bytes | memoryview = chunk
                while size <= self.nbytes and (piece := inflater.decompress(rest, CHUNK)):
                    size += spool.write(piece)
                    rest = inflater.unconsumed_tail
        except zlib_ng.error as error:  # type: ignore[misc]
            raise self.damaged(f"its record cannot be inflated ({error})") from None
        if size != self.nbytes:
            raise self.damaged(f"its record does not inflate to the {self.nbytes:,} bytes declared")

    @property
    def checksummed(self) -> bool:
        return self._crc is not None

    def confirm(self, crc: int) -> None:
        if self._crc is not None and crc != self._crc:
            raise self.damaged(checksum_failure(crc, self._crc))

    def verify(self) -> None:
        for _ in self.chunks():
            pass
