"""A remote file as a source: few requests, whether it is skimmed, streamed or loaded."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tensorkeep.errors import CorruptError
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all

if TYPE_CHECKING:
    from tensorkeep.remote.connection import Connection

EDGE = 256 << 10  # fetched at either end of a file, where formats keep their structure
_LEAST = 64 << 10
_MOST_AHEAD = 16 << 20
_PIECE = 4 << 20  # of what is read ahead, for one request

Fetch = Callable[[int, int], bytes]  # from start to end; gives at least one byte, or raises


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
        connection: Connection,
        folder: Folder,
        head: bytes = b"",
    ) -> None:
        super().__init__(name, size)
        self.folder = folder
        self.workers = connection.workers
        self._fetch = fetch
        self._connection = connection
        self._key = object()
        self._run = (0, 0, 0)  # the thread that read last, and the span that it has read in order
        if head:
            connection.cache.add(self._key, 0, memoryview(head))

    def close(self) -> None:
        super().close()
        self._connection.cache.forget(self._key)

    def _read_some(self, offset: int, out: memoryview) -> int:
        ahead = self._ahead(offset, len(out))
        data = self._connection.cache.find(self._key, offset)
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
            self._run = (0, 0, 0)
            return 0
        reader = threading.get_ident()
        last_reader, start, end = self._run
        if reader != last_reader or not start <= offset <= end + self.gap_bytes:
            start = offset
        self._run = (reader, start, offset + size)
        return min(offset - start, _MOST_AHEAD)

    def _fetch_around(self, offset: int, size: int) -> memoryview:
        start = min(offset, max(self.size - EDGE, 0))
        end = self.size if start < offset else min(offset + size, self.size)
        window = memoryview(bytearray(end - start))
        pieces = [(start + at, window[at : at + _PIECE]) for at in range(0, len(window), _PIECE)]
        run_all((partial(fetch_into, self._fetch, *piece) for piece in pieces), self.workers)
        self._connection.cache.add(self._key, start, window)
        return window[offset - start :]


def fetch_into(fetch: Fetch, offset: int, out: memoryview) -> None:
    while out:
        data = fetch(offset, offset + len(out))
        out[: len(data)] = data
        offset, out = offset + len(data), out[len(data) :]


def changed() -> CorruptError:
    return CorruptError(
        "the file has been replaced or removed since it was opened", "Open it again"
    )
