"""A file in an archive as a source, which decodes only the chunks that are read."""

from __future__ import annotations

import threading
from collections import OrderedDict
from functools import partial

from tensorkeep.archiving.tka.chunks import MOST_BYTES, ChunkReader, ChunkRef
from tensorkeep.archiving.tka.contents import EXTRACT_THE_REST
from tensorkeep.archiving.tka.file_map import MOST_OPEN, FileMap, Part
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all

_CACHE_BYTES = MOST_OPEN * MOST_BYTES
_MOST_CACHED = 1024
_MOST_SOUND = 1 << 20


class ChunkCache:
    """Keeps the chunks that were last read in part, since the next read often wants more of one."""

    def __init__(self, reader: ChunkReader) -> None:
        self.reader = reader
        self._kept: OrderedDict[ChunkRef, memoryview] = OrderedDict()
        self._size = 0
        self._sound: dict[int, int] = {}  # by offset, the hash of each that was decoded
        self._lock = threading.Lock()

    def read(self, ref: ChunkRef, *, keep: bool) -> memoryview:
        with self._lock:
            if (data := self._kept.get(ref)) is not None:
                self._kept.move_to_end(ref)
                return data
        data = self.reader.read(ref)
        with self._lock:
            if len(self._sound) < _MOST_SOUND:
                self._sound[ref.offset] = hash(ref)
            if keep and ref not in self._kept:
                self._kept[ref] = data
                self._size += ref.size
            while self._size > _CACHE_BYTES or len(self._kept) > _MOST_CACHED:
                self._size -= self._kept.popitem(last=False)[0].size
        return data

    def has_decoded(self, offset: int) -> bool:
        return offset in self._sound

    def verify(self, ref: ChunkRef) -> None:
        if self._sound.get(ref.offset) != hash(ref):
            self.read(ref, keep=False)


class MemberFile(Source):
    request_bytes = MOST_BYTES  # a whole number of chunks, for values of any width

    def __init__(self, name: str, file_map: FileMap, cache: ChunkCache) -> None:
        super().__init__(name, file_map.size)
        archive = cache.reader.source
        self.stored_size = min(self.size, archive.stored_size)
        self.slow, self.workers = archive.slow, archive.workers
        self._map, self._cache = file_map, cache

    def _read_some(self, offset: int, out: memoryview) -> int:
        out = out[: 16 * MOST_BYTES]
        chunks = self._map.within(offset, offset + len(out))
        jobs = (partial(self._copy, *each, offset, out) for each in chunks.items())
        try:
            run_all(jobs, self.workers if self.slow else 1)
        except CorruptError as error:
            raise type(error)(error.cause, error.advice or EXTRACT_THE_REST) from None
        return len(out)

    def _copy(self, chunk: int, parts: list[Part], start: int, out: memoryview) -> None:
        ref = self._map.ref(chunk)
        data = self._cache.read(ref, keep=sum(part.size for part in parts) < ref.size)
        for offset, position, size in parts:
            out[position - start : position - start + size] = data[offset : offset + size]
