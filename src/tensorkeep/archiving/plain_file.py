"""Local files that are read without asking whether they have changed."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tensorkeep.files import system
from tensorkeep.files.sinks import DescriptorSink, Sink
from tensorkeep.files.sources import Source


class PlainFile(Source):
    def __init__(self, fd: int, name: str, size: int) -> None:
        super().__init__(name, size)
        self.fd = fd

    def _read_some(self, offset: int, out: memoryview) -> int:
        try:
            return system.read_at(self.fd, out, offset)
        except OSError as error:
            error.filename = self.name
            raise


@contextmanager
def open_plain(path: str, size: int) -> Iterator[PlainFile]:
    fd = system.open(path, os.O_RDONLY)
    try:
        yield PlainFile(fd, path, size)
    finally:
        system.close(fd)


class GrowingFile(PlainFile, Sink):
    """A new file, which other threads can read while one thread appends to it."""

    def __init__(self, sink: DescriptorSink, name: str) -> None:
        super().__init__(sink.fd, name, 0)
        self._sink = sink
        # Without `preadv`, as on Windows, reading moves the position that writing uses.
        self._moves = not hasattr(os, "preadv")
        self._lock = threading.Lock() if self._moves else nullcontext()

    def write(self, data: memoryview) -> None:
        with self._lock:
            if self._moves:
                os.lseek(self.fd, self.size, os.SEEK_SET)
            self._sink.write(data)
        self.size = self.stored_size = self.size + len(data)

    def _read_some(self, offset: int, out: memoryview) -> int:
        with self._lock:
            return super()._read_some(offset, out)
