"""Finds storages that hold the same bytes and that are safe to tie, and ties them."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from tensorkeep.analysis.classify import classify
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table

# Smaller tensors are equal by coincidence (fresh biases and norms), and must be free to diverge.
_LEAST_MATRIX = 4 << 10
_LEAST_VECTOR = 64 << 10
_SAMPLE = 4 << 10
_STATISTICS = ("running_mean", "running_var", "running_std")


def identical_storages(root: Node) -> list[list[Storage]]:
    """Groups of storages of weights with equal bytes, each with its original first.

    Compact the tree beforehand, or bytes that nothing reaches take part in the comparison.
    Only storages that agree in size, type and a sample are read in full.
    """
    views = Table.of(root).by_storage()
    groups = _split(
        [_safe_to_tie(root)],
        lambda s: (s.nbytes, s.location, frozenset(view.dtype for view in views[s])),
    )
    groups = _split(groups, _sample)
    meter = Meter(sum(s.nbytes for group in groups for s in group), "comparing")
    groups = _split(groups, lambda storage: _digest(storage, meter))
    # Zeros are what anything starts from: moments under whatever name, or one half of an adapter.
    return [group for group in groups if not _is_all_zeros(group[0])]


def tie(root: Node, groups: Iterable[list[Storage]]) -> Node:
    """The tree with the views of each group's storages all on its first."""
    originals = {copy: group[0] for group in groups for copy in group[1:]}
    moved = [view for view in Table.of(root).views if view.storage in originals]
    return substitute(root, {id(v): replace(v, storage=originals[v.storage]) for v in moved})


def _safe_to_tie(root: Node) -> list[Storage]:
    large: dict[Storage, None] = {}
    unsafe: set[Storage] = set()
    for visit, use, _ in classify(root):
        tensor = visit.stored
        if isinstance(tensor, Storage):
            unsafe.add(tensor)
        elif type(tensor) is not Tensor or use != "weight" or visit.path.endswith(_STATISTICS):
            unsafe.update(view.storage for view in tensor.views())
        elif tensor.array:  # a pickle cannot say that two arrays share memory
            unsafe.add(tensor.storage)
        elif not tensor.is_meta and _is_large(tensor):
            large[tensor.storage] = None
    return [storage for storage in large if storage not in unsafe]


def _is_large(tensor: Tensor) -> bool:
    is_matrix = sum(count > 1 for count in tensor.shape) > 1
    least = _LEAST_MATRIX if is_matrix else _LEAST_VECTOR
    return min(tensor.nbytes, tensor.storage.nbytes) >= least


def _split(groups: list[list[Storage]], key: Callable[[Storage], Hashable]) -> list[list[Storage]]:
    parts: dict[Hashable, list[Storage]] = defaultdict(list)
    for number, group in enumerate(groups):
        for storage in group:
            parts[number, key(storage)].append(storage)
    return [part for part in parts.values() if len(part) > 1]


def _sample(storage: Storage) -> bytes:
    middle = memoryview(bytearray(_SAMPLE))
    storage.read_into((storage.nbytes - _SAMPLE) // 2, middle)
    return hashlib.sha256(middle).digest()


def _is_all_zeros(storage: Storage) -> bool:
    return all(chunk == bytes(len(chunk)) for chunk in map(bytes, storage.chunks(verify=False)))


def _digest(storage: Storage, meter: Meter) -> bytes:
    digest = hashlib.sha256()
    for chunk in storage.chunks(verify=False):
        digest.update(chunk)
        meter.advance(len(chunk))
    return digest.digest()
