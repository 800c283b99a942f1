"""Streams a new object to S3, several parts at once. Nothing shows until the last request."""

from __future__ import annotations

import errno
import io
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from typing import Any

from tensorkeep.errors import TensorkeepWarning, printable
from tensorkeep.files.sinks import Sink

_MIB = 1 << 20
_PART = 8 * _MIB  # S3 wants at least 5 MiB in all but the last
_LARGEST_PART = 5 << 30
_MOST_PARTS = 10_000
_IN_FLIGHT = 4 * _PART


def part_size(number: int, total: int | None) -> int:
    """The size of part `number`, counted from 1. All are equal if the `total` is known."""
    if total is None:  # doubling fits 7 TiB into the parts that there are
        return _PART << (number - 1) // 1000
    return max(_PART, -(-total // (_MOST_PARTS * _MIB)) * _MIB)


class Upload(Sink):
    def __init__(
        self,
        name: str,
        request: Callable[..., Future[Any]],
        accessing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._name, self._request, self._accessing = name, request, accessing
        self._total: int | None = None
        self._buffer = io.BytesIO()
        self._begun: Future[Any] | None = None
        self._sending: deque[Future[Any]] = deque()
        self._sent: list[dict[str, Any]] = []

    def expect(self, size: int) -> None:
        if part_size(1, size) > _LARGEST_PART:
            raise OSError(errno.EFBIG, f"S3 cannot take {size:,} bytes as one object", self._name)
        if not self._begun and not self._buffer.tell():
            self._total = size

    def write(self, data: memoryview) -> None:
        while data:
            room = part_size(self._number, self._total) - self._buffer.tell()
            if room:
                data = data[self._buffer.write(data[:room]) :]
            else:
                self._send()

    def commit(self) -> None:
        if not self._begun:
            with self._accessing():
                self._finish("put_object", Body=self._buffer.getvalue())
            return
        self._send()
        with self._accessing():
            while self._sending:
                self._collect()
            parts = {"Parts": self._sent}
            self._finish("complete_multipart_upload", UploadId=self._id, MultipartUpload=parts)

    def abort(self) -> None:
        if not self._begun or self._begun.exception():
            return
        try:
            wait(self._sending)  # a part that arrived after the abort would be kept, and billed
        finally:
            try:
                with suppress(FileNotFoundError), self._accessing():
                    self._request("abort_multipart_upload", UploadId=self._id).result()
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
            while self._sending and (len(self._sending) + 1) * len(part) > _IN_FLIGHT:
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

    def _finish(self, method: str, **arguments: Any) -> None:
        """After Ctrl-C, this request must not go on in the background and replace a later save."""
        last = self._request(method, **arguments)
        try:
            last.result()
        finally:
            wait([last])
