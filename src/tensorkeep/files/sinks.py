"""A sink takes the bytes of a new file, in order."""

from __future__ import annotations

import errno
import io
import os
from typing import IO

from tensorkeep.files import system
from tensorkeep.files.sources import FileSource

_WORTH_PREALLOCATING = 1 << 20
_DIRECT_BLOCK = 16 << 20


class Sink:
    threadsafe = False  # whether another thread may do the writing
    block: int | None = None  # set by `expect` if it wants writes of this size, page-aligned

    def expect(self, size: int) -> None:
        """Hear how many bytes will come."""

    def write(self, data: memoryview) -> None:
        """Take all of `data`, whose memory is reused afterwards."""
        raise NotImplementedError

    def skip(self, size: int) -> None:
        """Leave `size` zeros."""
        for done in range(0, size, 1 << 20):
            self.write(memoryview(bytes(min(1 << 20, size - done))))


class DescriptorSink(Sink):
    """A device or a pipe, written in place."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def write(self, data: memoryview) -> None:
        while data:
            count = system.write(self.fd, data)
            if not count:
                raise OSError(errno.EIO, "the system accepted no more bytes")
            data = data[count:]


class FileSink(DescriptorSink):
    """A new regular file. It can be read back before it is committed."""

    threadsafe = True

    def __init__(self, fd: int, path: str, *, durable: bool, preallocate: bool = True) -> None:
        super().__init__(fd)
        self._path = path
        self._durable, self._preallocate = durable, preallocate
        self._written = 0

    def expect(self, size: int) -> None:
        if self._preallocate and size >= _WORTH_PREALLOCATING:
            system.preallocate(self.fd, size)
        # Bytes that must reach the disk anyway get there sooner if they skip the page cache.
        if self._durable and size >= 8 * _DIRECT_BLOCK and system.bypass_cache(self.fd, True):
            self.block = _DIRECT_BLOCK

    def write(self, data: memoryview) -> None:
        start, end = self._written, self._written + len(data)
        if self.block:
            data = data[self._write_directly(data) :]
        super().write(data)
        if self._durable and not self.block:
            system.start_writeback(self.fd, start, end - start)
        self._written = end

    def read_back(self) -> FileSource:
        """Open what was written. Nothing more may be written after this."""
        system.flush(self.fd)  # an object store shows a file only then
        try:
            return FileSource(self._path)
        except PermissionError:  # SMB lets only the descriptor that holds a lock read the file
            system.bypass_cache(self.fd, False)
            return FileSource(self._path, os.dup(self.fd))

    def _write_directly(self, data: memoryview) -> int:
        """As much as direct I/O takes. The file's odd end, or any refusal, turns it off."""
        count = 0
        try:
            if len(data) == self.block:
                count = system.write(self.fd, data)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        if count != self.block:
            self.block = None
            system.bypass_cache(self.fd, False)
        return count

    def skip(self, size: int) -> None:
        self._written = os.lseek(self.fd, size, os.SEEK_CUR)  # a hole; more is always written


class StreamSink(Sink):
    """The caller's file object, which needs nothing but `write`."""

    def __init__(self, stream: IO[bytes], *, durable: bool = False) -> None:
        self._stream = stream
        self._durable = durable

    def write(self, data: memoryview) -> None:
        # Any other class might keep what it is given.
        copies = type(self._stream) in (io.BytesIO, io.BufferedWriter, io.BufferedRandom, io.FileIO)
        while data:
            count: int | None = self._stream.write(data if copies else bytes(data))
            if not isinstance(self._stream, io.RawIOBase):
                return
            if not count:
                raise BlockingIOError(errno.EAGAIN, "the file object accepted no more bytes")
            data = data[count:]

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None and hasattr(self._stream, "flush"):
            self._stream.flush()
        if failure is None and self._durable:
            try:
                fd = self._stream.fileno()
            except (AttributeError, io.UnsupportedOperation):
                return
            system.sync(fd)
