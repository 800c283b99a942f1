"""Finds the records of a zip file through its central directory."""

from __future__ import annotations

import struct
from itertools import repeat
from operator import add, itemgetter
from typing import NamedTuple

from tensorkeep.core import limits
from tensorkeep.errors import FETCH_OR_RECOVER, CorruptError, FormatError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.formats.zip import layout
from tensorkeep.formats.zip.layout import CENTRAL, END, END_64, LOCATOR, OVERFLOW

_ENTRY = struct.Struct("<8xHH4xIIIHHH8xI")  # the fields of `CENTRAL` that a reader needs


class Record(NamedTuple):
    header: int  # the offset of its local header
    name: bytes
    method: int
    crc: int
    stored_size: int
    size: int
    limit: int  # where the next thing in the file begins, so that records cannot overlap

    @property
    def path(self) -> bytes:
        """Its name, with slashes where some Windows tools write backslashes."""
        return self.name.replace(b"\\", b"/")


class ZipListing:
    def __init__(self, source: Source, records: list[Record], end: int) -> None:
        self.source, self.records = source, records
        self.end = end  # of the zip, which more may follow
        self.paths = [record[1].replace(b"\\", b"/") for record in records]
        # `torch.save` writes its pickle first, which spares going through very many names.
        first = self.paths[0].decode("utf-8", "replace") if records else ""
        self.telling_names = [first] if first.partition("/")[2] == "data.pkl" else self.names

    @property
    def names(self) -> list[str]:
        return [path.decode("utf-8", "replace") for path in self.paths]


class _End(NamedTuple):
    records: int
    offset: int  # of the directory
    size: int  # of the directory
    start: int  # of the zip in the source
    end: int
    is_regular: bool  # whether its end records are where every reader looks for them


def read_zip(source: Source) -> tuple[list[Record], int]:
    """The records in the order in which they lie in the file, and where the zip ends."""
    budget, last = limits.Budget(source.stored_size), _locate(source, source.size)
    # Saving twice to one stream leaves two zips, each with offsets from its own start.
    while last.start > 0 and source.peek(last.start, 4) == layout.LOCAL_MARK:
        budget.spend(64)
        last = _locate(source, last.start)
    count, offset, size, _, zip_end, _ = last
    if count > budget.limits.records:
        limits.check("records", count, "zip records")
    if offset + size > source.size or size < count * CENTRAL.size:
        raise _damaged("does not fit where it claims to be")
    budget.spend(size // 8)  # it may have been decompressed
    data = source.read(offset, size)
    found, at, unpack, fixed = [], 0, _ENTRY.unpack_from, CENTRAL.size
    try:
        while data.startswith(layout.CENTRAL_MARK, at):
            flags, method, crc, stored, full, name_size, extra_size, comment, header = unpack(
                data, at
            )
            extra_at = at + fixed + name_size
            name = data[at + fixed : extra_at]
            at = extra_at + extra_size + comment
            if OVERFLOW in (stored, full, header):
                extra = data[extra_at : extra_at + extra_size]
                full, stored, header = widen(extra, full, stored, header)
            if flags & layout.ENCRYPTED:
                raise FormatError("the zip file is encrypted", "Unpack it with its password first")
            found.append((header, name, method, crc, stored, full))
    except struct.error:
        raise _damaged("has a broken entry") from None
    if len(found) != count:
        if len(found) & 0xFFFF != count or at != size:  # some writers let a 16-bit count wrap
            raise _damaged(f"should list {count:,} records, but lists {len(found):,}")
        limits.check("records", len(found), "zip records")
    if any(map(itemgetter(3), found)):  # stock can be told to write no checksums
        source.found_checksums(offset, data)
    found.sort()
    ends = zip([*map(itemgetter(0), found[1:]), offset], strict=True)
    return list(map(tuple.__new__, repeat(Record), map(add, found, ends))), zip_end


def has_one_directory(source: Source, records: list[Record]) -> bool:
    """Whether every zip reader finds these records, whichever way it looks for the directory."""
    last = _locate(source, source.size)
    return bool(records) and last.is_regular and not last.start and last.offset == records[-1].limit


def widen(extra: bytes, *fields: int) -> list[int]:
    """Replace each overflowed field by its value in the zip64 extra field."""
    at = 0
    while (head := layout.EXTRA.unpack_from(extra, at))[0] != layout.EXTRA_64:
        at += layout.EXTRA.size + head[1]
    wide = struct.unpack_from(f"<{fields.count(OVERFLOW)}Q", extra, at + layout.EXTRA.size)
    values = iter(wide)
    return [next(values) if field == OVERFLOW else field for field in fields]


def _locate(source: Source, stop: int) -> _End:
    """The end records of the last zip before `stop`."""
    records = END.size + LOCATOR.size + END_64.size
    for reach in (1024, 0xFFFF + records):  # a comment may follow the end record
        start = max(stop - reach, 0)
        tail = source.read(start, stop - start)
        at = tail.rfind(layout.END_MARK, 0, max(len(tail) - END.size + 4, 0))
        if at >= (records - END.size if start else 0):
            break
    else:
        raise TruncatedError(
            "the file is truncated: it lacks the zip's directory", FETCH_OR_RECOVER
        )
    _, _, count, size, offset, comment = END.unpack_from(tail, at)
    end = min(start + at + END.size + comment, stop)
    is_regular = tail.rfind(layout.END_MARK) == at and not any(tail[end - start :])
    if at >= LOCATOR.size and tail.startswith(layout.LOCATOR_MARK, at - LOCATOR.size):
        wide_at = LOCATOR.unpack_from(tail, at - LOCATOR.size)[1]
        at = max(at - LOCATOR.size - END_64.size, 0)
        wide = tail[at:]
        is_regular &= wide_at == start + at
        if not wide.startswith(layout.END_64_MARK):  # it may be longer than usual
            wide, at = source.peek(min(wide_at, stop), END_64.size), wide_at - start
        if len(wide) < END_64.size or not wide.startswith(layout.END_64_MARK):
            raise _damaged("lacks its zip64 end record")
        count, size, offset = END_64.unpack_from(wide)[-3:]
    zip_start = min(start + at - size - offset, stop - END.size)
    return _End(count, offset, size, zip_start, end, is_regular)


def _damaged(fault: str) -> CorruptError:
    return CorruptError(f"the zip's directory {fault}", FETCH_OR_RECOVER)
