"""A box is a strided region of bytes, read in row-major order. Every copy plan is made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from numpy.typing import NDArray

Dims = tuple[tuple[int, int], ...]  # (count, stride) pairs, outermost first
_ReadInto = Callable[[int, memoryview], None]
_MOST_READ = 4 << 20
_CHEAPER_TO_READ = 16 << 10  # reading across a gap this small beats a second system call


class Box(NamedTuple):
    """`run` adjacent bytes at `start`, repeated along `dims`."""

    start: int
    dims: Dims
    run: int

    @classmethod
    def of(cls, start: int, dims: Iterable[tuple[int, int]], run: int) -> Box:
        """The same bytes in the same order, in as few dimensions as can be."""
        kept: list[tuple[int, int]] = []
        for count, stride in reversed(tuple(dims)):
            if count == 0:
                return cls(0, (), 0)
            if count == 1:
                continue
            if not kept and stride == run:
                run *= count
            elif kept and stride == kept[-1][0] * kept[-1][1]:
                kept[-1] = (count * kept[-1][0], kept[-1][1])
            else:
                kept.append((count, stride))
        return cls(start, tuple(reversed(kept)), run)

    @property
    def nbytes(self) -> int:
        return self.run * prod(count for count, _ in self.dims)

    @property
    def end(self) -> int:
        """One past the last byte."""
        return self.start + sum((count - 1) * stride for count, stride in self.dims) + self.run

    def between(self, begin: int, end: int) -> Iterator[Box]:
        """The few boxes that, read in turn, give bytes `begin` to `end` of this one."""
        if begin >= end:
            return
        if not self.dims:
            yield Box(self.start + begin, (), end - begin)
            return
        stride = self.dims[0][1]
        row = Box(0, self.dims[1:], self.run)
        first, head = divmod(begin, row.nbytes)
        last, tail = divmod(end, row.nbytes)
        if head or first == last:
            stop = tail if first == last else row.nbytes
            yield from row._replace(start=self.start + first * stride).between(head, stop)
            if first == last:
                return
            first += 1
        if last > first:
            yield Box.of(self.start + first * stride, ((last - first, stride), *row.dims), self.run)
        yield from row._replace(start=self.start + last * stride).between(0, tail)


def gather_from_memory(memory: memoryview, box: Box, out: memoryview) -> None:
    _dense(box, out)[...] = _strided(box, memory)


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
        target[...] = _strided(piece._replace(start=0), scratch)
        return
    step = 1 if stride - inner > _CHEAPER_TO_READ else (count + 1) // 2
    for first in range(0, count, step):
        taken = min(step, count - first)
        dims = (*piece.dims[:axis], (taken, stride), *piece.dims[axis + 1 :])
        rows = (slice(None),) * axis + (slice(first, first + taken),)
        _fill(read_into, scratch, Box(piece.start + first * stride, dims, piece.run), target[rows])


def _dense(box: Box, memory: memoryview) -> NDArray[Any]:
    import numpy as np

    return np.ndarray([count for count, _ in box.dims], _element(box), memory)


def _strided(box: Box, memory: memoryview) -> NDArray[Any]:
    import numpy as np

    counts, strides = zip(*box.dims, strict=True)
    return np.ndarray(counts, _element(box), memory, box.start, strides)


def _element(box: Box) -> str:
    """One run as one element, so that numpy's inner loop goes over runs and not bytes."""
    return f"u{box.run}" if box.run in (1, 2, 4, 8) else f"V{box.run}"
