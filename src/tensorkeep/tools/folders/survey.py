"""Goes through a folder's checkpoints, and keeps account of all that is not looked at."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tensorkeep.core.report import count_text, size_text
from tensorkeep.errors import FormatError, TensorkeepError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import shards, wrong_files
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.search import Failure, Found, Search
from tensorkeep.interop.archives.folder import ArchiveFolder


@dataclass(frozen=True)
class OtherFile:
    path: str
    bytes: int
    reason: str


class Survey:
    def __init__(self, folder: Folder, options: ReadOptions) -> None:
        self._folder, self._search = folder, Search(options)
        self._others: dict[str, OtherFile] = {}
        self._formats: dict[str, str | None] = {}  # of each checkpoint, by its path
        self._links: list[Found] = []

    def __iter__(self) -> Iterator[Found]:
        for found in self._search.below(self._folder):
            if found.is_checkpoint:
                self._formats[found.path] = found.document.format.name if found.document else None
            elif found.same_as is not None:
                self._links.append(found)
            else:
                self._others[found.path] = OtherFile(found.path, found.nbytes, found.reason)
            yield found

    @property
    def total_bytes(self) -> int:
        """Of all files. It is known from the first result on."""
        return self._search.total_bytes

    @property
    def others(self) -> list[OtherFile]:
        """The files that are no checkpoints, largest first."""
        return sorted(self._others.values(), key=lambda other: (-other.bytes, other.path))

    @property
    def format(self) -> str | None:
        """That of the checkpoint which `load` would take the folder for, or else "folder"."""
        if len(self._formats) == 1:
            return next(iter(self._formats.values()))
        paths = ["", self._model]
        return next((self._formats[path] for path in paths if path in self._formats), "folder")

    def stands_for_all(self, found: Found) -> bool:
        """Whether `load` would take the folder for this checkpoint."""
        return found.path in ("", self._model)

    @cached_property
    def _model(self) -> str | None:
        return shards.model_among(self._search.top_names)

    def count_as_looked_at(self, found: Found) -> None:
        self._others.pop(found.path, None)

    def count_all_as_looked_at(self) -> None:
        self._others.clear()

    def notes(self) -> Iterator[str]:
        if others := self.others:
            count, size = count_text(len(others), "other file"), sum(o.bytes for o in others)
            names = listing((other.path for other in others), 3)
            yield f"{count} ({size_text(size)}) not looked at: {names}"
        if links := [link.path for link in self._links if link.same_as not in self._others]:
            count = count_text(len(links), "link")
            yield f"{count} to files that are covered under another name: {listing(links, 3)}"

    def nothing_found(self) -> FormatError:
        if isinstance(self._folder, ArchiveFolder) and self._folder.name == self._folder.archive:
            return wrong_files.no_checkpoint(self._folder.contents)
        return wrong_files.other_folder(self._folder.name, self._folder.names())


def in_natural_order(name: str) -> list[str]:
    """A sort key that puts step-9 before step-10."""
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def failure_text(error: Failure) -> str:
    """Without the name of the file, which the caller shows."""
    return str(error.args[0] if isinstance(error, TensorkeepError) else error.strerror or error)
