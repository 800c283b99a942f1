"""The fsspec file system behind a URL, and how its failures reach our callers."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from tensorkeep.errors import TensorkeepError, UsageError, printable
from tensorkeep.files import urls
from tensorkeep.files.remote.cache import Cache

_T = TypeVar("_T")
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # seconds before each new attempt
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
    def workers(self) -> int:
        return 8 if self.fs.async_impl else 1

    def exclusive(self) -> AbstractContextManager[object]:
        """FTP and the like have one channel, which only one thread may use at a time."""
        return nullcontext() if self.fs.async_impl else self._lock

    def _open(self) -> None:
        try:
            from fsspec.core import url_to_fs

            with translated(self._url, misuse=(TypeError, ValueError)):
                self._fs, self.path = url_to_fs(self._url, **self._options)
        except ImportError as error:
            if error.name not in ("fsspec", "fsspec.core") and not self._url.startswith(_IN_EXTRA):
                raise  # fsspec names the package that this protocol needs
            raise ModuleNotFoundError(
                f"{printable(urls.shown(self._url))}: URLs need the `remote` extra. Install it "
                "with: pip install 'tensorkeep[remote]'",
                name=error.name,
            ) from error
        self.cache = Cache()
        self._lock = threading.RLock()
        self._process = os.getpid()


class TransientError(OSError):
    """A failure that asking again may cure, and that no library below us has retried."""


def retrying(attempt: Callable[[], _T]) -> _T:
    for pause in _PAUSES:
        try:
            return attempt()
        except TransientError:
            time.sleep(pause)
    return attempt()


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
