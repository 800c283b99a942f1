"""Storages on an accelerator: compacted there, and streamed through a pinned buffer."""

from __future__ import annotations

import threading

import torch

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import CHUNK, Storage
from tensorkeep.files.memory import memory_at


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def box_view(whole: torch.Tensor, box: Box) -> torch.Tensor:
    """The bytes of `box` in a storage's bytes, as a strided tensor on the same device."""
    counts, strides = zip(*box.dims, (box.run, 1), strict=True)
    return whole.as_strided(counts, strides, box.start)


class Staging:
    """One pinned buffer, shared by the storages of one capture."""

    def __init__(self) -> None:
        self._buffer: torch.Tensor | None = None
        self._lock = threading.Lock()

    def download(self, piece: torch.Tensor, out: memoryview) -> None:
        with self._lock:
            if self._buffer is None:
                pinned = piece.device.type == "cuda"
                self._buffer = torch.empty(
                    CHUNK, dtype=torch.uint8, device="cpu", pin_memory=pinned
                )
            self._buffer[: len(out)].copy_(piece.contiguous().view(-1))  # waits for the device
            out[:] = memory_at(self._buffer.data_ptr(), len(out))


class DeviceStorage(Storage):
    __slots__ = ("_staging", "owner")

    def __init__(self, owner: torch.UntypedStorage, location: str, staging: Staging) -> None:
        super().__init__(owner.nbytes(), location)
        self.owner = owner
        self._staging = staging

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather_into(Box(offset, (), len(out)), out)

    def gather_into(self, box: Box, out: memoryview) -> None:
        whole, done = as_bytes(self.owner), 0
        for begin in range(0, len(out), CHUNK):
            for piece in box.between(begin, min(begin + CHUNK, len(out))):
                self._staging.download(box_view(whole, piece), out[done : done + piece.nbytes])
                done += piece.nbytes
