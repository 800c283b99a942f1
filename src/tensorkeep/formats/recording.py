"""A view of a folder that notes which files a reader opens, and so which belong together."""

from __future__ import annotations

import posixpath

from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.sources import Source


class RecordingFolder(Folder):
    def __init__(self, folder: Folder, names: list[str] | None = None) -> None:
        """With `names`, the others are left out of its listing."""
        super().__init__(folder.name)
        self.archive = folder.archive
        self.opened: list[str] = []  # paths from the first folder of the view
        self._folder, self._names, self._path = folder, names, ""

    def names(self) -> list[str]:
        return self._folder.names() if self._names is None else self._names

    def entries(self) -> list[Entry]:
        shown = set(self.names())
        return [entry for entry in self._folder.entries() if entry.name in shown]

    def open(self, file: str | Entry) -> Source:
        source = self._folder.open(file)
        self.opened.append(self._path_of(file))
        source.folder = self  # where an index looks for its shards
        return source

    def child(self, folder: str | Entry) -> Folder:
        below = RecordingFolder(self._folder.child(folder))
        below.opened, below._path = self.opened, self._path_of(folder)
        return below

    def _path_of(self, name: str | Entry) -> str:
        return posixpath.join(self._path, name.name if isinstance(name, Entry) else name)
