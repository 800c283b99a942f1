"""Storages that are computed from others, element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import DerivedStorage, Storage

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PIECE = 1 << 18  # elements: few enough that arithmetic on them stays in the cache
_MOST_RUNS = 16  # of that length in memory at once; more parents get shorter ones


class MappedStorage(DerivedStorage):
    """Element i is `compute` of element i of each input: a cast, say, or an average.

    Args:
        inputs: Storages of equally many elements, each with the size of one.
        itemsize: Of an element of the result.
        compute: Takes a run of elements of each input as bytes, and returns an array.
    """

    __slots__ = ("_compute", "_itemsize", "_sizes")

    def __init__(
        self,
        inputs: Sequence[tuple[Storage, int]],
        itemsize: int,
        compute: Callable[..., NDArray[Any]],
        dtype: DType | None = None,
    ) -> None:
        parents, self._sizes = zip(*inputs, strict=True)
        super().__init__(parents[0], parents[0].nbytes // self._sizes[0] * itemsize, dtype)
        self.parents, self._itemsize, self._compute = parents, itemsize, compute

    def read_into(self, offset: int, out: memoryview) -> None:
        import numpy as np

        most = max(_PIECE // -(-len(self.parents) // _MOST_RUNS), 1)
        while out:
            first, skip = divmod(offset, self._itemsize)
            size = min(len(out), most * self._itemsize - skip)
            count = -(-(skip + size) // self._itemsize)
            runs = [np.empty(count * itemsize, np.uint8) for itemsize in self._sizes]
            for parent, itemsize, run in zip(self.parents, self._sizes, runs, strict=True):
                parent.read_into(first * itemsize, run.data)
            with np.errstate(all="ignore"):
                made = self._compute(*runs).reshape(-1).view(np.uint8)
            out[:size] = made.data[skip : skip + size]
            offset, out = offset + size, out[size:]
