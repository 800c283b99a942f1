"""A sink takes the bytes of a new file, in order."""

from __future__ import annotations

import errno
import io
import os
from time import perf_counter
from typing import IO

from tensorkeep.files import io_choice, system
from tensorkeep.files.io_choice import PathChooser
from tensorkeep.files.sources import FileSource

_WORTH_PREALLOCATING = 1 << 20


class Sink:
    threadsafe = False  # whether another thread may do the writing
    block: int | None = None  # set for as long as it wants writes of this size, page-aligned

    def expect(self, size: int) -> None:
        """Note how many bytes will be written."""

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
    will_be_read = False  # at once, so that skipping the page cache would gain nothing

    def __init__(self, fd: int, path: str, *, durable: bool, preallocate: bool = True) -> None:
        super().__init__(fd)
        self._path = path
        self._durable, self._preallocate = durable, preallocate
        self._written = 0
        self._chooser: PathChooser | None = None
        self._is_direct = False  # the descriptor's mode

    def expect(self, size: int) -> None:
        is_worth_it = self._preallocate and size >= _WORTH_PREALLOCATING
        is_reserved = is_worth_it and system.preallocate(self.fd, size)
        if size < io_choice.LEAST_FILE:
            return
        if self._durable:
            # Bytes that must reach the disk anyway get there sooner if they skip the page cache.
            if self._set_direct(True):
                self.block = io_choice.DIRECT_BLOCK
        elif is_reserved and not self.will_be_read:
            # Mixing the paths reorders writes, which is safe where the whole file has its space.
            self._chooser = PathChooser(size)

    def reserve(self, size: int) -> None:
        """Make room for `size` more bytes. The file's length still counts only those written."""
        if size >= _WORTH_PREALLOCATING:
            system.preallocate(self.fd, size, self._written)

    def write(self, data: memoryview) -> None:
        start, size, began = self._written, len(data), perf_counter()
        direct = self._write_directly(data) if size == self.block else 0
        if direct < size:
            self._set_direct(False)
            super().write(data[direct:])
            if self._durable:
                system.start_writeback(self.fd, start, size)
        self._written += size
        if self._chooser:
            self._chooser.observe(direct == size, size, perf_counter() - began)
            self.block = io_choice.DIRECT_BLOCK if self._chooser.is_direct else None

    def read_back(self) -> FileSource:
        """Open what was written. Nothing more may be written after this."""
        system.flush(self.fd)  # an object store shows a file only then
        try:
            return FileSource(self._path)
        except PermissionError:  # SMB lets only the descriptor that holds a lock read the file
            self._set_direct(False)
            return FileSource(self._path, os.dup(self.fd))

    def _write_directly(self, data: memoryview) -> int:
        """As much as direct I/O takes. Any refusal turns it off for good."""
        count = 0
        try:
            if self._set_direct(True):
                count = system.write(self.fd, data)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        if count != len(data):
            self.block = self._chooser = None
        return count

    def _set_direct(self, on: bool) -> bool:
        if on != self._is_direct:
            self._is_direct = system.bypass_cache(self.fd, on)
        return self._is_direct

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
