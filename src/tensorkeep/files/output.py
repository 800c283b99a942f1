"""The one copy loop from storages to a sink.

Bytes pass through a few small buffers of our own. So memory is bounded, small records merge into
large writes, and a checksum covers exactly what is written, even if another thread is changing the
tensor. While one buffer is filled and summed in cache, a second thread writes the one before.
"""

from __future__ import annotations

import mmap
import sys
from collections import deque
from contextlib import suppress
from functools import partial

from zlib_ng.zlib_ng import crc32_combine

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.files import threads
from tensorkeep.files.sinks import CACHED_BLOCK, Sink
from tensorkeep.files.stored import RunningSum
from tensorkeep.files.threads import Task, Workers

_BUFFER = CACHED_BLOCK
_BUFFERS = 3
_BLOCK_BUFFERS = 2  # for a sink that wants large blocks


class Output:
    """Writes `size` bytes, or with None any number. All have arrived when the `with` block ends."""

    def __init__(self, sink: Sink, size: int | None) -> None:
        self._meter = Meter(size or 0, "writing")
        if size is None:
            size = sys.maxsize
        else:
            sink.expect(size)
        self._sink = sink
        self._usual_capacity = max(min(size, _BUFFER), 1)
        self._block = sink.block  # that the buffer in use is for
        self._buffer = self._new_buffer()
        self._capacity = len(self._buffer)
        self._first = self._used = self._sent = 0  # the buffer's bytes are from `_first` to `_used`
        wants_thread = sink.threadsafe and size > _BUFFERS * _BUFFER and threads.cores() > 1
        self._writer = Workers(1) if wants_thread else None
        self._writes: deque[tuple[Task[None], memoryview]] = deque()
        self._spares: list[memoryview] = []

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
        """Return once the sink has all that was written so far, and no thread is left."""
        if self._writer:
            self._writer.finish()
            self._spares += [buffer for _, buffer in self._writes]
            self._writes.clear()
        self._sink.write(self._buffer[self._first : self._used])
        self._advance()

    def __enter__(self) -> Output:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if failure is None:
            self.flush()
        elif self._writer:
            self._writer.abandon(failure)

    def _take(self, wanted: int) -> memoryview:
        """The next bytes of the output, to be filled: as many of `wanted` as the buffer has."""
        if self._used == self._capacity:
            self._send()
        room = self._buffer[self._used : min(self._used + wanted, self._capacity)]
        self._used += len(room)
        return room

    def _send(self) -> None:
        write = partial(self._sink.write, self._buffer[self._first : self._used])
        if self._writer:
            self._writes.append((self._writer.submit(write), self._buffer))
            while len(self._writes) >= (_BLOCK_BUFFERS if self._block else _BUFFERS):
                task, buffer = self._writes.popleft()
                task.result()
                self._spares.append(buffer)
        else:
            write()
            self._spares.append(self._buffer)
        self._block = self._sink.block  # which may change as it learns what is fastest
        self._buffer = self._spare_buffer() or self._new_buffer()
        self._advance()

    def _advance(self) -> None:
        self._meter.advance(self._used - self._first)
        self._sent += self._used - self._first
        # After a flush, the bytes lie in the buffer as they will in the file's pages or blocks, so
        # that one short write aligns the rest again.
        self._capacity = len(self._buffer)
        self._first = self._used = self._sent % (mmap.PAGESIZE if self._block else self._capacity)

    def _spare_buffer(self) -> memoryview | None:
        for at, buffer in enumerate(self._spares):
            if len(buffer) == (self._block or self._usual_capacity):
                return self._spares.pop(at)
        return None

    def _new_buffer(self) -> memoryview:
        if not self._block:
            return memoryview(bytearray(self._usual_capacity))
        pages = mmap.mmap(-1, self._block, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # so that one write is a few requests to the disk
        return memoryview(pages)
