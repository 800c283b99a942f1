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
from dataclasses import replace
from functools import cache

import torch

from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import GatheredStorage, MemoryStorage, Storage
from tensorkeep.core.tensors.views import Composite, Tensor, flat_view
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.files.memory import memory_at
from tensorkeep.frameworks.capture import capture
from tensorkeep.frameworks.torch.accelerators import copy_out, device_of
from tensorkeep.pickling.writer import write_pickle

_CPU = torch.device("cpu")
_WORDS = 4096  # in a row
_ROW = 4 * _WORDS
_PIECE_ON_CPU = 512 << 10  # its products stay in the cache
_PIECE_ON_GPU = 8 << 20  # its products take four times as much


def tensor_digests(tensors: Iterable[torch.Tensor]) -> list[str]:
    """For each tensor, a digest of its dtype, shape and bits. For a DTensor, of this rank's part.

    Checkpoints hold these, so they must never change. Each GPU is waited for only once.
    """
    trees = capture([_values_of(tensor) for tensor in tensors])
    tables = [Table.of(tree) for tree in trees]
    views = [view for table in tables for view in table.views]
    of_view = dict(zip(views, _view_digests(views), strict=True))
    digests = []
    for tree, table in zip(trees, tables, strict=True):
        digest = hashlib.sha256()
        if type(tree) is Composite:
            digest.update(f"{tree.layout}{list(tree.shape)}".encode())
        for view in table.views:
            digest.update(of_view[view])
        digests.append(digest.hexdigest())
    return digests


def value_digest(value: object) -> str:
    """A digest of anything that can be saved. It holds only within one release."""
    tree = capture(value)
    table = Table.of(tree)
    digests = _view_digests([*table.views, *map(flat_view, table.bare)])
    # The pickle gives the rest, with a blank in place of each tensor and storage.
    blank = Tensor.contiguous(MemoryStorage(memoryview(b"")), UINT8, (0,))
    blanks: dict[int, Node] = {id(v): replace(blank, attributes=v.attributes) for v in table.views}
    blanks.update((id(storage), blank.storage) for storage in table.bare)
    pickled = write_pickle(substitute(tree, blanks))
    return hashlib.sha256(b"".join([pickled.data, *digests])).hexdigest()


def _values_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.resolve_conj().resolve_neg()


def _view_digests(views: Sequence[Tensor]) -> list[bytes]:
    stored = [view for view in views if view.nbytes and not view.is_meta]
    by_device: dict[torch.device, dict[Tensor, torch.Tensor]] = defaultdict(dict)
    for view in stored:
        sums = _row_sums(GatheredStorage(view.storage, [view.box], [0]))
        by_device[sums.device][view] = sums
    fetched: dict[Tensor, torch.Tensor] = {}
    for sums_of in by_device.values():
        joined = torch.cat(list(sums_of.values())).cpu()
        fetched.update(zip(sums_of, joined.split([*map(len, sums_of.values())]), strict=True))
    digests = []
    for view in views:
        digest = hashlib.sha256(_description(view).encode())
        if view in fetched:
            digest.update(fetched[view].numpy().tobytes())
        digests.append(digest.digest())
    return digests


def _description(view: Tensor) -> str:
    """What gives its bytes their meaning."""
    facts: list[object] = [view.dtype.name, list(view.shape), view.conj, view.neg, view.is_meta]
    if quantizer := view.quantizer:
        facts += [
            part for part in (quantizer.scale, quantizer.zero_point) if type(part) is not Tensor
        ]
        facts.append(quantizer.axis)
    return repr(facts)


def _row_sums(storage: Storage) -> torch.Tensor:
    """Two sums for each row. Only CUDA is trusted with 64-bit arithmetic, besides the CPU."""
    source = device_of(storage)
    device = source if source and source.type == "cuda" else _CPU
    step = _PIECE_ON_CPU if source is None else _PIECE_ON_GPU
    padded = storage.nbytes + -storage.nbytes % _ROW
    buffer = torch.empty(min(step, padded), dtype=torch.uint8, device=device)
    keys, sums = _keys(device), []
    for offset in range(0, storage.nbytes, step):
        piece, size = buffer[: padded - offset], min(step, storage.nbytes - offset)
        if source is None:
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
