"""What `filecache::`, `simplecache::` and `blockcache::` keep on the local disk.

fsspec finds its copy of a file by the file's name, and so goes on serving it after the file is
replaced. We use its folders, but name each block after the version that it is from.
"""

from __future__ import annotations

import hashlib
import os
import threading
from contextlib import suppress
from typing import Any

from tensorkeep.files import system
from tensorkeep.files.atomic import write_path
from tensorkeep.remote.source import Fetch, fetch_into

_BLOCK = 4 << 20
_SAMPLE = 64 << 10


class DiskCache:
    def __init__(self, caching_fs: Any) -> None:
        self._fs = caching_fs

    def around(self, url: str, version: object, size: int, fetch: Fetch) -> Fetch:
        """`fetch`, for the blocks that are not on the disk yet."""
        # Some stores tell time in whole seconds. The end of a zip has every record's checksum.
        end = bytearray(min(size, _SAMPLE))
        fetch_into(fetch, size - len(end), memoryview(end))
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
            fetch_into(self._fetch, number * _BLOCK, block)
            self._keep(name, block)
        return bytes(block[skip : skip + end - start])

    def _keep(self, name: str, block: memoryview) -> None:
        with suppress(OSError):  # a full or read-only cache costs only time
            system.make_folders(self._folders[-1])
            with write_path(os.path.join(self._folders[-1], name), durable=True) as sink:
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
