"""The one copy loop from storages to memory: parallel, checked, and straight into place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from zlib_ng.zlib_ng import crc32, crc32_combine

from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.storage import CHUNK, Storage
from tensorkeep.files.memory import Prefaulter
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.files.threads import run_all

_SHARE = 16 << 20  # of one storage, for one thread
_Job = Callable[[], None]
_Target = tuple[StoredRange, memoryview]


def fill(
    targets: Iterable[tuple[Storage, memoryview]],
    *,
    verify: bool = True,
    meter: Meter | None = None,
) -> None:
    """Read each storage into the memory beside it."""
    pages = Prefaulter()
    filling = _Filling(verify, meter or Meter(0, ""), pages)
    ranges: dict[Source, list[_Target]] = {}
    jobs: list[_Job] = []
    for storage, memory in targets:
        if isinstance(storage, StoredRange):
            ranges.setdefault(storage.source, []).append((storage, memory))
        else:
            jobs.append(partial(filling.read_derived, storage, memory))
    small: list[_Job] = []
    for source, stored in ranges.items():
        # Sharing a read costs a copy, which matters unless the read itself is slow.
        most = source.request_bytes if source.slow else source.request_bytes // 16
        alone = [target for target in stored if target[0].nbytes > most]
        jobs += [job for target in alone for job in filling.shares(*target)]
        together = [target for target in stored if target[0].nbytes <= most]
        batches = [partial(filling.read_batch, batch) for batch in _batches(source, together)]
        # Splitting a batch is Python's work, so threads pay off only where reads are slow.
        (jobs if source.slow else small).extend(batches)
    run_all(small, 1)
    with pages:
        run_all(jobs, max((source.workers for source in ranges), default=1))
    filling.confirm_shares()


class _Filling:
    def __init__(self, verify: bool, meter: Meter, pages: Prefaulter) -> None:
        self._verify = verify
        self._pages = pages
        self._meter = meter
        self._sums: dict[StoredRange, dict[int, tuple[int, int]]] = {}

    def shares(self, storage: StoredRange, memory: memoryview) -> Iterator[_Job]:
        self._sums[storage] = {}
        self._pages.expect(memory)
        for offset in range(0, storage.nbytes, _SHARE):
            yield partial(self._read_share, storage, offset, memory[offset : offset + _SHARE])

    def confirm_shares(self) -> None:
        for storage, sums in self._sums.items() if self._verify else ():
            whole = 0
            for _, (crc, size) in sorted(sums.items()):
                whole = crc32_combine(whole, crc, size)
            storage.confirm(whole)

    def read_batch(self, batch: list[_Target]) -> None:
        low, high = batch[0][0].low, max(storage.high for storage, _ in batch)
        window = memoryview(bytearray(high - low))
        batch[0][0].source.read_into(low, window)
        for storage, memory in batch:
            start = storage.find(window, storage.low - low)
            memory[:] = window[start : start + storage.nbytes]
            if self._verify:
                storage.confirm(crc32(memory))
        self._meter.advance(sum(storage.nbytes for storage, _ in batch))

    def read_derived(self, storage: Storage, memory: memoryview) -> None:
        crc, is_summed = 0, self._verify and storage.checksummed
        for offset in range(0, storage.nbytes, CHUNK):
            piece = memory[offset : offset + CHUNK]
            storage.read_into(offset, piece)
            if is_summed:
                crc = crc32(piece, crc)
            self._meter.advance(len(piece))
        if self._verify:
            storage.confirm(crc)

    def _read_share(self, storage: StoredRange, offset: int, memory: memoryview) -> None:
        crc, step = 0, storage.source.request_bytes
        for at in range(0, len(memory), step):
            piece = memory[at : at + step]
            self._pages.prefault(piece)
            storage.read_into(offset + at, piece)
            if self._verify and storage.checksummed:
                crc = crc32(piece, crc)  # while the piece is still in the cache
        self._sums[storage][offset] = (crc, len(memory))
        self._meter.advance(len(memory))


def _batches(source: Source, targets: list[_Target]) -> Iterator[list[_Target]]:
    """Neighbours in the file, so that one read serves many."""
    batch: list[_Target] = []
    low = high = 0
    for target in sorted(targets, key=lambda target: target[0].low):
        storage = target[0]
        if batch and (
            storage.low - high > source.gap_bytes or storage.high - low > source.request_bytes
        ):
            yield batch
            batch = []
        if not batch:
            low = storage.low
        batch.append(target)
        high = storage.high
    if batch:
        yield batch
