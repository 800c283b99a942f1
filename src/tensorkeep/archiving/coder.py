"""Codes files into an archive: equal chunks once, and the others against their neighbours."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.copies import ChangedError, CopyingReader, same_bytes
from tensorkeep.archiving.neighbours import Neighbours, Relatives
from tensorkeep.archiving.originals import MappedOriginal, Original
from tensorkeep.archiving.pipeline import Pipeline
from tensorkeep.archiving.recent import Recent
from tensorkeep.archiving.streams import Stream, divide
from tensorkeep.archiving.tensors import TensorFinder
from tensorkeep.archiving.tka import encoder
from tensorkeep.archiving.tka.chunks import DEEPEST, ChunkRef, Link, pack_chunk
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.frames import FrameKind
from tensorkeep.archiving.tka.writer import Writer
from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source

_DEEPEST_STEP = DEEPEST - 1  # which leaves room for a cast on top


@dataclass(eq=False)
class _File(MappedOriginal):
    has_changed: bool = False


class _Coded(NamedTuple):
    data: memoryview
    crc: int
    outcome: ChunkRef | bytes  # an equal chunk, or the body of a new frame


class Coder:
    def __init__(self, writer: Writer, written: Source, pipeline: Pipeline, meter: Meter) -> None:
        """`written` reads what `writer` writes."""
        self.changed: list[str] = []  # while they were read, and so left out
        self.neighbours = Neighbours()
        self.chunks = CopyingReader(written)
        self._writer, self._pipeline, self._meter = writer, pipeline, meter
        self._by_content: Recent[ChunkRef] = Recent(60_000)

    def know(self, file_map: FileMap) -> None:
        """Hear of chunks that the archive has already."""
        for ref in map(file_map.ref, range(len(file_map.chunks))):
            self._by_content.put(_content_key(ref.size, ref.crc), ref)

    def add(self, original: Original, finder: TensorFinder) -> None:
        original.look_again()
        name = original.item.name
        if not original.item.size:
            self._writer.record([original.item])
            return
        try:
            with original.reading() as source:
                file_map, streams = divide(source, finder.find(name, source))
        except ChangedError:
            self.changed.append(name)
            return
        file = _File(original, file_map)
        for stream, relatives in zip(streams, self.neighbours.take(name, streams), strict=True):
            self._add_stream(file, stream, relatives)
        self._pipeline.after_those(partial(self._finish, file))

    def _add_stream(self, file: _File, stream: Stream, relatives: Relatives) -> None:
        for index, chunk in enumerate(stream.chunks):
            for relative in relatives:
                if relative and index < len(relative.chunks):
                    self._pipeline.wait_until(partial(relative.written, index))
            job = partial(self._code, file, stream, index, relatives)
            self._pipeline.submit(job, partial(self._store, file, chunk))

    def _code(self, file: _File, stream: Stream, index: int, kin: Relatives) -> _Coded | None:
        try:
            data = file.read_chunk(stream.chunks[index])
        except ChangedError:
            return None
        crc, previous = crc32(data), kin.previous.written(index) if kin.previous else None
        if equal := self._equal_to(data, crc, previous):
            return _Coded(data, crc, equal)
        found = None
        with suppress(CorruptError):  # an archive that is added to may be damaged
            found = self._master(data, stream, index, kin.master)
            found = found or self._earlier(data, stream, previous)
        base, link = found or (None, Link())
        transform, planes = encoder.encode(data, stream.layout(index), base)
        link = link if transform.method.has_base else Link()
        return _Coded(data, crc, pack_chunk(transform, link, len(data), crc, planes))

    def _equal_to(self, data: memoryview, crc: int, likely: ChunkRef | None) -> ChunkRef | None:
        """The checksum only finds a candidate. Its bytes decide."""
        for ref in (likely, self._by_content.get(_content_key(len(data), crc))):
            with suppress(CorruptError):
                is_alike = ref and (ref.size, ref.crc) == (len(data), crc)
                if ref and is_alike and same_bytes(self.chunks.read(ref), data):
                    return ref
        return None

    def _master(
        self, data: memoryview, stream: Stream, index: int, master: Stream | None
    ) -> tuple[encoder.Base, Link] | None:
        if not (stream.dtype and master and master.dtype and (ref := master.written(index))):
            return None
        link = self.chunks.link_of(ref)
        if link.depth >= DEEPEST or ref.size * stream.dtype.word != len(data) * master.dtype.word:
            return None
        base = encoder.Base(self.chunks.read(ref), master.dtype)
        if not encoder.is_cast_of(data, stream.dtype, base):
            return None
        return base, Link(ref, link.depth + 1, link.fork)

    def _earlier(
        self, data: memoryview, stream: Stream, ref: ChunkRef | None
    ) -> tuple[encoder.Base, Link] | None:
        """The previous step's chunk, or if its chain is full, one further back in that chain.

        Each new branch forks one link later than the last. A step further back costs a few per
        cent more, where starting afresh costs many times as much.
        """
        if not (stream.dtype and ref):
            return None
        link = self.chunks.link_of(ref)
        fork = link.fork
        if link.depth >= _DEEPEST_STEP:
            if fork >= _DEEPEST_STEP:
                return None
            while link.base and link.depth > fork:
                ref, link = link.base, self.chunks.link_of(link.base)
            fork += 1
        if ref.size != len(data):
            return None
        return encoder.Base(self.chunks.read(ref), stream.dtype), Link(ref, link.depth + 1, fork)

    def _store(self, file: _File, chunk: int, coded: _Coded | None) -> None:
        self._meter.advance(file.map.ref(chunk).size)
        if coded is None:
            file.has_changed = True
            return
        data, crc, outcome = coded
        if not isinstance(outcome, ChunkRef):
            # An equal chunk may have been written while this one was coded.
            outcome = self._equal_to(data, crc, None) or self._write(outcome, len(data), crc)
        file.map.chunks[chunk] = outcome
        self.chunks.remember(outcome, file, chunk)

    def _write(self, body: bytes, size: int, crc: int) -> ChunkRef:
        ref = ChunkRef(*self._writer.frame(FrameKind.CHUNK, body), size, crc)
        self._by_content.put(_content_key(size, crc), ref)
        return ref

    def _finish(self, file: _File) -> None:
        if file.has_changed:
            self.changed.append(file.original.item.name)
        else:
            span = self._writer.frame(FrameKind.MAP, file.map.pack())
            self._writer.record([file.original.item._replace(map=span)])


def _content_key(size: int, crc: int) -> int:
    return size << 32 | crc
