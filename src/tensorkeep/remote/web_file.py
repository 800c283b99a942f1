"""Requests for one file on the web: sent as the URL spells them, to where it last led."""

from __future__ import annotations

import asyncio
import errno
import re
import string
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
import fsspec
from fsspec.asyn import sync
from yarl import URL

from tensorkeep.files import urls
from tensorkeep.remote.connection import Connection
from tensorkeep.remote.retry import TransientError, retry_after

Reply = aiohttp.ClientResponse

_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 10
_BUSY = {408, 429, 500, 502, 503, 504}
_CODES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}
_CREDENTIALS = {"authorization", "cookie", "proxy-authorization"}
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, asyncio.TimeoutError)
# aiohttp's default gives up on any download after five minutes.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)


class WebFile:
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
            # The message may quote the signed URL that a redirect led to.
            cause = re.sub(r"\?[^\s'\"]+", "", str(error)) or type(error).__name__
            if isinstance(error, _BROKEN):
                raise TransientError(f"The download broke off ({cause})") from None
            raise OSError(errno.EIO, cause) from None

    def take(self, reply: Reply, size: int) -> bytes:
        """The next `size` bytes of the body, or all that are left."""
        try:
            data: bytes = sync(self._connection.fs.loop, reply.content.readexactly, size)
        except asyncio.IncompleteReadError as rest:  # a lost connection raises another error
            return rest.partial
        return data

    async def _request(self, fs: Any, headers: dict[str, str]) -> Reply:
        if self._location and (reply := await self._try(fs, self._location, headers)):
            return reply
        location = _exact(self._address)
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
            location = _exact(urljoin(str(location), reply.headers["Location"]))
        raise OSError(errno.EIO, "The server redirects over and over")

    async def _try(self, fs: Any, location: URL, headers: dict[str, str]) -> Reply | None:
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
        headers = {**session.headers, **(options.pop("headers", None) or {}), **headers}
        if "timeout" not in fs.client_kwargs:
            options.setdefault("timeout", _TIMEOUT)
        if not is_first:
            options.pop("params", None)
        given = _exact(self._address)
        if url.origin() != given.origin():  # the caller's credentials are not for another server
            headers = {k: v for k, v in headers.items() if k.lower() not in _CREDENTIALS}
            options = {k: v for k, v in options.items() if k not in ("auth", "cookies")}
            session = await _without_credentials(fs, session)
        elif given.raw_user and not url.raw_user:
            url = url.with_user(given.user).with_password(given.password)
        return await session.get(url, headers=headers, **options)


async def _without_credentials(fs: Any, session: aiohttp.ClientSession) -> aiohttp.ClientSession:
    """A session adds its own credentials to every request, whatever the server."""
    if session.auth or any(name.lower() in _CREDENTIALS for name in session.headers):
        settings = {k: v for k, v in fs.client_kwargs.items() if k not in ("auth", "headers")}
        session = await fsspec.filesystem("http", client_kwargs=settings).set_session()
    return session


def _exact(address: str) -> URL:
    """A signature covers a URL's spelling, so only what cannot be sent at all is escaped."""
    if not urls.is_web(address):
        raise OSError(errno.EIO, "The server redirects to something that is not a web address")
    parts = urlsplit(address)
    return URL.build(
        scheme=parts.scheme,
        authority=URL(f"{parts.scheme}://{parts.netloc}").raw_authority,
        path=_sendable(parts.path),
        query_string=_sendable(parts.query),
        encoded=True,
    )


def _sendable(text: str) -> str:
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
    return OSError(_CODES.get(reply.status, errno.EIO), message)
