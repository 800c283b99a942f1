"""The one copy loop from storages to a sink.

Bytes pass through a few small buffers of our own. So memory is bounded, small records merge into
large writes, and a checksum covers exactly what is written, even if another thread is changing the
tensor. While one buffer is filled and summed in cache, a second thread writes the one before.
"""

from __future__ import annotations

import mmap
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue

from zlib_ng.zlib_ng import crc32_combine

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.files import threads
from tensorkeep.files.chunk_sums import RunningSum
from tensorkeep.files.sinks import Sink

_BUFFER = 1 << 20  # about a core's own cache; twice this was 15% slower
_BUFFERS = 3


class Output:
    """Writes `size` bytes, or with None any number. All have arrived when the `with` block ends."""

    def __init__(self, sink: Sink, size: int | None, progress: Progress = False) -> None:
        if size is None:
            size, progress = sys.maxsize, False
        else:
            sink.expect(size)
        self._sink = sink
        self._meter = Meter(progress, size, "writing")
        self._capacity = sink.block or max(min(size, _BUFFER), 1)
        self._buffer = self._new_buffer()
        self._used = 0
        self._wants_thread = sink.threadsafe and size > _BUFFERS * _BUFFER and threads.cores() > 1
        self._spares = 1 if sink.block else _BUFFERS - 1
        self._thread: threading.Thread | None = None
        self._full: SimpleQueue[tuple[memoryview, int] | None] = SimpleQueue()
        self._free: SimpleQueue[memoryview] = SimpleQueue()
        self._failure: BaseException | None = None

    def write(self, data: bytes | memoryview) -> None:
        start = self._used
        if (end := start + len(data)) <= self._capacity:
            self._buffer[start:end] = data
            self._used = end
            return
        rest = memoryview(data)
        while rest:
            room = self._take(len(rest))
            room[:] = rest[: len(room)]
            rest = rest[len(room) :]

    def copy(self, storage: Storage, summed: RunningSum | None = None) -> int:
        """Write all of `storage`, add it to `summed`, and return its CRC-32. Damage raises."""
        summed = summed or RunningSum()
        done, before = 0, summed.crc
        while done < storage.nbytes:
            room = self._take(storage.nbytes - done)
            storage.read_into(done, room)
            summed.add(room)
            done += len(room)
        crc = summed.crc ^ crc32_combine(before, 0, done) if before else summed.crc
        storage.confirm(crc)
        return crc

    def flush(self) -> None:
        """Return once the sink has all that was written so far."""
        self._send()
        if self._thread:
            for buffer in [self._free.get() for _ in range(self._spares)]:
                self._free.put(buffer)
        if self._failure:
            raise self._failure

    def __enter__(self) -> Output:
        if self._wants_thread:
            for _ in range(self._spares):
                self._free.put(self._new_buffer())
            self._thread = threads.start(self._drain)
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        try:
            if failure is None:
                self._send()
            else:
                self._failure = failure  # tells the thread to skip what is queued
        finally:
            if self._thread:
                self._full.put(None)
                threads.join(self._thread)
        if failure is None and self._failure:
            raise self._failure

    def _new_buffer(self) -> memoryview:
        if not self._sink.block:
            return memoryview(bytearray(self._capacity))
        pages = mmap.mmap(-1, self._capacity, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # so that one write is a few requests to the disk
        return memoryview(pages)

    def _take(self, wanted: int) -> memoryview:
        """The next bytes of the output, to be filled: as many of `wanted` as the buffer has."""
        if self._used == self._capacity:
            self._send()
        room = self._buffer[self._used : self._used + wanted]
        self._used += len(room)
        return room

    def _send(self) -> None:
        if self._failure:
            raise self._failure
        if self._thread:
            self._full.put((self._buffer, self._used))
            self._buffer = self._free.get()
        else:
            self._sink.write(self._buffer[: self._used])
        self._meter.advance(self._used)
        self._used = 0

    def _drain(self) -> None:
        while filled := self._full.get():
            buffer, used = filled
            try:
                if not self._failure:
                    self._sink.write(buffer[:used])
            except BaseException as error:
                self._failure = error
            self._free.put(buffer)
