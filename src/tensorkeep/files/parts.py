"""Lets `fill` read a storage a part at a time, and still check it as a whole."""

from __future__ import annotations

from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32_combine

from tensorkeep.core.tensors.storage import DerivedStorage, Storage
from tensorkeep.files.stored import StoredRange

_SHARE = 8 << 20  # for one thread
_Sums = dict[int, tuple[int, int]]  # the CRC-32 and the size of the part at each offset


class InParts:
    """One reading of a storage, from front to back."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sums: _Sums = {}
        self._has_ended = False

    def at(self, offset: int, memory: memoryview) -> Iterator[tuple[Storage, memoryview]]:
        """What to give `fill`, so that `memory` gets the bytes from `offset` on."""
        storage = self._storage
        if len(memory) == storage.nbytes <= _SHARE:
            yield storage, memory
            return
        self._has_ended = offset + len(memory) == storage.nbytes
        if not isinstance(storage, StoredRange):  # it may be inflated, which only goes forwards
            yield _DerivedPart(storage, offset, len(memory), self._sums), memory
            return
        for done in range(0, len(memory), _SHARE):
            share = memory[done : done + _SHARE]
            yield _StoredPart(storage, offset + done, len(share), self._sums), share

    def confirm_if_read(self) -> None:
        """Call this after each `fill`. After the last, it raises if the storage is damaged."""
        if self._has_ended:
            whole = 0
            for _, (crc, size) in sorted(self._sums.items()):
                whole = crc32_combine(whole, crc, size)
            self._storage.confirm(whole)


class _StoredPart(StoredRange):
    __slots__ = ("_offset", "_sums", "_whole")

    def __init__(self, whole: StoredRange, offset: int, nbytes: int, sums: _Sums) -> None:
        super().__init__(whole.source, whole.low + offset, nbytes)
        self.high = whole.high - (whole.nbytes - offset - nbytes)
        self._whole, self._offset, self._sums = whole, offset, sums

    @property
    def start(self) -> int:
        return self._whole.start + self._offset

    def find(self, window: memoryview, at: int) -> int:
        return at + self.start - self.low

    @property
    def checksummed(self) -> bool:
        return self._whole.checksummed

    def confirm(self, crc: int) -> None:
        self._sums[self._offset] = (crc, self.nbytes)


class _DerivedPart(DerivedStorage):
    __slots__ = ("_offset", "_sums")

    def __init__(self, whole: Storage, offset: int, nbytes: int, sums: _Sums) -> None:
        super().__init__(whole, nbytes)
        self._offset, self._sums = offset, sums

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(self._offset + offset, out)

    def confirm(self, crc: int) -> None:
        self._sums[self._offset] = (crc, self.nbytes)
