"""Copies saved tensors into live ones, with no more than a few chunks in between.

A DTensor gets this rank's part, and only the saved shards that overlap it are read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from inspect import signature
from math import prod
from operator import mul, sub
from typing import Any, TypeVar

import torch

from tensorkeep.api.realize import realize
from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors.storage import Storage, UncheckedStorage
from tensorkeep.core.tensors.views import AnyTensor, Tensor, row_major_strides
from tensorkeep.errors import CorruptError
from tensorkeep.files.filling import fill
from tensorkeep.files.memory import fresh_memory_at
from tensorkeep.files.stored import ChunkCheckedStorage
from tensorkeep.frameworks.capture import capture_tensor
from tensorkeep.frameworks.torch import to_torch
from tensorkeep.frameworks.torch.accelerators import copy_in, queues_copies
from tensorkeep.frameworks.torch.transfers import Upload, upload
from tensorkeep.sharded.assembly import AssembledStorage, Chunk, overlap, whole_chunk
from tensorkeep.values.stream import permuted

Saved = AnyTensor | torch.Tensor  # still in its file, or in memory
_T = TypeVar("_T", Tensor, torch.Tensor)
_PIECE = 1 << 19  # elements


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether it is just a strided view of a storage."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and tensor.device.type not in ("xla", "lazy")
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def is_dtensor(tensor: object) -> bool:
    """Told without importing torch.distributed."""
    return hasattr(tensor, "device_mesh")


def read_tensor(saved: Saved) -> torch.Tensor:
    if isinstance(saved, torch.Tensor):
        return saved
    node = compact(
        replace(saved, attributes=None, requires_grad=False, parameter=False), zero_gaps=False
    )
    return realize(node)  # type: ignore[no-any-return]


def dtype_of(saved: Saved) -> torch.dtype:
    return saved.dtype if isinstance(saved, torch.Tensor) else to_torch(saved.dtype)


@torch.no_grad()
def copy_all(pairs: Iterable[tuple[torch.Tensor, Saved]]) -> None:
    """`target.copy_(saved)` for each pair, checked against the file's checksums.

    Of a tensor that is still in its file, a DTensor gets only this rank's part. Pass all pairs at
    once, so that copies to an accelerator are batched.
    """
    pairs = list(pairs)
    try:
        _copy_all(_as_plain_pairs(pairs))
    except CorruptError as error:
        for target, saved in () if error.paths else pairs:
            _name_damage(target, saved)
        raise


def _name_damage(target: torch.Tensor, saved: Saved) -> None:
    """If one of the shards that `target` needs is damaged, raise an error that names the tensor."""
    if isinstance(saved, Tensor):
        try:
            for _, shard in local_parts(target, saved) or ():
                shard.storage.verify()
        except CorruptError as error:
            raise saved.storage.damaged(error.cause) from None


def _copy_all(pairs: Iterable[tuple[torch.Tensor, Saved]]) -> None:
    uploads: list[Upload] = []
    direct: list[tuple[Storage, memoryview]] = []
    in_parts: dict[Storage, None] = {}
    for target, saved in pairs:
        if not (isinstance(saved, Tensor) and can_stream(saved) and is_strided(target)):
            target.copy_(_sharded_like(target, read_tensor(saved)))
            continue
        # In the file's order, which reads each byte once; torch transposes if it has to.
        order = sorted(range(len(saved.shape)), key=lambda axis: -saved.strides[axis])
        storage, view = _elements(saved, order), target.detach().permute(order)
        if storage is not saved.storage:
            if isinstance(checked := saved.storage.for_partial_reads(), ChunkCheckedStorage):
                storage = _elements(replace(saved, storage=checked), order)
            else:
                in_parts[saved.storage] = None
        if _can_fill(view, dtype_of(saved)):
            direct.append((storage, fresh_memory_at(view.data_ptr(), storage.nbytes)))
            torch.autograd.graph.increment_version(target)
        elif queues_copies(view.device):
            uploads.append(Upload(storage, dtype_of(saved), view))
        else:
            for number, piece in enumerate(_pieces(storage, dtype_of(saved))):
                copy_in(piece, view, number * _PIECE)
    fill(direct)
    upload(uploads)
    for storage in in_parts:
        storage.verify()


def _can_fill(target: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a file's bytes can be read straight into the target's memory."""
    if not (target.is_cpu and target.is_contiguous() and target.dtype == dtype):
        return False
    # FSDP frees a storage and keeps its tensors.
    end = (target.storage_offset() + target.numel()) * target.element_size()
    return bool(end <= target.untyped_storage().nbytes())


def _as_plain_pairs(
    pairs: Iterable[tuple[torch.Tensor, Saved]],
) -> Iterator[tuple[torch.Tensor, Saved]]:
    """Pairs with the same effect, of plain tensors and nodes wherever that can be."""
    for target, saved in pairs:
        if isinstance(saved, Tensor) and (parts := local_parts(target, saved)) is not None:
            yield from parts
            torch.autograd.graph.increment_version(target)
        elif isinstance(saved, torch.Tensor) and _is_small_upload(target, saved):
            yield target, capture_tensor(saved.detach())
        else:
            yield target, saved


def _is_small_upload(target: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether waiting for the device would cost more than the copy."""
    return (
        queues_copies(target.device)
        and type(saved) in (torch.Tensor, torch.nn.Parameter)
        and saved.is_cpu
        and is_strided(saved)
        and saved.shape == target.shape
        and saved.numel() <= _PIECE
    )


def _sharded_like(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """This rank's part of a whole `value`, if `target` is a DTensor."""
    if not is_dtensor(target) or is_dtensor(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    layout: Any = target
    # Each rank has all of it already, but torch 2.6 can only scatter it from rank 0.
    is_local = "src_data_rank" in signature(distribute_tensor).parameters
    options = {"src_data_rank": None} if is_local else {}
    return distribute_tensor(value, layout.device_mesh, layout.placements, **options)


def can_stream(saved: Tensor) -> bool:
    return not (saved.quantizer or saved.conj or saved.neg or saved.dtype.per_byte > 1)


def _elements(saved: Tensor, order: Sequence[int]) -> Storage:
    """With the axes in `order`. If they are only part of their storage, the caller verifies it."""
    storage = permuted(saved, order).row_major()
    return storage if storage is saved.storage else UncheckedStorage(storage, storage.nbytes)


def _pieces(storage: Storage, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    for chunk in storage.chunks(_PIECE * dtype.itemsize):
        yield torch.frombuffer(chunk, dtype=dtype)


def _local_region(target: Any) -> Chunk | None:
    """Where this rank's part lies in a DTensor, if that part is one plain block of its values."""
    if not is_dtensor(target) or target.device_mesh.get_coordinate() is None:
        return None
    local = target.detach().to_local()
    if not is_strided(local) or not _is_in_blocks(target):
        return None
    (chunk,) = target.__create_chunk_list__()
    region = Chunk(tuple(chunk.offsets), tuple(chunk.sizes))
    return region if region.sizes == local.shape else None


def local_parts(target: torch.Tensor, saved: Tensor) -> list[tuple[torch.Tensor, Tensor]] | None:
    """Views of the DTensor's local tensor, each with what to copy there. None for any other."""
    if not is_dtensor(target) or saved.quantizer or saved.shape != target.shape:
        return None
    if saved.dtype.per_byte > 1 or (region := _local_region(target)) is None:
        return None
    local, parts = target.detach().to_local(), []  # type: ignore[attr-defined]
    for chunk, shard in _saved_shards(saved, region):
        if common := overlap(chunk, region):
            in_local, in_shard = (
                tuple(map(sub, common.offsets, each.offsets)) for each in (region, chunk)
            )
            parts.append(
                (block(local, in_local, common.sizes), block(shard, in_shard, common.sizes))
            )
    return parts


def block(tensor: _T, offsets: Sequence[int], sizes: Sequence[int]) -> _T:
    """The view of `tensor` that begins at `offsets`."""
    if isinstance(tensor, Tensor):
        offset = tensor.offset + sum(map(mul, offsets, tensor.strides))
        return replace(tensor, shape=tuple(sizes), offset=offset)
    for axis, (start, size) in enumerate(zip(offsets, sizes, strict=True)):
        if size != tensor.shape[axis]:  # some layouts have no `narrow`
            tensor = tensor.narrow(axis, start, size)
    return tensor


def _saved_shards(saved: Tensor, region: Chunk) -> list[tuple[Chunk, Tensor]]:
    """Each shard has a checksum of its own, so those outside `region` need not be read."""
    storage = saved.storage
    if isinstance(storage, AssembledStorage) and storage.shape == saved.shape:
        is_as_stored = saved.dtype is storage.dtype and not (saved.conj or saved.neg)
        if is_as_stored and saved.strides == row_major_strides(saved.shape):
            return storage.shards_within(region)
    return [(whole_chunk(saved.shape), saved)]


def _is_in_blocks(target: Any) -> bool:
    """A strided shard, as FSDP makes over tensor parallelism, may be several runs of rows."""
    for number, placement in enumerate(target.placements):
        if placement.is_partial():
            return False
        if (factor := getattr(placement, "split_factor", 1)) > 1:
            later = enumerate(target.placements[number + 1 :], number + 1)
            sizes = [target.device_mesh.size(at) for at, p in later if p.is_shard(placement.dim)]
            if prod(sizes) != factor:
                return False
    return True
