"""Decodes whole files on all cores, to extract them or to compare them with their originals."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.originals import ChangedError, MappedOriginal, Original, Originals
from tensorkeep.archiving.tka.chunks import DEEPEST, ChunkReader, ChunkRef, FileMap
from tensorkeep.archiving.tka.contents import Item, TkaContents
from tensorkeep.archiving.tka.frames import FrameReader
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.sources import Source

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Holds at least the last `count` entries, and at most twice as many."""

    def __init__(self, count: int) -> None:
        self._count, self._used = count, 0
        self._newer: dict[int, Value] = {}
        self._older: dict[int, Value] = {}

    def get(self, key: int) -> Value | None:
        return self._newer.get(key) or self._older.get(key)

    def put(self, key: int, value: Value, weight: int = 1) -> None:
        """The entry counts as `weight` of them."""
        if weight and self._used >= self._count:
            self._older, self._newer, self._used = self._newer, {}, 0
        self._newer[key] = value
        self._used += weight


class Copy(Protocol):
    """An original, or an extracted file."""

    def read_chunk(self, chunk: int) -> memoryview:
        """By its number in the file's map."""


class CopyingReader(ChunkReader):
    """Reads a chunk from a plain file that is known to hold it, which is quicker than decoding."""

    def __init__(self, frames: FrameReader) -> None:
        super().__init__(frames)
        self._copies: Recent[tuple[Copy, int]] = Recent(150_000)

    def remember(self, ref: ChunkRef, copy: Copy, chunk: int) -> None:
        self._copies.put(ref.offset, (copy, chunk))

    def read(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        if found := self._copies.get(ref.offset):
            copy, chunk = found
            with suppress(OSError, TensorkeepError):  # it may have been changed or removed since
                data = copy.read_chunk(chunk)
                if (len(data), crc32(data)) == (ref.size, ref.crc):
                    return data
        return self.decode(ref, deepest)


def checksum_of(source: Source) -> int:
    crc, buffer = 0, np.empty(CHUNK, np.uint8).data
    for offset in range(0, source.size, CHUNK):
        source.read_into(offset, piece := buffer[: source.size - offset])
        crc = crc32(piece, crc)
    return crc


def same_bytes(a: memoryview, b: memoryview) -> bool:
    """Comparing the views themselves takes thirty times as long, and stops other threads."""
    return bool(np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)))


class Decoded(NamedTuple):
    map: FileMap
    chunk: int
    data: memoryview


_Result = tuple[Item, Decoded | CorruptError | None]  # None for an empty file


class Decoder:
    """To have a chunk decoded only once, tell `chunks.remember` where it can be read again."""

    def __init__(self, contents: TkaContents, meter: Meter, *, by_position: bool) -> None:
        """With `by_position`, a file's chunks come as they begin in it, and not as written."""
        self.chunks = CopyingReader(contents.frames)
        self._contents, self._meter, self._by_position = contents, meter, by_position

    def files(self, items: Iterable[Item]) -> Generator[tuple[Item, Iterator[Decoded]]]:
        """In the order in which they were written, so bases first. Close this to end its threads.

        Going through the chunks of a damaged file raises `CorruptError`, and the next file follows.
        """
        with Pipeline(self._contents.source.workers) as pipeline:
            results = pipeline.results(self._jobs(items))
            for item, group in groupby(results, lambda result: result[0]):
                yield item, self._checked(group)

    def _jobs(self, items: Iterable[Item]) -> Iterator[Callable[[], _Result]]:
        for item in sorted(items, key=lambda item: item.map or (0, 0)):
            if not item.size:
                yield partial(_known_result, item, None)
                continue
            try:
                file_map = self._contents.map_of(item)
            except CorruptError as error:
                yield partial(_known_result, item, error)
                continue
            order = file_map.by_position() if self._by_position else range(len(file_map.chunks))
            for chunk in order:
                yield partial(self._decode, item, file_map, chunk)

    def _decode(self, item: Item, file_map: FileMap, chunk: int) -> _Result:
        ref = file_map.ref(chunk)
        self._meter.advance(ref.size)
        try:
            return item, Decoded(file_map, chunk, self.chunks.read(ref))
        except CorruptError as error:
            return item, error

    def _checked(self, results: Iterator[_Result]) -> Iterator[Decoded]:
        for _, result in results:
            if isinstance(result, CorruptError):
                raise result
            if result:
                yield result


def _known_result(item: Item, outcome: CorruptError | None) -> _Result:
    return item, outcome


class ReadBack(NamedTuple):
    equal: set[str]  # the original is the archived file, or begins with it
    damaged: dict[str, str]  # why the archived file cannot be decoded


def compare(
    contents: TkaContents, items: list[Item], originals: Originals, meter: Meter
) -> ReadBack:
    """No item may be larger than its original."""
    found, decoder = ReadBack(set(), {}), Decoder(contents, meter, by_position=False)
    with closing(decoder.files(items)) as files:
        for item, decoded in files:
            try:
                if _is_equal(originals.by_name[item.name], decoded, decoder.chunks):
                    found.equal.add(item.name)
            except CorruptError as error:
                found.damaged[item.name] = error.cause
    return found


def _is_equal(original: Original, decoded: Iterator[Decoded], chunks: CopyingReader) -> bool:
    """It goes on after a difference, so that damage shows too."""
    copy, differences = None, 0
    for file_map, chunk, data in decoded:
        copy = copy or MappedOriginal(original, file_map)
        with suppress(ChangedError):
            if same_bytes(copy.read_chunk(chunk), data):
                chunks.remember(file_map.ref(chunk), copy, chunk)
                continue
        differences += 1
    return not differences
