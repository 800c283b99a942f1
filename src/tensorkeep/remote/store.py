"""A file or folder in any store that fsspec knows. S3 and the web refine this."""

from __future__ import annotations

import errno
import glob
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from tensorkeep.files import urls
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all
from tensorkeep.remote.connection import Connection, translated
from tensorkeep.remote.source import Fetch, RemoteSource, changed

Info = dict[str, Any]  # as fsspec describes a file

# Each store has its own word for what tells two versions of a file apart.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash", "sha", "CRC", "fileId"),
    *("mtime", "modify", "last_modified", "modificationTime", "created"),
)


@dataclass
class Store:
    connection: Connection
    url: str = field(repr=False)  # it may hold credentials
    path: str = field(repr=False)  # as the file system spells it

    @property
    def name(self) -> str:
        return urls.shown(self.url)

    @property
    def fs(self) -> Any:
        return self.connection.fs

    @contextmanager
    def accessing(self) -> Iterator[None]:
        """Surrounds every use of the file system."""
        with translated(self.url), self.connection.exclusive():
            yield

    def child(self, name: str) -> Store:
        path = f"{self.path.rstrip('/')}/{name}" if self.path else name
        return replace(self, url=urls.join(self.url, name), path=path)

    def parent(self) -> Store:
        return replace(self, url=urls.split(self.url)[0], path=self.fs._parent(self.path))

    def is_same(self, other: Store) -> bool:
        return bool(self.fs == other.fs and self.path == other.path)

    def info(self) -> Info | None:
        """What the store says of the file now, if it is there."""
        with suppress(FileNotFoundError), self.accessing():
            return self._info()
        return None

    @staticmethod
    def is_version(info: Info | None, other: Info | None) -> bool:
        """Whether two answers of `info` describe the same file, as far as the store can tell."""
        if info is None or other is None:
            return info is other
        return all(info.get(name) == other.get(name) for name in ("size", *_VERSION_FIELDS))

    def exists(self) -> bool:
        return self._type() is not None

    def as_folder(self) -> Folder | None:
        return RemoteFolder(self) if self._type() == "directory" else None

    def names(self) -> list[str]:
        with self.accessing():
            self._forget_listings()
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        # A console that makes a "folder" leaves an empty object of the folder's own name.
        return sorted(path.rpartition("/")[2] for path in paths - {self.path.rstrip("/")})

    def entries(self) -> list[Entry]:
        with self.accessing():
            self._forget_listings()
            listed = self.fs.ls(self.path, detail=True)
        found = []
        for info in listed:
            if (path := info["name"].rstrip("/")) != self.path.rstrip("/"):
                name = path.rpartition("/")[2]
                is_link = info["type"] == "link"
                found.append(_entry(name, (self.child(name).info() or info) if is_link else info))
        return sorted(found, key=lambda entry: entry.name)

    def make_folder(self) -> None:
        with self.accessing():
            self.fs.makedirs(self.path, exist_ok=True)

    def remove(self, *, folder: bool) -> None:
        """Never through `fs.rm`, which takes `*` and `[` in a name for a pattern."""
        kind = self._type()
        if kind == "directory" and not folder:
            raise self._not_a_file()
        if kind == "directory":
            self._remove_folder()
        elif kind:
            self._remove_file(self.path)
            self._forget_copies()

    def open(self) -> Source:
        with self.accessing():
            info = self._info()
        if info["type"] == "directory":
            raise self._not_a_file()
        version = [str(info[name]) for name in _VERSION_FIELDS if info.get(name) is not None]
        return self._source(info["size"], version, partial(self._fetch, info))

    @contextmanager
    def write(self) -> Iterator[Sink]:
        old = None
        with suppress(PermissionError):  # a job may be allowed only to write
            old = self.info()
        # An object store would take a file of a folder's name, and it would hide the folder.
        if self.url.endswith("/") or (old and old["type"] == "directory"):
            raise self._not_a_file()
        try:
            with self._write(old) as sink:
                yield sink
        finally:
            self._forget_copies()

    def _write(self, old: Info | None) -> AbstractContextManager[Sink]:
        from tensorkeep.remote.commit import write_and_confirm

        return write_and_confirm(self, old)

    def _source(self, size: int, version: object, fetch: Fetch, head: bytes = b"") -> Source:
        """Without a `version`, nothing could tell when a copy on the disk is out of date."""
        if version and (disk_cache := self.connection.disk_cache):
            fetch = disk_cache.around(urls.split_caches(self.url)[1], version, size, fetch)
        folder = RemoteFolder(self.parent())
        source = RemoteSource(self.name, size, fetch, self.connection, folder, head)
        source.version = version
        return source

    def _forget_copies(self) -> None:
        if disk_cache := self.connection.disk_cache:
            disk_cache.forget(urls.split_caches(self.url)[1], self.path)

    def _forget_listings(self) -> None:
        """fsspec would answer from old listings for ever."""
        self.fs.invalidate_cache(self.path)
        self.fs.invalidate_cache(self.fs._parent(self.path))

    def _info(self) -> Info:
        self._forget_listings()
        return self.fs.info(self.path)  # type: ignore[no-any-return]

    def _type(self) -> str | None:
        return info["type"] if (info := self.info()) else None

    def _fetch(self, opened: Info, start: int, end: int) -> bytes:
        """A range does not say which version it is from, so ask afterwards."""
        with suppress(FileNotFoundError), self.accessing():
            data: bytes = self.fs.cat_file(self.path, start=start, end=end)
            if self.is_version(self._info(), opened):
                if len(data) != end - start:
                    raise OSError(errno.EIO, f"Asked for {end - start:,} bytes, got {len(data):,}")
                return data
        raise changed()

    def _remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError), self.accessing():
            try:
                self.fs.rm_file(path)
            except NotImplementedError:  # DBFS has only an `rm` of its own, without patterns
                self.fs.rm(path)

    def _remove_folder(self) -> None:
        with self.accessing():
            found = self.fs.find(self.path, withdirs=True, detail=True)
        folders = {path for path, info in found.items() if info["type"] == "directory"}
        files = found.keys() - folders
        run_all((partial(self._remove_file, path) for path in files), self.connection.workers)
        for path in sorted({self.path, *folders}, reverse=True):
            with suppress(FileNotFoundError), self.accessing():
                self._remove_empty_folder(path)

    def _remove_empty_folder(self, path: str) -> None:
        from fsspec import AbstractFileSystem

        # WebHDFS and DBFS inherit an `rmdir` that does nothing.
        has_rmdir = type(self.fs).rmdir is not AbstractFileSystem.rmdir
        if not has_rmdir and not glob.has_magic(path) and self.fs.isdir(path):
            self.fs.rm(path)
        else:
            self.fs.rmdir(path)

    def _not_a_file(self) -> OSError:
        return IsADirectoryError(errno.EISDIR, "The URL names a folder, not a file", self.name)


class RemoteFolder(Folder):
    def __init__(self, store: Store) -> None:
        super().__init__(store.name)
        self._store = store

    def names(self) -> list[str]:
        return self._store.names()

    def entries(self) -> list[Entry]:
        return self._store.entries()

    def _child(self, name: str) -> Folder:
        return RemoteFolder(self._store.child(name))

    def _open(self, name: str) -> Source:
        return self._store.child(name).open()


def _entry(name: str, info: Info) -> Entry:
    if info["type"] == "directory":
        return Entry(name, "folder")
    if info["type"] != "file":
        return Entry(name, "other")
    return Entry(name, "file", info["size"] or 0, _modified(info))


def _modified(info: Info) -> float | None:
    if milliseconds := info.get("modificationTime"):  # WebHDFS
        return float(milliseconds) / 1000
    for name in ("LastModified", "last_modified", "mtime", "created"):
        if isinstance(time := info.get(name), datetime):
            return time.timestamp()
        if isinstance(time, int | float):
            return time
    return None
