"""The members of a tar file. `tarfile` itself would believe any size, or any chain of headers."""

from __future__ import annotations

import re
import tarfile
from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep.core import limits
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source

BLOCK = tarfile.BLOCKSIZE
_LONGEST_EXTENSION = 16 * BLOCK
_PAX_FIELD = re.compile(rb"^\d+ (size(?==\d{1,19}$)|path|linkpath|GNU\.sparse\.\w+)=(.*)$", re.M)
_GNU_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}


class TarMember(NamedTuple):
    header: tarfile.TarInfo  # with what the headers before it add
    start: int  # of its bytes

    @property
    def end(self) -> int:
        """Of its last block."""
        return self.start + self.header.size + -self.header.size % BLOCK


def matches(head: bytes, source: Source) -> bool:
    return head.startswith(b"ustar", 257) or head.startswith(b"././@PaxHeader\0")


def members(source: Source) -> Iterator[TarMember]:
    """In order, up to the closing block of zeros. Damage is raised when it is reached."""
    offset, budget = 0, limits.Budget(source.stored_size)
    extended: dict[str, str] = {}  # what the next member's own header has no room for
    while any(block := source.read(offset, BLOCK)):
        budget.spend(96)
        header = _parse(block, offset)
        member = TarMember(header, offset + BLOCK)
        if header.type in (tarfile.XHDTYPE, *_GNU_FIELDS):
            data = source.peek(member.start, min(header.size, _LONGEST_EXTENSION))
            extended |= _extension(header.type, data)
        elif header.type != tarfile.XGLTYPE:
            _extend(header, extended)
            extended = {}
            yield member
        offset = member.end


def _parse(block: bytes, offset: int) -> tarfile.TarInfo:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError as error:
        raise CorruptError(f"the tar header at byte {offset:,} is damaged: {error}") from None
    if header.size < 0:
        raise CorruptError(f"the tar header at byte {offset:,} has a negative size")
    return header


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    if kind in _GNU_FIELDS:
        fields = [(_GNU_FIELDS[kind].encode(), data.partition(b"\0")[0])]
    else:
        fields = _PAX_FIELD.findall(data)
    return {key.decode(): value.decode("utf-8", "surrogateescape") for key, value in fields}


def _extend(header: tarfile.TarInfo, fields: dict[str, str]) -> None:
    header.name = fields.get("GNU.sparse.name", fields.get("path", header.name))
    header.linkname = fields.get("linkpath", header.linkname)
    header.size = int(fields.get("size", header.size))
    if any(key.startswith("GNU.sparse.") for key in fields):
        header.type = tarfile.GNUTYPE_SPARSE
    if header.isdir() or header.islnk() or header.issym():
        header.size = 0
