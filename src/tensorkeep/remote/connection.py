"""The fsspec file system behind a URL, and how its failures reach our callers."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tensorkeep.errors import TensorkeepError, UsageError, printable
from tensorkeep.files import urls
from tensorkeep.remote.cache import Cache
from tensorkeep.remote.disk_cache import DiskCache

_IN_EXTRA = ("s3://", "s3a://", "http://", "https://")
_CODES = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    TimeoutError: errno.ETIMEDOUT,
}


class Connection:
    """What all the files of one checkpoint share, so that many shards cost no more than one."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._open()

    @property
    def fs(self) -> Any:
        if self._process != os.getpid():  # fsspec's event loop does not survive a fork
            self._open()
        return self._fs

    @property
    def protocol(self) -> str:
        """The first of the file system's names."""
        names = self.fs.protocol
        return names if isinstance(names, str) else str(names[0])

    @property
    def workers(self) -> int:
        return 8 if self.fs.async_impl else 1

    def exclusive(self) -> AbstractContextManager[object]:
        """FTP and the like have one channel, which only one thread may use at a time."""
        return nullcontext() if self.fs.async_impl else self._lock

    def _open(self) -> None:
        try:
            with translated(self._url, misuse=(TypeError, ValueError)):
                self._open_file_system()
        except ImportError as error:
            is_in_extra = urls.split_caches(self._url)[1].startswith(_IN_EXTRA)
            if not is_in_extra and not (error.name or "").startswith("fsspec"):
                raise  # fsspec names the package that this protocol needs
            raise ModuleNotFoundError(
                f"{printable(urls.shown(self._url))}: URLs need the `remote` extra. Install it "
                "with: pip install 'tensorkeep[remote]'",
                name=error.name,
            ) from error
        self.cache = Cache()
        self._lock = threading.RLock()
        self._process = os.getpid()

    def _open_file_system(self) -> None:
        """We talk to the store itself, never through fsspec's caches, which serve old files."""
        from fsspec.core import url_to_fs
        from fsspec.implementations.cached import CachingFileSystem

        # Only a web address's scheme matters here, and fsspec would split the rest at any `::`.
        url = (
            self._url[: self._url.index("://") + 3].lower() if urls.is_web(self._url) else self._url
        )
        # fsspec writes into the dictionary that it is given for each protocol.
        options = {k: dict(v) if type(v) is dict else v for k, v in self._options.items()}
        fs, self.path = url_to_fs(urls.without_inner_caches(url), **options)
        self.disk_cache = DiskCache(fs) if isinstance(fs, CachingFileSystem) else None
        while isinstance(fs, CachingFileSystem):
            fs = fs.fs
        self._fs = fs


@contextmanager
def translated(url: str, misuse: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn whatever a store's library raises into an `OSError` that names `url`, less secrets."""
    try:
        yield
    except (TensorkeepError, ImportError, MemoryError):
        raise
    except Exception as error:
        name = urls.shown(url)
        cause = error if name == url else None  # a traceback would print its message
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        text = printable(urls.scrubbed(text, url))
        if isinstance(error, misuse):
            raise UsageError(text, "Check the URL and storage_options", file=name) from cause
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
        if code == errno.ENOENT and text.strip("/") in name:  # no more than the path again
            text = os.strerror(code)
        code = code or getattr(error, "errno", None)
        raise OSError(code if isinstance(code, int) else errno.EIO, text, name) from cause
