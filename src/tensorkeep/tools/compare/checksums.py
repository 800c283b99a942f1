"""Finds the tensors of a new file that are plain copies, by reading only the new file."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.views import AnyTensor, Tensor
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.threads import run_all

Pair = tuple[AnyTensor, AnyTensor]
WORTH_A_THREAD = 1 << 20  # bytes; for fewer, the time goes to Python, which runs on one core


def exact_copies(pairs: Iterable[Pair]) -> set[Pair]:
    """The pairs that are the same view of two storages with the same size and CRC-32.

    The first storage's CRC is known from when it was copied, and the second is read. A tensor that
    was compacted, cast or rearranged is never among them, so its values are still compared.
    """
    candidates: dict[Pair, tuple[StoredRange, StoredRange]] = {}
    for old, new in pairs:
        if not (type(old) is Tensor and type(new) is Tensor and _is_same_view(old, new)):
            continue
        source, copy = old.storage, new.storage
        if not (isinstance(source, StoredRange) and isinstance(copy, StoredRange)):
            continue
        if source.nbytes == copy.nbytes and source.confirmed_crc is not None:
            candidates[old, new] = (source, copy)
    copies = dict.fromkeys(copy for _, copy in candidates.values())
    large = [copy for copy in copies if copy.nbytes >= WORTH_A_THREAD]
    run_all([partial(_sum, copy) for copy in copies if copy.nbytes < WORTH_A_THREAD], 1)
    run_all([partial(_sum, copy) for copy in large], large[0].source.workers if large else 1)
    return {pair for pair, (a, b) in candidates.items() if a.confirmed_crc == b.confirmed_crc}


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if a.quantizer or b.quantizer:
        return False
    same_place = (a.offset, a.shape, a.strides) == (b.offset, b.shape, b.strides)
    return same_place and (a.dtype, a.conj, a.neg) == (b.dtype, b.conj, b.neg)


def _sum(storage: StoredRange) -> None:
    crc = 0
    for chunk in storage.chunks(storage.source.request_bytes, verify=False):
        crc = crc32(chunk, crc)
    storage.confirm(crc)
