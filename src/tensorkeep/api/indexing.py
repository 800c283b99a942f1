"""What an index selects of a tensor that is still in its file. The rules are torch's."""

from __future__ import annotations

import operator
from dataclasses import replace
from math import prod
from typing import Any

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.views import Tensor, row_major_strides
from tensorkeep.errors import UsageError

_KINDS = "integers, slices, None, ... and one list, array or tensor of integers or booleans"


def indexed(tensor: Tensor, index: Any) -> Tensor:
    steps = list(index) if isinstance(index, tuple) else [index]
    spare = len(tensor.shape) - sum(step is not None and step is not ... for step in steps)
    ellipses = [at for at, step in enumerate(steps) if step is ...] or [len(steps)]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(tensor.shape)}")
    steps[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    axes = iter(zip(tensor.shape, tensor.strides, strict=True))
    offset, dims, lists = tensor.offset, list[tuple[int, int]](), []
    for step in steps:
        count, stride = (1, 1) if step is None else next(axes)
        if _is_list(step):
            lists.append((len(dims), step))
            dims.append((count, stride))
        elif step is None or isinstance(step, slice):
            taken = range(count)[step or slice(None)]
            if taken.step < 0:
                raise UsageError("a lazy tensor takes only positive steps, as torch's do")
            dims.append((len(taken), stride * min(taken.step, max(count, 1))))
            offset += taken.start * stride
        else:
            offset += _position(step, count) * stride
    if len(lists) > 1:
        raise TypeError(f"a lazy tensor takes {_KINDS}. Read with the first list, and index that")
    shape, strides = tuple(n for n, _ in dims), tuple(stride for _, stride in dims)
    offset = offset if prod(shape) else 0
    view = replace(tensor, shape=shape, strides=strides, offset=offset, parameter=False)
    return _taken(view, *lists[0]) if lists else view


def _is_list(step: object) -> bool:
    return isinstance(step, list | tuple | range) or getattr(step, "ndim", 0) > 0


def _position(step: Any, count: int) -> int:
    kind = str(getattr(step, "dtype", type(step)))
    if "bool" in kind or kind == "torch.uint8" or not hasattr(step, "__index__"):
        raise TypeError(f"a lazy tensor takes {_KINDS} as indices")
    if not -count <= (position := operator.index(step)) < count:
        raise IndexError(f"index {position} is out of range for a dimension of size {count}")
    return position % count


def _taken(view: Tensor, axis: int, step: Any) -> Tensor:
    import numpy as np

    from tensorkeep.files.rows import RowsStorage

    count, size = view.shape[axis], view.dtype.itemsize
    positions = np.asarray(step.cpu() if hasattr(step, "cpu") else step)
    if positions.dtype in (bool, np.uint8):  # torch takes bytes as a mask too
        if positions.shape != (count,):
            raise IndexError(f"a mask of shape {list(positions.shape)} does not fit {count} rows")
        positions = np.flatnonzero(positions)
    for extreme in (positions.min(), positions.max()) if positions.size else ():
        _position(extreme, count)
    starts = np.array(view.offset, np.int64)
    for outer, stride in zip(view.shape[:axis], view.strides, strict=False):
        starts = np.add.outer(starts, np.arange(outer) * stride)
    starts = np.add.outer(starts, positions.astype(np.int64) % max(count, 1) * view.strides[axis])
    inner = view.shape[axis + 1 :]
    row = Box.of(
        0, zip(inner, [step * size for step in view.strides[axis + 1 :]], strict=True), size
    )
    shape = (*starts.shape, *inner)
    storage = RowsStorage(view.storage, row, starts.reshape(-1) * size)
    return replace(view, storage=storage, shape=shape, strides=row_major_strides(shape), offset=0)
