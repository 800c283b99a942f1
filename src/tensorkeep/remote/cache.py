"""Recently fetched ranges, within a fixed amount of memory."""

from __future__ import annotations

import threading
from typing import NamedTuple

_MOST_BYTES = 32 << 20
_MOST_RANGES = 64


class _Range(NamedTuple):
    file: object
    start: int
    data: memoryview


class Cache:
    def __init__(self) -> None:
        self._ranges: list[_Range] = []  # the most recently used is last
        self._lock = threading.Lock()

    def find(self, file: object, offset: int) -> memoryview | None:
        """Some bytes of `file` from `offset` on."""
        with self._lock:
            for at in reversed(range(len(self._ranges))):
                owner, start, data = self._ranges[at]
                if owner is file and start <= offset < start + len(data):
                    self._ranges.append(self._ranges.pop(at))
                    return data[offset - start :]
        return None

    def add(self, file: object, start: int, data: memoryview) -> None:
        with self._lock:
            self._ranges.append(_Range(file, start, data))
            del self._ranges[:-_MOST_RANGES]
            while sum(len(kept.data) for kept in self._ranges) > _MOST_BYTES:
                del self._ranges[0]

    def forget(self, file: object) -> None:
        with self._lock:
            self._ranges = [kept for kept in self._ranges if kept.file is not file]
