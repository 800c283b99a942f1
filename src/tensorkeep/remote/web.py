"""Reads http:// and https://, by ranges where the server has them.

fsspec supplies the session and the options. Its own reads ignore a reply's status and headers,
which are what tell a range from a whole file, and one version from another.
"""

from __future__ import annotations

import asyncio
import errno
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from html.parser import HTMLParser
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from tensorkeep.errors import UsageError
from tensorkeep.files import urls
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sources import MemorySource, Source, spooled
from tensorkeep.files.versions import Version
from tensorkeep.remote.connection import Connection, TransientError, retry_after, retrying
from tensorkeep.remote.source import EDGE, changed
from tensorkeep.remote.store import RemoteFolder, Store

_STEP = 1 << 20
_LARGEST_INDEX = 64 << 20
Reply = aiohttp.ClientResponse
_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 10
_BUSY = {408, 429, 500, 502, 503, 504}
_STATUS_CODES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
# aiohttp's default gives up on any download after five minutes.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)


class WebStore(Store):
    """Its `path` is the address that is requested."""

    @cached_property
    def file(self) -> WebFile:
        return WebFile(self.connection, self.path)

    def child(self, name: str) -> Store:
        return WebStore(self.connection, urls.join(self.url, name), urls.join(self.path, name))

    def parent(self) -> Store:
        url, path = (urls.join(urls.split(text)[0], "") for text in (self.url, self.path))
        return WebStore(self.connection, url, path)

    def as_folder(self) -> Folder | None:
        return RemoteFolder(self) if self.name.endswith("/") else None

    def names(self) -> list[str]:
        return _names(self._links())

    def entries(self) -> list[Entry]:
        """An index page gives no sizes."""
        links = self._links()
        return [Entry(name, "folder" if f"{name}/" in links else "file") for name in _names(links)]

    def _links(self) -> set[str]:
        """What the server's index page links to in this folder. Folders end with a slash."""
        index = WebFile(self.connection, urls.join(self.path, ""))

        def read() -> bytes:
            with index.get() as reply:
                return index.read_body(reply, _LARGEST_INDEX)

        page, here = _IndexPage(), urls.join(urls.shown(self.path), "")
        with self.accessing():
            page.feed(retrying(read).decode(errors="replace"))
            links = [unquote(re.split("[?#]", urljoin(here, link))[0]) for link in page.links]
        inside = [link.removeprefix(unquote(here)) for link in links]
        return {name for name in inside if re.fullmatch(r"(?!\.\.?/?$)[^/]+/?", name)}

    def exists(self) -> bool:
        def ask() -> None:
            with self.file.get(0, 1):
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

    def write(self, expected: Version | None) -> NoReturn:
        raise self._read_only()

    def open(self) -> Source:
        with self.accessing():
            return retrying(self._open)

    def _open(self) -> Source:
        with self.file.get(0, EDGE) as reply:
            if reply.status == 416:
                return MemorySource(b"", self.name)
            if reply.status != 206:
                return self._download(reply)
            if (span := _span(reply)) and span[0] == 0:
                version = _version(reply)
                fetch = partial(self._fetch_version, version)
                return self._source(span[1], version[0], fetch, self.file.read_body(reply, EDGE))
        with self.file.get() as reply:
            return self._download(reply)

    def _download(self, reply: Reply) -> Source:
        """A temporary copy of a file whose server has no ranges."""
        source = spooled(iter(partial(self.file.read_body, reply, _STEP), b""), self.name)
        source.folder = RemoteFolder(self.parent())
        return source

    def _fetch_version(self, version: object, start: int, end: int) -> bytes:
        try:
            with self.accessing():
                return retrying(partial(self._read_range, version, start, end))
        except FileNotFoundError:
            raise changed() from None

    def _read_range(self, version: object, start: int, end: int) -> bytes:
        with self.file.get(start, end) as reply:
            if reply.status == 416 or _version(reply) != version:
                raise changed()
            # A cache may answer with more than the range, or with the whole file.
            span = _span(reply) if reply.status == 206 else (0, 0)
            if span and span[0] <= start:
                for at in range(span[0], start, _STEP):
                    self.file.read_body(reply, min(_STEP, start - at))
                if data := self.file.read_body(reply, end - start):
                    return data
        raise OSError(errno.EIO, "The server did not send the range that was asked for")

    def _read_only(self) -> UsageError:
        advice = "Use the store's own URL, such as s3://"
        return UsageError("a web address can only be read", advice, file=self.name)


class _IndexPage(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


def _names(links: set[str]) -> list[str]:
    return sorted({link.rstrip("/") for link in links})


def _span(reply: Reply) -> tuple[int, int] | None:
    """Where a range starts and how large the whole file is, if the reply says so usably."""
    found = re.fullmatch(r"bytes (\d{1,19})-\d+/(\d{1,19})", reply.headers.get("Content-Range", ""))
    if not found or reply.headers.get("Content-Encoding", "identity") != "identity":
        return None
    return int(found[1]), int(found[2])


def _version(reply: Reply) -> tuple[str, int | None]:
    span = _span(reply)
    tag = reply.headers.get("ETag") or reply.headers.get("Last-Modified", "")
    return tag.removeprefix("W/"), span[1] if span else reply.content_length


class WebFile:
    """Requests for one file: sent as the URL spells them, to where its redirects last led."""

    def __init__(self, connection: Connection, address: str) -> None:
        self._connection = connection
        self._address = address
        self._location: URL | None = None  # where redirects led
        self.first_headers: dict[str, str] = {}  # of the reply before any redirect, in lower case

    @contextmanager
    def get(self, start: int = 0, end: int | None = None) -> Iterator[Reply]:
        # Offsets are into the file, not into a gzip of it.
        headers = {"Accept-Encoding": "identity"}
        if end is not None:
            headers["Range"] = f"bytes={start}-{end - 1}"
        loop = self._connection.fs.loop
        try:
            reply = sync(loop, self._request, self._connection.fs, headers)
            try:
                if _is_refusal(reply):
                    raise _refusal(reply)
                yield reply
            finally:
                loop.call_soon_threadsafe(reply.release)
        except aiohttp.ClientConnectorError:
            raise  # a wrong host, port or certificate stays wrong
        except (aiohttp.ClientError, *_BROKEN) as error:
            cause = str(error) or type(error).__name__
            if isinstance(error, _BROKEN):
                raise TransientError(f"The download broke off ({cause})") from None
            raise OSError(errno.EIO, cause) from None

    def read_body(self, reply: Reply, size: int) -> bytes:
        """The next `size` bytes of the body, or all that are left."""
        try:
            data: bytes = sync(self._connection.fs.loop, reply.content.readexactly, size)
        except asyncio.IncompleteReadError as rest:  # a lost connection raises another error
            return rest.partial
        return data

    async def _request(self, fs: Any, headers: dict[str, str]) -> Reply:
        if self._location and (reply := await self._ask_last_location(fs, self._location, headers)):
            return reply
        location = _exact_url(self._address)
        for hop in range(_MOST_REDIRECTS + 1):
            reply = await self._send(fs, location, headers, is_first=not hop)
            if not hop:
                self.first_headers = {key.lower(): value for key, value in reply.headers.items()}
            if not _is_redirect(reply):
                self._location = location if hop and not _is_refusal(reply) else None
                return reply
            reply.release()
            if not fs.kwargs.get("allow_redirects", True):
                raise OSError(errno.EIO, "The server redirects, and allow_redirects is off")
            location = _exact_url(urljoin(str(location), reply.headers["Location"]))
        raise OSError(errno.EIO, "The server redirects over and over")

    async def _ask_last_location(
        self, fs: Any, location: URL, headers: dict[str, str]
    ) -> Reply | None:
        """None if `location` no longer has the file, as when its signature has expired."""
        try:
            reply = await self._send(fs, location, headers, is_first=False)
        except aiohttp.ClientConnectorError:
            return None
        if _is_redirect(reply) or (_is_refusal(reply) and reply.status not in _BUSY):
            reply.release()
            return None
        return reply

    async def _send(self, fs: Any, url: URL, headers: dict[str, str], *, is_first: bool) -> Reply:
        session: aiohttp.ClientSession = await fs.set_session()
        options = {**fs.kwargs, "allow_redirects": False, "raise_for_status": False}
        headers = {**(options.pop("headers", None) or {}), **headers}
        if "timeout" not in fs.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        if not is_first:
            options.pop("params", None)
        given = _exact_url(self._address)
        if given.raw_user and not url.raw_user and url.origin() == given.origin():
            url = url.with_user(given.user).with_password(given.password)
        return await session.get(url, headers=headers, **options)


def _exact_url(address: str) -> URL:
    """A signature covers a URL's spelling, so only what cannot be sent at all is escaped."""
    if not urls.is_web(address):
        raise OSError(errno.EIO, "The server redirects to something that is not a web address")
    parts = urlsplit(address)
    return URL.build(
        scheme=parts.scheme,
        authority=URL(f"{parts.scheme}://{parts.netloc}").raw_authority,
        path=_escaped(parts.path),
        query_string=_escaped(parts.query),
        encoded=True,
    )


def _escaped(text: str) -> str:
    text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text)
    return quote(text, safe=string.punctuation, errors="surrogateescape")


def _is_redirect(reply: Reply) -> bool:
    return reply.status in _REDIRECTS and "Location" in reply.headers


def _is_refusal(reply: Reply) -> bool:
    return reply.status >= 400 and reply.status != 416


def _refusal(reply: Reply) -> OSError:
    message = f"The server answered {reply.status} {reply.reason}"
    if explanation := reply.headers.get("X-Error-Message"):  # the Hub's, as for a gated model
        message += f" ({explanation:.300})"
    if reply.status in _BUSY:
        return TransientError(message, retry_after(reply.headers))
    return OSError(_STATUS_CODES.get(reply.status, errno.EIO), message)
