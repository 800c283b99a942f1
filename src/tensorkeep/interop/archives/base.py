"""What each kind of archive provides: a list of members, and the bytes of each."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import Source


class Member(NamedTuple):
    size: int
    modified: float | None = None  # in seconds since 1970
    link_to: str | None = None  # the path from the top of the archive, if it is a link
    checksummed: bool = False  # whether reading it checks it


class Archive:
    damage: CorruptError | None = None  # set if members may be missing from the list

    def __init__(self, source: Source, members: Mapping[str, Member]) -> None:
        """The members are files, named by their paths with slashes."""
        self.source = source
        self.members = members

    def open(self, name: str) -> Source:
        """The bytes of a member that is not a link. They are read only while this is open."""
        raise NotImplementedError

    def verify(self, name: str) -> bool:
        """Raise if a member is damaged. Return whether a checksum vouches for it."""
        if not self.members[name].checksummed:
            return False
        with closing(self.open(name)) as member:
            for offset in range(0, member.size, CHUNK):
                member.peek(offset, CHUNK)
        return True

    def find_damage(self) -> dict[str, CorruptError] | None:
        """Check every byte, where the format can. Gives members' names, and "" for the rest."""
        return None

    def close(self) -> None:
        self.source.close()

    def note_compression(self, checksummed: bool, damage: CorruptError | None) -> None:
        """Take over what decompressing the archive as a whole has shown."""
        self.damage = damage or self.damage
        if checksummed:
            self.members = {n: m._replace(checksummed=True) for n, m in self.members.items()}

    def share_of_stored(self, size: int) -> int:
        """What `size` bytes of the archive take on disk, if it is compressed as a whole."""
        return size * self.source.stored_size // max(self.source.size, 1)
