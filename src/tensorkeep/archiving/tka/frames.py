"""An archive is a signature and then frames, each of which says what it is and checks itself."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import Source

SIGNATURE = b"\x89TKA\r\n\x1a\n"
VERSION = 1
MARK = b"\x89TKF"
START_BODY = struct.Struct("<H")  # the version
END_BODY = struct.Struct("<HQI")  # the version, and the place of the index
_FIELDS = struct.Struct("<4sBII")  # the mark, the kind, the body's length, the body's CRC-32
HEAD_SIZE = _FIELDS.size + 4
END_LENGTH = HEAD_SIZE + END_BODY.size
_SEARCH_BYTES = 1 << 20


class FrameKind(IntEnum):
    START = ord("S")
    LISTING = ord("L")
    CHUNK = ord("C")
    MAP = ord("M")
    PADDING = ord("P")
    INDEX = ord("I")
    END = ord("E")


class Span(NamedTuple):
    """Where a whole frame lies in the archive."""

    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Fields:
    """Takes a frame's body apart from front to back."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise malformed("it ends before its content does")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))


def malformed(fault: str) -> CorruptError:
    """For what has the right checksum, and so was written wrong."""
    return CorruptError(f"a frame of the archive is malformed: {fault}")


def matches(head: bytes, source: Source) -> bool:
    """By the signature, or if that is damaged, by the first frame, or by the name and the last."""
    first, last = len(SIGNATURE), max(source.size - END_LENGTH, 0)
    if head.startswith(SIGNATURE) or _parse_head(head[first:], first):
        return True
    return source.name.endswith(".tka") and bool(_parse_head(source.peek(last, HEAD_SIZE), last))


def head_of(kind: FrameKind, body: bytes, offset: int) -> bytes:
    return _sealed(_FIELDS.pack(MARK, kind, len(body), crc32(body)), offset)


def read_frame(source: Source, span: Span, kind: int) -> memoryview:
    """The body of a frame, checked."""
    if span.end > source.size:
        raise TruncatedError(f"the archive ends before the frame at byte {span.offset:,} does")
    frame = memoryview(bytearray(max(span.length, HEAD_SIZE)))
    source.read_into(span.offset, frame[: span.length])
    body = frame[HEAD_SIZE:]
    if _parse_head(frame, span.offset) != (kind, len(body), crc32(body)):
        raise CorruptError(f"the archive's frame at byte {span.offset:,} fails its checksum")
    return body


def scan(source: Source) -> Iterator[tuple[int | None, Span]]:
    """The kind and place of each frame by its head alone, with None for bytes between frames."""
    offset = len(SIGNATURE)
    while offset < source.size:
        head = _parse_head(source.peek(offset, HEAD_SIZE), offset)
        end = offset + HEAD_SIZE + head[1] if head else _next_head(source, offset)
        yield head[0] if head else None, Span(offset, end - offset)
        offset = end


def _next_head(source: Source, after: int) -> int:
    start, size = after + 1, 256  # grows, so that many short gaps cost little
    while start < source.size:
        window, at = source.peek(start, size + HEAD_SIZE), -1
        while 0 <= (at := window.find(MARK, at + 1)) < size:
            if _parse_head(window[at : at + HEAD_SIZE], start + at):
                return start + at
        start, size = start + size, min(2 * size, _SEARCH_BYTES)
    return source.size


def _parse_head(data: bytes | memoryview, offset: int) -> tuple[int, int, int] | None:
    fields = bytes(data[: _FIELDS.size])
    if not fields.startswith(MARK) or data[:HEAD_SIZE] != _sealed(fields, offset):
        return None
    return _FIELDS.unpack(fields)[1:]


def _sealed(fields: bytes, offset: int) -> bytes:
    """With the offset in the checksum, a frame of an archived archive is not taken for ours."""
    return fields + crc32(offset.to_bytes(8, "little") + fields).to_bytes(4, "little")
