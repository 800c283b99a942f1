"""Copies the bytes of a box into a dense buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorkeep.core.tensors.boxes import Box

_ReadInto = Callable[[int, memoryview], None]
_MOST_READ = 4 << 20
_CHEAPER_TO_READ = 16 << 10  # reading across a gap this small beats a second system call


def gather_from_memory(memory: memoryview, box: Box, out: memoryview) -> None:
    np.copyto(_dense(box, out), _strided(box, memory))


def gather_by_reading(read_into: _ReadInto, box: Box, out: memoryview) -> None:
    """Read the box's surroundings in bounded pieces, skipping the wide gaps."""
    scratch = memoryview(bytearray(min(box.end - box.start, max(_MOST_READ, box.run))))
    _fill(read_into, scratch, box, _dense(box, out))


def _fill(read_into: _ReadInto, scratch: memoryview, piece: Box, target: NDArray[Any]) -> None:
    span = piece.end - piece.start
    repeated = [(stride, axis) for axis, (count, stride) in enumerate(piece.dims) if count > 1]
    stride, axis = max(repeated, default=(0, 0))
    count = piece.dims[axis][0]
    inner = span - (count - 1) * stride
    if stride == 0 or (span <= _MOST_READ and stride - inner <= _CHEAPER_TO_READ):
        read_into(piece.start, scratch[:span])
        np.copyto(target, _strided(piece._replace(start=0), scratch))
        return
    step = 1 if stride - inner > _CHEAPER_TO_READ else (count + 1) // 2
    for first in range(0, count, step):
        taken = min(step, count - first)
        dims = (*piece.dims[:axis], (taken, stride), *piece.dims[axis + 1 :])
        rows = (slice(None),) * axis + (slice(first, first + taken),)
        _fill(read_into, scratch, Box(piece.start + first * stride, dims, piece.run), target[rows])


def _dense(box: Box, memory: memoryview) -> NDArray[Any]:
    return np.ndarray([count for count, _ in box.dims], _element(box), memory)


def _strided(box: Box, memory: memoryview) -> NDArray[Any]:
    counts, strides = zip(*box.dims, strict=True)
    return np.ndarray(counts, _element(box), memory, box.start, strides)


def _element(box: Box) -> str:
    """One run as one element, so that numpy's inner loop goes over runs and not bytes."""
    return f"u{box.run}" if box.run in (1, 2, 4, 8) else f"V{box.run}"
