"""Writes a tree as the zip file that stock torch reads.

Every size is known before the first byte, and each checksum follows its record. So nothing is
ever sought or patched, and a path, a pipe and an upload all get the same bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.progress import Progress
from tensorkeep.core.tensors.storage import MemoryStorage, Storage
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
from tensorkeep.pickling.writer import Pickled

_ROOT = b"archive/"  # never the file's name, so that the bytes do not depend on it
_STORAGE = _ROOT + b"data/%d"
_FLAGS = layout.HAS_DESCRIPTOR | layout.UTF8_NAME
_VERSION = 45  # of the specification: the first with zip64
_NEW_YEAR_1980 = 0x21 << 16  # the earliest valid date
_SMALL = 8 << 10  # up to here, one more copy costs less than three more calls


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
        # No `.format_version`: it would promise stock a layout from which to compute offsets.
        notes = {"data.pkl": pickled.data, "version": b"3\n"}
        notes[".storage_alignment"] = b"%d" % alignment
        if byteorder_record:
            notes["byteorder"] = b"little"
        records: list[tuple[bytes, Storage]] = [
            (_ROOT + name.encode(), MemoryStorage(memoryview(data))) for name, data in notes.items()
        ]
        records += [(_STORAGE % key, storage) for key, storage in enumerate(pickled.storages)]
        records += [
            (_ROOT + k.encode("utf-8", "surrogateescape"), v) for k, v in (extras or {}).items()
        ]
        self._entries: list[tuple[bytes, Storage, int, bytes]] = []  # name, ..., offset, header
        self._directory_offset = self._directory_size = 0
        self._lay_out(records, alignment)
        self._end = self._end_records()
        self.size = self._directory_offset + self._directory_size + len(self._end)

    def write(self, sink: Sink, progress: Progress = False) -> None:
        directory = []
        with Output(sink, self.size, progress) as output:
            for name, storage, offset, header in self._entries:
                size = storage.nbytes
                if size <= _SMALL:
                    data = storage.read()
                    crc = crc32(data)
                    output.write(header + data + DESCRIPTOR.pack(DESCRIPTOR_MARK, crc, size, size))
                else:
                    output.write(header)
                    crc = output.copy(storage)
                    descriptor = DESCRIPTOR if size < OVERFLOW else DESCRIPTOR_64
                    output.write(descriptor.pack(DESCRIPTOR_MARK, crc, size, size))
                directory.append(_central(name, crc, size, offset))
            output.write(b"".join(directory))
            output.write(self._end)

    def _lay_out(self, records: Iterable[tuple[bytes, Storage]], alignment: int) -> None:
        offset = directory_size = 0
        for name, storage in records:
            size, name_size = storage.nbytes, len(name)
            is_wide = size >= OVERFLOW
            step = alignment if size else 1
            before, after, rest = _local_header(name_size, offset % step, step, is_wide)
            self._entries.append((name, storage, offset, before + name + after))
            directory_size += CENTRAL.size + name_size
            if is_wide or offset >= OVERFLOW:
                directory_size += len(_overflowed(size, offset))
            offset += size + rest
        self._directory_offset, self._directory_size = offset, directory_size

    def _end_records(self) -> bytes:
        count, size, offset = len(self._entries), self._directory_size, self._directory_offset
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
    gap = -(at + LOCAL.size + name_size + len(extra) + EXTRA.size) % alignment
    extra += EXTRA.pack(layout.EXTRA_PADDING, gap) + b"Z" * gap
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
