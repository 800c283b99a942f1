"""A box: a strided region of bytes, read in row-major order. The unit of every copy plan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

Dims = tuple[tuple[int, int], ...]  # (count, stride) pairs, outermost first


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
