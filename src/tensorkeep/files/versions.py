"""Has this file changed? One answer for writers, for whoever deletes, and for readers."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.errors import CorruptError, UsageError
from tensorkeep.files import system

_SMALL = 16 << 10  # a file up to this size is summed whole
_TICK, _COARSE_TICK = 0.02, 2.0  # seconds; some file systems keep only whole or even seconds


class Version(NamedTuple):
    """What is at a path. Two are equal only if nothing has written there in between."""

    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0  # of the inode, which shows even a write whose time was set back
    identity: Hashable = None  # the inode, or what a store calls the version
    inside: tuple[tuple[str, Version], ...] = ()  # of a folder

    @classmethod
    def of(cls, found: os.stat_result) -> Version:
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)

    @property
    def seconds_to_settle(self) -> float:
        """Until the file system's clock has ticked, a second write could get the same times."""
        tick = _TICK if self.changed_ns % 10**9 else _COARSE_TICK
        age = time.time() - self.changed_ns / 1e9
        own = tick - age if -tick < age < tick else 0  # a server's clock may be far from ours
        return max([own, *(version.seconds_to_settle for _, version in self.inside)])


ABSENT = Version(-1)


def local_version(path: str, *, follow_symlinks: bool = True) -> Version:
    """Of what `path` leads to, with all that is below it."""
    try:
        return _with_contents(path, os.stat(path, follow_symlinks=follow_symlinks))
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT


def _with_contents(path: str, found: os.stat_result) -> Version:
    if not stat.S_ISDIR(found.st_mode):
        return Version.of(found)
    inside = []
    for name in sorted(os.listdir(path)):
        below = os.path.join(path, name)
        with suppress(FileNotFoundError):  # a temporary file
            inside.append((name, _with_contents(below, os.lstat(below))))
    return Version(identity=found.st_ino, inside=tuple(inside))


class OpenVersion:
    """Keeps an open file to the version that it had when it was opened.

    A file that may have been written to is refused, unless a checksum over all of it shows that it
    was only touched.
    """

    def __init__(self, fd: int, opened: os.stat_result, path: str) -> None:
        self._seen, self._path = opened, path
        self._summed: tuple[range, int] | None = None
        if opened.st_size <= _SMALL:
            with suppress(OSError):  # a bad sector is for the reader to meet, who may heal it
                self._summed = (whole := range(opened.st_size)), _checksum(fd, whole)

    def rely_on(self, offset: int, data: bytes) -> None:
        """`data`, read at `offset`, holds checksums for the rest of the file."""
        self._summed = self._summed or (range(offset, offset + len(data)), crc32(data))

    def require_unchanged(self, fd: int) -> None:
        now, seen = os.fstat(fd), self._seen
        is_as_written = (now.st_size, now.st_mtime_ns) == (seen.st_size, seen.st_mtime_ns)
        if is_as_written and now.st_ctime_ns == seen.st_ctime_ns:
            return
        if self._summed:
            part, crc = self._summed
            is_same = now.st_size == seen.st_size and _checksum(fd, part) == crc
        else:
            is_same = is_as_written and self._has_new_links_or_owner(now)
        if not is_same:
            raise changed()
        self._seen = now

    def _has_new_links_or_owner(self, now: os.stat_result) -> bool:
        """Whether its links, mode or owner changed, which sets ctime without a write."""
        facts = ("st_nlink", "st_mode", "st_uid", "st_gid")
        if any(getattr(now, fact) != getattr(self._seen, fact) for fact in facts):
            return True
        return local_version(self._path).identity != now.st_ino


def changed() -> CorruptError:
    return CorruptError("the file has changed since it was opened", "Open it again")


def superseded(name: str) -> UsageError:
    cause = "another process has written or removed it meanwhile, so it was left alone"
    return UsageError(cause, "Try again when that has finished", file=name)


def _checksum(fd: int, part: range) -> int:
    data, done = memoryview(bytearray(len(part))), 0
    while done < len(data) and (count := system.read_at(fd, data[done:], part[done])):
        done += count
    return crc32(data[:done])
