"""Rectangular parts of a tensor, and whether some of them cover it exactly once."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Collection
from math import prod
from operator import add
from typing import NamedTuple

from tensorkeep.core.tensors.views import Shape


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
