"""S3 and its kin: every range is checked against one version, and uploads are atomic."""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from fsspec.asyn import sync

from tensorkeep.files.sinks import Sink
from tensorkeep.remote.commit import not_stored
from tensorkeep.remote.retry import TransientError, retry_after, retrying
from tensorkeep.remote.source import changed
from tensorkeep.remote.store import Info, Store
from tensorkeep.remote.upload import Upload


class S3Store(Store):
    def make_folder(self) -> None:
        """A folder is only the start of its keys. s3fs would go on to create the bucket."""

    @contextmanager
    def _write(self, old: Info | None) -> Iterator[Sink]:
        if not self.fs.split_path(self.path)[1]:
            raise self._not_a_file()
        upload = Upload(self.name, self._request, self.accessing, self.fs.default_block_size)
        try:
            yield upload
            tag = upload.commit()
        except BaseException:
            upload.abort()
            raise
        finally:
            self.fs.invalidate_cache(self.path)  # for the caller, who may share this s3fs
        with suppress(PermissionError):  # a job may be allowed only to write
            if not _has_arrived(self.info(), old, tag, upload.size):
                raise not_stored(self)

    def _info(self) -> Info:
        return _patiently(super()._info)

    def _request(self, method: str, **arguments: Any) -> Info:
        """s3fs adds the caller's settings."""
        bucket, key, _ = self.fs.split_path(self.path)
        return _patiently(partial(self.fs.call_s3, method, Bucket=bucket, Key=key, **arguments))

    def _fetch(self, opened: Info, start: int, end: int) -> bytes:
        with self.accessing():
            return retrying(lambda: self._get(opened, start, end))

    def _get(self, opened: Info, start: int, end: int) -> bytes:
        # Asking for a version takes a permission of its own, so only where the caller opted in.
        version = opened.get("VersionId") if self.fs.version_aware else None
        arguments = {"VersionId": version} if version else {}
        try:
            reply = self._request("get_object", Range=f"bytes={start}-{end - 1}", **arguments)
        except OSError as error:
            if isinstance(error, FileNotFoundError) or _reply(error).get("HTTPStatusCode") == 416:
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
                raise TransientError(f"The download broke off ({error})") from error
        finally:
            self.fs.loop.call_soon_threadsafe(reply["Body"].close)

    def _remove_empty_folder(self, path: str) -> None:
        if self.fs.split_path(path)[1]:  # never the bucket
            # The marker, where a tool or the store made one.
            self.fs.rm_file(f"{path.rstrip('/')}/")


def _has_arrived(now: Info | None, old: Info | None, tag: str | None, size: int) -> bool:
    """Whether the object is our upload, or one that another job has saved over it since."""
    if now is None or now["type"] == "directory":
        return False
    if tag and tag.strip('"') == now.get("ETag", "").strip('"'):
        return bool(now["size"] == size)
    return not Store.is_version(now, old)


def _patiently(request: Callable[[], Info]) -> Info:
    """botocore and s3fs retry, but give up within seconds whatever `Retry-After` says."""

    def attempt() -> Info:
        try:
            return request()
        except OSError as error:
            reply = _reply(error)
            pause = retry_after(reply.get("HTTPHeaders", {}))
            if pause is None or (status := reply.get("HTTPStatusCode")) not in (429, 503):
                raise
            raise TransientError(f"The store answered {status}", pause) from error

    return retrying(attempt)


def _reply(error: OSError) -> dict[str, Any]:
    """The status and headers behind one of s3fs's errors."""
    response = getattr(error.__cause__, "response", None) or {}
    return response.get("ResponseMetadata", {})  # type: ignore[no-any-return]
