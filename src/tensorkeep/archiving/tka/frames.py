"""An archive is a signature and then frames, each of which says what it is and checks itself."""

from __future__ import annotations

import struct
from enum import IntEnum
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.files.sources import Source

SIGNATURE = b"\x89TKA\r\n\x1a\n"
VERSION = 1
MARK = b"\x89TKF"
START_BODY = struct.Struct("<H")  # the version
END_BODY = struct.Struct("<HQI")  # the version, and the place of the index
_FIELDS = struct.Struct("<4sBII")  # the mark, the kind, the body's length, the body's CRC-32
HEAD_SIZE = _FIELDS.size + 4
END_LENGTH = HEAD_SIZE + END_BODY.size


class FrameKind(IntEnum):
    START = ord("S")
    LISTING = ord("L")
    CHUNK = ord("C")
    MAP = ord("M")
    PADDING = ord("P")
    PARITY = ord("R")
    INDEX = ord("I")
    END = ord("E")


class FrameSpan(NamedTuple):
    """Where a whole frame lies in the archive."""

    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


class Head(NamedTuple):
    kind: int
    length: int  # of the body
    crc: int  # of the body


def matches(head: bytes, source: Source) -> bool:
    """By the signature, or if that is damaged, by the first frame or the last."""
    first, last = len(SIGNATURE), max(source.size - END_LENGTH, 0)
    if head.startswith(SIGNATURE) or parse_head(head[first:], first):
        return True
    is_worth_a_read = source.name.endswith(".tka") or not source.slow
    return is_worth_a_read and bool(parse_head(source.peek(last, HEAD_SIZE), last))


def head_of(kind: FrameKind, body: bytes, offset: int) -> bytes:
    return _sealed(_FIELDS.pack(MARK, kind, len(body), crc32(body)), offset)


def parse_head(data: bytes | memoryview, offset: int) -> Head | None:
    fields = bytes(data[: _FIELDS.size])
    if not fields.startswith(MARK) or data[:HEAD_SIZE] != _sealed(fields, offset):
        return None
    return Head(*_FIELDS.unpack(fields)[1:])


def _sealed(fields: bytes, offset: int) -> bytes:
    """The checksum covers the offset, so a frame of an archive inside ours is not valid."""
    return fields + crc32(offset.to_bytes(8, "little") + fields).to_bytes(4, "little")
