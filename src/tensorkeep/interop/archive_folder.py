"""An archive as a tree of folders. It stays open until its last folder and member are closed."""

from __future__ import annotations

import errno
import os
import posixpath
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import CorruptError, TensorkeepError
from tensorkeep.files import places
from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sources import Source

_MOST_LINKS = 8
_Tree = dict[str, "_Tree | str"]  # a file is its name in the archive


class Member(NamedTuple):
    size: int
    modified: float | None = None  # in seconds since 1970
    link_to: str | None = None  # the path from the top of the archive, if it is a link
    checksummed: bool = False  # whether reading it checks it


class Archive:
    """What each kind of archive provides: a list of members, and the bytes of each."""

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


class ArchiveFolder(Folder):
    def __init__(self, shared: _Shared, steps: tuple[str, ...] = (), *, owner: bool) -> None:
        """Only an `owner` keeps the archive open. The folders below it are mere views."""
        source, name = shared.archive.source, shared.archive.source.name
        super().__init__(places.child(name, "/".join(steps)) if steps else name)
        self.archive = source.archive if isinstance(source, MemberSource) else name
        self.contents = shared.archive
        self._shared, self._steps = shared, steps
        self._release = shared.hold() if owner else None

    @classmethod
    def of(cls, archive: Archive) -> ArchiveFolder:
        archive.source.consumed(archive.source.size)
        return cls(_Shared(archive), owner=True)

    @property
    def is_top(self) -> bool:
        return not self._steps

    def names(self) -> list[str]:
        return sorted(self._tree())

    def entries(self) -> list[Entry]:
        return [self._entry(name, node) for name, node in sorted(self._tree().items())]

    def enclosing(self) -> set[Hashable]:
        above = (self._steps[:count] for count in range(len(self._steps) + 1))
        return {self._shared.identity(self._node(steps)) for steps in above}

    def follow(self, steps: list[str]) -> tuple[ArchiveFolder | Source, list[str]]:
        """Open the folder or file that a path leads to, and give the steps that go on past it."""
        here, rest = self._steps, list(steps)
        while isinstance(self._node(here), dict):
            if not rest:
                return ArchiveFolder(self._shared, here, owner=True), []
            step = rest.pop(0)
            here = here[:-1] if step == ".." else (*here, *_steps(step))
        return self._open_at(here), rest

    def close(self) -> None:
        if self._release:
            self._release()

    def _child(self, name: str) -> Folder:
        return ArchiveFolder(self._shared, (*self._steps, *_steps(name)), owner=False)

    def _open(self, name: str) -> Source:
        return self._open_at((*self._steps, *_steps(name)))

    def _open_at(self, steps: tuple[str, ...]) -> Source:
        if isinstance(node := self._node(steps), dict):
            raise self._error(errno.EISDIR, steps)
        folder = ArchiveFolder(self._shared, steps[:-1], owner=False)
        shown = places.child(folder.name, steps[-1])
        return MemberSource(folder, node, shown, self._shared.hold)

    def _entry(self, name: str, node: _Tree | str) -> Entry:
        is_link = self._shared.link_at(node) is not None
        if (target := self._shared.find((*self._steps, name)) if is_link else node) is None:
            return Entry(name, "other", is_link=True)
        if isinstance(target, dict):
            return Entry(name, "folder", 0, None, self._shared.identity(target), is_link)
        size, modified, *_ = self.contents.members[target]
        return Entry(name, "file", size, modified, self._shared.identity(target), is_link)

    def _tree(self) -> _Tree:
        if not isinstance(node := self._node(self._steps), dict):
            raise self._error(errno.ENOTDIR, self._steps)
        return node

    def _node(self, steps: tuple[str, ...]) -> _Tree | str:
        if (node := self._shared.find(steps)) is None:
            raise self.contents.damage or self._error(errno.ENOENT, steps)
        return node

    def _error(self, code: int, steps: tuple[str, ...]) -> OSError:
        name = places.child(self.contents.source.name, "/".join(steps))
        return OSError(code, f"{os.strerror(code)} in the archive", name)


class _Shared:
    """An open archive, its members as a tree, and a count of those who use it."""

    def __init__(self, archive: Archive) -> None:
        limits.check("records", len(archive.members), "members")
        self.archive, self._key = archive, object()
        self._root: _Tree = {}
        self._holders: set[object] = set()
        self._lock = threading.Lock()
        budget = limits.Budget(archive.source.stored_size)
        for name in archive.members:
            budget.spend(16 + 2 * name.count("/"))
            self._add(name)

    def find(self, steps: tuple[str, ...]) -> _Tree | str | None:
        """The folder, or the member that has the bytes. No link leads out of the archive."""
        for _ in range(_MOST_LINKS):
            node: _Tree | str | None = self._root
            for count, step in enumerate(steps, 1):
                node = node.get(step) if isinstance(node, dict) else None
                if (target := self.link_at(node)) is not None:
                    steps = (*posixpath.normpath(target).split("/"), *steps[count:])
                    break
            else:
                return node
        return None

    def link_at(self, node: _Tree | str | None) -> str | None:
        return self.archive.members[node].link_to if isinstance(node, str) else None

    def identity(self, node: _Tree | str) -> Hashable:
        return self._key, node if isinstance(node, str) else id(node)

    def hold(self) -> Callable[[], None]:
        """Keep the archive open until the result is called."""
        holder = object()
        with self._lock:
            self._holders.add(holder)

        def release() -> None:
            with self._lock:
                was_last = self._holders == {holder}
                self._holders.discard(holder)
            if was_last:
                self.archive.close()

        return release

    def _add(self, name: str) -> None:
        """As in unpacking, a later member replaces an earlier one of the same name."""
        *folders, last = _steps(name) or ("_",)
        tree = self._root
        for step in folders:
            if not isinstance(below := tree.get(step), dict):
                below = tree[step] = {}
            tree = below
        tree[last] = name


class MemberSource(Source):
    """A file in an archive, under its whole path."""

    def __init__(
        self, folder: ArchiveFolder, member: str, name: str, hold: Callable[[], Callable[[], None]]
    ) -> None:
        inner = folder.contents.open(member)
        super().__init__(name, inner.size)
        self.archive: str | None = folder.archive
        self.folder, self.stored_size = folder, inner.stored_size
        self.checksummed = folder.contents.members[member].checksummed
        self._verify = partial(folder.contents.verify, member)
        self.workers, self.request_bytes = inner.workers, inner.request_bytes
        self.slow, self.gap_bytes = inner.slow, inner.gap_bytes
        self._inner, self._release = inner, hold()

    def verify(self) -> bool:
        return self._verify()

    def close(self) -> None:
        super().close()
        self._inner.close()
        self._release()

    def _read_some(self, offset: int, out: memoryview) -> int:
        try:
            self._inner.read_into(offset, out)
        except TensorkeepError as error:
            error.file = self.origin.file
            raise
        return len(out)


def _steps(path: str) -> tuple[str, ...]:
    """Like tar and unzip, this drops what would lead out of the archive."""
    return tuple(step for step in path.split("/") if step not in ("", ".", ".."))
