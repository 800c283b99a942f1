"""Copies the storages of a tree into memory of our own, so that training can go on at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from tensorkeep.core.compaction.apply import compact_with_table
from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.files.memory import fresh_memory_at, memory_at
from tensorkeep.frameworks.torch.accelerators import DeviceStorage, as_bytes

_ALIGNMENT = 64
_WORTH_THREADS = 256 << 10  # below this, a call into torch costs more than it gains


class Snapshots:
    """Each snapshot overwrites the one before, since fresh memory is slower than the copy."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._pinned = False

    def take(self, tree: Node) -> Node:
        """`tree`, compacted, on the buffer."""
        return self.begin(tree)()

    def begin(self, tree: Node) -> Callable[[], Node]:
        """As `take`. The bytes are copied now; what is returned does the rest, on any thread."""
        tree, table = compact_with_table(tree)
        starts, size = {}, 0
        for storage in table.by_storage():
            if type(storage) is not MetaStorage:
                starts[storage] = size
                size += storage.nbytes + -storage.nbytes % _ALIGNMENT
        devices = {storage.owner.device for storage in starts if type(storage) is DeviceStorage}
        on_cuda = [device for device in devices if device.type == "cuda"]
        buffer = self._reserve(size, pinned=bool(on_cuda))
        memory = memory_at(buffer.data_ptr(), size)
        for storage, start in starts.items():
            end = start + storage.nbytes
            if (source := _as_tensor(storage)) is not None:
                buffer[start:end].copy_(source, non_blocking=source.is_cuda)
            else:
                storage.verify()  # in case it is a lazy tensor's, and so in a file
                storage.read_into(0, memory[start:end])
        for device in on_cuda:
            torch.cuda.current_stream(device).synchronize()
        return partial(_moved, tree, table, starts, buffer)

    def release(self) -> None:
        self._buffer = None

    def _reserve(self, size: int, *, pinned: bool) -> torch.Tensor:
        if self._buffer is None or len(self._buffer) < size or pinned > self._pinned:
            # Room for a history that grows. Pages that are never touched cost nothing.
            room = size + size // 64 + 1
            self.release()
            with torch.inference_mode(False):
                self._buffer = torch.empty(room, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._pinned = pinned
            fresh_memory_at(self._buffer.data_ptr(), room)
        return self._buffer


def _as_tensor(storage: Storage) -> torch.Tensor | None:
    """Its bytes, where torch copies them faster than we would."""
    if type(storage) is DeviceStorage:
        return as_bytes(storage.owner)
    if type(storage) is MemoryStorage and storage.nbytes >= _WORTH_THREADS:
        return as_bytes(storage.owner) if isinstance(storage.owner, torch.UntypedStorage) else None
    return None


def _moved(tree: Node, table: Table, starts: dict[Storage, int], buffer: torch.Tensor) -> Node:
    versions: dict[int, Node] = {}
    for storage, start in starts.items():
        memory = memory_at(buffer.data_ptr() + start, storage.nbytes)
        copy = versions[id(storage)] = MemoryStorage(
            memory, storage.location, storage.dtype, buffer
        )
        for view in table.by_storage()[storage]:
            versions[id(view)] = replace(view, storage=copy)
    return substitute(tree, versions)
