"""Finds exactly which bytes of a storage no view reaches, so that they are written as zeros.

Views without gaps are intervals. Where strided views lie, a bitmap records what they reach. It is
built by shifting and joining, once for all views of one form, so views that repeat their elements
a trillion times cost no more than others.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorkeep.core import limits
from tensorkeep.core.tensors.boxes import Box, Dims
from tensorkeep.core.tensors.storage import CHUNK, DerivedStorage, GatheredStorage, Storage

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LARGEST_UNIT = 4096
_BIT_COST = 16  # setting one bit by its index takes as long as shifting this many bytes
_SHIFTS_PER_COPY = 8  # bytes that may be shifted for each one that `expansion` lets a file copy


def with_zeroed_gaps(storage: Storage, views: Iterable[Box], *, is_packed: bool) -> Storage:
    """`storage` with zeros wherever `views` do not reach. It is itself if that changes nothing.

    Args:
        is_packed: It was just gathered for these views, and so has zeros between its boxes.
    """
    regions = list(_regions(views, _Effort(storage)))
    boxes = [Box(region.start, (), region.end - region.start) for region in regions]
    are_solid = all(region.bits is None for region in regions)
    reached = sum(box.run for box in boxes) if are_solid else None
    if is_packed:
        assert isinstance(storage, GatheredStorage)
        is_exact = reached == sum(box.nbytes for box in storage.boxes)
        return storage if is_exact else MaskedStorage(storage, regions)
    if reached == storage.nbytes:
        return storage
    gathered = GatheredStorage(storage, boxes, [box.start for box in boxes], storage.nbytes)
    return gathered if are_solid else MaskedStorage(gathered, regions)


class Region(NamedTuple):
    """Bytes `start` to `end`. Views reach all, or those whose bit is set: one for each `unit`."""

    start: int
    end: int
    unit: int = 1
    bits: NDArray[Any] | None = None

    def zero_gaps(self, offset: int, out: memoryview) -> None:
        """`out` holds bytes of this region, from `offset` in the storage on."""
        import numpy as np

        assert self.bits is not None
        word = min(self.unit, 8)
        for done in range(0, len(out), CHUNK):
            piece = np.frombuffer(out[done : done + CHUNK], np.uint8)
            first, skip = divmod(offset + done - self.start, 8 * self.unit)
            last = first + -(-(skip + len(piece)) // (8 * self.unit))
            flags = np.unpackbits(self.bits[first:last], bitorder="little")
            words = -flags.astype(f"i{word}")  # -1 has every bit set
            words = words.repeat(self.unit // word) if self.unit > word else words
            piece &= words.view(np.uint8)[skip : skip + len(piece)]


class MaskedStorage(DerivedStorage):
    """A gathered storage, with zeros in every byte that `regions` do not reach."""

    __slots__ = ("_ends", "regions")

    def __init__(self, parent: Storage, regions: list[Region]) -> None:
        super().__init__(parent, parent.nbytes, parent.dtype)
        self.regions, self._ends = regions, [region.end for region in regions]

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(offset, out)
        self.zero_gaps(offset, out)

    def zero_gaps(self, offset: int, out: memoryview) -> None:
        done = 0
        for index in range(bisect_right(self._ends, offset), len(self.regions)):
            region = self.regions[index]
            begin, end = max(region.start - offset, 0), min(region.end - offset, len(out))
            if begin >= end:
                break
            out[done:begin] = bytes(begin - done)
            if region.bits is not None:
                region.zero_gaps(offset + begin, out[begin:end])
            done = end
        out[done:] = bytes(len(out) - done)


class _Effort:
    """Thousands of long views that all differ can only be traced one by one, so that is limited."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._left = _SHIFTS_PER_COPY * limits.most_expanded(storage.nbytes)

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            finding = "the views of one storage overlap in too many ways to find the gaps in it"
            raise limits.exceeded("expansion", finding, self._storage.file)


def _regions(views: Iterable[Box], effort: _Effort) -> Iterator[Region]:
    boxes = {_simplest(view) for view in views if view.nbytes}
    solid = [
        Box(start, (), end - start)
        for start, end, _ in _overlapping((box for box in boxes if not box.dims), touching=True)
    ]
    starts = [box.start for box in solid]

    def is_hidden(box: Box) -> bool:
        index = bisect_right(starts, box.start) - 1
        return index >= 0 and box.end <= solid[index].end

    strided = [box for box in boxes if box.dims and not is_hidden(box)]
    for start, end, group in _overlapping([*solid, *strided], touching=False):
        is_solid = len(group) == 1 and not group[0].dims
        yield Region(start, end) if is_solid else _traced(start, end, group, effort)


def _simplest(box: Box) -> Box:
    """The same set of bytes in fewer dimensions, whatever their order and however they repeat."""
    run, dims = box.run, list[tuple[int, int]]()
    for stride, count in sorted((stride, count) for count, stride in box.dims if count > 1):
        if stride <= run:
            run += (count - 1) * stride
        elif dims and not stride % dims[-1][1] and stride <= prod(dims[-1]):
            inner, step = dims.pop()
            dims.append((inner + (count - 1) * stride // step, step))
        else:
            dims.append((count, stride))
    return Box(box.start, tuple(reversed(dims)), run)


def _overlapping(boxes: Iterable[Box], *, touching: bool) -> Iterator[tuple[int, int, list[Box]]]:
    """Groups of boxes whose extents overlap, each after its own start and end."""
    group: list[Box] = []
    end = 0
    for box in sorted(boxes):
        if group and box.start >= end + touching:
            yield group[0].start, end, group
            group = []
        group.append(box)
        end = max(end, box.end)
    if group:
        yield group[0].start, end, group


def _traced(start: int, end: int, boxes: list[Box], effort: _Effort) -> Region:
    import numpy as np

    unit = _LARGEST_UNIT
    for box in boxes:
        unit = gcd(unit, box.start - start, box.run, *(stride for _, stride in box.dims))
    firsts: dict[Dims, list[int]] = defaultdict(list)  # of the views of each form, in units
    for box in boxes:
        form = (*((count, stride // unit) for count, stride in box.dims), (box.run // unit, 1))
        firsts[form].append((box.start - start) // unit)
    whole, spare = divmod((end - start) // unit, 8)
    bits = np.zeros(whole + 1, np.uint8)
    bits[-1] = 0xFF << spare & 0xFF  # what lies past the end is no gap
    largest_first = sorted(firsts, key=lambda form: -prod(count for count, _ in form))
    for number, form in enumerate(largest_first, 1):
        _mark(bits, firsts[form], form, effort)
        if (number.bit_count() == 1 or number == len(firsts)) and bits.min() == 0xFF:
            return Region(start, end)
    return Region(start, end, unit, bits)


def _mark(bits: NDArray[Any], firsts: list[int], form: Dims, effort: _Effort) -> None:
    """Set the bits that `form` reaches from each of `firsts`, which rise."""
    import numpy as np

    low, high = firsts[0] // 8, Box(firsts[-1], form, 1).end // 8 + 1
    one_by_one = _BIT_COST * len(firsts) * prod(count for count, _ in form)
    indices = np.array(firsts)
    if one_by_one <= high - low:
        effort.spend(one_by_one)
        for count, stride in form:
            indices = np.add.outer(indices, np.arange(count) * stride).reshape(-1)
        _set(bits, indices)
        return
    seeds = np.zeros(firsts[-1] // 8 + 1 - low, np.uint8)
    _set(seeds, indices - 8 * low)
    marks = int.from_bytes(seeds.data, "little")
    for count, stride in reversed(form):
        copies = 1
        while copies < count:
            more = min(copies, count - copies)
            effort.spend((marks.bit_length() + more * stride) // 8)
            marks |= marks << more * stride
            copies += more
    effort.spend(high - low)
    bits[low:high] |= np.frombuffer(marks.to_bytes(high - low, "little"), np.uint8)


def _set(bits: NDArray[Any], indices: NDArray[Any]) -> None:
    import numpy as np

    np.bitwise_or.at(bits, indices >> 3, (1 << (indices & 7)).astype(np.uint8))
