"""Codes files into an archive: equal chunks once, and the others against their neighbours."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.decoding import CopyingReader, Recent, same_bytes
from tensorkeep.archiving.originals import ChangedError, MappedOriginal, Original
from tensorkeep.archiving.streams import TensorFinder, ValueStream, divide
from tensorkeep.archiving.tka.chunks import DEEPEST, ChunkRef, FileMap, Link, pack_chunk
from tensorkeep.archiving.tka.contents import ArchiveWriter, Item
from tensorkeep.archiving.tka.frames import FrameKind, FrameReader
from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.sources import Source
from tensorkeep.runs.names import StepName, in_natural_order
from tensorkeep.values.coding import encoder
from tensorkeep.values.coding.transforms import WIDTHS

_NUMBER = re.compile(r"[0-9a-f]{16,}|[0-9]+(?:\.[0-9]+)?")  # a long one is some random name
_NO_STEP = (math.inf,)
_StreamsOfFile = dict[int, ValueStream]  # by name and dtype
_DEEPEST_STEP = DEEPEST - 1  # which leaves room for a cast on top


def step_order(item: Item) -> list[tuple[Any, ...]]:
    """A key that sorts the files of each run by step.

    Within one step, larger files come first, so that masters precede their narrower copies.
    Files without a step, such as `last.pt`, follow the others in the order of their times.
    """
    *folders, file = item.name.split("/")
    step = _step_of(file)
    time = item.mtime_ns if step == _NO_STEP else 0
    way = [(_step_of(folder), 0, 0, in_natural_order(folder)) for folder in folders]
    return [*way, (step, -item.size.bit_length(), time, in_natural_order(file))]


def series_of(name: str) -> list[str]:
    """Patterns that the same file of another step may share, the most telling first.

    In `step-20/rank-1.pt`, either number may be the step, and in a name with a metric, several
    change at once. The empty pattern fits any file.
    """
    numbers = list(_NUMBER.finditer(name))[-4:]
    one_free = [f"{name[: each.start()]}*{name[each.end() :]}" for each in numbers]
    one_fixed = [_freed(name[: n.start()]) + n[0] + _freed(name[n.end() :]) for n in numbers]
    return list(dict.fromkeys([*one_free, *one_fixed, _freed(name), name.rpartition("/")[2], ""]))


def _freed(name: str) -> str:
    return _NUMBER.sub("*", name)


def _step_of(name: str) -> tuple[float, ...]:
    return StepName.of(name).counters or _NO_STEP


class Relatives(NamedTuple):
    previous: ValueStream | None  # the same tensor in the neighbouring checkpoint
    master: ValueStream | None  # wider floats, of which it may be a cast


class Neighbours:
    """Its keys are hashes. Two that collide only make for a poor base."""

    def __init__(self) -> None:
        self._by_series: Recent[_StreamsOfFile] = Recent(40_000)  # which counts the streams
        self._by_name: Recent[ValueStream] = Recent(20_000)
        self._by_signs: Recent[ValueStream] = Recent(20_000)

    def take(self, name: str, streams: list[ValueStream]) -> list[Relatives]:
        """Gives the relatives of each stream of a file, which is then a neighbour of later ones."""
        series = [hash(pattern) for pattern in series_of(name)]
        files = [file for file in map(self._by_series.get, series) if file]
        relatives = []
        for stream in streams:
            relatives.append(Relatives(self._previous(stream, files), self._master_of(stream)))
            self._by_name.put(_name_key(stream), stream)
            if stream.dtype and stream.dtype.kind == "float":
                self._by_signs.put(hash((stream.dtype.word, _signs(stream))), stream)
        file = {_name_key(stream): stream for stream in streams}
        for at, key in enumerate(series):
            self._by_series.put(key, file, weight=0 if at else len(streams))
        return relatives

    def _previous(self, stream: ValueStream, files: list[_StreamsOfFile]) -> ValueStream | None:
        key = _name_key(stream)
        found = dict.fromkeys([*(file.get(key) for file in files), self._by_name.get(key)])
        earlier = [each for each in found if each and each.dtype is stream.dtype]
        # The ranks of one step have the same names, so the values have to decide.
        if len(earlier) > 1 and stream.dtype:
            return min(earlier, key=lambda other: _distance(stream, other))
        return earlier[0] if earlier else None

    def _master_of(self, stream: ValueStream) -> ValueStream | None:
        """The wider floats that it may be a cast of. They are found by their equal signs."""
        if not stream.dtype or stream.dtype.kind != "float":
            return None
        signs, wider = _signs(stream), [width for width in WIDTHS if width > stream.dtype.word]
        return next(filter(None, (self._by_signs.get(hash((w, signs))) for w in wider)), None)


def _name_key(stream: ValueStream) -> int:
    return hash((stream.name, stream.dtype))


def _signs(stream: ValueStream) -> tuple[int, bytes]:
    assert stream.dtype
    width = stream.dtype.word
    return stream.size // width, (np.frombuffer(stream.probe, f"<i{width}") < 0).tobytes()


def _distance(a: ValueStream, b: ValueStream) -> float:
    """About the bits that the differences between their probes would take."""
    assert a.dtype
    if a.size != b.size or len(a.probe) != len(b.probe):
        return np.inf
    ours, theirs = (np.frombuffer(each.probe, f"<i{a.dtype.word}") for each in (a, b))
    return float(np.log2(np.abs((ours - theirs).astype(np.float64)) + 1).sum())


@dataclass(eq=False)
class _CodedFile(MappedOriginal):
    has_changed: bool = False


class _Coded(NamedTuple):
    data: memoryview
    crc: int
    outcome: ChunkRef | bytes  # an equal chunk, or the body of a new frame


class Coder:
    def __init__(
        self, writer: ArchiveWriter, written: Source, pipeline: Pipeline, meter: Meter
    ) -> None:
        """`written` reads what `writer` writes."""
        self.changed: list[str] = []  # while they were read, and so left out
        self.neighbours = Neighbours()
        self.chunks = CopyingReader(FrameReader(written))
        self._writer, self._pipeline, self._meter = writer, pipeline, meter
        self._by_content: Recent[ChunkRef] = Recent(60_000)

    def know(self, file_map: FileMap) -> None:
        """Note the chunks of an archived file, so that equal ones are not stored again."""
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
        file = _CodedFile(original, file_map)
        for stream, relatives in zip(streams, self.neighbours.take(name, streams), strict=True):
            self._add_stream(file, stream, relatives)
        self._pipeline.after_those(partial(self._finish, file))

    def _add_stream(self, file: _CodedFile, stream: ValueStream, relatives: Relatives) -> None:
        for index, chunk in enumerate(stream.chunks):
            for relative in relatives:
                if relative and index < len(relative.chunks):
                    self._pipeline.wait_until(partial(relative.written, index))
            job = partial(self._code, file, stream, index, relatives)
            self._pipeline.submit(job, partial(self._store, file, chunk))

    def _code(
        self, file: _CodedFile, stream: ValueStream, index: int, relatives: Relatives
    ) -> _Coded | None:
        try:
            data = file.read_chunk(stream.chunks[index])
        except ChangedError:
            return None
        crc = crc32(data)
        previous = relatives.previous.written(index) if relatives.previous else None
        if equal := self._equal_to(data, crc, previous):
            return _Coded(data, crc, equal)
        found = None
        with suppress(CorruptError):  # an archive that is added to may be damaged
            found = self._master(data, stream, index, relatives.master)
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
        self, data: memoryview, stream: ValueStream, index: int, master: ValueStream | None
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
        self, data: memoryview, stream: ValueStream, ref: ChunkRef | None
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

    def _store(self, file: _CodedFile, chunk: int, coded: _Coded | None) -> None:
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

    def _finish(self, file: _CodedFile) -> None:
        if file.has_changed:
            self.changed.append(file.original.item.name)
        else:
            span = self._writer.frame(FrameKind.MAP, file.map.pack())
            self._writer.record([file.original.item._replace(map=span)])


def _content_key(size: int, crc: int) -> int:
    return size << 32 | crc
