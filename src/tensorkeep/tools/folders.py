"""What the commands that cover a whole folder share: one loop over its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from tensorkeep.core.progress import Meter
from tensorkeep.core.report import count_text, size_text
from tensorkeep.errors import FormatError, TensorkeepError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import Place, folder_of, path_of
from tensorkeep.formats import shards, wrong_files
from tensorkeep.formats.document import ReadOptions
from tensorkeep.interop.archive_folder import ArchiveFolder
from tensorkeep.interop.search import Failure, Found, Search, no_checkpoint
from tensorkeep.runs.names import in_natural_order
from tensorkeep.runs.run import run_in
from tensorkeep.runs.step import Step

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class OtherFile:
    path: str
    bytes: int
    reason: str


class Failed(NamedTuple):
    """What seems to be a checkpoint, but could not be opened or worked on."""

    path: str  # from the folder
    name: str  # for messages
    nbytes: int
    error: Failure


@dataclass
class Survey(Generic[_Result]):
    """What `each_checkpoint` made of a folder. Every file below it is accounted for once."""

    folder: Folder
    results: list[_Result]  # in the natural order of their paths
    failures: list[Failed]
    passed_over: list[OtherFile]  # the files that are no checkpoints, largest first
    links: list[str]  # further names of the checkpoints
    format: str | None  # of the checkpoint that `load` would take the folder for, or "folder"

    def notes(self) -> Iterator[str]:
        if others := self.passed_over:
            count, size = count_text(len(others), "other file"), sum(o.bytes for o in others)
            names = listing((other.path for other in others), 3)
            yield f"{count} ({size_text(size)}) not looked at: {names}"
        if self.links:
            count = count_text(len(self.links), "link")
            yield f"{count} to files that are covered under another name: {listing(self.links, 3)}"

    def nothing_found(self) -> FormatError:
        if isinstance(self.folder, ArchiveFolder) and self.folder.name == self.folder.archive:
            return no_checkpoint(self.folder.contents)
        return wrong_files.other_folder(self.folder.name, self.folder.names())


def each_checkpoint(
    folder: Folder,
    options: ReadOptions,
    command: Callable[[Found], _Result | None],
    *,
    every_file: bool = False,
) -> Survey[_Result]:
    """Call `command` with each checkpoint below `folder`, which is open until the call returns.

    A failure is recorded, and the rest go on. A result of None is left out.

    Args:
        every_file: Also call it with what cannot be opened, and with what is no checkpoint.
            Those for which it has a result count neither as failures nor as passed over.
    """
    search, meter = Search(options), None
    results: list[tuple[str, _Result]] = []
    failures: list[Failed] = []
    others: dict[str, OtherFile] = {}
    links: dict[str, str] = {}
    formats: dict[str, str | None] = {}
    for found in search.below(folder):
        meter = meter or Meter(search.total_bytes, "reading")
        if found.is_checkpoint:
            formats[found.path] = found.document.format.name if found.document else None
        result, error = None, found.error
        try:
            with meter.part(found.nbytes):
                result = command(found) if found.document or every_file else None
        except (TensorkeepError, OSError) as raised:
            error = raised
        if result is not None:
            results.append((found.path, result))
        elif error:
            failures.append(Failed(found.path, found.name, found.nbytes, error))
        elif found.same_as is not None:
            links[found.path] = found.same_as
        elif not found.is_checkpoint:
            others[found.path] = OtherFile(found.path, found.nbytes, found.reason)
    whole = list(formats) if len(formats) == 1 else ["", shards.model_among(search.top_names)]
    return Survey(
        folder,
        [result for _, result in sorted(results, key=lambda pair: in_natural_order(pair[0]))],
        failures,
        sorted(others.values(), key=lambda other: (-other.bytes, other.path)),
        [path for path, target in links.items() if target not in others],
        next((formats[path] for path in whole if path is not None and path in formats), "folder"),
    )


def steps_below(folder: Folder, place: Place, notes: list[str]) -> list[Step]:
    """Those of every run, for a command that goes on after a file that it cannot read."""
    try:
        return run_in(folder, path_of(place) or folder.name, nested=True).steps
    except (TensorkeepError, OSError) as error:
        notes.append(f"its steps could not be judged: {failure_text(error)}")
        return []


def failure_text(error: Failure) -> str:
    """Without the name of the file, which the caller shows."""
    return str(error.args[0] if isinstance(error, TensorkeepError) else error.strerror or error)


def is_sharded_model(found: Found) -> bool:
    """Whether it is the index that its folder stands for."""
    name = found.path.rpartition("/")[2]
    if not (found.document and shards.is_index_name(name) and shards.is_model_folder([name])):
        return False
    folder = folder_of(found.document.sources[0])
    return folder is not None and shards.model_among(folder.names()) == name


def why_not_in_place(found: Found) -> str | None:
    """Why a readable checkpoint cannot be replaced by a smaller file. None if it can."""
    document = found.document
    assert document
    if found.is_member:
        return "it is in an archive"
    if (found.is_folder or len(found.files) > 1) and not is_sharded_model(found):
        return "it is a set of several files"
    if any(file.is_link for file in found.files):
        return "it is reached through a symlink"
    if any(step.startswith(".") or step == "blobs" for step in found.path.split("/")[:-1]):
        return "it is in a hidden folder or a cache, whose owner may know it by its hash"
    if any(source.path and os.stat(source.path).st_nlink > 1 for source in document.sources):
        return "it has other hard links, so a new file would take more room"
    if not (document.format.rewritten_as and document.format.same_loader):
        return f"it is {document.format.title}, which shrink cannot write"
    if document.trailing_bytes:
        return "more bytes follow the checkpoint"
    return None
