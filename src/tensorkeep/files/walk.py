"""Lists a folder and all below it, each folder once however many symlinks lead to it."""

from __future__ import annotations

import posixpath
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from tensorkeep.errors import FormatError, TensorkeepError
from tensorkeep.files.folders import Entry, Folder

_DEEPEST = 64  # a server may follow a symlink loop itself, and does not say so


class Listed(NamedTuple):
    path: str  # from the top, with slashes; empty for the top itself
    folder: Folder
    entries: list[Entry]
    is_linked: bool = False  # whether the way to it goes through a symlink
    error: OSError | TensorkeepError | None = None  # why it could not be listed


def walk(top: Folder) -> Iterator[Listed]:
    """Parents come before their children. Only a failure to list `top` is raised."""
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
        files += [entry._replace(name=posixpath.join(at.path, entry.name)) for entry in own]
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
