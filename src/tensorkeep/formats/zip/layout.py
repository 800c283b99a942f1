"""The structures of a zip file, as PKWARE's APPNOTE lays them out, and our record of chunk sums."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import cached_property
from struct import Struct

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.errors import CorruptError
from tensorkeep.files.stored import CHUNK_BYTES, ChunkSums, RunningSum

# signature, version, flags, method, time and date, CRC, stored size, size, name and extra lengths
LOCAL = Struct("<4sHHHIIIIHH")
LOCAL_MARK = b"PK\x03\x04"

# signature, CRC, stored size, size: after the bytes, where the local header could not know them
DESCRIPTOR = Struct("<4sIII")
DESCRIPTOR_64 = Struct("<4sIQQ")
DESCRIPTOR_MARK = b"PK\x07\x08"

# signature, two versions, flags, method, time and date, CRC, stored size, size, name, extra and
# comment lengths, (disk and attributes,) offset of the local header
CENTRAL = Struct("<4sHHHHIIIIHHH8xI")
CENTRAL_MARK = b"PK\x01\x02"

# signature, (disks,) records on this disk and in all, directory size and offset, comment length
END = Struct("<4s4xHHIIH")
END_MARK = b"PK\x05\x06"

# signature, own size less 12, two versions, (disks,) records twice, directory size and offset
END_64 = Struct("<4sQHH8xQQQQ")
END_64_MARK = b"PK\x06\x06"

# signature, (disk,) offset of END_64, number of disks
LOCATOR = Struct("<4s4xQI")
LOCATOR_MARK = b"PK\x06\x07"

EXTRA = Struct("<2sH")  # the head of an extra field: id and length
EXTRA_64 = b"\x01\x00"
EXTRA_PADDING = b"FB"

STORED, DEFLATED = 0, 8
ENCRYPTED, HAS_DESCRIPTOR, UTF8_NAME = 0x1, 0x8, 0x800
OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: see the zip64 extra field

CHUNK_TABLE = b".chunk_sums"
FIRST_NOTE = b".journal/0"  # of a file that `create` wrote, whose pickle comes last


# The record of chunk sums names no other record. Sums belong to whichever has their size and ends
# in their CRC-32, so they do not apply to one that another tool has changed. Stock ignores it.
_CHUNK_HEAD = Struct("<QI")  # the size of a storage, and of its chunks; their sums follow
_SUM = Struct("<I")


def chunk_entry(summed: RunningSum) -> bytes:
    sums = summed.sums
    return _CHUNK_HEAD.pack(summed.size, CHUNK_BYTES) + struct.pack(f"<{len(sums)}I", *sums)


def chunk_table_size(storage_sizes: Iterable[int]) -> int:
    return sum(_CHUNK_HEAD.size + -(-size // CHUNK_BYTES) * _SUM.size for size in storage_sizes)


class ChunkTable:
    """Reads the record when the first part of a storage is wanted, and not on opening."""

    def __init__(self, record: Storage) -> None:
        self._record = record

    def sums_of(self, size: int, crc: int) -> ChunkSums | None:
        if (found := self._entries.get((size, crc))) is None:
            return None
        chunk_bytes, data = found
        return ChunkSums(chunk_bytes, struct.unpack(f"<{len(data) // _SUM.size}I", data))

    @cached_property
    def _entries(self) -> dict[tuple[int, int], tuple[int, memoryview]]:
        data, entries = self._read(), {}
        while len(data) > _CHUNK_HEAD.size:
            size, chunk_bytes = _CHUNK_HEAD.unpack_from(data)
            if not (size and 0 < chunk_bytes <= 64 * CHUNK_BYTES):
                break
            end = _CHUNK_HEAD.size + -(-size // chunk_bytes) * _SUM.size
            if end > len(data):
                break
            (crc,) = _SUM.unpack_from(data, end - _SUM.size)
            entries[size, crc] = (chunk_bytes, data[_CHUNK_HEAD.size : end])
            data = data[end:]
        return entries

    def _read(self) -> memoryview:
        """Unchecked, since a wrong sum only costs a read of the whole storage."""
        try:
            pieces = self._record.chunks(verify=False)
            return memoryview(b"".join(map(bytes, pieces)))
        except CorruptError:  # the tensors may be sound all the same
            return memoryview(b"")
