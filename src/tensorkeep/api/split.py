"""`split`, `join` and `Packed`: an object as its structure and a table of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Generic, SupportsIndex, TypeVar

import torch

from tensorkeep.api.realize import realize
from tensorkeep.core.compaction import compact_with_table
from tensorkeep.core.gc import collector_paused
from tensorkeep.core.limits import Budget
from tensorkeep.core.tensors.gaps import MaskedStorage
from tensorkeep.core.tensors.storage import CHUNK, Origin, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Table, expect
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import CorruptError, about, listing
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.gate import Trust
from tensorkeep.frameworks.torch.table import flat_tensor, offer_as_buffer, storage_of
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import storage_dtype
from tensorkeep.pickling.writer import write_pickle

_T = TypeVar("_T")
_PROTOCOL = 4  # spells bytes as they are
_NAME = "<payload>"


def split(obj: object, *, compact: bool = True) -> tuple[bytes, list[torch.Tensor]]:
    """The structure of `obj` as bytes, and one flat tensor for each storage that it uses.

    The tensors stay on their devices. A storage that is fully used is not copied, so its entry is
    `obj`'s own memory. Of the others, `compact` keeps only the bytes that tensors reach.
    """
    with collector_paused():
        tree = capture(obj, protocol=_PROTOCOL)
        tree, table = compact_with_table(tree) if compact else (tree, Table.of(tree))
        payload, storages = write_pickle(tree, table, protocol=_PROTOCOL)
        return payload, [_entry(one, table.by_storage()[one]) for one in storages]


def join(
    payload: bytes | bytearray | memoryview,
    tensors: Iterable[torch.Tensor],
    *,
    weights_only: bool | None = None,
    allow: Any = (),
) -> Any:
    """The object that `split` took apart. `weights_only` and `allow` are as for `load`.

    Its tensors are views of `tensors`, on whatever devices those are now. Only the bytes of an
    entry count, so it may have come back in another dtype or as a slice of a larger buffer.
    """
    trust, source = Trust(weights_only, allow), MemorySource(payload, _NAME)
    entries = _TableMatcher(list(tensors), source.origin)
    with about(_NAME), collector_paused():
        reading = Reading(Budget(source.size))
        tree, _ = read_pickle(source.read(0, source.size), reading, entries.declare)
        entries.require_all_used()
        document = Document(catalog.PICKLE, tree, [source], reading)
        in_memory = entries.storages(document)
        document.become_origin()
        document.check()
        return realize(tree, trust, document, map_location=None, in_memory=in_memory)


class Packed(Generic[_T]):
    """Pickles as `split(obj)`, and unpickles as `obj` itself.

    Wrap what you hand to RPC, a queue, an object collective or `pickle`. As with any pickle,
    unpickling runs the sender's choice of code.
    """

    __slots__ = ("obj",)

    def __init__(self, obj: _T) -> None:
        self.obj = obj

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        payload, tensors = split(self.obj)
        for tensor in tensors if int(protocol) >= 5 else ():
            offer_as_buffer(tensor)
        return _unpack, (payload, tensors)

    def __repr__(self) -> str:
        return f"<Packed {type(self.obj).__name__}>"


def _entry(storage: Storage, views: list[Tensor]) -> torch.Tensor:
    if type(storage) is not MaskedStorage:
        return flat_tensor(storage, views)
    entry = flat_tensor(storage.parent, views)  # a gathered copy, on the tensors' device
    raw = entry.view(torch.uint8)
    for offset in range(0, len(raw), CHUNK):
        piece = raw[offset : offset + CHUNK]
        kept = bytearray(b"\1") * len(piece)
        storage.zero_gaps(offset, memoryview(kept))
        piece.mul_(torch.frombuffer(kept, dtype=torch.uint8).to(piece.device))
    return entry


def _unpack(payload: bytes, tensors: list[torch.Tensor]) -> Any:
    """Pickles name this function."""
    return join(payload, tensors, weights_only=False)


class _TableStorage(Storage):
    """Its bytes are in the table that came with the payload."""

    __slots__ = ("origin",)
    origin: Origin


class _TableMatcher:
    """Matches the storages that a payload declares with the tensors that came with it."""

    def __init__(self, tensors: list[torch.Tensor], origin: Origin) -> None:
        self._tensors, self._origin = tensors, origin
        self._declared: dict[str, _TableStorage] = {}

    def declare(self, identity: Any) -> Storage:
        tag, storage_class, key, _, count = expect(identity, tuple, "a storage's id")
        if tag != "storage" or type(key) is not str:
            raise TypeError("a persistent id does not describe a storage")
        dtype = storage_dtype(storage_class)
        nbytes = expect(count, int, "a storage's size") * (dtype.itemsize if dtype else 1)
        storage = self._declared.setdefault(key, _TableStorage(nbytes, "cpu", dtype))
        storage.origin = self._origin
        if (storage.nbytes, storage.dtype) != (nbytes, dtype):
            raise ValueError(f"the storage {key:.80} is declared in two ways")
        return storage

    def require_all_used(self) -> None:
        if self._declared.keys() != set(map(str, range(len(self._tensors)))):
            raise CorruptError(
                f"it refers to {len(self._declared):,} tensors, which are not the "
                f"{len(self._tensors):,} in the table",
                "Pass both parts of one call to split()",
            )

    def storages(self, document: Document) -> dict[Storage, torch.UntypedStorage]:
        groups = document.table.by_storage()
        found: dict[Storage, torch.UntypedStorage] = {}
        for number, tensor in enumerate(self._tensors):
            storage = self._declared[str(number)]
            dtypes = [storage.dtype, *(view.dtype for view in groups.get(storage, ()))]
            word = max((dtype.itemsize for dtype in dtypes if dtype), default=1)
            live = found[storage] = storage_of(tensor, number, word)
            if live.nbytes() != storage.nbytes:
                users = listing(paths_by_storage(document.tree).get(storage, ()))
                raise CorruptError(
                    f"entry {number} of the table, which holds {users}, has {live.nbytes():,} "
                    f"bytes where {storage.nbytes:,} are declared",
                    "Keep the table in its order",
                )
        return found
