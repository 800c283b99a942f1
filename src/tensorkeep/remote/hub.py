"""The Hugging Face Hub. Its API, which has a low rate limit, is asked only for listings."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from urllib.request import getproxies

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tensorkeep.files.sinks import Sink
from tensorkeep.files.sources import Source
from tensorkeep.files.versions import Version
from tensorkeep.remote.connection import Connection
from tensorkeep.remote.store import Info, RemoteFolder, Store, StoreSink, version_in
from tensorkeep.remote.web import WebStore


@dataclass
class HubStore(Store):
    # The commit of each repository's first file. Later files come from it too, so that a push
    # cannot give us the shards of two models.
    commits: dict[str, str] = field(default_factory=dict)

    def open(self) -> Source:
        with self.accessing():
            is_listed = self.fs.isfile(self.path)  # from the listing that found it, if any
        if not is_listed:
            if (info := self.info()) is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.name)
            if info["type"] == "directory":
                raise self._not_a_file()
        with self.accessing():
            resolved = self.fs.resolve_path(self.path)
            if commit := self.commits.get(resolved.root):
                address = hf_hub_url(
                    resolved.repo_id,
                    resolved.path_in_repo,
                    repo_type=resolved.repo_type,
                    revision=commit,
                    endpoint=self.fs.endpoint,
                )
            else:
                address = self.fs.url(self.path)
        web = WebStore(self._web_connection(address), self.url, address)
        source = web.open()
        source.folder = RemoteFolder(self.parent())
        if commit := web.file.first_headers.get("x-repo-commit"):
            self.commits.setdefault(resolved.root, commit)
        return source

    @contextmanager
    def _write(self, old: Info | None, expected: Version | None) -> Iterator[Sink]:
        """Closing a file makes one commit of it. A draft would stay in the repository's history."""
        sink = StoreSink(self, self.path)
        try:
            yield sink
            self.require_version(expected)
        except BaseException:
            sink.file.closed = True  # or collecting it would close it, which publishes it
            with suppress(OSError), self.accessing():
                sink.file.discard()
            raise
        sink.close()
        with suppress(PermissionError):  # a job may be allowed only to write
            if (now := self.info()) is None:
                raise self._not_stored()
            # The version stays the same only if the same bytes were saved again.
            if (
                version_in(now) == version_in(old)
                and sink.read_tail(self, now["size"]) != sink.tail
            ):
                raise self._not_stored()

    def _web_connection(self, address: str) -> Connection:
        with self.accessing():
            headers = build_hf_headers(token=self.fs.token, library_name="tensorkeep")
        # huggingface_hub uses the proxy variables, and aiohttp does so only when told.
        settings = {"trust_env": bool(getproxies().keys() & {"http", "https"})}
        web = Connection(address, {"headers": headers, "client_kwargs": settings})
        web.cache, web.disk_cache = self.connection.cache, self.connection.disk_cache
        return web

    def _forget_listings(self) -> None:
        """The Hub's library drops the listings of all folders above a path itself.

        Given a repository itself, it would also ask again whether that exists. A repository's
        parent, which is its owner, it refuses.
        """
        self.fs.invalidate_cache(f"{self.path}/any")
