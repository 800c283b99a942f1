"""Brings a tree's storages into torch's memory, on the devices that they belong on."""

from __future__ import annotations

import mmap

import torch

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Table
from tensorkeep.files.filling import fill
from tensorkeep.files.memory import fresh_memory_at
from tensorkeep.files.sources import FileSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.frameworks.storages import mappable, roots
from tensorkeep.frameworks.torch.accelerators import as_bytes
from tensorkeep.frameworks.torch.dtypes import to_torch
from tensorkeep.frameworks.torch.map_location import Placer
from tensorkeep.frameworks.torch.ring import queues_copies
from tensorkeep.frameworks.torch.upload import Upload, upload

_CPU = torch.device("cpu")  # spelled out, so that a default device does not apply
_MOST_IN_TRANSIT = 64 << 20  # held on the CPU on the way to a device, besides one storage


class TorchMemory:
    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self.storages: dict[Storage, torch.UntypedStorage] = {}
        self.whole: dict[Tensor, torch.Tensor] = {}  # tensors that were made with their storage
        self._devices: dict[str, torch.device | None] = {}
        self._maps: dict[FileSource, torch.UntypedStorage | None] = {}

    def read(self, table: Table, *, verify: bool, mapped: bool, progress: Progress) -> None:
        groups, bare = roots(table), set(table.bare)
        targets = {place: self.placer.target(place) for place in {s.location for s in groups}}
        staying: list[tuple[Storage, memoryview]] = []
        uploads: list[Upload] = []
        moving = []
        for storage, views in groups.items():
            target = targets[storage.location]
            if target == "meta" or type(storage) is MetaStorage:
                self.storages[storage] = _meta(storage)
            elif target != "cpu" and (device := self._accelerator(storage.location)):
                on_device = self.storages[storage] = torch.UntypedStorage(
                    storage.nbytes, device=device
                )
                uploads.append(Upload(storage, torch.uint8, as_bytes(on_device)))
            elif mapped and (piece := self._map(storage, views)) is not None:
                moves = target != "cpu"
                self.storages[storage] = (
                    self.placer.place(piece, storage.location) if moves else piece
                )
            elif target != "cpu":
                moving.append(storage)
            elif len(views) == 1 and _is_whole(view := views[0]) and not bare:
                # One call in place of three, which matters for many small tensors.
                made = self.whole[view] = torch.empty_strided(
                    view.shape, view.strides, dtype=to_torch(view.dtype), device=_CPU
                )
                staying.append((storage, fresh_memory_at(made.data_ptr(), storage.nbytes)))
            else:
                staying.append((storage, self._allocate(storage)))
        total = sum(storage.nbytes for storage in moving) + sum(len(out) for _, out in staying)
        total += sum(each.storage.nbytes for each in uploads)
        meter = Meter(progress, total, "reading")
        fill(staying, verify=verify, meter=meter)
        upload(uploads, verify=verify, meter=meter)
        self._move(moving, verify, meter)

    def _accelerator(self, location: str) -> torch.device | None:
        """The device to upload straight to, if such storages go to one that allows it."""
        if location not in self._devices:
            device = self.placer.device(location)
            self._devices[location] = device if device and queues_copies(device) else None
        return self._devices[location]

    def _move(self, moving: list[Storage], verify: bool, meter: Meter) -> None:
        """Read them into the CPU's memory, and have `map_location` or torch place each."""
        batch, size = [], 0
        for storage in moving:
            batch.append(storage)
            size += storage.nbytes
            if size >= _MOST_IN_TRANSIT or storage is moving[-1]:
                fill([(one, self._allocate(one)) for one in batch], verify=verify, meter=meter)
                for one in batch:
                    self.storages[one] = self.placer.place(self.storages[one], one.location)
                batch, size = [], 0

    def _allocate(self, storage: Storage) -> memoryview:
        made = self.storages[storage] = torch.UntypedStorage(storage.nbytes, device=_CPU)
        return fresh_memory_at(made.data_ptr(), storage.nbytes)

    def _map(self, storage: Storage, views: list[Tensor]) -> torch.UntypedStorage | None:
        if not (place := mappable(storage, views)):
            return None
        source, start = place
        if source not in self._maps:
            options = torch.serialization.get_default_mmap_options()
            shared = options is not None and options == getattr(mmap, "MAP_SHARED", None)
            whole = torch.UntypedStorage.from_file(source.path, shared, source.size)
            # torch maps by name, and another version may have been renamed over it meanwhile.
            self._maps[source] = whole if source.is_at_its_path() else None  # type: ignore[assignment]
        found = self._maps[source]
        return None if found is None else found[start : start + storage.nbytes]


def _is_whole(view: Tensor) -> bool:
    return not view.offset and not view.quantizer and 0 < view.end == view.storage.nbytes


def _meta(storage: Storage) -> torch.UntypedStorage:
    made = torch.UntypedStorage(storage.nbytes, device="meta")
    if isinstance(storage, StoredRange):
        made._checkpoint_offset = storage.start  # as stock sets it, for readers of raw bytes
    return made
