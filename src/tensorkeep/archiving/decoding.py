"""The one loop that decodes whole files on all cores, to extract them or to compare them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from tensorkeep.archiving.copies import CopyingReader
from tensorkeep.archiving.pipeline import Pipeline
from tensorkeep.archiving.tka.contents import Contents
from tensorkeep.archiving.tka.file_map import FileMap
from tensorkeep.archiving.tka.listing import Item
from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError


class Decoded(NamedTuple):
    map: FileMap
    chunk: int
    data: memoryview


_Result = tuple[Item, Decoded | CorruptError | None]  # None for an empty file


class Decoder:
    """Tell its `chunks` where each decoded chunk can be read again, and each is decoded once."""

    def __init__(self, contents: Contents, meter: Meter, *, by_position: bool) -> None:
        """With `by_position`, a file's chunks come as they begin in it, and not as written."""
        self.chunks = CopyingReader(contents.source)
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
            try:
                file_map = self._contents.map_of(item) if item.size else None
            except CorruptError as error:
                yield partial(_same, item, error)
                continue
            if file_map is None:
                yield partial(_same, item, None)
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


def _same(item: Item, outcome: CorruptError | None) -> _Result:
    return item, outcome
