"""Copies storages from accelerators ahead of a reader that takes them in order."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from tensorkeep.core.tensors.storage import DerivedStorage, Storage
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of
from tensorkeep.frameworks.torch.ring import Part, Ring, queues_copies


@contextmanager
def downloading(storages: Sequence[Storage]) -> Iterator[list[Storage]]:
    """`storages`, to be read within the block. Any order is right, and the given one is fast."""
    devices: dict[Storage, torch.device] = {
        storage: device
        for storage in storages
        if (device := device_of(storage)) and storage.nbytes and queues_copies(device)
    }
    if not devices:
        yield list(storages)
        return
    with Ring([storage.nbytes for storage in devices], list(devices.values())) as ring:
        download = _Download(ring, list(devices))
        fetched = {
            storage: DownloadedStorage(storage, download, start)
            for storage, start in zip(devices, ring.starts, strict=True)
        }
        yield [fetched.get(storage, storage) for storage in storages]


class DownloadedStorage(DerivedStorage):
    __slots__ = ("_download", "_start")

    def __init__(self, parent: Storage, download: _Download, start: int) -> None:
        super().__init__(parent, parent.nbytes, parent.dtype)
        self._download, self._start = download, start

    def read_into(self, offset: int, out: memoryview) -> None:
        self._download.read_into(self._start + offset, out)


class _Download:
    def __init__(self, ring: Ring, storages: list[Storage]) -> None:
        self._ring, self._storages = ring, storages
        self._started: dict[int, int] = {}  # the batch in each slot
        self._lock = threading.Lock()

    def read_into(self, position: int, out: memoryview) -> None:
        with self._lock:
            while out:
                batch, skip = divmod(position, self._ring.batch_size)
                for wanted in self._ring.batches[batch : batch + 2]:
                    self._start(wanted)
                piece = self._ring.wait(batch)[skip : skip + len(out)]
                out[: len(piece)] = piece
                position, out = position + len(piece), out[len(piece) :]

    def _start(self, batch: int) -> None:
        slot = self._ring.slot(batch)
        if self._started.pop(slot, None) != batch:
            self._ring.start(batch, self._ring.parts(batch), self._copy)
        self._started[slot] = batch

    def _copy(self, part: Part) -> None:
        copy_out(self._storages[part.number], part.offset, part.buffer, non_blocking=True)
