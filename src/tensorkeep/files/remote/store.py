"""A file or folder in any store that fsspec knows. S3 and the web refine this."""

from __future__ import annotations

import errno
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tensorkeep.files import urls
from tensorkeep.files.folders import Folder
from tensorkeep.files.remote.connection import Connection, translated
from tensorkeep.files.remote.source import RemoteSource, changed
from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.threads import run_all

Info = dict[str, Any]  # as fsspec describes a file

# Each store has its own word for what tells two versions of a file apart.
_VERSION_FIELDS = (
    *("size", "ETag", "etag", "generation", "blob_id", "sha"),
    *("mtime", "modify", "last_modified", "created"),
)


class Store:
    def __init__(self, connection: Connection, url: str, path: str) -> None:
        self.connection = connection
        self.url = url
        self.path = path  # as the file system spells it
        self.name = urls.shown(url)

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
        return type(self)(self.connection, urls.join(self.url, name), path)

    def parent(self) -> Store:
        return type(self)(self.connection, urls.split(self.url)[0], self.fs._parent(self.path))

    def is_same(self, other: Store) -> bool:
        return bool(self.fs == other.fs and self.path == other.path)

    def exists(self) -> bool:
        return self._type() is not None

    def as_folder(self) -> Folder | None:
        return RemoteFolder(self) if self._type() == "directory" else None

    def names(self) -> list[str]:
        with self.accessing():
            self.fs.invalidate_cache(self.path)
            paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        # A console that makes a "folder" leaves an empty object of the folder's own name.
        return sorted(path.rpartition("/")[2] for path in paths - {self.path.rstrip("/")})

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

    def open(self) -> Source:
        with self.accessing():
            info = self._info()
        if info["type"] == "directory":
            raise self._not_a_file()
        fetch, folder = partial(self._fetch, info), RemoteFolder(self.parent())
        return RemoteSource(self.name, info["size"], fetch, self.connection, folder)

    @contextmanager
    def write(self) -> Iterator[Sink]:
        """Write under another name and move that into place, since closing a file publishes it."""
        if self.url.endswith("/") or self.as_folder():
            raise self._not_a_file()
        draft = self.parent().child(f".tensorkeep-{secrets.token_hex(8)}.tmp").path
        try:
            with self.accessing():
                file = self.fs.open(draft, "wb")
            try:
                yield _FileSink(self, file)
            except BaseException:
                with suppress(OSError), self.accessing():
                    file.close()
                raise
            with self.accessing():
                file.close()
                self._move_here(draft)
        except BaseException:
            with suppress(OSError):
                self._remove_file(draft)
            raise

    def _info(self) -> Info:
        self.fs.invalidate_cache(self.path)  # fsspec would answer from old listings for ever
        self.fs.invalidate_cache(self.fs._parent(self.path))
        return self.fs.info(self.path)  # type: ignore[no-any-return]

    def _type(self) -> str | None:
        with suppress(FileNotFoundError), self.accessing():
            return str(self._info()["type"])
        return None

    def _fetch(self, opened: Info, start: int, end: int) -> bytes:
        """A range does not say which version it is from, so ask afterwards."""
        with suppress(FileNotFoundError), self.accessing():
            data: bytes = self.fs.cat_file(self.path, start=start, end=end)
            now = self._info()
            if all(now.get(field) == opened.get(field) for field in _VERSION_FIELDS):
                if len(data) != end - start:
                    raise OSError(errno.EIO, f"Asked for {end - start:,} bytes, got {len(data):,}")
                return data
        raise changed()

    def _move_here(self, draft: str) -> None:
        from fsspec import AbstractFileSystem

        if type(self.fs).mv is AbstractFileSystem.mv:  # the same steps, but it expands patterns
            self.fs.cp_file(draft, self.path)
            self.fs.rm_file(draft)
        else:
            self.fs.mv(draft, self.path)

    def _remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError), self.accessing():
            self.fs.rm_file(path)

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
        self.fs.rmdir(path)

    def _not_a_file(self) -> OSError:
        return IsADirectoryError(errno.EISDIR, "The URL names a folder, not a file", self.name)


class RemoteFolder(Folder):
    def __init__(self, store: Store) -> None:
        super().__init__(store.name)
        self._store = store

    def names(self) -> list[str]:
        return self._store.names()

    def _open(self, name: str) -> Source:
        return self._store.child(name).open()


class _FileSink(Sink):
    def __init__(self, store: Store, file: Any) -> None:
        self._store, self._file = store, file

    def write(self, data: memoryview) -> None:
        with self._store.accessing():
            self._file.write(bytes(data))
