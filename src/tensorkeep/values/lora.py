"""A weight with low-rank updates added to it, as a storage that is computed while it is read."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tensorkeep.core.tensors.storage import PIECE, DerivedStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.errors import UsageError
from tensorkeep.values.statistics import count_non_finite
from tensorkeep.values.stream import Array, Values, all_values, sliced


class Update(NamedTuple):
    """Adds `factor * left @ right` to a weight, each seen as a matrix along its first dimension."""

    left: Tensor
    right: Tensor
    factor: float
    magnitude: Tensor | None = None  # DoRA: the norm that each output of the sum is then given
    transposed: bool = False  # whether the outputs are the weight's columns


class MergedStorage(DerivedStorage):
    """Row-major, in the weight's dtype. It is computed in float32 or wider, and rounded once.

    Rows are always multiplied in the same blocks, so that every read gives the same bits.
    """

    def __init__(self, name: str, weight: Tensor, updates: Sequence[Update]) -> None:
        super().__init__(weight.storage, weight.nbytes, weight.dtype)
        parts = (part for each in updates for part in (each.left, each.right, each.magnitude))
        self.parents = (weight.storage, *(part.storage for part in parts if part))
        self._name, self._weight, self._updates = name, weight, updates
        self._values = Values(weight)
        self._wide = np.float64 if weight.dtype.itemsize == 8 else np.float32
        self._rows, self._columns = weight.shape[0], prod(weight.shape[1:])
        self._block_rows = max(PIECE // max(self._columns, 1), 1)
        self._column_norms: dict[int, Array] = {}  # by the number of the update
        # These two are freed when the end is read, so memory does not grow with the model.
        self._rights: list[Array] = []
        self._block = (-1, memoryview(b""))

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            number, skip = divmod(offset, self._block_rows * self._columns * self._values.itemsize)
            cached, block = self._block
            if cached != number:
                with np.errstate(all="ignore"):
                    block = self._rounded(number * self._block_rows).view(np.uint8).data
                self._block = number, block
            size = min(len(out), len(block) - skip)
            out[:size] = block[skip : skip + size]
            offset, out = offset + size, out[size:]
        if offset == self.nbytes:
            self._rights, self._block = [], (-1, memoryview(b""))

    def _rounded(self, start: int) -> Array:
        dtype = self._weight.dtype
        merged = self._merged(start, len(self._updates)).astype(dtype.numpy, copy=False).ravel()
        if any(count_non_finite(merged)):
            was_finite = np.isfinite(self._merged(start, 0)).ravel()
            if (was_finite & ~np.isfinite(merged)).any():
                self.verify()  # damage is the likelier cause
                raise UsageError(
                    f"the merge would put NaN or infinity into {self._name!r}, which is {dtype}",
                    "Look for those in the adapter with `tensorkeep verify`, lower --scale, or "
                    "convert the base to a wider dtype",
                    paths=[self._name],
                )
        return merged

    def _merged(self, start: int, count: int) -> Array:
        """The block of rows at `start`, after the first `count` updates."""
        if not count:
            first, last = start * self._columns, (start + self._block_rows) * self._columns
            return self._values.read(first, last).astype(self._wide).reshape(-1, self._columns)
        rows, update = self._sum(start, count), self._updates[count - 1]
        if update.magnitude:
            magnitude = all_values(update.magnitude).astype(self._wide).ravel()
            if update.transposed:
                rows *= magnitude / self._norms_of_columns(count)
            else:
                rows *= (magnitude[start : start + len(rows)] / np.linalg.norm(rows, axis=1))[
                    :, None
                ]
        return rows

    def _sum(self, start: int, count: int) -> Array:
        """As `_merged`, before the last update's magnitude."""
        rights = self._rights = self._rights or [self._matrix(u.right) for u in self._updates]
        rows, update = self._merged(start, count - 1), self._updates[count - 1]
        left = self._matrix(sliced(update.left, 0, start, start + len(rows)))
        rows += (left @ rights[count - 1]) * update.factor
        return rows

    def _norms_of_columns(self, count: int) -> Array:
        if count not in self._column_norms:
            blocks = (self._sum(at, count) for at in range(0, self._rows, self._block_rows))
            squares = sum(np.square(rows).sum(axis=0, dtype=np.float64) for rows in blocks)
            self._column_norms[count] = np.sqrt(squares).astype(self._wide)
        return self._column_norms[count]

    def _matrix(self, tensor: Tensor) -> Array:
        return all_values(tensor).astype(self._wide, copy=False).reshape(tensor.shape[0], -1)
