"""Reads http:// and https://, by ranges where the server has them.

fsspec supplies the session and the options. Its own reads ignore a reply's status and headers,
which are what tell a range from a whole file, and one version from another.
"""

from __future__ import annotations

import errno
import re
from functools import cached_property, partial
from html.parser import HTMLParser
from typing import NoReturn
from urllib.parse import unquote, urljoin

from tensorkeep.errors import UsageError
from tensorkeep.files import urls
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sources import MemorySource, Source, spooled
from tensorkeep.remote.retry import retrying
from tensorkeep.remote.source import EDGE, changed
from tensorkeep.remote.store import RemoteFolder, Store
from tensorkeep.remote.web_file import Reply, WebFile

_STEP = 1 << 20
_LARGEST_INDEX = 64 << 20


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
                return index.take(reply, _LARGEST_INDEX)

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

    def write(self) -> NoReturn:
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
                return self._source(span[1], version[0], fetch, self.file.take(reply, EDGE))
        with self.file.get() as reply:
            return self._download(reply)

    def _download(self, reply: Reply) -> Source:
        """A temporary copy of a file whose server has no ranges."""
        source = spooled(iter(partial(self.file.take, reply, _STEP), b""), self.name)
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
                    self.file.take(reply, min(_STEP, start - at))
                if data := self.file.take(reply, end - start):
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
