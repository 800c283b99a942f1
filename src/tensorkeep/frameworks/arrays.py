"""numpy arrays to tensor nodes and back, whatever the framework."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.errors import UsageError
from tensorkeep.pickling.numpy_arrays import (
    BY_TYPE_CODE,
    IN_A_RECORD,
    LEAST_BYTES,
    NUMPY_MOST_DIMS,
    array_on,
)


def as_record(array: Any) -> Tensor | None:
    """A node on the memory of a large array of numbers. None for anything else."""
    if type(array) is not np.ndarray or array.nbytes < LEAST_BYTES or array.dtype.metadata:
        return None
    dtype = BY_TYPE_CODE.get(array.dtype.str.lstrip("<|"))
    if dtype is None or array.dtype.fields:
        return None
    fortran = bool(array.flags.fnc)
    flat = array.ravel("F" if fortran else "C")  # which copies only an array with gaps
    storage = MemoryStorage(flat.view(np.uint8).data, dtype=dtype)
    return array_on(storage, dtype, array.shape, IN_A_RECORD, fortran=fortran)


def copied_array(node: Tensor) -> NDArray[Any]:
    """An array that owns its memory, as one does that numpy has unpickled."""
    return in_saved_byte_order(viewed_array(node).copy(order="K"), node)


def viewed_array(node: Tensor) -> NDArray[Any]:
    """An array on the storage's own memory, or on all its bytes if they have to be read."""
    storage = node.storage
    return strided_array(node, storage.memory if type(storage) is MemoryStorage else storage.read())


def strided_array(node: Tensor, buffer: Any) -> NDArray[Any]:
    """The view `node` of a buffer that holds its storage."""
    dtype, size = node.dtype.numpy, node.dtype.itemsize
    if len(node.shape) > NUMPY_MOST_DIMS:
        raise UsageError(
            f"a tensor has {len(node.shape)} dimensions, and numpy allows {NUMPY_MOST_DIMS}",
            "Load it with torch",
        )
    if 0 in node.shape:
        return np.empty(node.shape, dtype)
    strides = [stride * size for stride in node.strides]
    return np.ndarray(node.shape, dtype, buffer, node.offset * size, strides)


def in_saved_byte_order(array: NDArray[Any], node: Tensor) -> NDArray[Any]:
    is_big_endian = node.array and node.array.big_endian
    return array.astype(array.dtype.newbyteorder(">")) if is_big_endian else array
