"""Sparse tensors as strided ones, for a format that has no others."""

from __future__ import annotations

from math import prod

import numpy as np

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import DerivedStorage
from tensorkeep.core.tensors.views import Composite, Tensor
from tensorkeep.values import sparse
from tensorkeep.values.stream import bytes_behind

_WINDOW = 32 << 20


class Densifier:
    """Entries may be stored in any order, so each window of the result takes a pass over them.

    Tensors are read one after another, so one window serves all that a densifier has made.
    """

    def __init__(self) -> None:
        self._kept: tuple[Composite, int, memoryview] | None = None

    def dense(self, name: str, tensor: Composite) -> Tensor:
        nbytes = prod(tensor.shape) * tensor.dtype.itemsize
        stored = bytes_behind(tensor)
        limits.check_expansion(stored, max(nbytes, tensor.nbytes), f"tensor {name!r}, made dense,")
        storage = _DenseStorage(self, tensor, nbytes)
        storage.verify()
        sparse.check_indices(tensor)
        return Tensor.contiguous(storage, tensor.dtype, tensor.shape)

    def window(self, tensor: Composite, start: int, size: int) -> memoryview:
        kept = self._kept
        if kept is None or kept[:2] != (tensor, start):
            first, count = start // tensor.dtype.itemsize, size // tensor.dtype.itemsize
            dense = np.zeros(count, tensor.dtype.numpy)
            for positions, values in sparse.entries(tensor):
                inside = (positions >= first) & (positions < first + count)
                with np.errstate(all="ignore"):
                    np.add.at(dense, positions[inside] - first, values[inside])
            kept = self._kept = (tensor, start, dense.view(np.uint8).data)
        return kept[2]


class _DenseStorage(DerivedStorage):
    __slots__ = ("_densifier", "_tensor")

    def __init__(self, densifier: Densifier, tensor: Composite, nbytes: int) -> None:
        super().__init__(tensor.parts["values"].storage, nbytes, tensor.dtype)
        self.parents = [part.storage for part in tensor.views()]
        self._densifier, self._tensor = densifier, tensor

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            start = offset - offset % _WINDOW
            window = self._densifier.window(self._tensor, start, min(_WINDOW, self.nbytes - start))
            piece = window[offset - start : offset - start + len(out)]
            out[: len(piece)] = piece
            offset, out = offset + len(piece), out[len(piece) :]
