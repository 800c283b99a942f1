"""Digests of values, which do not depend on the device or on the layout in memory.

Fetching a model from its GPU to hash it would cost as much as saving it. So a tensor's bytes are
first reduced where they are. They are cut into rows of 32-bit words, and each row is multiplied by
two fixed rows of pseudo-random 64-bit keys and summed modulo 2**64. That is the multilinear hash:
two rows that differ in any way give the same two sums with a chance of at most 2**-66. SHA-256 then
covers the sums. This tells apart any values that training makes, but is no defence against forgery.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import GatheredStorage, MemoryStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor, flat_view
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, expect
from tensorkeep.files.memory import memory_at
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of
from tensorkeep.frameworks.torch.transfers import downloading
from tensorkeep.pickling.writer import write_pickle

_CPU = torch.device("cpu")
_WORDS = 4096  # in a row
_ROW = 4 * _WORDS
_PIECE_ON_CPU = 512 << 10  # its products stay in the cache
_PIECE_ON_GPU = 8 << 20  # its products take four times as much


class _Reduced(NamedTuple):
    """A value with sums in place of its tensors' bytes. The sums may still be on a device."""

    head: bytes
    views: list[tuple[str, torch.Tensor | None]]  # the description and the sums of each


def digests_of(values: Iterable[object], one_at_a_time: Iterable[object] = ()) -> list[str]:
    """A digest of each value. Each GPU is waited for once, and a shared tensor is read once.

    That of a tensor covers its dtype, shape and bits, and for a DTensor this rank's part.
    Checkpoints hold these, so they must never change. Any other holds only within one release.

    Args:
        one_at_a_time: More values, of which each is let go before the next is asked for.
    """
    reduced = _reduce(list(values))
    for value in one_at_a_time:
        reduced += _reduce([value])
        del value
    on_host = _fetched(sums for each in reduced for _, sums in each.views if sums is not None)
    digests = []
    for head, views in reduced:
        digest = hashlib.sha256(head)
        for description, sums in views:
            data = b"" if sums is None else on_host[sums].numpy().tobytes()
            digest.update(hashlib.sha256(description.encode() + data).digest())
        digests.append(digest.hexdigest())
    return digests


def _reduce(values: list[object]) -> list[_Reduced]:
    trees = capture([_values_of(v) if isinstance(v, torch.Tensor) else v for v in values])
    parts = [
        _tensor_parts(tree) if isinstance(value, torch.Tensor) else _value_parts(tree)
        for value, tree in zip(values, expect(trees, list, "the values"), strict=True)
    ]
    stored = [view for _, views in parts for view in views if view.nbytes and not view.is_meta]
    places = dict.fromkeys((view.storage, view.box) for view in stored)
    gathered = [GatheredStorage(storage, [box], [0]) for storage, box in places]
    by_place = dict(zip(places, _sums_of(gathered), strict=True))
    sums = {view: by_place[view.storage, view.box] for view in stored}
    return [
        _Reduced(head, [(_description(view), sums.get(view)) for view in views])
        for head, views in parts
    ]


def _tensor_parts(tree: Node) -> tuple[bytes, list[Tensor]]:
    head = f"{tree.layout}{list(tree.shape)}" if type(tree) is Composite else ""
    return head.encode(), Table.of(tree).views


def _value_parts(tree: Node) -> tuple[bytes, list[Tensor]]:
    """Its pickle with a blank for each tensor and storage, and those tensors."""
    table = Table.of(tree)
    blank = Tensor.contiguous(MemoryStorage(memoryview(b"")), UINT8, (0,))
    blanks: dict[int, Node] = {id(v): replace(blank, attributes=v.attributes) for v in table.views}
    blanks.update((id(storage), blank.storage) for storage in table.bare)
    return write_pickle(substitute(tree, blanks)).data, [*table.views, *map(flat_view, table.bare)]


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.resolve_conj().resolve_neg()


def _fetched(sums: Iterable[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """A copy of each on the host."""
    by_device: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for each in dict.fromkeys(sums):
        by_device[each.device].append(each)
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for together in by_device.values():
        try:
            on_host = torch.cat(together).cpu().split([*map(len, together)])
        except torch.OutOfMemoryError:
            on_host = tuple(each.cpu() for each in together)
        copies.update(zip(together, on_host, strict=True))
    return copies


def _description(view: Tensor) -> str:
    """What gives its bytes their meaning."""
    facts: list[object] = [view.dtype.name, list(view.shape), view.conj, view.neg, view.is_meta]
    if quantizer := view.quantizer:
        facts += [
            part for part in (quantizer.scale, quantizer.zero_point) if type(part) is not Tensor
        ]
        facts.append(quantizer.axis)
    return repr(facts)


def _sums_of(storages: Sequence[Storage]) -> list[torch.Tensor]:
    """Only CUDA is trusted with 64-bit arithmetic. The CPU does the rest, and what has no room."""
    sums = {}
    with suppress(torch.OutOfMemoryError):
        for storage in storages:
            if (device := device_of(storage)) and device.type == "cuda":
                sums[storage] = _row_sums(storage, device)
    rest = [storage for storage in storages if storage not in sums]
    with downloading(rest) as sources:
        sums.update(zip(rest, (_row_sums(source, _CPU) for source in sources), strict=True))
    return [sums[storage] for storage in storages]


def _row_sums(storage: Storage, device: torch.device) -> torch.Tensor:
    """Two sums for each row, computed on `device`."""
    # A device that is read without batches is waited for with each piece.
    step = _PIECE_ON_CPU if device_of(storage) is None else _PIECE_ON_GPU
    padded = storage.nbytes + -storage.nbytes % _ROW
    buffer = torch.empty(min(step, padded), dtype=torch.uint8, device=device)
    keys, sums = _keys(device), []
    for offset in range(0, storage.nbytes, step):
        piece, size = buffer[: padded - offset], min(step, storage.nbytes - offset)
        if device == _CPU:
            storage.read_into(offset, memory_at(piece.data_ptr(), size))
        else:
            copy_out(storage, offset, piece[:size])
        piece[size:].zero_()
        sums.append((piece.view(torch.int32).view(-1, 1, _WORDS) * keys).sum(-1))
    return torch.cat(sums)


@cache
def _keys(device: torch.device) -> torch.Tensor:
    noise = bytearray(hashlib.shake_256(b"tensorkeep digest 1").digest(2 * 8 * _WORDS))
    return torch.frombuffer(noise, dtype=torch.int64).view(2, _WORDS).to(device)
