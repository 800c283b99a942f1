"""What every reader returns, and the interface that every format offers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Protocol

from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.storage import LostStorage, Storage
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.errors import (
    FETCH_OR_RECOVER,
    CorruptError,
    FormatError,
    TensorkeepError,
    about,
    listing,
)
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import Source
from tensorkeep.formats.catalog import Annex, Format
from tensorkeep.pickling.reader import Reading

DELTA_MARK = "tensorkeep_delta"  # the key of a delta's version
DELTA_NOTE = "It is a delta, not a model. `tensorkeep apply BASE DELTA` gives the weights"


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None  # of Python 2 strings
    byteorder: Callable[[], str] | None = None  # of a zip that does not say, if it may be "big"
    at_once: bool = False  # the caller reads the tensors now, and wants nothing but the tree
    salvage: bool = False  # give what is left of a damaged file, with LostStorage for the rest
    trusted: bool = False  # the caller would let the file run, and wants only its value
    is_part: bool = False  # of a checkpoint of several files, so that it cannot be an index
    codecs: int = 0  # how many compressions have been taken off it

    def reading(self, source: Source) -> Reading:
        return Reading(Budget(source.stored_size), self.encoding, self.trusted)


class NotAssembledError(FormatError):
    """The files are sound pieces, but cut in a way that we do not put together."""


class Codec(NamedTuple):
    """A compression around a whole file."""

    name: str
    suffix: str
    decompressor: Callable[[], Any]
    compressor: Callable[[], Any]  # with `compress` and `flush`


UnusedKind = Literal[
    "optimizer",
    "rounded",  # a 16-bit copy of weights that the tree has
    "replica",  # equal to what the tree has
    "other",  # not known to be any of those, so that a rewritten file must keep it
    "description",  # of how the pieces fit
]


class Unused(NamedTuple):
    """Tensors in the files of a checkpoint in pieces that are no part of its tree."""

    kind: UnusedKind
    path: str  # for reports, and for "other" the key to keep `value` under
    value: Node
    storages: list[Storage]


@dataclass(eq=False)
class Document:
    """An open checkpoint: its tree, whose storages are still in the file."""

    format: Format
    tree: Node
    sources: list[Source]  # the first is the one that the caller named; closed with the document
    reading: Reading
    checksummed: bool = False
    structure_bytes: int = 0  # of the file that describe the tree: its pickle, or its header
    metadata: dict[str, str] = field(default_factory=dict)  # as safetensors has
    extras: dict[str, Storage] = field(default_factory=dict)  # records that the tree does not use
    bookkeeping: dict[str, Storage] = field(default_factory=dict)  # those that only verify reads
    trailing_bytes: int = 0  # after this checkpoint in the same stream
    codec: Codec | None = None  # that the whole file is compressed with
    folder: str | None = None  # if the caller named one, and not a file
    archive: str | None = None  # the name of the archive that it is in
    passed_over: list[str] = field(default_factory=list)  # other checkpoints in that folder
    unused: list[Unused] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what its reader has to tell of the tree
    lacks: list[str] = field(default_factory=list)  # why a set that was salvaged is incomplete
    piece_note: str | None = None  # among the notes, if it is one rank's file of a larger whole
    record: dict[str, Node] = field(default_factory=dict)  # Lightning's, around "state_dict"
    python: bool = field(init=False)  # whether its classes are Python's, and so may be allowed

    def __post_init__(self) -> None:
        self.python = self.format.language == "python"

    @property
    def annex(self) -> Annex:
        return Annex(self.extras, self.metadata, self.reading.protocol)

    @property
    def has_unused_optimizer(self) -> bool:
        return any(each.kind == "optimizer" for each in self.unused)

    @property
    def is_several_files(self) -> bool:
        is_folder = self.folder not in (None, self.archive)
        return is_folder or len({source.name for source in self.sources}) > 1

    @property
    def name(self) -> str:
        return self.folder or self.sources[0].name

    @property
    def file_bytes(self) -> int:
        """Of all its files, decompressed."""
        return sum([source.size for source in self.sources])

    @cached_property
    def table(self) -> Table:
        return Table.of(None if self.tree is self.reading.plain else self.tree)

    @property
    def stored_bytes(self) -> int:
        """Of all its files, as they are on disk."""
        return sum(source.stored_size for source in self.sources)

    @property
    def passed_over_notes(self) -> list[str]:
        if not self.passed_over:
            return []
        names = listing(self.passed_over)
        return [f"Only the model of {self.name} was read. Passed over: {names}"]

    def check(self) -> None:
        """Raise unless every view lies within bytes that the file has."""
        for view in self.table.views:
            if fault := view.fault():
                from tensorkeep.core.tree.paths import walk

                tensors = (visit for visit in walk(self.tree) if is_tensor(visit.value))
                path = next((visit.path for visit in tensors if view in visit.tensor.views()), "")
                raise CorruptError(fault, paths=[path])
        for storage in self.table.by_storage():
            if type(storage) is LostStorage:
                raise CorruptError(storage.cause, FETCH_OR_RECOVER, paths=self._paths_on(storage))

    def verify_files(self) -> None:
        """Before all is read: a format without checksums may lie in a zip, which has one."""
        for source in () if self.checksummed else self.sources:
            if not source.checksummed:
                with about(source.name):
                    source.verify()

    def absorb(self, part: Document, name: str) -> None:
        """Take over all of the file `name` but its tree, which the caller puts into this one's."""
        self.sources += [source for source in part.sources if source not in self.sources]
        self.python &= part.python
        self.checksummed &= part.checksummed
        self.structure_bytes += part.structure_bytes
        self.trailing_bytes += part.trailing_bytes
        self.reading.names |= part.reading.names
        self.reading.side_effects += part.reading.side_effects
        self.reading.protocol = max(self.reading.protocol, part.reading.protocol)
        self.extras.update({f"{name}/{key}": value for key, value in part.extras.items()})
        for key, text in part.metadata.items():
            if self.metadata.get(key) != text:
                keep_both(self.metadata, key, text, name)

    def become_origin(self, *, salvaged: bool = False) -> None:
        """From now on, errors of its storages name this file and the tensors on them."""
        # Weakly: in a cycle, a whole tree would outlive its use until a full collection.
        name, paths_on = self.name, partial(_paths_in, weakref.ref(self))
        for source in self.sources:
            source.origin.file, source.origin.paths_on = name, paths_on
        for storage in self.table.by_storage() if salvaged else ():
            if type(storage) is LostStorage:
                storage.origin = self.sources[0].origin

    def _paths_on(self, storage: Storage) -> list[str]:
        return [path for root in storage.roots() for path in self._paths_by_root.get(root, ())]

    @cached_property
    def _paths_by_root(self) -> dict[Storage, list[str]]:
        from tensorkeep.core.tree.paths import paths_by_storage

        found: dict[Storage, list[str]] = {}
        for storage, paths in paths_by_storage(self.tree).items():
            for root in storage.roots():
                found.setdefault(root, []).extend(paths)
        return found

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def __enter__(self) -> Document:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        """Close it, and name it in an error that names no file yet."""
        if isinstance(failure, TensorkeepError):
            failure.file = failure.file or self.name
        self.close()


def is_delta(tree: object) -> bool:
    return isinstance(tree, dict) and DELTA_MARK in tree


def _paths_in(document: weakref.ref[Document], storage: Storage) -> list[str]:
    return alive._paths_on(storage) if (alive := document()) else []


def keep_both(joined: dict[Any, Any], key: Any, value: Any, part: str) -> None:
    """Where parts disagree both values are kept, the later under a name that says whose it is."""
    while key in joined:
        key = f"{key}#{part}" if type(key) is str else (key, part)
    joined[key] = value


ReadFile = Callable[[Source], Document]  # reads one file of any format, unchecked


class FolderReader(Protocol):
    """A module that reads checkpoints of several files."""

    def find_sets(self, folder: Folder, names: list[str]) -> list[list[str]]:
        """The checkpoint in this format that these files stand for, as the names of its files.

        There may be none, or several with an equal claim.
        """

    def read_folder(self, folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
        """Read the structure, and none of the tensors' bytes. `folder` lists only one set."""
