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
from tensorkeep.files import io_choice, threads
from tensorkeep.files.chunk_sums import RunningSum
from tensorkeep.files.sinks import Sink

_BUFFER = io_choice.CACHED_BLOCK
_BUFFERS = 3
_BLOCK_BUFFERS = 2  # for a sink that wants large blocks


class Output:
    """Writes `size` bytes, or with None any number. All have arrived when the `with` block ends."""

    def __init__(self, sink: Sink, size: int | None, progress: Progress = False) -> None:
        if size is None:
            size, progress = sys.maxsize, False
        else:
            sink.expect(size)
        self._sink = sink
        self._meter = Meter(progress, size, "writing")
        self._usual_capacity = max(min(size, _BUFFER), 1)
        self._block = sink.block  # that the buffers in use are for
        self._buffer = self._new_buffer()
        self._capacity = len(self._buffer)
        self._used = self._sent = 0
        self._wants_thread = sink.threadsafe and size > _BUFFERS * _BUFFER and threads.cores() > 1
        self._spares = 0
        self._set_aside: dict[int | None, list[memoryview]] = {}  # the buffers for other blocks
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
        self._add_spares(self._take_spares())
        if self._failure:
            raise self._failure

    def __enter__(self) -> Output:
        if self._wants_thread:
            self._add_spares(self._new_spares())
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
        if not self._block:
            return memoryview(bytearray(self._usual_capacity))
        pages = mmap.mmap(-1, self._block, mmap.MAP_PRIVATE)
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # so that one write is a few requests to the disk
        return memoryview(pages)

    def _new_spares(self) -> list[memoryview]:
        count = _BLOCK_BUFFERS if self._block else _BUFFERS
        return [self._new_buffer() for _ in range(count - 1)] if self._wants_thread else []

    def _add_spares(self, spares: list[memoryview]) -> None:
        self._spares = len(spares)
        for buffer in spares:
            self._free.put(buffer)

    def _take_spares(self) -> list[memoryview]:
        """Waits until the thread has written them all."""
        return [self._free.get() for _ in range(self._spares)]

    def _change_buffers(self) -> None:
        """The sink now wants writes of another size."""
        self._set_aside[self._block] = [self._buffer, *self._take_spares()]
        self._block = self._sink.block
        buffers = self._set_aside.get(self._block) or [self._new_buffer(), *self._new_spares()]
        self._buffer, self._capacity = buffers[0], len(buffers[0])
        self._add_spares(buffers[1:])

    def _take(self, wanted: int) -> memoryview:
        """The next bytes of the output, to be filled: as many of `wanted` as the buffer has."""
        if self._used == self._capacity:
            self._send()
            if self._sink.block != self._block:
                self._change_buffers()
        room = self._buffer[self._used : min(self._used + wanted, self._capacity)]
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
        self._sent += self._used
        self._used = 0
        # After a flush, one short write aligns the rest again, which the page cache takes faster.
        self._capacity = len(self._buffer) - (0 if self._block else self._sent % len(self._buffer))

    def _drain(self) -> None:
        while filled := self._full.get():
            buffer, used = filled
            try:
                if not self._failure:
                    self._sink.write(buffer[:used])
            except BaseException as error:
                self._failure = error
            self._free.put(buffer)
