"""Writes an archive's frames. What it has written can be read while it goes on."""

from __future__ import annotations

from collections.abc import Collection

from tensorkeep.archiving.tka import frames
from tensorkeep.archiving.tka.contents import FILES_AT_THE_LIMIT, Contents
from tensorkeep.archiving.tka.frames import FrameKind, Span
from tensorkeep.archiving.tka.listing import Item, pack_items
from tensorkeep.core.limits import Limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source

_FREE_ITEMS = 2000  # that the limit on objects allows in an archive of any size
_BYTES_FOR_AN_ITEM = 64


class Writer:
    def __init__(self, sink: Sink, old: Contents | None = None) -> None:
        """The frames of an `old` archive are copied as they are, all but its index."""
        self._sink = sink
        self.size = 0
        self.items = dict(old.items) if old else {}
        self._largest = max((item.size for item in self.items.values()), default=0)
        self._total = sum(item.size for item in self.items.values())
        if old and old.index:
            self._copy(old.source, old.index.offset)
        else:
            self._write(frames.SIGNATURE)
            self.frame(FrameKind.START, frames.START_BODY.pack(frames.VERSION))

    def frame(self, kind: FrameKind, body: bytes) -> Span:
        offset = self.size
        self._write(frames.head_of(kind, body, offset) + body)
        return Span(offset, self.size - offset)

    def record(self, items: Collection[Item]) -> None:
        """List items where a reader finds them even if the index is lost."""
        for item in items:
            if not item.is_announced:
                self.items[item.name] = item
                self._largest, self._total = max(self._largest, item.size), self._total + item.size
        self._pad(len(self.items) + len(items))
        self.frame(FrameKind.LISTING, pack_items(items))

    def finish(self) -> None:
        index = self.frame(FrameKind.INDEX, pack_items(self.items.values()))
        self.frame(FrameKind.END, frames.END_BODY.pack(frames.VERSION, *index))

    def _pad(self, item_count: int) -> None:
        """Keep each archive that we write, even of zeros, within a reader's default limits."""
        limits, least = Limits(), (item_count - _FREE_ITEMS) * _BYTES_FOR_AN_ITEM
        expanded = max(self._largest, -(-self._total // FILES_AT_THE_LIMIT))
        if expanded > limits.expansion_floor:
            least = max(least, -(-expanded // limits.expansion))
        while self.size < least:
            self.frame(FrameKind.PADDING, bytes(min(least - self.size, CHUNK)))

    def _copy(self, source: Source, size: int) -> None:
        buffer = memoryview(bytearray(CHUNK))
        while self.size < size:
            piece = buffer[: size - self.size]
            source.read_into(self.size, piece)
            self._write(piece)

    def _write(self, data: bytes | memoryview) -> None:
        self._sink.write(memoryview(data))
        self.size += len(data)
