"""The open files of a checkpoint in pieces, and the one document that they become."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import prod
from typing import NamedTuple

from tensorkeep.core.limits import Budget, check_expansion
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import LostStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.folders import Folder
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document, ReadFile, ReadOptions, Unused, UnusedKind
from tensorkeep.pickling.reader import Reading
from tensorkeep.sharded.assembly import (
    AssembledStorage,
    Chunk,
    SavedShard,
    coverage_fault,
    whole_chunk,
)

GATHER = "Gather the files of all ranks into this folder; each node may have kept its own"
_MOST_NAMED = 8


class Block(NamedTuple):
    """Some elements of a tensor, as one file has them."""

    file: str
    values: Tensor

    def load(self) -> Tensor:
        return self.values


class PieceSet:
    """Closes its files on leaving, unless `document` has taken them over."""

    def __init__(self, folder: Folder, options: ReadOptions, read_file: ReadFile) -> None:
        self._on_failure = ExitStack()
        self.salvage = options.salvage
        self.files: dict[str, Document] = {}
        self.notes: list[str] = []
        self._folder, self._read_file = folder, read_file
        self._assembled: dict[Hashable, Tensor] = {}
        self._lacks: list[str] = []
        self._used: set[Storage] = set()
        self._aside: list[tuple[UnusedKind, str, Node]] = []

    def __enter__(self) -> PieceSet:
        return self

    def __exit__(self, *_: object) -> None:
        self._on_failure.close()

    def read(self, name: str) -> Document:
        try:
            self.files[name] = piece = self._read_file(self._folder.open(name))
            self._on_failure.callback(piece.close)
            if not self.salvage:
                piece.check()
        except (CorruptError, FormatError) as error:
            raise _unreadable(name, error.cause) from None
        return piece

    def refuse(self, lack: CorruptError | None) -> None:
        """Raise what shows that the set is incomplete. A salvaged set remembers it instead."""
        if lack and not self.salvage:
            raise lack
        if lack:
            self._lacks.append(lack.cause)

    @cached_property
    def budget(self) -> Budget:
        """For the work of joining, once all files are read."""
        return Budget(sum(piece.stored_bytes for piece in self.files.values()))

    def assemble(self, dtype: DType, shape: Shape, parts: Mapping[Chunk, Block]) -> Tensor:
        """A tensor on lost storage, unless `parts` cover it. The same parts give the same one."""
        self.budget.spend(len(parts) * (1 + len(shape)))
        views = [part.values for part in parts.values()]
        identity = (dtype, shape, *parts, *(view.identity for view in views))
        if identity in self._assembled:
            return self._assembled[identity]
        self._used.update(view.storage for view in views)
        storage: Storage
        faults = filter(None, (view.fault() for view in views))
        if fault := coverage_fault(shape, parts) or next(faults, None):
            storage = LostStorage(prod(shape) * dtype.itemsize, "cpu", dtype, fault)
        elif whole_chunk(shape) in parts and views[0].box == (0, (), views[0].storage.nbytes):
            storage = views[0].storage
        else:
            shards = (SavedShard(chunk, part.file, part.load) for chunk, part in parts.items())
            origin = next(iter(self.files.values())).sources[0].origin
            storage = AssembledStorage(dtype, shape, shards, origin)
        tensor = self._assembled[identity] = Tensor.contiguous(storage, dtype, shape)
        return tensor

    def set_aside(self, kind: UnusedKind, path: str, value: Node) -> None:
        """Record what the files hold and the tree will not. A storage keeps its first `kind`."""
        self._aside.append((kind, path, value))

    def document(self, format: Format, tree: Node) -> Document:
        joined = Document(format, tree, [], Reading(self.budget), checksummed=True)
        for name, piece in self.files.items():
            joined.absorb(piece, name)
            self.set_aside("description", name, piece.tree)
        sizes = (tensor.storage.nbytes for tensor in self._assembled.values())
        dense = sum(size for size in sizes if not self.salvage)
        check_expansion(joined.file_bytes, dense, "its pieces")
        joined.notes, joined.unused = self.notes, list(self._unused(joined))
        joined.lacks = self._lacks
        for each in joined.unused:
            joined.bookkeeping |= {f"{each.path}/{at}": s for at, s in enumerate(each.storages)}
        self._on_failure.pop_all()
        return joined

    def _unused(self, joined: Document) -> Iterator[Unused]:
        counted = {root for s in (*self._used, *joined.table.by_storage()) for root in s.roots()}
        for kind, path, value in self._aside:
            stored = (s for s in Table.of(value).by_storage() if type(s) is not MetaStorage)
            if storages := [each for each in stored if counted.isdisjoint(each.roots())]:
                counted.update(root for storage in storages for root in storage.roots())
                yield Unused(kind, path, value, storages)


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    """Blame the file `name` where its tree is not what such a piece holds."""
    try:
        yield
    except KeyError as error:
        raise _unreadable(name, f"it lacks {error!s:.200}") from None
    except (TypeError, ValueError, IndexError) as error:
        raise _unreadable(name, str(error)) from None


def mismatch(name: str, other: str, difference: str) -> CorruptError:
    return CorruptError(
        f"{name!r} does not belong with {other!r}: {difference}",
        "They may be of different saves, so fetch all files of one",
    )


def missing_ranks(ranks: Collection[int], detail: str) -> CorruptError:
    verb = "is" if len(ranks) == 1 else "are"
    return CorruptError(f"{_ranks_text(ranks)} {verb} missing: {detail}", GATHER)


def _ranks_text(ranks: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(ranks)[:_MOST_NAMED]))
    more = f" and {len(ranks) - _MOST_NAMED:,} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}{more}"


def _unreadable(name: str, cause: str) -> CorruptError:
    return CorruptError(f"its piece {name!r} is damaged: {cause}", "Fetch that file again")
