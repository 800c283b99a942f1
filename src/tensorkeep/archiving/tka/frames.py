"""An archive is a signature and then frames, each of which says what it is and checks itself.

Damaged frames are rebuilt from parity. The file is cut into groups of sectors. A parity frame, some
way after its group, has a checksum of each sector, which locates damage, and the XOR of each lane,
which undoes it. Neighbouring sectors lie in different lanes. Parity is read only when a frame fails
its checksum.
"""

from __future__ import annotations

import errno
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.values.coding.fields import Fields, malformed, needs_upgrade

SIGNATURE = b"\x89TKA\r\n\x1a\n"
VERSION = 1
MARK = b"\x89TKF"
START_BODY = struct.Struct("<H")  # the version
END_BODY = struct.Struct("<HQI")  # the version, and the place of the index
_FIELDS = struct.Struct("<4sBII")  # the mark, the kind, the body's length, the body's CRC-32
HEAD_SIZE = _FIELDS.size + 4
END_LENGTH = HEAD_SIZE + END_BODY.size
SECTOR = 4096
_SECTORS_IN_A_LANE = 160  # with the checksums, parity then takes 0.72% of what it covers
_MOST_LANES = 16
GROUP = _MOST_LANES * _SECTORS_IN_A_LANE * SECTOR  # 10 MiB
_HEADER = struct.Struct("<QIB")  # where the group starts, its size, and its lanes
_BAD_SECTOR = {errno.EIO, errno.EBADMSG}  # the second is from a file system with checksums
_MOST_BAD_SECTORS = 1024  # past which the whole disk has failed, and its error is raised
_SEARCH_BYTES = 1 << 20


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


class Parity(NamedTuple):
    """The body of a parity frame."""

    start: int
    size: int
    lanes: int
    checksums: list[int]
    xor: NDArray[np.uint8]

    @classmethod
    def of(cls, start: int, group: memoryview) -> Parity:
        checksums = _checksums(group)
        # 4 KiB that are lost need not be aligned, and then touch two sectors.
        lanes = max(-(-len(checksums) // _SECTORS_IN_A_LANE), 2)
        return cls(start, len(group), lanes, checksums, _xor_of_rows(group, lanes))

    def pack(self) -> bytes:
        checksums = np.array(self.checksums, "<u4")
        return _HEADER.pack(*self[:3]) + checksums.tobytes() + self.xor.tobytes()

    @classmethod
    def unpack(cls, body: memoryview, offset: int) -> Parity:
        fields = Fields(body)
        start, size, lanes = fields.unpack(_HEADER)
        if start % GROUP or not (0 < size <= GROUP and lanes and start + size <= offset):
            raise malformed("its parity is of no group")
        checksums = np.frombuffer(fields.take(4 * -(-size // SECTOR)), "<u4").tolist()
        xor = np.frombuffer(fields.take(min(size, lanes * SECTOR)), np.uint8)
        return cls(start, size, lanes, checksums, xor)

    def rebuild(self, group: memoryview, unreadable: set[int]) -> dict[int, bytes]:
        """The right bytes of each bad sector that is alone in its lane, by offset in the file."""
        errors = _xor_of_rows(group, self.lanes) ^ self.xor
        rebuilt = {}
        for number, (found, right) in enumerate(
            zip(_checksums(group), self.checksums, strict=True)
        ):
            at = number * SECTOR
            if found != right or self.start + at in unreadable:
                sector = np.frombuffer(group[at : at + SECTOR], np.uint8)
                mended = (sector ^ errors[number % self.lanes * SECTOR :][: len(sector)]).tobytes()
                if crc32(mended) == right:
                    rebuilt[self.start + at] = mended
        return rebuilt


class FrameReader:
    """For any number of threads. The file itself is never changed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._rebuilt: dict[int, bytes] = {}  # sectors, by their offsets
        self._unreadable: set[int] = set()
        self._healed_groups: set[int] = set()
        self._parity_of_group: dict[int, FrameSpan] = {}
        self._searched = range(0)  # the part of the file whose parity frames are all known
        self._lock = threading.Lock()

    @property
    def healed(self) -> list[int]:
        """The offsets of the sectors that were rebuilt so far."""
        return sorted(self._rebuilt)

    def frame(self, span: FrameSpan, kind: int) -> memoryview:
        """The body of a frame, checked."""
        if span.end > self.source.size:
            raise TruncatedError(f"the archive ends before the frame at byte {span.offset:,} does")
        if (found := self._sound_frame(span)) is None:
            self._heal(span)
            found = self._sound_frame(span)
        if found is None:
            is_bad = any(span.offset - SECTOR < at < span.end for at in self._unreadable.copy())
            fault = "cannot be read from the disk" if is_bad else "fails its checksum"
            raise CorruptError(f"the archive's frame at byte {span.offset:,} {fault}")
        head, body = found
        if _known_kind(head) != kind:
            raise malformed(f"the one at byte {span.offset:,} is not of the kind referred to")
        return body

    def scan(self) -> Iterator[tuple[FrameKind | None, FrameSpan]]:
        """The kind and place of each frame by its head alone, and None for bytes between frames."""
        signature = FrameSpan(0, len(SIGNATURE))
        if self.salvage(signature) != SIGNATURE:
            self._heal(signature)
            if self.salvage(signature) != SIGNATURE:
                yield None, signature
        offset = signature.end
        while offset < self.source.size:
            if not self._head_at(offset):
                self._heal(FrameSpan(offset, HEAD_SIZE))
            head, span = self._step(offset)
            yield _known_kind(head) if head else None, span
            offset = span.end

    def read(self, span: FrameSpan) -> memoryview:
        """The file's bytes, with the sectors that were rebuilt so far in place of their own."""
        self.source.require(*span)
        out, done = memoryview(bytearray(span.length)), 0
        for at in _starts(span, SECTOR) if self._rebuilt else ():
            if sector := self._rebuilt.get(at):
                begin = max(at - span.offset, 0)
                part = sector[max(span.offset - at, 0) : span.end - at]
                self.source.read_into(span.offset + done, out[done:begin])
                done = begin + len(part)
                out[begin:done] = part
        self.source.read_into(span.offset + done, out[done:])
        return out

    def salvage(self, span: FrameSpan) -> memoryview:
        """As much of `span` as lies in the file. A sector that cannot be read gives 0xFF bytes."""
        span = FrameSpan(span.offset, max(min(span.end, self.source.size) - span.offset, 0))
        try:
            return self.read(span)
        except OSError as error:
            # From a server, such an error is not about one sector.
            is_local = error.errno in _BAD_SECTOR and not self.source.slow
            if not is_local or len(self._unreadable) >= _MOST_BAD_SECTORS:
                raise
        sectors = _starts(span, SECTOR)
        if len(sectors) == 1:
            self._unreadable.add(sectors[0])
            return memoryview(b"\xff" * span.length)  # zeros would pass for padding
        first = FrameSpan(span.offset, sectors[len(sectors) // 2] - span.offset)
        halves = first, FrameSpan(first.end, span.end - first.end)
        return memoryview(b"".join(map(self.salvage, halves)))

    def _parity_at(self, span: FrameSpan) -> Parity | None:
        """None if that frame is damaged."""
        with suppress(CorruptError):
            if found := self._sound_frame(span):
                return Parity.unpack(found[1], span.offset)
        return None

    def _heal(self, span: FrameSpan) -> None:
        with self._lock:
            for start in _starts(span, GROUP):
                if start in self._healed_groups:
                    continue
                if parity := self._find_parity(start):
                    group = self.salvage(FrameSpan(start, parity.size))
                    self._rebuilt.update(parity.rebuild(group, self._unreadable))
                self._healed_groups.add(start)

    def _find_parity(self, start: int) -> Parity | None:
        """It goes from frame to frame, and so needs neither the index nor the file's end."""
        if start not in self._searched:
            self._searched = range(start, start)
        while start not in self._parity_of_group and self._searched.stop < self.source.size:
            head, span = self._step(self._searched.stop)
            if head and head.kind == FrameKind.PARITY and (parity := self._parity_at(span)):
                self._parity_of_group.setdefault(parity.start, span)
            self._searched = range(self._searched.start, span.end)
        found = self._parity_of_group.get(start)
        return self._parity_at(found) if found else None

    def _sound_frame(self, span: FrameSpan) -> tuple[Head, memoryview] | None:
        frame = self.salvage(span)
        head, body = parse_head(frame, span.offset), frame[HEAD_SIZE:]
        return (head, body) if head and head[1:] == (len(body), crc32(body)) else None

    def _head_at(self, offset: int) -> Head | None:
        return parse_head(self.salvage(FrameSpan(offset, HEAD_SIZE)), offset)

    def _step(self, offset: int) -> tuple[Head | None, FrameSpan]:
        """The frame at `offset`, or else the bytes up to the next frame."""
        head = self._head_at(offset)
        length = HEAD_SIZE + head.length if head else self._next_head(offset) - offset
        return head, FrameSpan(offset, length)

    def _next_head(self, after: int) -> int:
        start, size = after + 1, 256  # grows, so that many short gaps cost little
        while start < self.source.size:
            window, at = bytes(self.salvage(FrameSpan(start, size + HEAD_SIZE))), -1
            while 0 <= (at := window.find(MARK, at + 1)) < size:
                if parse_head(window[at : at + HEAD_SIZE], start + at):
                    return start + at
            start, size = start + size, min(2 * size, _SEARCH_BYTES)
        return self.source.size


def _known_kind(head: Head) -> FrameKind:
    try:
        return FrameKind(head.kind)
    except ValueError:
        raise needs_upgrade(f"frames of kind {chr(head.kind)!r}") from None


def _starts(span: FrameSpan, unit: int) -> range:
    """Of the sectors or groups that `span` touches."""
    return range(span.offset - span.offset % unit, span.end, unit)


def _checksums(group: memoryview) -> list[int]:
    return [crc32(group[at : at + SECTOR]) for at in range(0, len(group), SECTOR)]


def _xor_of_rows(group: memoryview, lanes: int) -> NDArray[np.uint8]:
    """A row has one sector of each lane, and the last may be short."""
    data, width = np.frombuffer(group, np.uint8), lanes * SECTOR
    xor = data[:width].copy()
    for at in range(width, len(data), width):
        row = data[at : at + width]
        xor[: len(row)] ^= row
    return xor
