"""The indices of sparse and nested tensors: whether they are sound, and where they lead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import PIECE
from tensorkeep.core.tensors.views import Composite, Tensor

Array = NDArray[Any]
Arrays = Mapping[str, Array]
PartReader = Callable[[int, int], Array]  # gives a part's values between two row-major positions
_Locate = Callable[[Array], Array]  # from positions among the stored values to those in the whole


def index_fault(
    tensor: Composite, indices: Arrays, budget: limits.Budget | None = None
) -> str | None:
    """What is wrong with `tensor`, given all its parts but the values."""
    for name, array in indices.items():
        if tensor.parts[name].dtype.name not in ("int32", "int64"):
            return f"its {name} are not integers"
        limits.check_expansion(tensor.parts[name].storage.nbytes, array.nbytes, f"its {name}")
        if budget:
            budget.spend_bytes(array.nbytes)
    if min(tensor.shape, default=0) < 0:
        return f"it has the shape {list(tensor.shape)}"
    if tensor.layout == "nested":
        return _nested_fault(tensor, indices)
    if tensor.layout == "sparse_coo":
        return _coordinate_fault(tensor, indices["indices"])
    return _compressed_fault(tensor, indices["compressed_indices"], indices["plain_indices"])


def _coordinate_fault(tensor: Composite, indices: Array) -> str | None:
    if indices.ndim != 2 or len(indices) > len(tensor.shape):
        return "its indices do not fit its shape"
    if tensor.parts["values"].shape != (indices.shape[1], *tensor.shape[len(indices) :]):
        return "its values do not fit its indices"
    if not all(_within(row, size) for row, size in zip(indices, tensor.shape, strict=False)):
        return "an index lies outside its shape"
    return None


def block_shape(tensor: Composite, batch_dims: int) -> tuple[int, ...]:
    is_blocked = tensor.layout in ("sparse_bsr", "sparse_bsc")
    return tensor.parts["values"].shape[batch_dims + 1 : batch_dims + 3] if is_blocked else (1, 1)


def _compressed_fault(tensor: Composite, starts: Array, plain: Array) -> str | None:
    batch_dims = starts.ndim - 1
    batch, matrix = tensor.shape[:batch_dims], tensor.shape[batch_dims : batch_dims + 2]
    block = block_shape(tensor, batch_dims)
    if batch_dims < 0 or plain.ndim != starts.ndim or len(matrix + block) != 4 or 0 in block:
        return "its indices do not fit its shape"
    counts = [size // step for size, step in zip(matrix, block, strict=True)]
    lines, across = counts if tensor.layout.endswith("r") else reversed(counts)
    stored = plain.shape[-1]
    inner = (block if tensor.layout.startswith("sparse_b") else ()) + tensor.shape[batch_dims + 2 :]
    if (
        starts.shape != (*batch, lines + 1)
        or plain.shape != (*batch, stored)
        or tensor.parts["values"].shape != (*batch, stored, *inner)
        or any(size % step for size, step in zip(matrix, block, strict=True))
    ):
        return "its indices and values do not fit its shape"
    ordered = _within(starts, stored + 1) and (np.diff(starts) >= 0).all()
    if not ordered or starts[..., 0].any() or (starts[..., -1] != stored).any():
        return "its compressed indices do not count up to its number of values"
    return None if _within(plain, across) else "an index lies outside its shape"


def _nested_fault(tensor: Composite, parts: Arrays) -> str | None:
    sizes, strides, offsets = parts["sizes"], parts["strides"], parts["offsets"]
    if sizes.ndim == strides.ndim == 0 and not offsets.size:
        return None  # no components
    if sizes.ndim != 2 or strides.shape != sizes.shape or offsets.shape != sizes.shape[:1]:
        return "its sizes, strides and offsets do not fit one another"
    values = tensor.parts["values"]
    last = offsets + ((sizes - 1.0) * strides).sum(axis=1)  # as floats, which cannot wrap around
    filled = sizes.all(axis=1)
    if any((part < 0).any() for part in parts.values()) or (
        (last[filled] >= values.storage.nbytes // values.dtype.itemsize).any()
    ):
        return "a component lies outside its values"
    return None


def _within(indices: Array, size: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < size)


def add_entries(
    tensor: Composite, parts: Mapping[str, PartReader], out: Array, first: int = 0
) -> None:
    """Make a sparse tensor dense. `out` holds zeros, for its positions from `first` on."""
    for positions, values in stored_entries(tensor, parts):
        inside = (positions >= first) & (positions < first + len(out))
        with np.errstate(all="ignore"):
            np.add.at(out, positions[inside] - first, values[inside])


def stored_entries(
    tensor: Composite, parts: Mapping[str, PartReader]
) -> Iterator[tuple[Array, Array]]:
    """Pieces of a sparse tensor's values, with their row-major positions in the whole."""
    locate = (_coordinates if tensor.layout == "sparse_coo" else _compressed)(tensor, parts)
    for at in range(0, prod(tensor.parts["values"].shape), PIECE):
        values = parts["values"](at, at + PIECE)
        yield locate(np.arange(len(values)) + at), values


def _coordinates(tensor: Composite, parts: Mapping[str, PartReader]) -> _Locate:
    indices = parts["indices"]
    sparse_dims, stored = tensor.parts["indices"].shape
    dense = prod(tensor.shape[sparse_dims:])

    def locate(elements: Array) -> Array:
        stored_at, inside = np.divmod(elements, dense)
        positions = np.zeros_like(stored_at)
        for axis in range(sparse_dims):
            positions = positions * tensor.shape[axis] + _at(indices, axis * stored + stored_at)
        return np.asarray(positions * dense + inside)

    return locate


def _compressed(tensor: Composite, parts: Mapping[str, PartReader]) -> _Locate:
    plain, stored = parts["plain_indices"], tensor.parts["plain_indices"].shape[-1]
    starts = tensor.parts["compressed_indices"]
    batch_dims, per_batch = len(starts.shape) - 1, starts.shape[-1]
    lines = _Lines(numbered_starts(starts, parts["compressed_indices"], stored))
    height, width = block_shape(tensor, batch_dims)
    rows, columns, *rest = tensor.shape[batch_dims:]
    dense = prod(rest)

    def locate(elements: Array) -> Array:
        stored_at, inside = np.divmod(elements, height * width * dense)
        down, along = np.divmod(inside, width * dense)
        batch, line = np.divmod(lines.of(stored_at), per_batch)
        across = _at(plain, stored_at)
        row, column = (line, across) if tensor.layout.endswith("r") else (across, line)
        corner = (batch * rows + row * height + down) * columns + column * width
        return np.asarray(corner * dense + along)

    return locate


class _Lines:
    """Finds the rows or columns of entries, which must be asked for in rising order."""

    def __init__(self, starts: Iterator[tuple[Array, Array, Array]]) -> None:
        self._rest = (rising for _, _, rising in starts)
        self._starts: Array = np.empty(0, np.int64)
        self._passed = 0

    def of(self, wanted: Array) -> Array:
        found = []
        while True:
            here = np.searchsorted(wanted, self._starts[-1]) if len(self._starts) else 0
            found.append(self._passed + np.searchsorted(self._starts, wanted[:here], "right") - 1)
            if not len(wanted := wanted[here:]):
                return np.concatenate(found)
            self._passed += len(self._starts)
            self._starts = next(self._rest)


def numbered_starts(
    starts: Tensor, read: PartReader, stored: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Pieces of line numbers, their starts, and the same counted through all batches."""
    for at in range(0, prod(starts.shape), PIECE):
        piece = read(at, at + PIECE)
        batches, lines = np.divmod(np.arange(len(piece)) + at, starts.shape[-1])
        yield lines, piece, piece + batches * stored


def _at(read: PartReader, rising: Array) -> Array:
    first = int(rising[0])
    return np.asarray(read(first, int(rising[-1]) + 1)[rising - first], np.int64)
