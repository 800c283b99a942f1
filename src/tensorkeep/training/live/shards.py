"""Finds the part of a saved tensor that one rank holds of a DTensor."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from operator import mul, sub
from typing import Any

import torch

from tensorkeep.core.tensors.views import Tensor, row_major_strides
from tensorkeep.sharded.assembly import AssembledStorage, Chunk, overlap
from tensorkeep.training.live.meta import is_strided


def local_region(target: Any) -> Chunk | None:
    """Where this rank's part lies in a DTensor, if that part is one plain block of its values."""
    if not hasattr(target, "device_mesh") or target.device_mesh.get_coordinate() is None:
        return None
    local = target.detach().to_local()
    if not is_strided(local) or not _is_in_blocks(target):
        return None
    (chunk,) = target.__create_chunk_list__()
    region = Chunk(tuple(chunk.offsets), tuple(chunk.sizes))
    return region if region.sizes == local.shape else None


def local_parts(target: torch.Tensor, saved: Tensor) -> list[tuple[torch.Tensor, Tensor]] | None:
    """Views of the DTensor's local tensor, each with what to copy there. None for any other."""
    if not hasattr(target, "device_mesh") or saved.quantizer or saved.shape != target.shape:
        return None
    if saved.dtype.per_byte > 1 or (region := local_region(target)) is None:
        return None
    local, parts = target.detach().to_local(), []  # type: ignore[attr-defined]
    for chunk, shard in _shards(saved, region):
        if common := overlap(chunk, region):
            in_local, in_shard = (
                map(sub, common.offsets, each.offsets) for each in (region, chunk)
            )
            index = tuple(slice(at, at + n) for at, n in zip(in_local, common.sizes, strict=True))
            offset = shard.offset + sum(map(mul, in_shard, shard.strides))
            parts.append((local[index], replace(shard, shape=common.sizes, offset=offset)))
    return parts


def _shards(saved: Tensor, region: Chunk) -> list[tuple[Chunk, Tensor]]:
    """Each shard has a checksum of its own, so those outside `region` need not be read."""
    storage = saved.storage
    if isinstance(storage, AssembledStorage) and storage.shape == saved.shape:
        is_as_stored = saved.dtype is storage.dtype and not (saved.conj or saved.neg)
        if is_as_stored and saved.strides == row_major_strides(saved.shape):
            return storage.shards_within(region)
    return [(Chunk((0,) * len(saved.shape), saved.shape), saved)]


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
