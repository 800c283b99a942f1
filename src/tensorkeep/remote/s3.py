"""S3 and compatible stores: every range is checked against one version, and uploads are atomic."""

from __future__ import annotations

import errno
import io
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from fsspec.asyn import sync

from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.files.sinks import Sink
from tensorkeep.files.threads import Task, Workers
from tensorkeep.files.versions import Version, superseded
from tensorkeep.remote.connection import TransientError, retry_after, retrying
from tensorkeep.remote.source import changed
from tensorkeep.remote.store import Info, Store, version_in

_MIB = 1 << 20
_PART = 8 * _MIB  # S3 wants at least 5 MiB in all but the last
_LARGEST_PART = 5 << 30
_MOST_PARTS = 10_000
_BYTES_IN_FLIGHT = 160 * _MIB
_MOST_IN_FLIGHT = 4


class S3Store(Store):
    def make_folder(self) -> None:
        """A folder is only the start of its keys. s3fs would go on to create the bucket."""

    @contextmanager
    def _write(self, old: Info | None, expected: Version | None) -> Iterator[Sink]:
        if not self.fs.split_path(self.path)[1]:
            raise self._not_a_file()
        upload = MultipartUpload(
            self.name, self._request, self.accessing, self.fs.default_block_size
        )
        try:
            yield upload
            upload.send_parts()
            self.require_version(expected)  # since not every store heeds a condition
            if expected is None:
                tag = upload.commit({})
            else:
                tag = upload.commit({"IfMatch": old["ETag"]} if old else {"IfNoneMatch": "*"})
        except BaseException as failure:
            upload.abort(failure)
            raise
        finally:
            self.fs.invalidate_cache(self.path)  # for the caller, who may share this s3fs
        with suppress(PermissionError):  # a job may be allowed only to write
            if not _has_arrived(self.info(), old, tag, upload.size):
                raise self._not_stored()

    def _info(self) -> Info:
        return _obeying_retry_after(super()._info)

    def _request(self, method: str, **arguments: Any) -> Info:
        """One call of S3's API on this object, to which s3fs adds the caller's settings."""
        bucket, key, _ = self.fs.split_path(self.path)
        return _obeying_retry_after(
            partial(self.fs.call_s3, method, Bucket=bucket, Key=key, **arguments)
        )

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
    return version_in(now) != version_in(old)


def _obeying_retry_after(request: Callable[[], Info]) -> Info:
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


def part_size(total: int) -> int:
    """The size of every part but the last. Cloudflare R2 refuses parts that differ."""
    return max(_PART, -(-total // (_MOST_PARTS * _MIB)) * _MIB)


def parts_in_flight(size: int) -> int:
    """As few as two where they would take too much memory."""
    return min(max(_BYTES_IN_FLIGHT // size, 2), _MOST_IN_FLIGHT)


class MultipartUpload(Sink):
    """Streams a new object, several parts at once. Nothing shows until the last request."""

    def __init__(
        self,
        name: str,
        request: Callable[..., Any],
        accessing: Callable[[], AbstractContextManager[None]],
        stream_part_size: int,  # for when the total is not announced
    ) -> None:
        self._name, self._call, self._accessing = name, request, accessing
        self._part_size = min(max(stream_part_size, _PART), _LARGEST_PART)
        self._buffer = io.BytesIO()
        self._workers = Workers(_MOST_IN_FLIGHT)  # where Ctrl-C cannot leave a request under way
        self._begun: Task[Any] | None = None
        self._sending: deque[Task[Any]] = deque()
        self._sent: list[dict[str, Any]] = []
        self.size = 0

    def expect(self, size: int) -> None:
        if part_size(size) > _LARGEST_PART:
            raise OSError(errno.EFBIG, f"S3 cannot take {size:,} bytes as one object", self._name)
        if not self.size:
            self._part_size = part_size(size)

    def write(self, data: memoryview) -> None:
        self.size += len(data)
        if self.size > _MOST_PARTS * self._part_size:
            message = (
                f"S3 takes {_MOST_PARTS:,} parts, and the file is longer than that many of "
                f"{self._part_size // _MIB} MiB. Raise default_block_size in storage_options"
            )
            raise OSError(errno.EFBIG, message, self._name)
        while data:
            if room := self._part_size - self._buffer.tell():
                data = data[self._buffer.write(data[:room]) :]
            else:
                self._send()

    def send_parts(self) -> None:
        """Send all but the last request."""
        if self._begun:
            self._send()
            with self._accessing():
                while self._sending:
                    self._collect()

    def commit(self, condition: Mapping[str, str]) -> str | None:
        """Publish the object if `condition` holds, and return its ETag."""
        if self._begun:
            method = "complete_multipart_upload"
            content = {"UploadId": self._id, "MultipartUpload": {"Parts": self._sent}}
        else:
            method, content = "put_object", {"Body": self._buffer.getvalue()}

        def publish() -> Any:
            try:
                return self._call(method, **content, **condition)
            except OSError as error:
                status = _reply(error).get("HTTPStatusCode") if condition else None
                if status in (409, 412):
                    raise superseded(self._name) from error
                if status != 501:  # the store knows no conditions
                    raise
            return self._call(method, **content)

        with self._accessing(), self._workers:
            return self._workers.submit(publish).result().get("ETag")  # type: ignore[no-any-return]

    def abort(self, failure: BaseException) -> None:
        try:
            self._workers.abandon(failure)  # a part that arrived later would be kept, and billed
        finally:
            if self._begun and self._begun.has_succeeded:
                self._remove_parts()

    def _remove_parts(self) -> None:
        abort = partial(self._call, "abort_multipart_upload", UploadId=self._id)
        try:
            with suppress(FileNotFoundError), self._accessing(), Workers(1) as workers:
                workers.submit(abort)
        except OSError as error:
            warnings.warn(
                f"{printable(self._name)}: the parts of the failed upload could not be removed "
                f"({error.strerror}). Abort the upload {self._id!r} to free their space",
                TensorkeepWarning,
                stacklevel=2,
            )

    @property
    def _number(self) -> int:
        return len(self._sent) + len(self._sending) + 1

    @property
    def _id(self) -> Any:
        assert self._begun
        return self._begun.result()["UploadId"]

    def _send(self) -> None:
        # As bytes: s3fs would retry a stream from wherever the failed attempt had left it.
        part, self._buffer = self._buffer.getvalue(), io.BytesIO()
        with self._accessing():
            self._begun = self._begun or self._request("create_multipart_upload")
            while len(self._sending) >= parts_in_flight(self._part_size):
                self._collect()
            self._sending.append(
                self._request("upload_part", UploadId=self._id, PartNumber=self._number, Body=part)
            )

    def _collect(self) -> None:
        assert self._begun
        reply = self._sending[0].result()
        self._sending.popleft()
        # An upload that was begun with a checksum must repeat each part's at the end.
        checksum = f"Checksum{self._begun.result().get('ChecksumAlgorithm')}"
        receipt = {field: reply[field] for field in ("ETag", checksum) if field in reply}
        self._sent.append({"PartNumber": len(self._sent) + 1, **receipt})

    def _request(self, method: str, **arguments: Any) -> Task[Any]:
        return self._workers.submit(partial(self._call, method, **arguments))
