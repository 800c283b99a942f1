"""Plans compaction: a pure function from the views of a storage to the boxes that cover them.

Views that provably share no byte go into separate groups. Each group is covered by one box whose
dimensions nest, so that no byte is in it twice. Packing such a box densely is an injective map that
is linear within each view: the views stay strided, and overlap exactly where they did.

A box is found by looking for a period P such that each dimension of each view either steps by
whole periods or stays inside one. That splits the problem into an outer one (offset div P) and an
inner one (offset mod P), which are solved in the same way. No step depends on element counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from tensorkeep.core.tensors.boxes import Box, Dims
from tensorkeep.core.tensors.storage import Storage
from tensorkeep.core.tensors.views import Shape, Tensor

_MOST_PERIODS = 4  # tried per group, besides their greatest common divisor
_MOST_ROUNDS = 16  # of splitting; with the above, this keeps planning at O(n log n)
_ALIGNMENT = 16  # `view(dtype)` and `view_as_complex` need offsets to stay divisible


class PackingPlan(NamedTuple):
    boxes: list[Box]
    positions: list[int]  # of each box in the compacted storage
    homes: list[int]  # the index of each view's box

    @property
    def nbytes(self) -> int:
        return self.positions[-1] + self.boxes[-1].nbytes if self.boxes else 0

    def moved(self, view: int, address: int) -> int:
        """Where a byte of the given view ends up."""
        box = self.boxes[self.homes[view]]
        rest, row = address - box.start, 0
        for count, stride in box.dims:
            index, rest = divmod(rest, stride)
            row = row * count + index
        return self.positions[self.homes[view]] + row * box.run + rest


class _View(NamedTuple):
    start: int
    end: int
    dims: Dims
    run: int
    number: int


def plan(views: Sequence[Box], nbytes: int) -> PackingPlan:
    """Cover `views` of a storage of `nbytes`. None is empty, and its `run` is one element."""
    pending = [([_view(*box, number) for number, box in enumerate(views)], 0)] if views else []
    covered: list[tuple[Box, list[_View]]] = []
    while pending:
        group, rounds = pending.pop()
        word = max(view.run for view in group)
        found = _cover(group, word) if rounds < _MOST_ROUNDS else _span(group, word)
        if isinstance(found, list):
            members = {view.number: view for view in group}
            pending += [([members[n] for n in numbers], rounds + 1) for numbers in found]
            continue
        if not found.dims or found.start < 0 or found.end > nbytes:
            found = _span(group, word)
            found = found._replace(run=min(found.run, nbytes - found.start))
        covered.append((found, group))
    covered.sort(key=lambda pair: pair[0])
    return _lay_out(_join_neighbours(covered), len(views))


def moved_view(view: Tensor, storage: Storage, layout: PackingPlan, number: int) -> Tensor:
    """The view that `layout` knows as `number`, on the `storage` that is packed by it."""
    size = view.dtype.itemsize
    offset = layout.moved(number, view.offset * size) // size
    strides = view.strides
    if layout.boxes[layout.homes[number]].dims:
        steps = {
            stride: layout.moved(number, (view.offset + stride) * size) // size - offset
            for count, stride in zip(view.shape, view.strides, strict=True)
            if count > 1
        }
        strides = _in_same_order(view.strides, steps)
    return replace(view, storage=storage, offset=offset, strides=strides)


def _in_same_order(strides: Shape, steps: dict[int, int]) -> Shape:
    """Map strides by `steps`.

    The stride of a size-1 dimension reaches nothing, but torch infers channels_last from its
    rank, so it changes only as far as it must to keep that rank.
    """
    return tuple(
        min([stride, *(new for old, new in steps.items() if old >= stride)]) for stride in strides
    )


def _view(start: int, dims: Dims, run: int, number: int) -> _View:
    dims = tuple(dim for dim in dims if dim[0] > 1 and dim[1])
    return _View(start, Box(start, dims, run).end, dims, run, number)


def _cover(views: list[_View], word: int) -> Box | list[list[int]]:
    """One box around `views`, or else their numbers in groups that share no byte."""
    if len(views) > 1 and len(clusters := _clusters(views)) > 1:
        return clusters
    span = _span(views, word)
    strides = sorted({stride for view in views for _, stride in view.dims}, reverse=True)
    strides = [stride for stride in strides if stride > word]
    for period in dict.fromkeys([*strides[:_MOST_PERIODS], gcd(*strides)]):
        if period <= word or period % word or (cut := _cut(views, period, word)) is None:
            continue
        outer_views, inner_views = [], []
        for view in views:
            row, column = divmod(view.start - cut, period)
            across = tuple((n, stride // period) for n, stride in view.dims if not stride % period)
            within = tuple(dim for dim in view.dims if dim[1] % period)
            outer_views.append(_view(row, across, 1, view.number))
            inner_views.append(_view(column, within, view.run, view.number))
        if isinstance(inner := _cover(inner_views, word), list):
            return inner
        if isinstance(outer := _cover(outer_views, 1), list):
            return outer
        dims = [(count, stride * period) for count, stride in (*outer.dims, (outer.run, 1))]
        box = Box.of(cut + outer.start * period + inner.start, (*dims, *inner.dims), inner.run)
        return box if box.nbytes < span.nbytes else span
    return span


def _clusters(views: list[_View]) -> list[list[int]]:
    clusters: list[list[int]] = []
    reach = None
    for view in sorted(views):
        if reach is None or view.start >= reach:
            clusters.append([])
            reach = view.end
        clusters[-1].append(view.number)
        reach = max(reach, view.end)
    return clusters


def _span(views: list[_View], word: int) -> Box:
    start, end = _whole_words(min(v.start for v in views), max(v.end for v in views), word)
    return Box(start, (), end - start)


def _cut(views: list[_View], period: int, word: int) -> int | None:
    """A place for periods to begin at which no view runs from one period into the next."""
    arcs = []
    for view in views:
        width = view.run + sum((n - 1) * stride for n, stride in view.dims if stride % period)
        if width > period:
            return None
        arcs.append(_whole_words(view.start % period, view.start % period + width, word))
    reach = max(end for _, end in arcs) - period  # how far the last arcs wrap around
    widest, cut = -1, None
    for start, end in sorted(arcs):
        if start - reach > widest:
            widest, cut = start - reach, start
        reach = max(reach, end)
    return cut


def _whole_words(start: int, end: int, word: int) -> tuple[int, int]:
    return start - start % word, end + -end % word


def _join_neighbours(covered: list[tuple[Box, list[_View]]]) -> list[tuple[Box, list[_View]]]:
    """Keep adjacent spans adjacent: they copy faster, and flat buffers stay flat."""
    joined: list[tuple[Box, list[_View]]] = []
    for box, group in covered:
        if joined and not box.dims and not (last := joined[-1][0]).dims and box.start <= last.end:
            joined[-1][1].extend(group)
            joined[-1] = (Box(last.start, (), max(last.end, box.end) - last.start), joined[-1][1])
        else:
            joined.append((box, group))
    return joined


def _lay_out(covered: list[tuple[Box, list[_View]]], count: int) -> PackingPlan:
    result = PackingPlan([], [], [0] * count)
    position = 0
    for box, group in covered:
        alignment = max(gcd(view.start, _ALIGNMENT) for view in group)
        position += ((0 if box.dims else box.start) - position) % alignment
        for view in group:
            result.homes[view.number] = len(result.boxes)
        result.boxes.append(box)
        result.positions.append(position)
        position += box.nbytes
    return result
