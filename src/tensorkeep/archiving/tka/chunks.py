"""A chunk is a few hundred thousand values, coded alone or against one earlier chunk: its base."""

from __future__ import annotations

import struct
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.tka import planes
from tensorkeep.archiving.tka.frames import (
    HEAD_SIZE,
    Fields,
    FrameKind,
    Span,
    malformed,
    read_frame,
)
from tensorkeep.archiving.tka.transforms import WIDTHS, Method, Transform
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source

MOST_BYTES = 2 << 20  # of one chunk, decoded
DEEPEST = 7  # so a chain has at most eight chunks
_LONGEST_FRAME = 2 * MOST_BYTES
_HEADER = struct.Struct("<BBBBII")  # method, width, depth, fork, size, CRC-32
_REFERENCE = struct.Struct("<QIII")


class ChunkRef(NamedTuple):
    """Where a chunk's frame is, and what it must decode to."""

    offset: int
    length: int
    size: int
    crc: int


class Link(NamedTuple):
    """A chunk's place in its chain."""

    base: ChunkRef | None = None
    depth: int = 0  # how many chunks must be decoded before it
    fork: int = 0  # the depth from which a writer branches when this chain is full


def pack_chunk(transform: Transform, link: Link, size: int, crc: int, packed: bytes) -> bytes:
    header = _HEADER.pack(transform.method, transform.width, link.depth, link.fork, size, crc)
    base = _REFERENCE.pack(*link.base) if link.base else b""
    return b"".join([header, base, transform.pack_parameters(), packed])


class ChunkReader:
    """Decodes chunks, from any number of threads."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def read(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        """Its bytes, checked. Subclasses answer from elsewhere when they have them already."""
        return self.decode(ref, deepest)

    def decode(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        if not 0 < ref.size <= MOST_BYTES or ref.length > _LONGEST_FRAME:
            raise malformed(f"it refers to a chunk of {ref.size:,} bytes in {ref.length:,}")
        fields = Fields(read_frame(self.source, Span(ref.offset, ref.length), FrameKind.CHUNK))
        method, width, link = _read_header(fields, ref)
        if link.depth > deepest:
            raise malformed(f"a chain has more than {DEEPEST + 1} chunks")
        base = self.read(link.base, link.depth - 1) if link.base else None
        transform = Transform.read(fields, method, width, ref.size // width)
        residuals = planes.read_values(fields, ref.size // width, width)
        data = transform.undo(residuals, base).data.cast("B")
        if crc32(data) != ref.crc:
            raise CorruptError(f"the archive's chunk at byte {ref.offset:,} decodes to other bytes")
        return data

    def link_of(self, ref: ChunkRef) -> Link:
        """From the start of its frame alone, and so not checked until the chunk is decoded."""
        size = min(_HEADER.size + _REFERENCE.size, ref.length - HEAD_SIZE)
        return _read_header(Fields(self.source.read(ref.offset + HEAD_SIZE, size)), ref)[2]


def _read_header(fields: Fields, ref: ChunkRef) -> tuple[Method, int, Link]:
    number, width, depth, fork, size, crc = fields.unpack(_HEADER)
    if number > max(Method) or width not in WIDTHS or size % width:
        raise malformed(f"a chunk of {size:,} bytes has transform {number} and width {width}")
    if (size, crc) != (ref.size, ref.crc):
        raise malformed("it is not the chunk that was referred to")
    method = Method(number)
    base = ChunkRef(*fields.unpack(_REFERENCE)) if method.has_base else None
    if base and not (depth and base.offset < ref.offset):
        raise malformed("a chunk's base does not come before it")
    return method, width, Link(base, depth, fork)
