"""Tells a file that was rewritten while it is open from one that was only touched."""

from __future__ import annotations

import os
import warnings

from zlib_ng.zlib_ng import crc32

from tensorkeep.errors import CorruptError, TensorkeepWarning, printable
from tensorkeep.files import system

_SMALL = 16 << 10  # a file up to this size is summed whole
_TAIL = 1 << 10  # of a larger one. Every rank reads this much of every other rank's file


class Fingerprint:
    """The size and time of a file, and the checksum of a part that a rewrite would change.

    The part is the file's end, until a reader finds a better one.
    """

    def __init__(self, fd: int, opened: os.stat_result, name: str) -> None:
        self._name, self._size, self._modified = name, opened.st_size, opened.st_mtime_ns
        self._covers_all = self._size <= _SMALL
        self._part = range(0 if self._covers_all else self._size - _TAIL, self._size)
        self._crc = self._checksum(fd)

    def rely_on(self, offset: int, data: bytes) -> None:
        """`data`, read at `offset`, holds checksums for the rest of the file."""
        if self._size > _SMALL:
            self._part, self._crc = range(offset, offset + len(data)), crc32(data)
            self._covers_all = True

    def require_unchanged(self, fd: int) -> None:
        now = os.fstat(fd)
        if (now.st_size, now.st_mtime_ns) == (self._size, self._modified):
            return
        if now.st_size != self._size or self._checksum(fd) != self._crc:
            raise changed()
        if not self._covers_all:
            message = (
                f"{self._name}: the file's time has changed since it was opened. Its size and its "
                "end have not, so reading goes on. If it was rewritten, open it again"
            )
            warnings.warn(printable(message), TensorkeepWarning, stacklevel=1)
        self._modified = now.st_mtime_ns

    def _checksum(self, fd: int) -> int:
        part, done = memoryview(bytearray(len(self._part))), 0
        while done < len(part) and (count := system.read_at(fd, part[done:], self._part[done])):
            done += count
        return crc32(part[:done])


def changed() -> CorruptError:
    return CorruptError("the file has changed since it was opened", "Open it again")
