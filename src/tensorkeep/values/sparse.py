"""Checks and streams sparse and nested tensors, and makes sparse ones dense a window at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from tensorkeep.core import limits
from tensorkeep.core.tensors.sparse import (
    PartReader,
    add_entries,
    block_shape,
    index_fault,
    numbered_starts,
    stored_entries,
)
from tensorkeep.core.tensors.storage import DerivedStorage
from tensorkeep.core.tensors.views import MOST_DIMS, AnyTensor, Composite, Tensor
from tensorkeep.values.stream import PIECE, Array, Values, all_values, bytes_behind, pieces

_WINDOW = 1 << 19  # positions that are sorted at once
_DENSE_WINDOW = 32 << 20  # bytes that are made dense at once


def check_indices(tensor: Composite) -> None:
    """Raise if its indices would lead out of bounds."""
    if any(part.is_meta for part in tensor.parts.values()):
        return
    starts = tensor.parts.get("compressed_indices")
    if starts and prod(starts.shape) > PIECE and starts.dtype.kind == "int":
        fault = _many_lines_fault(tensor, starts)
    else:
        names = [name for name in tensor.parts if name != "values"]
        fault = index_fault(tensor, {name: _worst_case(name, tensor.parts[name]) for name in names})
    if not fault and prod(tensor.shape) >> 63:
        fault = f"its shape {list(tensor.shape)} has more elements than a tensor can"
    if fault:
        raise tensor.parts["values"].storage.damaged(fault)


def aligned(a: AnyTensor, b: AnyTensor) -> Iterator[tuple[Array, Array]]:
    """The values of both, wherever either stores one. Repeated positions are summed.

    Entries may be stored in any order, so each pass over them keeps the lowest positions left.
    """
    low: int | None = 0
    while low is not None:
        window = _Window(low)
        for side, tensor in enumerate((a, b)):
            for positions, values in _entries(tensor):
                window.add(side, positions, values)
        yield window.values[0], window.values[1]
        low = window.end


class _Window:
    def __init__(self, low: int) -> None:
        self._low = low
        self.end: int | None = None  # the first position that had to be left out
        self._positions: Array = np.empty(0, np.int64)
        self.values: list[Array] = [np.empty(0, bool), np.empty(0, bool)]

    def add(self, side: int, positions: Array, values: Array) -> None:
        inside = positions >= self._low
        if self.end is not None:
            inside &= positions < self.end
        if not inside.any():
            return
        old = len(self._positions)
        both = np.concatenate((self._positions, positions[inside]))
        merged, places = np.unique(both, return_inverse=True)
        for at, kept in enumerate(self.values):
            sums = np.zeros(len(merged), values.dtype if at == side else kept.dtype)
            sums[places[:old]] = kept
            if at == side:
                with np.errstate(all="ignore"):
                    np.add.at(sums, places[old:], values[inside])
            self.values[at] = sums[:_WINDOW]
        self._positions = merged[:_WINDOW]
        if len(merged) > _WINDOW:
            self.end = int(merged[_WINDOW])


def _entries(tensor: AnyTensor) -> Iterator[tuple[Array, Array]]:
    """Pieces of its stored values, with their row-major positions in the whole."""
    if isinstance(tensor, Tensor):
        for number, values in enumerate(pieces(tensor, PIECE)):
            found = np.flatnonzero(values != 0)
            yield found + number * PIECE, values[found]
        return
    yield from stored_entries(tensor, _readers(tensor))


def _readers(tensor: Composite) -> dict[str, PartReader]:
    return {name: Values(part).read for name, part in tensor.parts.items()}


def _many_lines_fault(tensor: Composite, starts: Tensor) -> str | None:
    """Streams the starts of the lines, and checks all else as if there were only one line."""
    *batch, count = starts.shape
    plain, along = tensor.parts["plain_indices"], 0 if tensor.layout.endswith("r") else 1
    axis, stored, block = (
        len(batch) + along,
        prod(plain.shape[-1:]),
        block_shape(tensor, len(batch)),
    )
    if len(block) != 2 or tensor.shape[axis : axis + 1] != ((count - 1) * block[along],):
        return "its indices do not fit its shape"
    one_line = replace(
        tensor, shape=(*tensor.shape[:axis], block[along], *tensor.shape[axis + 1 :])
    )
    ends = np.broadcast_to(np.array([0, stored]), (*batch, 2))
    indices = {"compressed_indices": ends, "plain_indices": _worst_case("plain_indices", plain)}
    if fault := index_fault(one_line, indices):
        return fault
    last = 0
    for lines, piece, rising in numbered_starts(starts, Values(starts).read, stored):
        outside = (piece < 0) | (piece > stored) | (np.diff(rising, prepend=last) < 0)
        if outside.any() or piece[lines == 0].any() or (piece[lines == count - 1] != stored).any():
            return "its compressed indices do not count up to its number of values"
        last = rising[-1]
    return None


def _worst_case(name: str, part: Tensor) -> Array:
    """A part, or for a long list of indices its worst one repeated, which takes no memory."""
    rows = part.shape[0] if name == "indices" and len(part.shape) == 2 else 1
    size = prod(part.shape)
    if name not in ("indices", "plain_indices"):
        return all_values(part)
    if size <= PIECE or rows > MOST_DIMS or part.dtype.kind != "int":
        return all_values(part)
    values, length, worst = Values(part), size // rows, []
    for start in range(0, size, length):
        low = high = 0
        for at in range(start, start + length, PIECE):
            piece = values.read(at, min(at + PIECE, start + length))
            low, high = min(low, int(piece.min())), max(high, int(piece.max()))
        worst.append(low or high)
    column = np.array(worst, part.dtype.numpy)
    return np.broadcast_to(column[:, None] if rows > 1 else column[0], part.shape)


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
        check_indices(tensor)
        return Tensor.contiguous(storage, tensor.dtype, tensor.shape)

    def window(self, tensor: Composite, start: int, size: int) -> memoryview:
        kept = self._kept
        if kept is None or kept[:2] != (tensor, start):
            first, count = start // tensor.dtype.itemsize, size // tensor.dtype.itemsize
            dense = np.zeros(count, tensor.dtype.numpy)
            add_entries(tensor, _readers(tensor), dense, first)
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
            start = offset - offset % _DENSE_WINDOW
            window = self._densifier.window(
                self._tensor, start, min(_DENSE_WINDOW, self.nbytes - start)
            )
            piece = window[offset - start : offset - start + len(out)]
            out[: len(piece)] = piece
            offset, out = offset + len(piece), out[len(piece) :]
