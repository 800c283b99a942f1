"""Chosen rows of a tensor as one storage, read with neighbouring rows merged."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import CHUNK, DerivedStorage, GatheredStorage, Storage
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import ChunkCheckedStorage, StoredRange
from tensorkeep.files.threads import run_all


class RowsStorage(DerivedStorage):
    """The box `row`, moved to each of `starts` in turn. They may come in any order, and repeat."""

    __slots__ = ("_row", "_starts")

    def __init__(self, parent: Storage, row: Box, starts: NDArray[np.int64]) -> None:
        if isinstance(checked := parent.for_partial_reads(), ChunkCheckedStorage):
            parent = checked
        super().__init__(parent, row.nbytes * len(starts))
        self._row, self._starts = row, starts

    def read_into(self, offset: int, out: memoryview) -> None:
        size = self._row.nbytes
        while out:
            first, skip = divmod(offset, size)
            count = 0 if skip or self._row.end > CHUNK else len(out) // size
            if count:
                self._read_rows(self._starts[first : first + count], out[: count * size])
            else:
                row = self._row._replace(start=int(self._starts[first]))
                GatheredStorage(self.parent, [row], [0]).read_into(skip, out[: size - skip])
            done = count * size or min(size - skip, len(out))
            offset, out = offset + done, out[done:]

    def _read_rows(self, starts: NDArray[np.int64], out: memoryview) -> None:
        root = self.roots()[0]
        source = root.source if isinstance(root, StoredRange) else Source
        counts, strides = zip((len(starts), 1), *self._row.dims, strict=True)
        element = f"V{self._row.run}"
        rows = np.ndarray(counts, element, out)

        def read(numbers: NDArray[Any]) -> None:
            low, high = int(starts[numbers[0]]), int(starts[numbers[-1]])
            window = memoryview(bytearray(high - low + self._row.end))
            self.parent.read_into(low, window)
            at_each_byte = np.ndarray((high - low + 1, *counts[1:]), element, window, 0, strides)
            rows[numbers] = at_each_byte[starts[numbers] - low]

        runs = _neighbours(starts, self._row.end + source.gap_bytes)
        run_all((partial(read, run) for run in runs), source.workers if source.slow else 1)


def _neighbours(starts: NDArray[np.int64], most_apart: int) -> Iterator[NDArray[Any]]:
    """The numbers of the rows in the file's order, in runs that are each worth one read."""
    order = np.argsort(starts, kind="stable")
    rising = starts[order]
    is_new = (np.diff(rising) > most_apart) | (np.diff((rising - rising[0]) // CHUNK) > 0)
    yield from np.split(order, np.flatnonzero(is_new) + 1)
