"""A whole tensor as one storage, put together from its shards as it is read.

Any range of the tensor's bytes meets each shard in one range of the shard's own. So reading the
tensor from front to back reads each shard from front to back, and its checksum costs no second
pass.
"""

from __future__ import annotations

import secrets
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import add, mul
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import CHUNK, Origin, Storage
from tensorkeep.core.tensors.views import Shape, Tensor, row_major_strides
from tensorkeep.errors import CorruptError
from tensorkeep.files.filling import InParts


class Chunk(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    sizes: Shape


def whole_chunk(shape: Shape) -> Chunk:
    return Chunk((0,) * len(shape), shape)


def overlap(first: Chunk, second: Chunk) -> Chunk | None:
    starts = tuple(map(max, first.offsets, second.offsets))
    ends = map(min, map(add, *first), map(add, *second))
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return Chunk(starts, sizes) if all(size > 0 for size in sizes) else None


def coverage_fault(shape: Shape, chunks: Collection[Chunk]) -> str | None:
    """What is wrong, unless each element is in exactly one chunk. It takes linear time."""
    if len(chunks) == 1 and whole_chunk(shape) in chunks:
        return None
    for offsets, sizes in chunks:
        if not len(offsets) == len(sizes) == len(shape) or not all(
            0 <= start < start + size <= count
            for start, size, count in zip(offsets, sizes, shape, strict=True)
        ):
            return (
                f"its shard of shape {list(sizes)} at {list(offsets)} does not lie within its "
                f"shape {list(shape)}"
            )
    held, needed = sum(prod(chunk.sizes) for chunk in chunks), prod(shape)
    if held < needed:
        return f"its shards cover only {held:,} of its {needed:,} elements"
    if held > needed or (needed and not _weigh_the_same(shape, chunks)):
        return "its shards overlap, so they do not cover each element once"
    return None


def _weigh_the_same(shape: Shape, chunks: Collection[Chunk]) -> bool:
    """Compare volumes after moving each cut along each axis to a random place.

    An exact cover still adds up to the whole. Any other makes the difference a polynomial in those
    places that is not zero, and the chance of hitting a root of it is below 2**-120.
    """
    moved: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(127))

    def volume(chunk: Chunk) -> int:
        sides = enumerate(zip(chunk.offsets, chunk.sizes, strict=True))
        return prod(moved[axis, at + size] - moved[axis, at] for axis, (at, size) in sides)

    return sum(map(volume, chunks)) == volume(whole_chunk(shape))


class SavedShard(NamedTuple):
    chunk: Chunk
    file: str  # for messages
    load: Callable[[], Tensor]  # gives the elements of the chunk, and is called at first use


class AssembledStorage(Storage):
    """The elements of a tensor in row-major order. Its shards must cover it exactly."""

    __slots__ = ("_origin", "_reaches", "_shards", "_starts", "shape")

    def __init__(
        self, dtype: DType, shape: Shape, shards: Iterable[SavedShard], origin: Origin
    ) -> None:
        super().__init__(prod(shape) * dtype.itemsize, "cpu", dtype)
        self.shape, self._origin = shape, origin
        placed = (_PlacedShard(shard, dtype, shape) for shard in shards)
        self._shards = sorted(placed, key=lambda shard: shard.place.start)
        self._starts = [shard.place.start for shard in self._shards]
        self._reaches = list(accumulate((shard.place.end for shard in self._shards), max))

    @property
    def origin(self) -> Origin:
        return self._origin

    def read_into(self, offset: int, out: memoryview) -> None:
        for done in range(0, len(out), CHUNK):
            begin, window = offset + done, out[done : done + CHUNK]
            first = bisect_right(self._reaches, begin)
            for shard in self._shards[first : bisect_left(self._starts, begin + len(window))]:
                with self._blaming(shard):
                    shard.fill(begin, window)

    @property
    def checksummed(self) -> bool:
        return True

    def confirm(self, crc: int) -> None:
        self.verify()

    def verify(self) -> None:
        for shard in self._shards:
            with self._blaming(shard):
                shard.verify()

    def find_location(self) -> None:
        """Take the device that it was saved from, which only its shards record."""
        for shard in self._shards[:1]:
            with self._blaming(shard):
                self.location = shard.tensor().device

    def shards_within(self, region: Chunk) -> list[tuple[Chunk, Tensor]]:
        """The shards that overlap `region`, each as a tensor on a storage of its own."""
        found = []
        for shard in self._shards:
            if overlap(shard.chunk, region):
                with self._blaming(shard):
                    found.append((shard.chunk, shard.tensor()))
        return found

    @contextmanager
    def _blaming(self, shard: _PlacedShard) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            raise self.damaged(shard_failure(shard.chunk, shard.file, error)) from None


def shard_failure(chunk: Chunk, file: str, error: CorruptError) -> str:
    return f"in its shard at {list(chunk.offsets)} in {file!r:.200}, {error.cause}"


class _PlacedShard:
    def __init__(self, shard: SavedShard, dtype: DType, shape: Shape) -> None:
        chunk, size = shard.chunk, dtype.itemsize
        self.chunk, self.file, self._load, self._dtype = chunk, shard.file, shard.load, dtype
        strides = [stride * size for stride in row_major_strides(shape)]
        start = sum(map(mul, chunk.offsets, strides))
        self.place = Box.of(start, zip(chunk.sizes, strides, strict=True), size)

    def fill(self, offset: int, window: memoryview) -> None:
        """Put its bytes in the `window` that shows the whole tensor from `offset` on."""
        begin, end = (_bytes_before(self.place, at) for at in (offset, offset + len(window)))
        for piece in self.place.between(begin, end):
            start = piece.start - offset
            if piece.dims:
                dense = memoryview(bytearray(piece.nbytes))
                self._read(begin, dense)
                _scatter(dense, piece._replace(start=start), window)
            else:
                self._read(begin, window[start : start + piece.run])
            begin += piece.nbytes

    def tensor(self) -> Tensor:
        return Tensor.contiguous(self._reading.storage, self._dtype, self.chunk.sizes)

    def verify(self) -> None:
        self._reading.confirm()

    @cached_property
    def _reading(self) -> InParts:
        return InParts(self._load().row_major())

    def _read(self, offset: int, out: memoryview) -> None:
        self._reading.storage.read_into(offset, out)
        self._reading.add(offset, len(out), crc32(out))


def _bytes_before(box: Box, position: int) -> int:
    """How many bytes of a box, whose rows do not interleave, lie below `position`."""
    rest, size, found = max(position - box.start, 0), box.nbytes, 0
    for count, stride in box.dims:
        rows, rest = divmod(rest, stride)
        if rows >= count:
            return found + size
        size //= count
        found += rows * size
    return found + min(rest, box.run)


def _scatter(dense: memoryview, box: Box, out: memoryview) -> None:
    import numpy as np

    counts, strides = zip(*box.dims, strict=True)
    run = f"V{box.run}"
    np.copyto(np.ndarray(counts, run, out, box.start, strides), np.ndarray(counts, run, dense))
