"""Storages on an accelerator. Their views are gathered there, so only what is wanted crosses."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import torch

from tensorkeep.core.tensors.boxes import Box, gather_by_reading
from tensorkeep.core.tensors.storage import GatheredStorage, Storage
from tensorkeep.files.memory import memory_at

# torch makes a dense temporary on the device for each strided or converting copy to or from it.
LARGEST_TEMPORARY = 8 << 20
_HOST_ALIGNMENT = 4  # MPS asserts this of an address that it copies to


class DeviceStorage(Storage):
    """Each read waits for the device. `downloading` reads many without that."""

    __slots__ = ("owner",)

    def __init__(self, owner: torch.UntypedStorage, location: str) -> None:
        super().__init__(owner.nbytes(), location)
        self.owner = owner

    def read_into(self, offset: int, out: memoryview) -> None:
        self.gather_into(Box(offset, (), len(out)), out)

    def gather_into(self, box: Box, out: memoryview) -> None:
        if out:
            copy_out(GatheredStorage(self, [box], [0]), 0, torch.frombuffer(out, dtype=torch.uint8))


def queues_copies(device: torch.device) -> bool:
    """Whether torch itself makes non-blocking copies between pinned memory and such a device."""
    return device.type in ("cuda", "xpu", "mtia", torch._C._get_privateuse1_backend_name())


def full_tensor(dtensor: Any) -> torch.Tensor:
    """The whole of a DTensor. FSDP2 may keep its shards on the CPU, where NCCL cannot reach."""
    dtensor, kind = dtensor.detach(), dtensor.device_mesh.device_type
    reachable = dtensor if dtensor.device.type == kind else dtensor.to(kind)
    return reachable.full_tensor()  # type: ignore[no-any-return]


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def box_view(whole: torch.Tensor, box: Box) -> torch.Tensor:
    """The bytes of `box` in a storage's bytes, as a strided tensor on the same device."""
    counts, strides = zip(*box.dims, (box.run, 1), strict=True)
    return whole.as_strided(counts, strides, box.start)


def live_source(storage: Storage) -> torch.UntypedStorage | None:
    """The storage of torch's that `storage` is, or is gathered from."""
    source = storage.parent if isinstance(storage, GatheredStorage) else storage
    owner = getattr(source, "owner", None)
    return owner if isinstance(owner, torch.UntypedStorage) else None


def device_of(storage: Storage) -> torch.device | None:
    """The accelerator that holds the bytes of `storage`, if one does."""
    source = storage.parent if isinstance(storage, GatheredStorage) else storage
    return source.owner.device if type(source) is DeviceStorage else None


def copy_out(
    storage: Storage, offset: int, out: torch.Tensor, *, non_blocking: bool = False
) -> None:
    """Fill `out` with the bytes from `offset` on, of a storage that has a `live_source`."""
    live = live_source(storage)
    assert live is not None
    whole, done, device = as_bytes(live), 0, device_of(storage)
    needs_alignment = device is not None and out.is_cpu and not queues_copies(device)
    for start, box in _boxes(storage, offset, offset + out.numel()):
        if start > done:
            out[done:start].zero_()
        done = start + box.nbytes
        source, target = box_view(whole, box), out[start:done]
        try:
            if needs_alignment and target.data_ptr() % _HOST_ALIGNMENT:
                _copy_through_aligned_memory(whole, box, target)
            else:
                target.view(source.shape).copy_(source, non_blocking=non_blocking)
        except torch.OutOfMemoryError:
            if not (box.dims and out.is_cpu):
                raise
            # The device has no room for the temporary, so the gaps cross too, as they do for stock.
            memory = memory_at(target.data_ptr(), box.nbytes)
            gather_by_reading(DeviceStorage(live, storage.location).read_into, box, memory)
    if done < out.numel():
        out[done:].zero_()


def _copy_through_aligned_memory(whole: torch.Tensor, box: Box, target: torch.Tensor) -> None:
    aligned = torch.empty_like(target[:LARGEST_TEMPORARY])
    done = 0
    while done < box.nbytes:
        for piece in box.between(done, min(done + len(aligned), box.nbytes)):
            source, size = box_view(whole, piece), piece.nbytes
            aligned[:size].view(source.shape).copy_(source)
            target[done : done + size] = aligned[:size]
            done += size


def copy_in(
    values: torch.Tensor, target: torch.Tensor, first: int, *, non_blocking: bool = False
) -> None:
    """Put the flat `values` into `target` in row-major order, from its element `first` on."""
    dims = zip(target.shape, target.stride(), strict=True)
    elements = Box.of(int(target.storage_offset()), dims, 1)  # it counts elements, and not bytes
    done, step = 0, LARGEST_TEMPORARY // max(values.element_size(), target.element_size())
    while done < len(values):
        for box in elements.between(first + done, first + min(done + step, len(values))):
            part, piece = box_view(target, box), values[done : done + box.nbytes]
            try:
                part.copy_(piece.view(part.shape), non_blocking=non_blocking)
            except torch.OutOfMemoryError:
                part.copy_(piece.view(part.shape))  # a blocking copy converts on the host
            done += box.nbytes


def _boxes(storage: Storage, begin: int, end: int) -> Iterator[tuple[int, Box]]:
    """The boxes of the source that hold bytes `begin` to `end`, each with its place among those."""
    if not isinstance(storage, GatheredStorage):
        yield 0, Box(begin, (), end - begin)
        return
    first = max(bisect_right(storage.positions, begin) - 1, 0)
    for index in range(first, bisect_left(storage.positions, end)):
        box, position = storage.boxes[index], storage.positions[index]
        done, stop = max(begin - position, 0), min(end - position, box.nbytes)
        while done < stop:
            until = min(done + LARGEST_TEMPORARY, stop) if box.dims else stop
            for piece in box.between(done, until):
                yield position + done - begin, piece
                done += piece.nbytes
