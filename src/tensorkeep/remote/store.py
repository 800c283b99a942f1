"""A file or folder in any store that fsspec knows. S3 and the web refine this."""

from __future__ import annotations

import errno
import glob
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from tensorkeep.files import urls
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all
from tensorkeep.files.versions import ABSENT, Version, superseded
from tensorkeep.remote.connection import Connection
from tensorkeep.remote.source import Fetch, RemoteSource, changed

Info = dict[str, Any]  # as fsspec describes a file

# Each store has its own word for what tells two versions of a file apart.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "blob_id", "xet_hash", "sha", "CRC", "fileId"),
    *("mtime", "modify", "last_modified", "modificationTime", "created"),
)
_TAIL = 64 << 10  # by which a written file is recognised
_COPY_SECONDS = 60  # to wait for a copy, and more for a large one
_SLOWEST_COPY = 5 << 20  # bytes a second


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
        with self.connection.translating(self.url), self.connection.exclusive():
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

    def version(self) -> Version:
        if (info := self.info()) is None or info["type"] != "directory":
            return version_in(info)
        with self.accessing():
            found = self.fs.find(self.path, detail=True)
        return Version(inside=tuple((path, version_in(found[path])) for path in sorted(found)))

    def require_version(self, expected: Version | None) -> None:
        if expected is not None and self.version() != expected:
            raise superseded(self.name)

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
    def write(self, expected: Version | None) -> Iterator[Sink]:
        old = None
        with suppress(PermissionError):  # a job may be allowed only to write
            old = self.info()
        # An object store would take a file of a folder's name, and it would hide the folder.
        if self.url.endswith("/") or (old and old["type"] == "directory"):
            raise self._not_a_file()
        try:
            with self._write(old, expected) as sink:
                yield sink
        finally:
            self._forget_copies()

    @contextmanager
    def _write(self, old: Info | None, expected: Version | None) -> Iterator[Sink]:
        """Write under a temporary name, move, and confirm. `old` describes the file there now."""
        draft = self.parent().child(f".tensorkeep-{secrets.token_hex(8)}.tmp")
        try:
            sink = StoreSink(self, draft.path)
            try:
                yield sink
            except BaseException:
                with suppress(OSError):
                    sink.close()
                raise
            sink.close()
            if (found := draft.info()) is None or found["size"] not in (sink.size, None):
                raise self._not_stored()
            self.require_version(expected)
        except BaseException:
            _discard(draft)
            raise
        _Commit(self, old, draft, sink).publish()

    def _source(self, size: int, version: object, fetch: Fetch, head: bytes = b"") -> Source:
        """Without a `version`, nothing could tell when a copy on the disk is out of date."""
        if version and (disk_cache := self.connection.disk_cache):
            fetch = disk_cache.around(urls.split_caches(self.url)[1], version, size, fetch)
        folder = RemoteFolder(self.parent())
        cache, workers = self.connection.cache, self.connection.workers
        source = RemoteSource(self.name, size, fetch, cache, workers, folder, head)
        source.version = version
        return source

    def _forget_copies(self) -> None:
        if disk_cache := self.connection.disk_cache:
            disk_cache.forget(urls.split_caches(self.url)[1], self.path)

    def _forget_listings(self) -> None:
        """Drop fsspec's cached listings, which it would otherwise serve for ever."""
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
            if version_in(self._info()) == version_in(opened):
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
        # WebHDFS and DBFS inherit an `rmdir` that does nothing.
        if not _implements(self.fs, "rmdir") and not glob.has_magic(path) and self.fs.isdir(path):
            self.fs.rm(path)
        else:
            self.fs.rmdir(path)

    def _not_a_file(self) -> OSError:
        return IsADirectoryError(errno.EISDIR, "The URL names a folder, not a file", self.name)

    def _not_stored(self) -> OSError:
        message = "The store reported success, but does not have the new file. Save it again"
        return OSError(errno.EIO, message, self.name)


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


class StoreSink(Sink):
    """An fsspec file. It keeps its last bytes, by which the file is known when it is read back."""

    def __init__(self, target: Store, path: str) -> None:
        self._target = target  # which errors name
        self.size, self.tail = 0, b""
        with target.accessing():
            self.file = target.fs.open(path, "wb")

    def write(self, data: memoryview) -> None:
        with self._target.accessing():
            self.file.write(bytes(data))
        self.size += len(data)
        self.tail = (self.tail + data[-_TAIL:])[-_TAIL:]

    def close(self) -> None:
        with self._target.accessing():
            self.file.close()

    def read_tail(self, file: Store, end: int) -> bytes:
        """The bytes of `file` before `end`, to compare with `tail`."""
        with self._target.accessing():
            return file.fs.cat_file(file.path, start=max(end - _TAIL, 0), end=end) if end else b""


@dataclass
class _Commit:
    """Puts a finished draft in the target's place. At every moment one of the two is whole.

    A store's word is not enough. WebHDFS reports success for a move that it refused, and a copy
    may still be running when its request returns. So each step is confirmed by looking.
    """

    target: Store
    old: Info | None
    draft: Store
    written: StoreSink

    def publish(self) -> None:
        try:
            if _implements(self.draft.fs, "mv"):
                self._move()
            else:  # the inherited `mv` copies too, but takes `*` and `[` in a name for a pattern
                self._copy()
        except BaseException as error:
            if self._target_is_unchanged():
                _discard(self.draft)
            elif isinstance(error, OSError) and _may_exist(self.draft):
                raise self._with_location(error, "new", self.draft) from error
            raise
        _discard(self.draft)

    def _copy(self) -> None:
        with self.target.accessing():
            self.draft.fs.cp_file(self.draft.path, self.target.path)
        deadline = time.monotonic() + _COPY_SECONDS + self.written.size / _SLOWEST_COPY
        pause = 0.05
        while not self._has_arrived():
            if time.monotonic() > deadline:
                raise OSError(errno.EIO, "The store did not finish its copy", self.target.name)
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def _move(self) -> None:
        """A store that will not move onto a file has the old one moved aside first."""
        target = self.target
        aside = target.parent().child(f"{urls.split(target.url)[1]}.{secrets.token_hex(4)}.old")
        is_aside = False
        try:
            try:
                self._rename(self.draft, target)
            except OSError:
                if not (is_aside := self.draft.exists() and target.exists()):
                    raise
                self._rename(target, aside)
                self._rename(self.draft, target)
            if not self._has_arrived():
                raise target._not_stored()
        except BaseException as error:
            with suppress(OSError):
                if is_aside and not target.exists():
                    self._rename(aside, target)
            if is_aside and isinstance(error, OSError) and _may_exist(aside):
                raise self._with_location(error, "old", aside) from error
            raise
        if is_aside:
            _discard(aside)

    def _rename(self, source: Store, destination: Store) -> None:
        try:
            with self.target.accessing():
                source.fs.mv(source.path, destination.path)
        except OSError:
            if source.exists() or not destination.exists():
                raise
            return  # only the reply was lost
        if source.exists():
            raise OSError(errno.EIO, "The store refused to move the file", self.target.name)

    def _has_arrived(self) -> bool:
        """Whether the target is our file, or one that another job has saved over it since."""
        if (now := self.target.info()) is None:
            return False
        size = self.written.size if now["size"] is None else now["size"]
        tail = self.written.read_tail(self.target, size)
        if (size, tail) == (self.written.size, self.written.tail):
            return True
        if not any(tail) or version_in(now) == version_in(self.old):
            return False
        may_be_partial_copy = size < self.written.size and self.draft.exists()
        return not (may_be_partial_copy and tail == self.written.read_tail(self.draft, size))

    def _target_is_unchanged(self) -> bool:
        with suppress(OSError):
            return version_in(self.target.info()) == version_in(self.old)
        return False

    def _with_location(self, error: OSError, which: str, file: Store) -> OSError:
        message = f"{error.strerror}. The {which} file is whole at {file.name!r}"
        return OSError(error.errno, message, self.target.name)


def version_in(info: Info | None) -> Version:
    """As far as the store can tell two files of one name apart."""
    if info is None:
        return ABSENT
    return Version(info["size"], identity=tuple(str(info.get(name)) for name in _VERSION_FIELDS))


def _implements(fs: Any, method: str) -> bool:
    from fsspec import AbstractFileSystem

    return getattr(type(fs), method) is not getattr(AbstractFileSystem, method)


def _may_exist(file: Store) -> bool:
    with suppress(OSError):
        return file.exists()
    return True


def _discard(file: Store) -> None:
    with suppress(OSError):
        file.remove(folder=False)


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
        if isinstance(when := info.get(name), datetime):
            return when.timestamp()
        if isinstance(when, int | float):
            return when
    return None
