"""A folder to read from: on a disk here, and by subclasses in a store or an archive."""

from __future__ import annotations

import os
import pathlib
import posixpath
import stat
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from tensorkeep.errors import FormatError, TensorkeepError, UnsafeError
from tensorkeep.files import system
from tensorkeep.files.sources import FileSource, ReopenedSource, Source, open_local

_DEEPEST = 64  # a server may follow a symlink loop itself, and does not say so


class Entry(NamedTuple):
    """Something in a folder. A symlink is described by what it leads to."""

    name: str
    kind: Literal["file", "folder", "other"]  # a pipe or a broken link is "other"
    size: int = 0
    modified: float | None = None  # in seconds since 1970
    identity: Hashable = None  # equal for all links to one file, where that can be known
    is_link: bool = False  # whether it is a symlink


class Folder:
    archive: str | None = None  # the name of the file that it is in, if any

    def __init__(self, name: str) -> None:
        self.name = name

    def names(self) -> list[str]:
        """What is directly in it, sorted."""
        return sorted(os.listdir(self.name))

    def entries(self) -> list[Entry]:
        """As `names`, with what each is."""
        with os.scandir(self.name) as listed:
            return sorted(map(_described, listed))

    def open(self, file: str | Entry) -> Source:
        return self._open(_name_inside(file))

    def child(self, folder: str | Entry) -> Folder:
        """A folder below this one. If there is none, that shows when it is used."""
        return self._child(_name_inside(folder))

    def whole(self) -> Folder:
        """What it is a view of, for a look at a file that is no part of the checkpoint."""
        return self

    def enclosing(self) -> set[Hashable]:
        """The identities of this folder and those above it, to which a symlink may lead back."""
        if type(self) is not Folder:
            return set()
        path = pathlib.Path(self.name).resolve()
        return {_identity(each.stat()) for each in (path, *path.parents)}

    def close(self) -> None:
        """Only a folder in an archive holds anything open. Its open files stay usable."""

    def __enter__(self) -> Folder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _child(self, name: str) -> Folder:
        return Folder(os.path.join(self.name, name))

    def _open(self, name: str) -> Source:
        source = open_local(os.path.join(self.name, name))
        # A large job leaves more files than one process may have open. The system gives out the
        # lowest free descriptor, so this one's number tells how many are in use.
        if isinstance(source, FileSource) and source.fd >= system.most_open_files() // 2:
            with closing(source):
                return ReopenedSource(source)
        return source


def _name_inside(name: str | Entry) -> str:
    """A name that the folder did not list came from another file, and is not to be trusted.

    Only the name is checked. A symlink was put there by the folder's owner, as a Hugging Face
    cache does, and is followed.
    """
    if isinstance(name, Entry):
        return name.name
    steps = name.replace("\\", "/").split("/")
    if not steps[0] or ".." in steps or ":" in steps[0] or "\0" in name:
        raise UnsafeError(f"it names the file {name!r:.200}, which is outside its folder")
    return name


def _described(entry: os.DirEntry[str]) -> Entry:
    is_link = entry.is_symlink()
    try:
        found = os.stat(entry.path)  # on Windows, the entry's own `stat` lacks the inode
    except OSError:
        return Entry(entry.name, "other", is_link=is_link)
    if stat.S_ISDIR(found.st_mode):
        return Entry(entry.name, "folder", 0, found.st_mtime, _identity(found), is_link)
    if stat.S_ISREG(found.st_mode):
        return Entry(entry.name, "file", found.st_size, found.st_mtime, _identity(found), is_link)
    return Entry(entry.name, "other", is_link=is_link)


def _identity(found: os.stat_result) -> Hashable:
    """Some file systems give every file the same inode, and size and time then tell them apart."""
    return (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns) if found.st_ino else None


class Listed(NamedTuple):
    path: str  # from the top, with slashes; empty for the top itself
    folder: Folder
    entries: list[Entry]
    is_linked: bool = False  # whether the way to it goes through a symlink
    error: OSError | TensorkeepError | None = None  # why it could not be listed


def walk(top: Folder) -> Iterator[Listed]:
    """Each folder once, however many symlinks lead to it, and parents before their children.

    Only a failure to list `top` is raised.
    """
    seen = top.enclosing()
    # A folder is known by its real path if it has one here, so symlinks wait until the end.
    direct: deque[tuple[Listed, Entry]] = deque()
    linked: deque[tuple[Listed, Entry]] = deque()
    listed: Listed | None = Listed("", top, top.entries())
    while listed:
        yield listed
        for entry in listed.entries:
            if entry.kind == "folder":
                (linked if entry.is_link else direct).append((listed, entry))
        listed = None
        while (direct or linked) and not listed:
            parent, entry = (direct or linked).popleft()
            if entry.identity is None or entry.identity not in seen:
                seen.add(entry.identity)
                listed = _list(parent, entry)


def files_below(top: Folder, entries: list[Entry] | None = None) -> list[Entry]:
    """Named by their paths from `top`, whose `entries` may be known already."""
    entries = top.entries() if entries is None else entries
    if all(entry.kind != "folder" for entry in entries):
        return [entry for entry in entries if entry.kind == "file"]
    files = []
    for at in walk(top):
        if at.error:
            raise at.error
        own = (entry for entry in at.entries if entry.kind == "file")
        files += [
            e._replace(name=posixpath.join(at.path, e.name), is_link=e.is_link or at.is_linked)
            for e in own
        ]
    return files


def _list(parent: Listed, entry: Entry) -> Listed:
    path, folder = posixpath.join(parent.path, entry.name), parent.folder.child(entry)
    is_linked = parent.is_linked or entry.is_link
    try:
        if path.count("/") >= _DEEPEST:
            raise FormatError(f"it lies more than {_DEEPEST} folders deep", file=folder.name)
        return Listed(path, folder, folder.entries(), is_linked)
    except (OSError, TensorkeepError) as error:
        return Listed(path, folder, [], is_linked, error)
