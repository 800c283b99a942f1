"""Tells which storages and tensors of a document are damaged."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import LostStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import AnyTensor, Composite
from tensorkeep.errors import CorruptError
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.document import Document
from tensorkeep.values import sparse
from tensorkeep.values.stream import Workload


class Damage:
    """Reads the storages once, and then answers with a cause, or None for what is intact.

    Even without a checksum, reading shows a bad record header or a failing disk. A caller that
    reads everything later anyway can spare that with `checksums_only`.
    """

    def __init__(self, storages: Iterable[Storage], *, checksums_only: bool = False) -> None:
        self.storages = [s for s in dict.fromkeys(storages) if type(s) is not MetaStorage]
        self._workload = Workload(set(self.storages))
        self._causes: dict[Storage | Composite, str | None] = {}
        meter = Meter(sum(storage.nbytes for storage in self.storages), "checking")
        for storage in self.storages:
            read = type(storage) is not LostStorage and (storage.checksummed or not checksums_only)
            self._causes[storage] = _cause(partial(_check, storage, read, meter))

    def of_storage(self, storage: Storage) -> str | None:
        return self._causes.get(storage)

    def of_tensor(self, tensor: AnyTensor) -> str | None:
        for view in tensor.views():
            if cause := self.of_storage(view.storage) or view.fault():
                return cause
        if not isinstance(tensor, Composite):
            return None
        if tensor not in self._causes:
            self._workload.spend([view for view in tensor.views() if not view.is_meta])
            self._causes[tensor] = _cause(partial(sparse.check_indices, tensor))
        return self._causes[tensor]


def has_one_stream(document: Document) -> bool:
    """Whether its trailing bytes end its first source. In a set, any file may have some."""
    return len({source.name for source in document.sources}) == 1


def is_padding(document: Document, size: int) -> bool:
    """Whether the last `size` bytes of its file are zeros, which its format allows there."""
    if not (document.format.may_be_padded and has_one_stream(document)):
        return False
    source = document.sources[0]
    chunks = StoredRange(source, source.size - size, size).chunks()
    return not any(bytes(chunk).strip(b"\0") for chunk in chunks)


def _check(storage: Storage, read: bool, meter: Meter) -> None:
    left = storage.nbytes
    try:
        if not read:
            storage.verify()
            return
        for chunk in storage.chunks():
            meter.advance(len(chunk))
            left -= len(chunk)
    finally:
        meter.advance(left)


def _cause(check: Callable[[], None]) -> str | None:
    try:
        check()
    except CorruptError as error:
        return error.cause
    return None
