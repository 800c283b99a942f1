"""The record that holds the chunk sums of a file's large storages. Stock ignores it.

It names no record. Sums belong to whichever has their size and ends in their CRC-32, so they do
not apply to one that another tool has changed.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cached_property

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.errors import CorruptError
from tensorkeep.files.chunk_sums import CHUNK_BYTES, ChunkSums, RunningSum

_HEAD = struct.Struct("<QI")  # the size of a storage, and of its chunks; their sums follow
_SUM = struct.Struct("<I")


def entry(summed: RunningSum) -> bytes:
    sums = summed.sums
    return _HEAD.pack(summed.size, CHUNK_BYTES) + struct.pack(f"<{len(sums)}I", *sums)


def table_size(storage_sizes: Iterable[int]) -> int:
    return sum(_HEAD.size + -(-size // CHUNK_BYTES) * _SUM.size for size in storage_sizes)


class ChunkTable:
    """Reads the record when the first part of a storage is wanted, and not on opening."""

    def __init__(self, record: Storage | None = None) -> None:
        self._record = record

    def sums_of(self, size: int, crc: int) -> ChunkSums | None:
        if (found := self._entries.get((size, crc))) is None:
            return None
        chunk_bytes, data = found
        return ChunkSums(chunk_bytes, struct.unpack(f"<{len(data) // _SUM.size}I", data))

    @cached_property
    def _entries(self) -> dict[tuple[int, int], tuple[int, memoryview]]:
        data, entries = self._read(), {}
        while len(data) > _HEAD.size:
            size, chunk_bytes = _HEAD.unpack_from(data)
            if not (size and 0 < chunk_bytes <= 64 * CHUNK_BYTES):
                break
            end = _HEAD.size + -(-size // chunk_bytes) * _SUM.size
            if end > len(data):
                break
            (crc,) = _SUM.unpack_from(data, end - _SUM.size)
            entries[size, crc] = (chunk_bytes, data[_HEAD.size : end])
            data = data[end:]
        return entries

    def _read(self) -> memoryview:
        """Unchecked, since a wrong sum only costs a read of the whole storage."""
        try:
            pieces = self._record.chunks(verify=False) if self._record else ()
            return memoryview(b"".join(map(bytes, pieces)))
        except CorruptError:  # the tensors may be sound all the same
            return memoryview(b"")
