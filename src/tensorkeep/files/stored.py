"""Storages that are a range of a source, and the sums by which a part of one is verified.

Those sums are the values that the storage's own CRC-32 takes at the end of each chunk. So they cost
no second pass, any run of chunks is checked by one sum, and the last is the checksum of the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import DerivedStorage, Origin, Storage
from tensorkeep.files.sources import Source

CHUNK_BYTES = 256 << 10  # one row costs a read of this much, and a save one call for each
MOST_CHECKED_WHOLE = CHUNK_BYTES  # a storage up to this size needs no sums but its own
_MOST_COPIED = 1 << 20  # up to here, one read and a copy cost less than three reads


class StoredRange(Storage):
    """Bytes that lie in a source just as they do in memory.

    They are somewhere between `low` and `high`. A format that has a header in front of them
    overrides `find`, so that opening a file need not read every header.
    """

    __slots__ = ("_found", "crc", "high", "low", "source")

    def __init__(
        self,
        source: Source,
        start: int,
        nbytes: int,
        location: str = "cpu",
        dtype: DType | None = None,
        crc: int | None = None,
    ) -> None:
        self.nbytes = nbytes
        self.location = location
        self.dtype = dtype
        self.source = source
        self.low = start
        self.high = start + nbytes
        self.crc = crc
        self._found: int | None = None  # the CRC-32 of its bytes when they were last read

    @property
    def origin(self) -> Origin:
        return self.source.origin

    @property
    def start(self) -> int:
        """The offset of the first byte in the source."""
        return self.low

    def find(self, window: memoryview, at: int) -> int:
        """The first byte's index in a `window` of the source that has byte `low` at index `at`."""
        return at

    def read_into(self, offset: int, out: memoryview) -> None:
        self.source.read_into(self.start + offset, out)

    @property
    def checksummed(self) -> bool:
        return self.crc is not None

    @property
    def confirmed_crc(self) -> int | None:
        return self._found if self.crc in (None, self._found) else None

    def confirm(self, crc: int) -> None:
        self._found = crc
        if self.crc is not None and crc != self.crc:
            raise self.damaged(checksum_failure(crc, self.crc))

    def verify(self) -> None:
        """Many tensors may lie in one large record, so it is read once, sound or not."""
        if self._found is None:
            super().verify()
        else:
            self.confirm(self._found)


def checksum_failure(found: int, recorded: int) -> str:
    return f"its bytes have CRC-32 {found:08x}, but {recorded:08x} was recorded"


class RunningSum:
    """The CRC-32 of all bytes so far, which notes its value after each chunk."""

    def __init__(self) -> None:
        self.crc = self.size = 0
        self._after_chunks: list[int] = []

    def add(self, data: memoryview) -> None:
        crc, start = self.crc, 0
        for end in range(CHUNK_BYTES - self.size % CHUNK_BYTES, len(data) + 1, CHUNK_BYTES):
            crc = crc32(data[start:end], crc)
            self._after_chunks.append(crc)
            start = end
        self.crc = crc32(data[start:], crc)
        self.size += len(data)

    @property
    def sums(self) -> list[int]:
        """One for each chunk, of which the last may be short."""
        return [*self._after_chunks, self.crc] if self.size % CHUNK_BYTES else self._after_chunks


class ChunkSums(NamedTuple):
    chunk_bytes: int
    sums: Sequence[int]


class ChunkCheckedStorage(DerivedStorage):
    """Another storage, where a read checks each chunk that it is the first to touch."""

    __slots__ = ("_chunk_bytes", "_is_sound", "_sums")

    def __init__(self, parent: Storage, sums: ChunkSums, is_sound: bytearray) -> None:
        """`is_sound` has a flag for each chunk, and is shared by all who read `parent`."""
        super().__init__(parent, parent.nbytes, parent.dtype)
        self._chunk_bytes, self._sums = sums
        self._is_sound = is_sound

    def read_into(self, offset: int, out: memoryview) -> None:
        end = offset + len(out)
        first, stop = offset // self._chunk_bytes, -(-end // self._chunk_bytes)
        if not out or self._is_sound.find(0, first, stop) < 0:
            self.parent.read_into(offset, out)
            return
        low, high = first * self._chunk_bytes, min(stop * self._chunk_bytes, self.nbytes)
        crc = self._sums[first - 1] if first else 0
        if high - low <= _MOST_COPIED:
            window = self._read(low, high)
            out[:] = window[offset - low : end - low]
            crc = crc32(window, crc)
        else:
            crc = crc32(self._read(low, offset), crc)
            self.parent.read_into(offset, out)
            crc = crc32(self._read(end, high), crc32(out, crc))
        if crc != self._sums[stop - 1]:
            # The fault may be in the sums, so the storage's own checksum decides.
            self.parent.verify()
            self.parent.read_into(offset, out)
        self._is_sound[first:stop] = b"\1" * (stop - first)

    def _read(self, low: int, high: int) -> memoryview:
        window = memoryview(bytearray(high - low))
        self.parent.read_into(low, window)
        return window

    @property
    def checksummed(self) -> bool:
        return False  # nothing is left to check after a read

    def verify(self) -> None:
        pass
