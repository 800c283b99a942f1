"""Reads a checkpoint that is several files of a folder."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from fnmatch import fnmatchcase
from glob import escape
from os.path import commonprefix

from tensorkeep.files.folders import Entry, Folder
from tensorkeep.files.places import child
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog, shards, wrong_files
from tensorkeep.formats.catalog import Files, Format
from tensorkeep.formats.document import Document, FolderReader, ReadFile, ReadOptions


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    for format in formats_for_folder(names):
        if sets := find_sets(format, folder, names):
            if len(sets) > 1:
                raise wrong_files.several_sets(folder.name, list(map(pattern_of, sets)))
            view = RecordingFolder(folder, sets[0])
            reader: FolderReader = format.reader
            document = reader.read_folder(view, options, read_file)
            used = {path.partition("/")[0] for path in view.opened}
            document.passed_over = wrong_files.likely_checkpoints(n for n in names if n not in used)
            document.folder, document.archive = folder.name, folder.archive
            return document
    raise wrong_files.other_folder(folder.name, names)


def formats_for_folder(names: list[str]) -> Sequence[Format]:
    """What a folder may stand for, best first. A whole model goes before the pieces beside it."""
    return (catalog.DCP, catalog.MODEL_FOLDER) if shards.has_model(names) else catalog.TABLE


def find_sets(format: Format, folder: Folder, names: list[str]) -> list[list[str]]:
    """As `FolderReader.find_sets`. The reader is imported only if a name has its mark."""
    if not (isinstance(format.mark, Files) and any(map(format.is_named, names))):
        return []
    reader: FolderReader = format.reader
    return reader.find_sets(folder, names)


def pattern_of(names: list[str]) -> str:
    """What names one of the several sets in a folder, such as "optim_rank_*.pt"."""
    start = commonprefix(names)  # noqa: RUF071 - these are names, not paths
    end = commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end}"


class RecordingFolder(Folder):
    """A view of a folder that notes which files a reader opens, and so which belong together."""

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

    def whole(self) -> Folder:
        return self._folder.whole()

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
