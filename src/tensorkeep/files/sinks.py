"""A sink takes the bytes of a new file, in order."""

from __future__ import annotations

import errno
import io
import mmap
import os
from contextlib import ExitStack, closing, suppress
from time import perf_counter
from typing import IO

from tensorkeep.files import system
from tensorkeep.files.sources import FileSource

_WORTH_PREALLOCATING = 1 << 20
_UNKNOWN_REST = 1 << 40  # of a file that grows
LEAST_FILE = 128 << 20  # a smaller file always goes through the page cache
CACHED_BLOCK = 1 << 20  # about a core's own cache; twice this was 15% slower
DIRECT_BLOCK = 16 << 20
GROWING_BLOCK = 4 << 20  # direct, but small enough that one append's copies and writes overlap
WINDOW = 16 << 20  # a rate is measured over this many bytes
FAST_ENOUGH = 1.5e9  # bytes a second, at which the other path is not worth a trial
DIRECT_ADVANTAGE = 1.3  # that direct I/O must show, since it leaves the next load a cold cache
FIRST_WAIT = 128 << 20  # bytes between the first two trials; each later wait is four times as long
LEAST_SECONDS_LEFT = 0.2  # a trial cannot pay for itself in less
MOST_RISKED = 0.05  # of the time left, on one more trial of the disk


class Sink:
    threadsafe = False  # whether another thread may do the writing
    block: int | None = None  # while it wants writes this large, from a map paged like the file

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
        self._direct_block: int | None = DIRECT_BLOCK  # None once direct I/O has been refused
        self._is_direct = False  # the descriptor's mode

    def expect(self, size: int) -> None:
        is_worth_it = self._preallocate and size >= _WORTH_PREALLOCATING
        is_reserved = is_worth_it and system.preallocate(self.fd, size)
        if size < LEAST_FILE:
            return
        if self._durable:
            # Bytes that must reach the disk anyway get there sooner if they skip the page cache.
            if self._set_direct(True):
                self.block = DIRECT_BLOCK
        elif is_reserved and not self.will_be_read:
            # Mixing the paths reorders writes, which is safe where the whole file has its space.
            self._chooser = PathChooser(size)

    def reserve(self, size: int) -> None:
        """Make room for `size` more bytes. The file's length still counts only those written."""
        is_worth_it = size >= _WORTH_PREALLOCATING
        if not (is_worth_it and system.preallocate(self.fd, size, self._written)):
            self.block = self._chooser = None
        elif self._direct_block and not self._chooser and self._written + size >= LEAST_FILE // 4:
            self._chooser, self._direct_block = PathChooser(_UNKNOWN_REST), GROWING_BLOCK

    def write(self, data: memoryview) -> None:
        start, size, began = self._written, len(data), perf_counter()
        done = direct = 0
        if self.block and size >= CACHED_BLOCK and type(data.obj) is mmap.mmap:
            self._write_cached(data[: (done := -start % mmap.PAGESIZE)])
            direct = self._write_directly(data[done : size - (start + size) % mmap.PAGESIZE])
        self._write_cached(data[done + direct :])
        if self._durable and direct < size:
            system.start_writeback(self.fd, start, size)
        self._written += size
        if self._chooser:
            self._chooser.observe(direct > 0, size, perf_counter() - began)
            self.block = self._direct_block if self._chooser.is_direct else None

    def read_back(self) -> FileSource:
        """Open what was written. Nothing more may be written after this."""
        system.flush(self.fd)  # an object store shows a file only then
        with suppress(PermissionError), ExitStack() as unless_readable:
            source = unless_readable.enter_context(closing(FileSource(self._path)))
            source.peek(0, 1)
            unless_readable.pop_all()
            return source
        self._set_direct(False)  # SMB lets only the descriptor that holds a lock read the file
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
            self.block = self._chooser = self._direct_block = None
        return count

    def _write_cached(self, data: memoryview) -> None:
        if data:
            self._set_direct(False)
            super().write(data)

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


class PathChooser:
    """Keeps to the page cache or to direct I/O while that is fast, and else tries the other.

    The page cache is usually several times as fast as the disk. But a virtual machine may have to
    ask its host for each fresh page, and then the disk is several times as fast.
    """

    def __init__(self, size: int) -> None:
        self.is_direct = False
        self._left = size
        self._rates: dict[bool, float] = {}  # the latest of each path
        self._bytes, self._seconds = 0, 0.0
        self._is_trial = False
        self._next_trial_at, self._wait = size, FIRST_WAIT  # in bytes left

    def observe(self, was_direct: bool, size: int, seconds: float) -> None:
        """Record how long a write took. It may have been queued before the latest choice."""
        self._left -= size
        if was_direct != self.is_direct:
            return
        self._bytes += size
        self._seconds += seconds
        if self._bytes >= WINDOW:
            self._choose(self._bytes / max(self._seconds, 1e-9))
            self._bytes, self._seconds = 0, 0.0

    def _choose(self, rate: float) -> None:
        self._rates[self.is_direct] = rate
        if self._is_trial:
            self._is_trial = False
            self.is_direct = self._direct_wins()
        elif self.is_direct and not self._direct_wins():
            self.is_direct = False  # the disk's own buffer or its burst allowance has run out
        elif self._is_worth_a_trial(rate):
            self._is_trial, self.is_direct = True, not self.is_direct
            self._next_trial_at = self._left - self._wait
            self._wait *= 4

    def _direct_wins(self) -> bool:
        return self._rates[True] > DIRECT_ADVANTAGE * self._rates[False]

    def _is_worth_a_trial(self, rate: float) -> bool:
        if rate >= FAST_ENOUGH or self._left > self._next_trial_at:
            return False
        # If the disk lost its last trial, another will probably waste as much time.
        risk = 0 if self.is_direct else WINDOW / self._rates.get(True, FAST_ENOUGH)
        return self._left / rate > max(LEAST_SECONDS_LEFT, risk / MOST_RISKED)
