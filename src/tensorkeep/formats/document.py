"""What every reader returns, and the interface that every format offers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import DamagedStorageError, LostStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.core.tree.paths import paths_by_storage, walk
from tensorkeep.errors import CorruptError, about, listing
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import StorageOptions
from tensorkeep.files.sources import Source
from tensorkeep.pickling.reader import Reading


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None  # of Python 2 strings
    byteorder: str = "little"  # of a zip that does not say
    salvage: bool = False  # give what is left of a damaged file, with LostStorage for the rest
    storage_options: StorageOptions = None

    def reading(self, source: Source) -> Reading:
        return Reading(Budget(source.stored_size), self.encoding)


@dataclass(eq=False)
class Document:
    """An open checkpoint: its tree, whose storages are still in the file."""

    format: str
    tree: Node
    sources: list[Source]  # the first is the one that the caller named; closed with the document
    reading: Reading
    python: bool = True  # whether the names in the tree are Python's, and so may be allowed
    checksummed: bool = False
    structure_bytes: int = 0  # of the file that describe the tree: its pickle, or its header
    metadata: dict[str, str] = field(default_factory=dict)  # as safetensors has
    extras: dict[str, Storage] = field(default_factory=dict)  # records that the tree does not use
    bookkeeping: dict[str, Storage] = field(default_factory=dict)  # those about the container
    trailing_bytes: int = 0  # after this checkpoint in the same stream
    wrapper: str | None = None  # "gzip", "bzip2" or "xz"
    folder: str | None = None  # if the caller named one, and not a file

    @property
    def name(self) -> str:
        return self.folder or self.sources[0].name

    @property
    def file_bytes(self) -> int:
        """Of all its files, decompressed."""
        return sum(source.size for source in self.sources)

    @cached_property
    def table(self) -> Table:
        return Table.of(self.tree)

    def check(self) -> None:
        """Raise unless every view lies within bytes that the file has."""
        with self.naming_errors():
            for view in self.table.views:
                if fault := view.fault():
                    raise CorruptError(f"tensor {self.path_of(view)!r} is damaged: {fault}")
            for storage in self.table.by_storage():
                if type(storage) is LostStorage:
                    storage.verify()

    def path_of(self, view: Tensor) -> str:
        tensors = (visit for visit in walk(self.tree) if is_tensor(visit.value))
        return next((visit.path for visit in tensors if view in visit.value.views()), "")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Put the file's name in errors, and in those of a storage the tensors that are on it."""
        with about(self.name):
            try:
                yield
            except DamagedStorageError as error:
                paths = [
                    path
                    for storage, names in paths_by_storage(self.tree).items()
                    if error.storage in _lineage(storage)
                    for path in names
                ]
                if not paths:
                    raise
                raise CorruptError(
                    f"{_tensors(paths)} damaged: {error.args[0]}. Fetch the file again, or get "
                    "the other tensors with `tensorkeep recover`"
                ) from None

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def __enter__(self) -> Document:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Format(Protocol):
    """A module that reads one format."""

    def matches(self, head: bytes, source: Source) -> bool:
        """Whether the file, which begins with `head`, looks like this format."""

    def read(self, source: Source, options: ReadOptions) -> Document:
        """Read the structure, and none of the tensors' bytes."""


ReadFile = Callable[[Source], Document]  # reads one file of any format, unchecked


class FolderFormat(Protocol):
    """A module that reads checkpoints of several files."""

    def matches_folder(self, names: list[str]) -> bool:
        """Whether a folder with these files in it looks like this format."""

    def read_folder(self, folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
        """Read the structure, and none of the tensors' bytes."""


def _lineage(storage: Storage | None) -> Iterator[Storage]:
    while storage is not None:
        yield storage
        storage = getattr(storage, "parent", None)


def _tensors(paths: list[str]) -> str:
    if paths == [""]:
        return "the tensor is"
    return f"tensor {listing(paths)} is" if len(paths) == 1 else f"tensors {listing(paths)} are"
