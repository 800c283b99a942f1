"""The fsspec file system behind a URL: its credentials, its errors, and asking it again."""

from __future__ import annotations

import errno
import os
import random
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tensorkeep.errors import TensorkeepError, UsageError, printable
from tensorkeep.files import urls
from tensorkeep.remote.source import DiskCache, MemoryCache

_IN_EXTRA = ("s3://", "s3a://", "http://", "https://")
_CODES = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    TimeoutError: errno.ETIMEDOUT,
}
_SECRET_OPTION = re.compile(
    r"auth|cookie|credential|connection_string|headers|key$|params|pass|secret|token", re.IGNORECASE
)
# All that a server is sent when another one redirects to it. Any other header may hold a token.
_HEADERS_FOR_ANY_ORIGIN = {"accept", "accept-encoding", "host", "range", "user-agent"}
_T = TypeVar("_T")
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # seconds before each new attempt
_MOST_REQUESTED_PAUSES = 10
_MOST_SECONDS = 600  # of requested pauses, for one request
_RANDOM = random.SystemRandom()  # ranks share their seed, and the global state is the caller's


class Connection:
    """What all the files of one checkpoint share, so that many shards cost no more than one."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, dict(options)
        self._secrets = {*urls.secrets_in(url), *_secrets_in(options)}
        self.cache = MemoryCache()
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

    @contextmanager
    def translating(self, url: str, misuse: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Turn whatever the store's library raises into an `OSError` that names `url`.

        The message has no secrets. The library's own error is its cause only if there are none.
        """
        try:
            yield
        except (TensorkeepError, ImportError, MemoryError):
            raise
        except Exception as error:
            name = urls.shown(url)
            # aiohttp's errors quote the signed URL that a redirect led to.
            cause = None if self._secrets or urls.web_address_in(url) else error
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            text = printable(urls.scrubbed(text, self._secrets))
            if isinstance(error, misuse):
                raise UsageError(text, "Check the URL and storage_options", file=name) from cause
            code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
            if code == errno.ENOENT and text.strip("/") in name:  # no more than the path again
                text = os.strerror(code)
            code = code or getattr(error, "errno", None)
            raise OSError(code if isinstance(code, int) else errno.EIO, text, name) from cause

    def _open(self) -> None:
        try:
            with self.translating(self._url, misuse=(TypeError, ValueError)):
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
        if address := urls.web_address_in(self._url):
            _guard_redirects(options, address)
        fs, self.path = url_to_fs(urls.without_inner_caches(url), **options)
        self.disk_cache = DiskCache(fs) if isinstance(fs, CachingFileSystem) else None
        while isinstance(fs, CachingFileSystem):
            fs = fs.fs
        self._fs = fs


@dataclass(frozen=True)
class _RedirectGuard:
    """An aiohttp middleware. It sees each request last, with all its credentials and cookies."""

    origin: tuple[str, str | None, int | None]

    async def __call__(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        if (request.url.scheme, request.url.raw_host, request.url.port) != self.origin:
            for name in {name.lower() for name in request.headers} - _HEADERS_FOR_ANY_ORIGIN:
                del request.headers[name]
        return await send(request)


def _guard_redirects(options: dict[str, Any], address: str) -> None:
    """Change fsspec's `options`, so that credentials go only to the server of `address`."""
    from yarl import URL

    parts = urlsplit(address)
    server = URL(f"{parts.scheme}://{parts.netloc}")
    web_options = options.setdefault(parts.scheme, {})
    given = {**web_options, **options}
    middlewares = {**(given.get("client_kwargs") or {}), **given}.get("middlewares") or ()
    options.pop("middlewares", None)
    guard = _RedirectGuard((server.scheme, server.raw_host, server.port))
    web_options["middlewares"] = (*middlewares, guard)


def _secrets_in(option: object, is_secret: bool = False) -> Iterator[str]:
    """The passwords, tokens and header values in `storage_options`, at any depth."""
    if isinstance(option, Mapping):
        for name, value in option.items():
            yield from _secrets_in(value, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(option, list | tuple):
        for value in option:
            yield from _secrets_in(value, is_secret)
    elif isinstance(option, str) and is_secret:
        yield option
        yield from option.split()[-1:]  # the token in "Bearer TOKEN"
    elif isinstance(option, str) and urls.is_url(option):  # a proxy or an endpoint
        yield from urls.secrets_in(option)


class TransientError(OSError):
    """A failure that asking again may cure, and that no library below us has retried."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(errno.EIO, message)
        self.retry_after = retry_after


def retrying(attempt: Callable[[], _T]) -> _T:
    own_pauses = iter(_PAUSES)
    requested: list[float] = []
    while True:
        try:
            return attempt()
        except TransientError as error:
            if error.retry_after is None:
                if (pause := next(own_pauses, None)) is None:
                    raise
            else:
                pause = max(error.retry_after, _PAUSES[0])
                requested.append(pause)
                if len(requested) > _MOST_REQUESTED_PAUSES or sum(requested) > _MOST_SECONDS:
                    message = f"{error.strerror}, and asks for a wait of {pause:,.0f} seconds"
                    raise OSError(errno.EIO, message) from error
        # Jitter keeps the ranks of a job from all coming back at the same moment.
        time.sleep(pause * _RANDOM.uniform(1, 1.25))


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait. Header names are looked up in lower case."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if (until := _timestamp(value)) is not None:
        # The server's own clock, since ours may differ from it.
        return max(until - (_timestamp(headers.get("date", "")) or time.time()), 0)
    # The Hugging Face Hub gives the requests that remain, and the seconds until there are more.
    spent = re.search(r"\br=0;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else None


def _timestamp(date: str) -> float | None:
    parsed = parsedate_tz(date)
    try:
        return mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
