"""A source is a file as one lazy range of bytes, which readers slice."""

from __future__ import annotations

import io
import os
import stat
import threading
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import repeat, takewhile
from operator import attrgetter
from typing import IO, TYPE_CHECKING, Any

from tensorkeep.core.tensors.storage import Origin
from tensorkeep.errors import (
    FETCH_OR_RECOVER,
    CorruptError,
    TensorkeepError,
    TruncatedError,
    UsageError,
)
from tensorkeep.files import system
from tensorkeep.files.threads import cores
from tensorkeep.files.versions import OpenVersion, changed

if TYPE_CHECKING:
    from tensorkeep.files.folders import Folder

_READ_AT_ONCE = 128 << 10
_version_of = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


class Source:
    """Random access to bytes, from any number of threads."""

    path: str | None = None  # if it is a local file
    folder: Folder | None = None  # that it is in, if it is remote
    version: object = None  # changes when the content does, where the system tells
    checksummed = False  # whether reading it checks it
    slow = False  # whether each read waits on a network
    workers = 1  # reads that are worth running at once
    request_bytes = 1 << 20  # a good size for one read
    gap_bytes = 4 << 10  # reading across a gap this small beats a second read

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.origin = Origin(name)
        self.size = size
        self.stored_size = size  # less, if it was decompressed; what limits are measured against
        self.closed = False

    def read_into(self, offset: int, out: memoryview) -> None:
        try:
            self.require(offset, len(out))
            while out:
                self.check_usable()
                count = self._read_some(offset, out)
                self.check_usable()
                if not count:
                    raise TruncatedError(f"the file shrank to {offset:,} bytes as it was read")
                offset, out = offset + count, out[count:]
        except TensorkeepError as error:
            error.file = error.file or self.origin.file
            raise

    def read(self, offset: int, size: int) -> bytes:
        return self.window(offset, size).tobytes()

    def window(self, offset: int, size: int) -> memoryview:
        """As `read`, but perhaps without a copy, and so not to be changed."""
        self.require(offset, size)
        self.read_into(offset, buffer := memoryview(bytearray(size)))
        return buffer

    def peek(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""
        return self.read(offset, max(min(size, self.size - offset), 0))

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0:
            raise CorruptError(f"the file refers to {size:,} bytes at offset {offset:,}")
        if offset + size > self.size:
            raise TruncatedError(
                f"the file is truncated: expected {size:,} bytes at offset {offset:,}, found "
                f"{max(self.size - offset, 0):,}",
                FETCH_OR_RECOVER,
            )

    def consumed(self, size: int) -> None:
        """Hear that a checkpoint took `size` bytes, so that a stream can be left after it."""

    def found_checksums(self, offset: int, data: bytes) -> None:
        """Hear that `data`, read at `offset`, would change with any other part of the file."""

    def verify(self) -> bool:
        """Raise if a checksum of the whole is wrong. Return whether there is one."""
        return False

    def close(self) -> None:
        self.closed = True

    def _read_some(self, offset: int, out: memoryview) -> int:
        raise NotImplementedError

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("the checkpoint is closed", "Read its tensors inside the `with` block")


class MemorySource(Source):
    def __init__(self, data: Any, name: str = "<bytes>") -> None:
        self._memory = memoryview(data).cast("B")
        super().__init__(name, len(self._memory))

    def window(self, offset: int, size: int) -> memoryview:
        if 0 <= offset <= offset + size <= self.size and not self.closed:
            return self._memory[offset : offset + size]
        return super().window(offset, size)  # which raises

    def _read_some(self, offset: int, out: memoryview) -> int:
        out[:] = self._memory[offset : offset + len(out)]
        return len(out)


class FileSource(Source):
    """A regular file. It keeps showing one version if another is renamed over its path."""

    path: str

    def __init__(
        self, path: str, fd: int | None = None, opened_as: OpenVersion | None = None
    ) -> None:
        """It takes over `fd`, if given. `opened_as` is from an earlier opening."""
        self.path = os.path.abspath(path)
        self.fd = system.open(path, os.O_RDONLY) if fd is None else fd
        self._release = weakref.finalize(self, system.close, self.fd)
        self._opened = os.fstat(self.fd)
        super().__init__(path, self._opened.st_size)
        self.workers, self.version = min(cores(), 8), self._opened.st_mtime_ns
        try:
            self.opened_as = opened_as or OpenVersion(self.fd, self._opened, self.path)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                error.filename = path
            raise

    @property
    def inode(self) -> int:
        return self._opened.st_ino

    def is_at_its_path(self) -> bool:
        return system.is_same_file(self._opened, os.stat(self.path))

    def found_checksums(self, offset: int, data: bytes) -> None:
        self.opened_as.rely_on(offset, data)

    def close(self) -> None:
        super().close()
        self._release()

    def _read_some(self, offset: int, out: memoryview) -> int:
        try:
            count = system.read_at(self.fd, out, offset)
            self.opened_as.require_unchanged(self.fd)
        except OSError as error:
            self.check_usable()
            error.filename = self.name
            raise
        except CorruptError:
            self.check_usable()  # once it is closed, its descriptor may be another file's
            raise
        return count


class StreamSource(Source):
    """A seekable file object, from the position that it has now."""

    def __init__(self, stream: IO[bytes], name: str, *, owned: bool = False) -> None:
        self._stream = stream
        self._origin = self._rest_at = stream.tell()
        self._release = weakref.finalize(self, stream.close) if owned else None
        self._lock = threading.Lock()
        self._process = os.getpid()
        stream.seek(0, os.SEEK_END)
        super().__init__(name, max(stream.tell() - self._origin, 0))

    def consumed(self, size: int) -> None:
        self._rest_at = self._origin + size

    def close(self) -> None:
        if os.getpid() != self._process:  # the stream's position is the parent's too
            super().close()
            return
        with self._lock:
            if self._release:
                self._release()
            elif not self.closed and not getattr(self._stream, "closed", False):
                self._stream.seek(self._rest_at)
            super().close()

    def _read_some(self, offset: int, out: memoryview) -> int:
        if os.getpid() != self._process:
            return self._read_in_child(self._origin + offset, out)
        with self._lock:
            self._check_open()
            if (fd := _descriptor(self._stream)) is not None:
                return system.read_at(fd, out, self._origin + offset)
            self._stream.seek(self._origin + offset)
            if hasattr(self._stream, "readinto"):
                try:
                    return self._stream.readinto(out) or 0
                except (NotImplementedError, io.UnsupportedOperation):
                    pass  # inherited from io.RawIOBase by a class that only defines `read`
            data = self._stream.read(len(out))
        out[: len(data)] = data
        return len(data)

    def _read_in_child(self, offset: int, out: memoryview) -> int:
        """Forked processes share a file's position, and may inherit the lock while it is held."""
        self._check_open()
        if (fd := _descriptor(self._stream)) is not None:
            return system.read_at(fd, out, offset)
        stream = _unwrapped(self._stream)
        if getattr(type(stream), "read", None) is not io.BytesIO.read:
            raise UsageError(
                f"a {type(self._stream).__name__} cannot be read from a forked process, since it "
                "may share its position with the parent",
                "Open the checkpoint by its path, or open it in each worker",
            )
        data = stream.getvalue()[offset : offset + len(out)]  # unlike getbuffer, it copies nothing
        out[: len(data)] = data
        return len(data)

    def _check_open(self) -> None:
        self.check_usable()
        if getattr(self._stream, "closed", False):
            raise UsageError("the file object that the checkpoint reads from is closed")


def _unwrapped(stream: Any) -> Any:
    """The stream behind those of the standard library that pass its bytes on unchanged."""
    import tempfile

    if type(stream) is tempfile.SpooledTemporaryFile:
        return _unwrapped(stream._file)
    if type(stream) is tempfile._TemporaryFileWrapper:
        return _unwrapped(stream.file)
    return stream.raw if type(stream) in (io.BufferedReader, io.BufferedRandom) else stream


def _descriptor(stream: IO[bytes]) -> int | None:
    """If it can be read without a position. `fileno` alone is no proof: a GzipFile has one too."""
    file = _unwrapped(stream)
    is_plain = type(file) is io.FileIO and file.readable()
    return file.fileno() if is_plain and hasattr(os, "preadv") else None


class SliceSource(Source):
    """A range of another source, which stays open when this one closes."""

    def __init__(self, parent: Source, start: int, size: int) -> None:
        parent.require(start, size)
        super().__init__(parent.name, size)
        self._parent, self._start, self.origin = parent, start, parent.origin
        self.workers, self.request_bytes = parent.workers, parent.request_bytes
        self.slow, self.gap_bytes = parent.slow, parent.gap_bytes

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._parent.read_into(self._start + offset, out)
        return len(out)


class ReopenedSource(Source):
    """A file that holds no descriptor between reads."""

    path: str

    def __init__(self, file: FileSource) -> None:
        super().__init__(file.name, file.size)
        self.path, self.workers = file.path, file.workers
        self._inode, self._opened_as = file.inode, file.opened_as

    def found_checksums(self, offset: int, data: bytes) -> None:
        self._opened_as.rely_on(offset, data)

    def _read_some(self, offset: int, out: memoryview) -> int:
        with closing(FileSource(self.path, opened_as=self._opened_as)) as file:
            if (file.inode, file.size) != (self._inode, self.size):
                raise changed()
            file.read_into(offset, out)
        return len(out)


def open_local(path: str) -> Source:
    if stat.S_ISREG(os.stat(path).st_mode):
        return FileSource(path)
    with open(path, "rb") as pipe:
        return _spooled(pipe, path)


def read_if_small(path: str, found: os.stat_result) -> Source | None:
    """All of a small file from one read, unless it is not as it was `found` or cannot be read."""
    if not (stat.S_ISREG(found.st_mode) and 0 < found.st_size <= _READ_AT_ONCE):
        return None
    try:
        fd = system.open(path, os.O_RDONLY)
        try:
            data = memoryview(bytearray(found.st_size))
            is_whole = system.read_at(fd, data, 0) == found.st_size
            if not is_whole or _version_of(os.fstat(fd)) != _version_of(found):
                return None
        finally:
            system.close(fd)
    except OSError:  # the reader meets it again, and may do without a bad sector
        return None
    source = MemorySource(data, path)
    source.path = path
    return source


def open_stream(stream: IO[bytes], name: str) -> Source:
    if isinstance(stream, io.TextIOBase):
        raise UsageError("the file object is in text mode", "Open it with 'rb'")
    try:
        if not hasattr(stream, "seekable") or stream.seekable():
            return StreamSource(stream, name)
    except (OSError, AttributeError):
        pass
    return _spooled(stream, name)


def _spooled(pipe: IO[bytes], name: str) -> Source:
    """A zip's directory comes last, so a pipe has to be read to its end first."""
    return spooled(takewhile(bool, map(pipe.read, repeat(1 << 20))), name)


def spooled(pieces: Iterable[bytes], name: str) -> Source:
    """Bytes that can be had only once, kept in memory or, if they are many, in a temporary file."""
    import tempfile

    with ExitStack() as on_failure:
        spool = on_failure.enter_context(tempfile.SpooledTemporaryFile(16 << 20))
        for piece in pieces:  # `writelines` would move to a file only after the last
            spool.write(piece)
        spool.seek(0)
        on_failure.pop_all()
    return StreamSource(spool, name, owned=True)
