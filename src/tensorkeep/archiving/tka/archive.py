"""An archive as the files that it holds, to be read in place."""

from __future__ import annotations

import errno
import os
from bisect import bisect_left
from functools import partial

from tensorkeep.archiving.tka import frames
from tensorkeep.archiving.tka.chunks import ChunkReader
from tensorkeep.archiving.tka.contents import Contents
from tensorkeep.archiving.tka.listing import Item
from tensorkeep.archiving.tka.member import ChunkCache, MemberFile
from tensorkeep.core.limits import Budget
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.files.threads import run_all
from tensorkeep.interop.archives.base import Archive, Member


class TkaArchive(Archive):
    def __init__(self, contents: Contents) -> None:
        contents.check_expansion(contents.items.values())
        super().__init__(contents.source, _members(contents))
        self.contents, self.damage = contents, contents.damage
        self._cache = ChunkCache(ChunkReader(contents.source))

    def open(self, name: str) -> Source:
        item = self.contents.items.get(name)
        if not (item and item.is_file):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        if not item.size:
            return MemorySource(b"", name)
        return MemberFile(name, self.contents.map_of(item), self._cache)

    def verify(self, name: str) -> bool:
        if (item := self.contents.items[name]).size:
            file_map = self.contents.map_of(item)
            refs = map(file_map.ref, range(len(file_map.chunks)))
            run_all((partial(self._cache.verify, ref) for ref in refs), self.source.workers)
        return True

    def find_damage(self) -> dict[str, CorruptError]:
        found = {}
        for name in self.contents.items:
            try:
                self.verify(name)
            except CorruptError as error:
                found[name] = error.with_traceback(None)
        # Damage that costs no file still shows that the disk or the transfer is failing.
        if not (found or self.damage) and (offset := self._first_bad_frame()) is not None:
            found[""] = CorruptError(
                f"it is damaged at byte {offset:,}, which none of its files needs",
                "Extract it, and archive the files anew",
            )
        return found

    def _first_bad_frame(self) -> int | None:
        if self.source.peek(0, len(frames.SIGNATURE)) != frames.SIGNATURE:
            return 0
        for kind, span in frames.scan(self.source):
            if kind is None:
                return span.offset
            try:
                if not self._cache.has_decoded(span.offset):
                    frames.read_frame(self.source, span, kind)
            except CorruptError:
                return span.offset
        return None


def _members(contents: Contents) -> dict[str, Member]:
    """A symlink to a folder, such as `latest`, appears as a link to each file in that folder."""
    items = [item for item in contents.items.values() if not item.is_folder]
    members = {
        item.name: Member(item.size, item.mtime_ns / 1e9, _link_to(item), checksummed=True)
        for item in items
    }
    names, budget = sorted(members), Budget(contents.source.stored_size)
    for link in (item for item in items if item.is_link):
        folder = f"{_link_to(link)}/"
        # "0" is the character after the slash.
        if below := names[bisect_left(names, folder) : bisect_left(names, f"{folder[:-1]}0")]:
            budget.spend(len(below) * (4 + len(link.name) // 16))
            for name in below:
                members[f"{link.name}/{name.removeprefix(folder)}"] = Member(0, None, name)
            del members[link.name]
    return members


def _link_to(item: Item) -> str | None:
    """That of a link out of the archive is the top folder, and so no file."""
    return (item.target_inside or ".") if item.is_link else None
