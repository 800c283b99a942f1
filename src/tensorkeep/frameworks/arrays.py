"""Makes numpy arrays of the tensors that were saved as arrays, whatever the framework."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor


def copied_array(node: Tensor) -> NDArray[Any]:
    """An array that owns its memory, as one does that numpy has unpickled."""
    storage = node.storage
    buffer = storage.memory if type(storage) is MemoryStorage else storage.read()
    return in_saved_byte_order(strided_array(node, buffer).copy(order="K"), node)


def strided_array(node: Tensor, buffer: Any) -> NDArray[Any]:
    """The view `node` of a buffer that holds its storage."""
    dtype, size = node.dtype.numpy, node.dtype.itemsize
    if 0 in node.shape:
        return np.empty(node.shape, dtype)
    strides = [stride * size for stride in node.strides]
    return np.ndarray(node.shape, dtype, buffer, node.offset * size, strides)


def in_saved_byte_order(array: NDArray[Any], node: Tensor) -> NDArray[Any]:
    is_big_endian = node.array and node.array.big_endian
    return array.astype(array.dtype.newbyteorder(">")) if is_big_endian else array
