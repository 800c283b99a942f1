"""Checksums by which part of a storage is verified without reading the rest.

They are the values that the storage's own CRC-32 takes at the end of each chunk. So they cost no
second pass, any run of chunks is checked by one sum, and the last is the checksum of the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.storage import DerivedStorage, Storage

CHUNK_BYTES = 256 << 10  # one row costs a read of this much, and a save one call for each
MOST_CHECKED_WHOLE = CHUNK_BYTES  # a storage up to this size needs no sums but its own
_MOST_COPIED = 1 << 20  # up to here, one read and a copy cost less than three reads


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
