"""Finds the records of a zip file whose directory is lost, by their own headers.

One pass notes everything that looks like a header or a descriptor. A tensor's bytes can look like
either, so a header counts only if it lies outside the records before it, and a descriptor only if
the size that it states leads back to a header.
"""

from __future__ import annotations

import re
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import Source
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.directory import Record, read_zip, widen
from tensorkeep.formats.zip.layout import DESCRIPTOR, DESCRIPTOR_64, LOCAL, OVERFLOW
from tensorkeep.formats.zip.records import has_header

_MARKS = re.compile(
    b"|".join([layout.LOCAL_MARK, layout.DESCRIPTOR_MARK, layout.CENTRAL_MARK, layout.END_MARK])
)
_LONGEST_NAME = 1024
_AROUND = LOCAL.size + _LONGEST_NAME  # of a mark, the bytes on each side that are looked at
_STRUCTURE = (b"data.pkl", b"model.json")


@dataclass(slots=True)
class _LocalHeader:
    offset: int
    name: bytes
    method: int
    start: int  # of its bytes
    facts: tuple[int, int, int] | None  # CRC, stored size and size, once they are known
    closed: bool = False  # whether something in the file bears out its size

    @property
    def end(self) -> int:
        return self.start + (self.facts[1] if self.facts else 0)


def salvaged_records(source: Source) -> tuple[list[Record], int]:
    """The directory where it is right, and what a scan of the file finds where it is not."""
    try:
        listed, end = read_zip(source)
    except (CorruptError, FormatError):
        return scan_records(source), source.size
    if all(has_header(source, record) for record in listed):
        return listed, end
    found = {record.name: record for record in listed}
    found.update((record.name, record) for record in scan_records(source) if record.header < end)
    return sorted(found.values()), end


def scan_records(source: Source) -> list[Record]:
    """The records whose extent can be told, in file order. Their bytes may still be damaged."""
    scan = _Scan(source)
    headers = _unambiguous(list(scan.outermost()))
    if not any(header.name.endswith((*_STRUCTURE, layout.FIRST_NOTE)) for header in headers):
        raise CorruptError(
            "the record that gives the tensors their names and shapes is lost, so nothing can be "
            "recovered",
            "Fetch the file again",
        )
    ends = [header.offset for header in headers[1:]] + [source.size]
    return [
        Record(header.offset, header.name, header.method, *header.facts, end)
        for header, end in zip(headers, ends, strict=True)
        if header.facts
    ]


class _Scan:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._headers: list[_LocalHeader] = []
        self._by_start: dict[int, _LocalHeader] = {}
        self._archive_ends: list[int] = []
        for count, (offset, window, at) in enumerate(_marks(source)):
            limits.check("records", count // 3, "things that look like zip records")
            mark = window[at : at + 4]
            if mark == layout.END_MARK:
                self._archive_ends.append(offset)
            elif mark == layout.DESCRIPTOR_MARK:
                self._close(offset, window, at + len(mark))
            else:
                # A descriptor's mark is optional, and may be what was damaged.
                for size in (DESCRIPTOR.size, DESCRIPTOR_64.size):
                    for before in (size, size - len(mark)):
                        self._close(offset - before, window, at - size + len(mark))
                if mark == layout.LOCAL_MARK:
                    self._open(offset, window, at)

    def outermost(self) -> Iterator[_LocalHeader]:
        """The complete records of this archive, without those of one that a tensor holds."""
        first = self._headers[0] if self._headers else None
        root = b"".join(first.name.partition(b"/")[:2]) if first and b"/" in first.name else b""
        reach, has_structure = 0, False
        for header in self._headers:
            if header.offset < reach:
                continue
            is_structure = header.name.rpartition(b"/")[2] in _STRUCTURE
            if is_structure and (has_structure or not header.name.startswith(root)):
                index = bisect_left(self._archive_ends, header.offset)
                reach = min(self._archive_ends[index : index + 1], default=self._source.size)
                continue
            has_structure |= is_structure
            if header.facts:
                yield header
                if header.closed or self._is_boundary(header.end):
                    reach = header.end

    def _open(self, offset: int, window: bytes, at: int) -> None:
        if len(window) - at < LOCAL.size:
            return
        _, _, flags, method, _, crc, stored, size, name_size, extra = LOCAL.unpack_from(window, at)
        name = window[at + LOCAL.size : at + LOCAL.size + min(name_size, _LONGEST_NAME)]
        is_known = method in (layout.STORED, layout.DEFLATED) and not flags & layout.ENCRYPTED
        if not (is_known and name and len(name) == name_size and min(name) >= 0x20):
            return
        extra_at = offset + LOCAL.size + name_size
        header = _LocalHeader(offset, name, method, extra_at + extra, None)
        if flags & layout.HAS_DESCRIPTOR:
            self._by_start.setdefault(header.start, header)
        else:
            if OVERFLOW in (stored, size):
                try:
                    size, stored = widen(self._source.peek(extra_at, extra), size, stored)
                except struct.error:
                    return
            header.facts = crc, stored, size
        self._headers.append(header)

    def _close(self, end: int, window: bytes, at: int) -> None:
        """Take the fields at `at` as the descriptor of a record ending at `end`, if they fit."""
        for form in ("<III", "<IQQ"):
            if not 0 <= at <= len(window) - struct.calcsize(form):
                continue
            crc, stored, size = struct.unpack_from(form, window, at)
            header = self._by_start.get(end - stored)
            if header is None or (header.method == layout.STORED and stored != size):
                continue
            if crc and not size:  # the upper half of a wide stored size
                continue
            # A CRC of 0 means "not checked", which zeros left by damage must not be taken to say.
            if size and not crc and not window.startswith(layout.DESCRIPTOR_MARK, at - 4):
                continue
            # Zeros at the start of a record read as the descriptor of an empty one.
            if header.facts is None or not header.facts[1]:
                header.facts, header.closed = (crc, stored, size), True
                return

    def _is_boundary(self, offset: int) -> bool:
        return offset >= self._source.size or bool(_MARKS.match(self._source.peek(offset, 4)))


def _marks(source: Source) -> Iterator[tuple[int, bytes, int]]:
    """Each mark's offset, a window of the file around it, and its index in that window."""
    for begin in range(0, source.size, CHUNK):
        lead = min(begin, _AROUND)
        window = source.peek(begin - lead, lead + CHUNK + _AROUND)
        for match in _MARKS.finditer(window, lead, lead + CHUNK + 3):
            yield begin - lead + match.start(), window, match.start()


def _unambiguous(headers: list[_LocalHeader]) -> list[_LocalHeader]:
    """No checksum covers a name, so of two records that claim the same one, neither is trusted."""
    claims: dict[bytes, list[_LocalHeader]] = {}
    for header in headers:
        claims.setdefault(header.name, []).append(header)
    return [first for first, *rest in claims.values() if all(h.facts == first.facts for h in rest)]
