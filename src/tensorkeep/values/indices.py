"""Checks the indices of sparse and nested tensors, which torch would follow out of bounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core import limits
from tensorkeep.core.tensors.views import Composite

Arrays = Mapping[str, NDArray[Any]]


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


def _coordinate_fault(tensor: Composite, indices: NDArray[Any]) -> str | None:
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


def _compressed_fault(tensor: Composite, starts: NDArray[Any], plain: NDArray[Any]) -> str | None:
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


def _within(indices: NDArray[Any], size: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < size)
