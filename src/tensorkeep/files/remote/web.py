"""Reads http:// and https://, by ranges where the server has them.

fsspec supplies the session and the options. Its own reads ignore a reply's status and headers,
which are what tell a range from a whole file, and one version from another.
"""

from __future__ import annotations

import asyncio
import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn
from urllib.parse import unquote

import aiohttp
from fsspec.asyn import sync

from tensorkeep.errors import UsageError
from tensorkeep.files import urls
from tensorkeep.files.folders import Folder
from tensorkeep.files.remote.connection import TransientError, retrying
from tensorkeep.files.remote.source import EDGE, RemoteSource, changed
from tensorkeep.files.remote.store import RemoteFolder, Store
from tensorkeep.files.sources import MemorySource, Source, spooled

_Reply = aiohttp.ClientResponse
_STEP = 1 << 20
_BUSY = {408, 429, 500, 502, 503, 504}
_CODES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
# aiohttp's default gives up on any download after five minutes.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)


class WebStore(Store):
    def child(self, name: str) -> Store:
        url = urls.join(self.url, name)
        return WebStore(self.connection, url, url)

    def parent(self) -> Store:
        url = urls.join(urls.split(self.url)[0], "")
        return WebStore(self.connection, url, url)

    def as_folder(self) -> Folder | None:
        return RemoteFolder(self) if self.name.endswith("/") else None

    def names(self) -> list[str]:
        """The links on the server's index page."""
        with self.accessing():
            links = self.fs.ls(self.url, detail=False)
        names = (urls.shown(link).removeprefix(self.name).rstrip("/") for link in links)
        return sorted({unquote(name) for name in names if name and "/" not in name})

    def exists(self) -> bool:
        def ask() -> None:
            with self._get(0, 1):
                pass

        try:
            with self.accessing():
                retrying(ask)
        except FileNotFoundError:
            return False
        return True

    def make_folder(self) -> None:
        raise self._read_only()

    def remove(self, *, folder: bool) -> None:
        raise self._read_only()

    def write(self) -> NoReturn:
        raise self._read_only()

    def open(self) -> Source:
        with self.accessing():
            return retrying(self._open)

    def _open(self) -> Source:
        with self._get(0, EDGE) as reply:
            if reply.status == 416:
                return MemorySource(b"", self.name)
            if reply.status != 206:
                return self._download(reply)
            if (span := _span(reply)) and span[0] == 0:
                fetch = partial(self._fetch_version, _version(reply))
                folder, head = RemoteFolder(self.parent()), self._take(reply, EDGE)
                return RemoteSource(self.name, span[1], fetch, self.connection, folder, head)
        with self._get() as reply:
            return self._download(reply)

    def _download(self, reply: _Reply) -> Source:
        """A temporary copy of a file whose server has no ranges."""
        source = spooled(iter(partial(self._take, reply, _STEP), b""), self.name)
        source.folder = RemoteFolder(self.parent())
        return source

    def _fetch_version(self, version: object, start: int, end: int) -> bytes:
        try:
            with self.accessing():
                return retrying(partial(self._read_range, version, start, end))
        except FileNotFoundError:
            raise changed() from None

    def _read_range(self, version: object, start: int, end: int) -> bytes:
        with self._get(start, end) as reply:
            if reply.status == 416 or _version(reply) != version:
                raise changed()
            # A cache may answer with more than the range, or with the whole file.
            span = _span(reply) if reply.status == 206 else (0, 0)
            if span and span[0] <= start:
                for at in range(span[0], start, _STEP):
                    self._take(reply, min(_STEP, start - at))
                if data := self._take(reply, end - start):
                    return data
        raise OSError(errno.EIO, "The server did not send the range that was asked for")

    @contextmanager
    def _get(self, start: int = 0, end: int | None = None) -> Iterator[_Reply]:
        headers = {
            "Accept-Encoding": "identity"
        }  # offsets are into the file, not into a gzip of it
        if end is not None:
            headers["Range"] = f"bytes={start}-{end - 1}"
        try:
            reply = sync(self.fs.loop, self._request, headers)
            try:
                if reply.status >= 400 and reply.status != 416:
                    kind = TransientError if reply.status in _BUSY else OSError
                    code = _CODES.get(reply.status, errno.EIO)
                    raise kind(code, f"The server answered {reply.status} {reply.reason}")
                yield reply
            finally:
                self.fs.loop.call_soon_threadsafe(reply.release)
        except aiohttp.ClientConnectorError:
            raise  # a wrong host, port or certificate stays wrong
        except (
            aiohttp.ClientConnectionError,
            aiohttp.ClientPayloadError,
            asyncio.TimeoutError,
        ) as error:
            cause = str(error) or type(error).__name__
            raise TransientError(errno.EIO, f"The download broke off ({cause})") from error

    async def _request(self, headers: dict[str, str]) -> _Reply:
        options = {**self.fs.kwargs, "headers": {**self.fs.kwargs.get("headers", {}), **headers}}
        if "timeout" not in self.fs.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        session: aiohttp.ClientSession = await self.fs.set_session()
        return await session.get(self.fs.encode_url(self.url), raise_for_status=False, **options)

    def _take(self, reply: _Reply, size: int) -> bytes:
        """The next `size` bytes of the body, or all that are left."""
        try:
            return sync(self.fs.loop, reply.content.readexactly, size)  # type: ignore[no-any-return]
        except asyncio.IncompleteReadError as rest:  # a lost connection raises another error
            return rest.partial

    def _read_only(self) -> UsageError:
        advice = "Use the store's own URL, such as s3://"
        return UsageError("a web address can only be read", advice, file=self.name)


def _span(reply: _Reply) -> tuple[int, int] | None:
    """Where a range starts and how large the whole file is, if the reply says so usably."""
    found = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19})", reply.headers.get("Content-Range", ""))
    if not found or reply.headers.get("Content-Encoding", "identity") != "identity":
        return None
    return int(found[1]), int(found[2])


def _version(reply: _Reply) -> object:
    span = _span(reply)
    tag = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
    return tag.removeprefix("W/"), span[1] if span else reply.content_length
