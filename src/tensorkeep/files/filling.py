"""The one copy loop from storages to memory: parallel, checked, and straight into place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import CHUNK, Storage
from tensorkeep.files.memory import Prefaulter
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.threads import run_all

_SHARE = 8 << 20  # of one storage, for one thread
_Target = tuple[StoredRange, memoryview]


class InParts:
    """One reading of a storage in parts, in any order and by any thread, checked as a whole."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._sums: dict[int, tuple[int, int]] = {}  # the size and the CRC-32 at each offset

    def at(self, offset: int, memory: memoryview) -> tuple[Storage | StoragePart, memoryview]:
        """What to give `fill` for the bytes from `offset` on. It confirms after the last."""
        is_whole = len(memory) == self.storage.nbytes
        return self.storage if is_whole else StoragePart(self, offset), memory

    def add(self, offset: int, size: int, crc: int) -> None:
        if size:
            self._sums[offset] = size, crc

    def confirm(self) -> None:
        """Raise if the storage is damaged. It is read again only if the parts leave a gap."""
        done = whole = 0
        while part := self._sums.get(done):
            done, whole = done + part[0], crc32_combine(whole, part[1], part[0])
        if done == self.storage.nbytes:
            self.storage.confirm(whole)
        else:
            self.storage.verify()


class StoragePart(NamedTuple):
    reading: InParts
    offset: int


def fill(
    targets: Iterable[tuple[Storage | StoragePart, memoryview]],
    *,
    verify: bool = True,
    meter: Meter | None = None,
) -> None:
    """Read each storage, or part of one, into the memory beside it."""
    meter = meter or Meter(0, "")
    small: dict[Source, list[_Target]] = {}
    large: list[tuple[StoragePart, memoryview]] = []
    for storage, memory in targets:
        # Sharing a read costs a copy, which matters unless the read itself is slow.
        if isinstance(storage, StoredRange) and storage.nbytes <= (
            storage.source.request_bytes // (1 if storage.source.slow else 16)
        ):
            small.setdefault(storage.source, []).append((storage, memory))
        elif isinstance(storage, StoragePart):
            large.append((storage, memory))
        else:
            large.append((StoragePart(InParts(storage), 0), memory))
    jobs: list[Callable[[], None]] = []
    workers = 1
    for source, stored in small.items():
        for batch in _batches(source, stored):
            if source.slow:  # splitting a batch is Python's work, so only then do threads pay off
                jobs.append(partial(_read_batch, *batch, verify, meter))
            else:
                _read_batch(*batch, verify, meter)
        workers = max(workers, source.workers)
    if not (jobs or large):
        return
    with Prefaulter() as pages:
        for (reading, offset), memory in large:
            share = len(memory) + 1  # a derived storage may be inflated, which only goes forwards
            if isinstance(reading.storage, StoredRange):
                share, workers = _SHARE, max(workers, reading.storage.source.workers)
                pages.expect(memory)
            read = partial(_read_share, reading, pages, verify, meter)
            starts = range(0, len(memory), share)
            jobs += [partial(read, offset + at, memory[at : at + share]) for at in starts]
        run_all(jobs, workers)
    for (reading, offset), memory in large if verify else ():
        if offset + len(memory) == reading.storage.nbytes:
            reading.confirm()


def _read_share(
    reading: InParts, pages: Prefaulter, verify: bool, meter: Meter, offset: int, memory: memoryview
) -> None:
    storage, crc = reading.storage, 0
    source = storage.source if isinstance(storage, StoredRange) else None
    step, is_summed = source.request_bytes if source else CHUNK, verify and storage.checksummed
    for at in range(0, len(memory), step):
        piece = memory[at : at + step]
        if source:
            pages.prefault(piece)
        storage.read_into(offset + at, piece)
        if is_summed:
            crc = crc32(piece, crc)  # while the piece is still in the cache
        meter.advance(len(piece))
    reading.add(offset, len(memory), crc)


def _read_batch(low: int, high: int, batch: list[_Target], verify: bool, meter: Meter) -> None:
    window, done = batch[0][0].source.window(low, high - low), 0
    for storage, memory in batch:
        start = storage.find(window, storage.low - low)
        memory[:] = window[start : start + storage.nbytes]
        if verify:
            storage.confirm(crc32(memory))
        done += storage.nbytes
    meter.advance(done)


def _batches(source: Source, targets: list[_Target]) -> Iterator[tuple[int, int, list[_Target]]]:
    """Neighbours in the file, each lot with its range, so that one read serves many."""
    targets.sort(key=lambda target: target[0].low)
    first, gap, most = 0, source.gap_bytes, source.request_bytes
    low = high = targets[0][0].low
    for at, (storage, _) in enumerate(targets):
        if at and (storage.low - high > gap or storage.high - low > most):
            yield low, high, targets[first:at]
            first, low, high = at, storage.low, storage.high
        elif storage.high > high:
            high = storage.high
    yield low, high, targets[first:]
