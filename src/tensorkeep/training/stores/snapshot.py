"""Copies the storages of a tree into memory of our own, so that training can go on at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial

import torch

from tensorkeep.core.compaction import compact_with_table, on_storages
from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.files.memory import fresh_memory_at, memory_at
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of, live_source
from tensorkeep.frameworks.torch.download import downloading
from tensorkeep.frameworks.torch.pinned import PinnedBuffer

_ALIGNMENT = 64
_WORTH_THREADS = 256 << 10  # below this, a call into torch costs more than it gains
_Places = dict[Storage, tuple[torch.Tensor, int]]  # the buffer and the offset of each copy


class Snapshots:
    """Each snapshot overwrites the one before, since fresh memory is slower than the copy."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned: PinnedBuffer | None = None  # for what comes from CUDA

    def take(self, tree: Node) -> Node:
        """`tree`, compacted, on the buffer."""
        return self.begin(tree)()

    def begin(self, tree: Node) -> Callable[[], Node]:
        """As `take`. The bytes are copied now; what is returned does the rest, on any thread."""
        tree, table = compact_with_table(tree)
        storages = [storage for storage in table.by_storage() if type(storage) is not MetaStorage]
        devices = {storage: device for storage in storages if (device := device_of(storage))}
        on_cuda = {s: device for s, device in devices.items() if device.type == "cuda" and s.nbytes}
        others = [storage for storage in storages if storage not in on_cuda]
        places = _lay_out(others, self._reserve)
        if on_cuda:
            places |= _lay_out(on_cuda, partial(self._reserve_pinned, next(iter(on_cuda.values()))))
        if self._pinned and not self._pinned.is_pinned:  # then each direct copy would wait
            others, on_cuda = storages, {}
        try:
            for storage in on_cuda:
                buffer, start = places[storage]
                copy_out(storage, 0, buffer[start : start + storage.nbytes], non_blocking=True)
            with downloading(others) if devices else nullcontext(others) as sources:
                for storage, source in zip(others, sources, strict=True):  # while the GPUs copy
                    _copy(source, *places[storage])
        finally:
            for device in set(on_cuda.values()):
                torch.cuda.current_stream(device).synchronize()
        return partial(_on_copies, tree, table, places)

    def release(self) -> None:
        self._buffer = None
        self._release_pinned()

    def _reserve(self, size: int) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None
            room = _with_room(size)  # pages that are never touched cost nothing
            with torch.inference_mode(False):
                self._buffer = torch.empty(room, dtype=torch.uint8, device="cpu")
            fresh_memory_at(self._buffer.data_ptr(), room)
        return self._buffer

    def _reserve_pinned(self, device: torch.device, size: int) -> torch.Tensor:
        if self._pinned is None or len(self._pinned.tensor) < size:
            # Every pinned page costs memory, so there is room only once the state has grown.
            room = size if self._pinned is None else _with_room(size)
            self._release_pinned()
            self._pinned = PinnedBuffer(room, device)
        return self._pinned.tensor

    def _release_pinned(self) -> None:
        pinned, self._pinned = self._pinned, None
        if pinned:
            pinned.release()


def _with_room(size: int) -> int:
    """For a history that grows with each save."""
    return size + size // 64 + 1


def _lay_out(storages: Iterable[Storage], reserve: Callable[[int], torch.Tensor]) -> _Places:
    starts, size = {}, 0
    for storage in storages:
        starts[storage] = size
        size += storage.nbytes + -storage.nbytes % _ALIGNMENT
    buffer = reserve(size)
    return {storage: (buffer, start) for storage, start in starts.items()}


def _copy(storage: Storage, buffer: torch.Tensor, start: int) -> None:
    is_large = type(storage) is MemoryStorage and storage.nbytes >= _WORTH_THREADS
    if is_large and live_source(storage) is not None:  # torch copies these faster than we would
        copy_out(storage, 0, buffer[start : start + storage.nbytes])
    else:
        storage.verify()  # in case it is a lazy tensor's, and so in a file
        storage.read_into(0, memory_at(buffer.data_ptr() + start, storage.nbytes))


def _on_copies(tree: Node, table: Table, places: _Places) -> Node:
    copies: dict[Storage, Storage] = {}
    for storage, (buffer, start) in places.items():
        memory = memory_at(buffer.data_ptr() + start, storage.nbytes)
        copies[storage] = MemoryStorage(memory, storage.location, storage.dtype, buffer)
    return on_storages(tree, table, copies)
