"""Chunks, and the maps that put files together from them.

A chunk is a few hundred thousand values, coded alone or against one earlier chunk: its base.
A file is a row of pieces, and each piece takes the next bytes of one chunk. So the headers that
lie between tensors share a chunk, and no chunk holds a byte that its file lacks.
"""

from __future__ import annotations

import struct
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.tka.frames import HEAD_SIZE, FrameKind, FrameReader, FrameSpan
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import Source
from tensorkeep.values.coding.fields import Fields, malformed
from tensorkeep.values.coding.transforms import (
    Method,
    Transform,
    compress,
    method_of,
    read_values,
)

MOST_BYTES = 2 << 20  # of one chunk, decoded
DEEPEST = 7  # so a chain has at most eight chunks
_LONGEST_FRAME = 2 * MOST_BYTES
_HEADER = struct.Struct("<BBBBII")  # method, width, depth, fork, size, CRC-32
_REFERENCE = struct.Struct("<QIII")
MOST_OPEN = 32  # chunks that are begun and not used up at one place, which a reader has to hold
_COUNTS = struct.Struct("<II")  # of chunks, and of pieces
CHUNK_ROW = np.dtype([("offset", "<u8"), ("length", "<u4"), ("size", "<u4"), ("crc", "<u4")])
PIECE_ROW = np.dtype([("chunk", "<u4"), ("size", "<u4")])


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

    def __init__(self, frames: FrameReader) -> None:
        self.frames = frames

    def read(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        """Its bytes, checked. Subclasses answer from elsewhere when they have them already."""
        return self.decode(ref, deepest)

    def decode(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        if not 0 < ref.size <= MOST_BYTES or ref.length > _LONGEST_FRAME:
            raise malformed(f"it refers to a chunk of {ref.size:,} bytes in {ref.length:,}")
        fields = Fields(self.frames.frame(FrameSpan(ref.offset, ref.length), FrameKind.CHUNK))
        method, width, link = _read_header(fields, ref)
        if link.depth > deepest:
            raise malformed(f"a chain has more than {DEEPEST + 1} chunks")
        base = self.read(link.base, link.depth - 1) if link.base else None
        transform = Transform.read(fields, method, width, ref.size // width)
        residuals = read_values(fields, ref.size // width, width)
        data = transform.undo(residuals, base).data.cast("B")
        if crc32(data) != ref.crc:
            raise CorruptError(f"the archive's chunk at byte {ref.offset:,} decodes to other bytes")
        return data

    def link_of(self, ref: ChunkRef) -> Link:
        """From the start of its frame alone, and so not checked until the chunk is decoded."""
        size = min(_HEADER.size + _REFERENCE.size, ref.length - HEAD_SIZE)
        fields = Fields(self.frames.read(FrameSpan(ref.offset + HEAD_SIZE, size)))
        try:
            return _read_header(fields, ref)[2]
        except FormatError as error:  # only a frame's checksum tells a new transform from damage
            raise malformed(error.cause) from None


def _read_header(fields: Fields, ref: ChunkRef) -> tuple[Method, int, Link]:
    number, width, depth, fork, size, crc = fields.unpack(_HEADER)
    method = method_of(number, width, size)
    if (size, crc) != (ref.size, ref.crc):
        raise malformed("it is not the chunk that was referred to")
    base = ChunkRef(*fields.unpack(_REFERENCE)) if method.has_base else None
    if base and not (depth and base.offset < ref.offset):
        raise malformed("a chunk's base does not come before it")
    return method, width, Link(base, depth, fork)


class ChunkPart(NamedTuple):
    offset: int  # in its chunk
    position: int  # in the file
    size: int


class FileMap:
    """Its tables are arrays, since a file of a terabyte has a million chunks."""

    def __init__(self, chunks: NDArray[np.void], pieces: NDArray[np.void]) -> None:
        self.chunks, self.pieces = chunks, pieces
        sizes = pieces["size"].astype(np.int64)
        self._starts = np.cumsum(sizes) - sizes  # of each piece in the file
        self._by_chunk = np.argsort(pieces["chunk"], kind="stable")
        self._firsts = np.searchsorted(pieces["chunk"][self._by_chunk], np.arange(len(chunks) + 1))
        self.size = int(sizes.sum())

    def ref(self, chunk: int) -> ChunkRef:
        return ChunkRef(*self.chunks[chunk].item())

    def ranges(self, chunk: int) -> list[tuple[int, int]]:
        """The position in the file and the size of each piece of a chunk, in order."""
        pieces = self._by_chunk[self._firsts[chunk] : self._firsts[chunk + 1]]
        starts, sizes = self._starts[pieces].tolist(), self.pieces["size"][pieces].tolist()
        return list(zip(starts, sizes, strict=True))

    def gather(self, chunk: int, file: Source) -> memoryview:
        """A chunk's bytes, taken from the file itself."""
        ranges = self.ranges(chunk)
        data, done = np.empty(sum(size for _, size in ranges), np.uint8).data, 0
        for position, size in ranges:
            file.read_into(position, data[done : done + size])
            done += size
        return data

    def by_position(self) -> list[int]:
        """The chunks, in the order in which they begin in the file."""
        return np.argsort(self._by_chunk[self._firsts[:-1]]).tolist()  # type: ignore[no-any-return]

    def chunk_at(self, position: int) -> int:
        return int(self.pieces["chunk"][self._piece_at(position)])

    def within(self, begin: int, end: int) -> dict[int, list[ChunkPart]]:
        """The chunks that hold a range of the file, each with the parts that it gives."""
        span = slice(self._piece_at(begin), self._piece_at(end - 1) + 1)
        columns = (self.pieces[span], self._starts[span], self._starts_in_chunk[span])
        parts: dict[int, list[ChunkPart]] = {}
        for (chunk, size), start, in_chunk in zip(*(c.tolist() for c in columns), strict=True):
            first, last = max(start, begin), min(start + size, end)
            parts.setdefault(chunk, []).append(
                ChunkPart(in_chunk + first - start, first, last - first)
            )
        return parts

    def pack(self) -> bytes:
        counts = _COUNTS.pack(len(self.chunks), len(self.pieces))
        return compress(counts + self.chunks.tobytes() + self.pieces.tobytes())

    @classmethod
    def unpack(cls, data: bytes, size: int) -> FileMap:
        fields = Fields(data)
        chunk_count, piece_count = fields.unpack(_COUNTS)
        chunks = np.frombuffer(fields.take(chunk_count * CHUNK_ROW.itemsize), CHUNK_ROW)
        pieces = np.frombuffer(fields.take(piece_count * PIECE_ROW.itemsize), PIECE_ROW)
        if not piece_count or pieces["chunk"].max() >= chunk_count or not pieces["size"].all():
            raise malformed("a file's map has a piece that is empty or of no chunk")
        used, sizes = np.bincount(pieces["chunk"], pieces["size"], chunk_count), chunks["size"]
        if (used != sizes).any() or not 0 < sizes.min() <= sizes.max() <= MOST_BYTES:
            raise malformed("a file's pieces do not use up its chunks")
        if (file_map := cls(chunks, pieces)).size != size:
            raise malformed("a file's pieces do not add up to its size")
        if file_map._most_open() > MOST_OPEN:
            raise malformed(f"a file takes from more than {MOST_OPEN} chunks by turns")
        return file_map

    def _most_open(self) -> int:
        begins, ends = (
            np.sort(self._by_chunk[at]) for at in (self._firsts[:-1], self._firsts[1:] - 1)
        )
        return int((np.arange(1, len(begins) + 1) - ends.searchsorted(begins)).max())

    def _piece_at(self, position: int) -> int:
        return int(self._starts.searchsorted(position, "right")) - 1

    @cached_property
    def _starts_in_chunk(self) -> NDArray[np.int64]:
        in_order = self.pieces[self._by_chunk]
        totals = np.cumsum(in_order["size"], dtype=np.int64) - in_order["size"]
        starts = np.empty(len(totals), np.int64)
        starts[self._by_chunk] = totals - totals[self._firsts[in_order["chunk"]]]
        return starts
