"""A remote file as a source: few requests, whether it is skimmed, streamed or loaded."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensorkeep.errors import CorruptError
from tensorkeep.files import system
from tensorkeep.files.commit import Terms, write_path
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all

EDGE = 256 << 10  # fetched at either end of a file, where formats keep their structure
_LEAST = 64 << 10
_MOST_AHEAD = 16 << 20
_PIECE = 4 << 20  # of what is read ahead, for one request

Fetch = Callable[[int, int], bytes]  # from start to end; gives at least one byte, or raises
_MOST_BYTES = 32 << 20
_MOST_RANGES = 64
_BLOCK = 4 << 20
_SAMPLE = 64 << 10


class RemoteSource(Source):
    """One version of a remote file. `fetch` raises `changed()` when it finds another."""

    slow = True
    request_bytes = 8 << 20
    gap_bytes = 256 << 10

    def __init__(
        self,
        name: str,
        size: int,
        fetch: Fetch,
        cache: MemoryCache,
        workers: int,
        folder: Folder,
        head: bytes = b"",
    ) -> None:
        super().__init__(name, size)
        self.folder = folder
        self.workers = workers
        self._fetch = fetch
        self._cache = cache
        self._key = object()
        self._streak = (0, 0, 0)  # the thread that read last, and the span that it read in order
        if head:
            cache.add(self._key, 0, memoryview(head))

    def close(self) -> None:
        super().close()
        self._cache.forget(self._key)

    def _read_some(self, offset: int, out: memoryview) -> int:
        ahead = self._ahead(offset, len(out))
        data = self._cache.find(self._key, offset)
        if data is None and len(out) >= max(ahead, EDGE):
            data = memoryview(self._fetch(offset, offset + min(len(out), self.request_bytes)))
        elif data is None:
            data = self._fetch_around(offset, max(len(out), ahead, _LEAST if offset else EDGE))
        count = min(len(data), len(out))
        out[:count] = data[:count]
        return count

    def _ahead(self, offset: int, size: int) -> int:
        """How much to fetch for one thread that reads in order: as much as it has read so far.

        So at most half of what is fetched is wasted. Reads that are already large or parallel
        get nothing extra.
        """
        if size > _PIECE:
            self._streak = (0, 0, 0)
            return 0
        reader = threading.get_ident()
        last_reader, start, end = self._streak
        if reader != last_reader or not start <= offset <= end + self.gap_bytes:
            start = offset
        self._streak = (reader, start, offset + size)
        return min(offset - start, _MOST_AHEAD)

    def _fetch_around(self, offset: int, size: int) -> memoryview:
        start = min(offset, max(self.size - EDGE, 0))
        end = self.size if start < offset else min(offset + size, self.size)
        window = memoryview(bytearray(end - start))
        pieces = [(start + at, window[at : at + _PIECE]) for at in range(0, len(window), _PIECE)]
        run_all((partial(_fetch_into, self._fetch, *piece) for piece in pieces), self.workers)
        self._cache.add(self._key, start, window)
        return window[offset - start :]


def _fetch_into(fetch: Fetch, offset: int, out: memoryview) -> None:
    while out:
        data = fetch(offset, offset + len(out))
        out[: len(data)] = data
        offset, out = offset + len(data), out[len(data) :]


def changed() -> CorruptError:
    return CorruptError(
        "the file has been replaced or removed since it was opened", "Open it again"
    )


class _CachedRange(NamedTuple):
    file: object
    start: int
    data: memoryview


class MemoryCache:
    """Recently fetched ranges, within a fixed amount of memory."""

    def __init__(self) -> None:
        self._ranges: list[_CachedRange] = []  # the most recently used is last
        self._locks: dict[int, threading.Lock] = {}

    @property
    def _lock(self) -> threading.Lock:
        """A forked child must not wait on its parent's lock."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def find(self, file: object, offset: int) -> memoryview | None:
        """Some bytes of `file` from `offset` on."""
        with self._lock:
            for at in reversed(range(len(self._ranges))):
                owner, start, data = self._ranges[at]
                if owner is file and start <= offset < start + len(data):
                    self._ranges.append(self._ranges.pop(at))
                    return data[offset - start :]
        return None

    def add(self, file: object, start: int, data: memoryview) -> None:
        with self._lock:
            self._ranges.append(_CachedRange(file, start, data))
            del self._ranges[:-_MOST_RANGES]
            while sum(len(kept.data) for kept in self._ranges) > _MOST_BYTES:
                del self._ranges[0]

    def forget(self, file: object) -> None:
        with self._lock:
            self._ranges = [kept for kept in self._ranges if kept.file is not file]


class DiskCache:
    """What `filecache::`, `simplecache::` and `blockcache::` keep on the local disk.

    fsspec finds its copy of a file by the file's name, and so goes on serving it after the file is
    replaced. We use its folders, but name each block after the version that it is from.
    """

    def __init__(self, caching_fs: Any) -> None:
        self._fs = caching_fs

    def around(self, url: str, version: object, size: int, fetch: Fetch) -> Fetch:
        """`fetch`, for the blocks that are not on the disk yet."""
        # Some stores tell time in whole seconds. The end of a zip has every record's checksum.
        end = bytearray(min(size, _SAMPLE))
        _fetch_into(fetch, size - len(end), memoryview(end))
        prefix = _digest(repr((version, size)).encode() + end)
        folders = self._folders(url)
        _remove_blocks(folders[-1], keep=prefix)
        return _Blocks(folders, prefix, size, fetch).fetch

    def forget(self, url: str, path: str) -> None:
        """Drop our copy of a file, and the one that `fsspec.open` would serve."""
        _remove_blocks(self._folders(url)[-1])
        with suppress(OSError):
            system.unlink(os.path.join(self._fs.storage[-1], self._fs.hash_name(path)))

    def _folders(self, url: str) -> list[str]:
        """As in fsspec, all are read and only the last is written."""
        name = f"tensorkeep-{_digest(url.encode(errors='replace'))}"
        return [os.path.join(storage, name) for storage in self._fs.storage]


class _Blocks:
    """One version of one file."""

    def __init__(self, folders: list[str], prefix: str, size: int, fetch: Fetch) -> None:
        self._folders, self._prefix, self._size, self._fetch = folders, prefix, size, fetch
        self._locks: dict[tuple[int, int], threading.Lock] = {}

    def fetch(self, start: int, end: int) -> bytes:
        number, skip = divmod(start, _BLOCK)
        name, size = f"{self._prefix}-{number}", min(_BLOCK, self._size - number * _BLOCK)
        # Neighbouring ranges share a block. A forked child must not wait on its parent's locks.
        with self._locks.setdefault((os.getpid(), number), threading.Lock()):
            for folder in self._folders:
                with suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                    if os.fstat(file.fileno()).st_size == size:
                        file.seek(skip)
                        return file.read(end - start)
            block = memoryview(bytearray(size))
            _fetch_into(self._fetch, number * _BLOCK, block)
            self._keep(name, block)
        return bytes(block[skip : skip + end - start])

    def _keep(self, name: str, block: memoryview) -> None:
        with suppress(OSError):  # a full or read-only cache costs only time
            system.make_folders(self._folders[-1])
            with write_path(os.path.join(self._folders[-1], name), Terms(durable=True)) as sink:
                sink.write(block)


def _remove_blocks(folder: str, keep: str | None = None) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if not name.startswith(".") and name.partition("-")[0] != keep:
                system.unlink(os.path.join(folder, name))
        if keep is None:
            system.remove_empty_folder(folder)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
