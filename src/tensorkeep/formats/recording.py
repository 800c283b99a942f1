"""A view of a folder that notes which files a reader opens, and so which belong together."""

from __future__ import annotations

import posixpath
from fnmatch import fnmatchcase
from glob import escape
from os.path import commonprefix

from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.places import child
from tensorkeep.files.sources import Source


def pattern_of(names: list[str]) -> str:
    """What names one of the several sets in a folder, such as "optim_rank_*.pt"."""
    start = commonprefix(names)  # noqa: RUF071 - these are names, not paths
    end = commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end}"


class RecordingFolder(Folder):
    def __init__(self, folder: Folder, names: list[str] | None = None, name: str = "") -> None:
        """With `names`, the others are left out of its listing, and it may go by another `name`."""
        super().__init__(name or folder.name)
        self.archive = folder.archive
        self.opened: list[str] = []  # paths from the first folder of the view
        self._folder, self._names, self._path = folder, names, ""
        self._owns_folder = False

    @classmethod
    def matching(cls, folder: Folder, pattern: str) -> RecordingFolder:
        """The files whose names fit a pattern in which only `*` is special. It closes `folder`."""
        glob = "*".join(map(escape, pattern.split("*")))
        names = [name for name in folder.names() if fnmatchcase(name, glob)]
        view = cls(folder, names, child(folder.name, pattern))
        view._owns_folder = True
        return view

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

    def close(self) -> None:
        if self._owns_folder:
            self._folder.close()

    def child(self, folder: str | Entry) -> Folder:
        below = RecordingFolder(self._folder.child(folder))
        below.opened, below._path = self.opened, self._path_of(folder)
        below._owns_folder = True
        return below

    def _path_of(self, name: str | Entry) -> str:
        return posixpath.join(self._path, name.name if isinstance(name, Entry) else name)
