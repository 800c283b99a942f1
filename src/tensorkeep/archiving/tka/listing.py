"""The entries of an archive: each file, folder and symlink, with its name, mode and time."""

from __future__ import annotations

import posixpath
import stat
import struct
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import NamedTuple

from tensorkeep.archiving.tka import zstd
from tensorkeep.archiving.tka.frames import Fields, Span, malformed
from tensorkeep.core.limits import Budget
from tensorkeep.errors import UnsafeError

_ENTRY = struct.Struct("<IqIQQIHH")
_COST_OF_AN_ENTRY = 8  # in objects


class Item(NamedTuple):
    name: str  # from the top of the archive, with slashes
    mode: int  # as POSIX has it, with the kind of file
    mtime_ns: int
    size: int = 0
    map: Span | None = None
    target: str = ""  # of a symlink

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def target_inside(self) -> str | None:
        """Where a symlink leads, from the top of the archive. None if that is outside it."""
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.name), self.target))
        return None if path.partition("/")[0] in ("", "..") else path

    @property
    def is_announced(self) -> bool:
        """Whether only its name is known, because its content was still to be written."""
        return bool(self.size) and self.map is None


def pack_items(items: Iterable[Item]) -> bytes:
    parts = []
    for item in items:
        name, target = (
            text.encode("utf-8", "surrogateescape") for text in (item.name, item.target)
        )
        time, span = divmod(item.mtime_ns, 10**9), item.map or (0, 0)
        fields = _ENTRY.pack(item.mode, *time, item.size, *span, len(name), len(target))
        parts += [fields, name, target]
    return zstd.compress(b"".join(parts))


def unpack_items(data: bytes, budget: Budget) -> Iterator[Item]:
    fields = Fields(data)
    while fields.rest:
        mode, seconds, nanoseconds, size, offset, length, *lengths = fields.unpack(_ENTRY)
        name, target = (str(fields.take(each), "utf-8", "surrogateescape") for each in lengths)
        budget.spend(_COST_OF_AN_ENTRY * (1 + name.count("/")) + sum(lengths) // 64)
        if "\0" in name or not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise UnsafeError(f"it names the file {name!r:.200}, which is outside its folder")
        if mode >> 16 or nanoseconds >= 10**9:
            raise malformed(f"{name!r:.200} has an impossible mode or time")
        span = Span(offset, length) if length else None
        item = Item(name, mode, seconds * 10**9 + nanoseconds, size, span, target)
        is_known = item.is_file or (not size and (item.is_folder or item.is_link))
        if not is_known or item.is_link != bool(target) or "\0" in target or (span and not size):
            raise malformed(f"{name!r:.200} is neither a file, a folder nor a symlink")
        yield item


def backup_name(name: str, taken: Container[str]) -> str:
    """For an earlier version of a file, as `cp --backup=numbered` would name it."""
    return next(backup for n in count(1) if (backup := f"{name}.~{n}~") not in taken)
