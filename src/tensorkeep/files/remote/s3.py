"""S3 and its kin: every range is checked against one version, and uploads are atomic."""

from __future__ import annotations

import asyncio
import errno
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from fsspec.asyn import sync

from tensorkeep.files.remote.connection import TransientError, retrying
from tensorkeep.files.remote.source import changed
from tensorkeep.files.remote.store import Info, Store
from tensorkeep.files.remote.upload import Upload
from tensorkeep.files.sinks import Sink


class S3Store(Store):
    def make_folder(self) -> None:
        """A folder is only the start of its keys. s3fs would go on to create the bucket."""

    @contextmanager
    def write(self) -> Iterator[Sink]:
        if self.url.endswith("/") or not self.fs.split_path(self.path)[1]:
            raise self._not_a_file()
        with suppress(PermissionError):  # a job may be allowed only to write
            if self.as_folder():  # S3 would take the object, and it would hide the folder
                raise self._not_a_file()
        upload = Upload(self.name, self._request, self.accessing)
        try:
            yield upload
            upload.commit()
        except BaseException:
            upload.abort()
            raise
        finally:
            self.fs.invalidate_cache(self.path)  # for the caller, who may share this s3fs

    def _request(self, method: str, **arguments: Any) -> Future[Any]:
        """Start a request. s3fs adds the caller's settings, and it and botocore retry."""
        bucket, key, _ = self.fs.split_path(self.path)
        call = self.fs._call_s3(method, self.fs.req_kw, Bucket=bucket, Key=key, **arguments)
        return asyncio.run_coroutine_threadsafe(call, self.fs.loop)

    def _fetch(self, opened: Info, start: int, end: int) -> bytes:
        with self.accessing():
            return retrying(lambda: self._get(opened, start, end))

    def _get(self, opened: Info, start: int, end: int) -> bytes:
        # Asking for a version takes a permission of its own, so only where the caller opted in.
        version = opened.get("VersionId") if self.fs.version_aware else None
        arguments = {"VersionId": version} if version else {}
        try:
            reply = self._request(
                "get_object", Range=f"bytes={start}-{end - 1}", **arguments
            ).result()
        except OSError as error:
            if isinstance(error, FileNotFoundError) or _status(error) == 416:
                raise changed() from None
            raise
        try:
            if reply.get("ETag", "") != opened.get("ETag", ""):
                raise changed()
            if reply["ContentLength"] != end - start:
                raise OSError(errno.EIO, "The store did not send the range that was asked for")
            try:
                return sync(self.fs.loop, reply["Body"].read)  # type: ignore[no-any-return]
            except Exception as error:  # a reply that has begun is past the libraries' retries
                raise TransientError(errno.EIO, f"The download broke off ({error})") from error
        finally:
            self.fs.loop.call_soon_threadsafe(reply["Body"].close)

    def _remove_empty_folder(self, path: str) -> None:
        if self.fs.split_path(path)[1]:  # never the bucket
            self.fs.rm_file(
                f"{path.rstrip('/')}/"
            )  # the marker, where a tool or the store made one


def _status(error: OSError) -> int | None:
    reply = getattr(error.__cause__, "response", {})
    return reply.get("ResponseMetadata", {}).get("HTTPStatusCode")  # type: ignore[no-any-return]
