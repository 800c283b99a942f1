"""An archive as the files that it holds, read in place by decoding only the chunks needed."""

from __future__ import annotations

import errno
import os
import shlex
import threading
from collections import OrderedDict
from functools import partial

from tensorkeep.archiving.tka import frames
from tensorkeep.archiving.tka.chunks import (
    MOST_BYTES,
    MOST_OPEN,
    ChunkPart,
    ChunkReader,
    ChunkRef,
    FileMap,
)
from tensorkeep.archiving.tka.contents import EXTRACT_THE_REST, Item, TkaContents
from tensorkeep.core.report import count_text
from tensorkeep.errors import CorruptError
from tensorkeep.files import places
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.files.threads import run_all
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.archive_folder import Archive, ArchiveFolder, Member

matches = frames.matches


def read(source: Source, options: ReadOptions) -> ArchiveFolder:
    return ArchiveFolder.of(TkaArchive(TkaContents(source)))


_CACHE_BYTES = MOST_OPEN * MOST_BYTES
_MOST_CACHED = 1024
_MOST_SOUND = 1 << 20


class TkaArchive(Archive):
    def __init__(self, contents: TkaContents) -> None:
        contents.check_expansion(contents.items.values())
        super().__init__(contents.source, _members(contents))
        self.contents, self.damage = contents, contents.damage
        self._cache = ChunkCache(ChunkReader(contents.frames))

    def open(self, name: str) -> Source:
        item = self.contents.items.get(name)
        if not (item and item.is_file):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        if not item.size:
            return MemorySource(b"", name)
        return MemberFile(name, self.contents.map_of(item), self._cache)

    def verify(self, name: str) -> bool:
        if (item := self.contents.items[name]).size:
            file_map = self.contents.map_of(item)
            refs = map(file_map.ref, range(len(file_map.chunks)))
            run_all((partial(self._cache.verify, ref) for ref in refs), self.source.workers)
        return True

    def find_damage(self) -> dict[str, CorruptError]:
        found = {}
        for name in self.contents.items:
            try:
                self.verify(name)
            except CorruptError as error:
                found[name] = error.with_traceback(None)
        if not (found or self.damage) and (harmless := self._harmless_damage()):
            found[""] = CorruptError(f"{harmless}, so no file is lost", copy_advice(self.source))
        return found

    def _harmless_damage(self) -> str | None:
        """It still shows that the disk or the transfer is failing, and it uses up parity."""
        bad = self._first_bad_frame()
        if healed := healed_text(self.contents):
            return healed
        return None if bad is None else f"it is damaged at byte {bad:,}, which no file needs"

    def _first_bad_frame(self) -> int | None:
        reader, kind = self.contents.frames, None
        for kind, span in reader.scan():
            if kind is None:
                return span.offset
            try:
                if not self._cache.has_decoded(span.offset):
                    reader.frame(span, kind)
            except CorruptError:
                return span.offset
        return None if kind == frames.FrameKind.END else self.source.size


def healed_text(contents: TkaContents) -> str | None:
    if not (healed := contents.frames.healed):
        return None
    sectors = count_text(len(healed), "damaged sector")
    return f"parity has healed {sectors}, starting at byte {healed[0]:,}"


def copy_advice(archive: Source) -> str:
    """The copy goes beside a local archive, and otherwise into the current folder."""
    name = archive.name if archive.path else places.base_name(archive.name)
    paths = archive.name, f"{name.removesuffix('.tka')}.sound.tka"
    old, new = (shlex.quote(f"./{path}" if path.startswith("-") else path) for path in paths)
    return f"Get a sound copy with `tensorkeep archive {old} -o {new}`"


def _members(contents: TkaContents) -> dict[str, Member]:
    return {
        item.name: Member(item.size, item.mtime_ns / 1e9, _link_to(item), checksummed=True)
        for item in contents.items.values()
        if not item.is_folder
    }


def _link_to(item: Item) -> str | None:
    """The target of a symlink. One that leads out of the archive gets the top folder."""
    return (item.target_inside or ".") if item.is_link else None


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
        archive = cache.reader.frames.source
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

    def _copy(self, chunk: int, parts: list[ChunkPart], start: int, out: memoryview) -> None:
        ref = self._map.ref(chunk)
        data = self._cache.read(ref, keep=sum(part.size for part in parts) < ref.size)
        for offset, position, size in parts:
            out[position - start : position - start + size] = data[offset : offset + size]
