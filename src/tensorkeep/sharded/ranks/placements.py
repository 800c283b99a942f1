"""Which indices of a tensor a rank holds, by the placements of a DTensor on its mesh."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

from tensorkeep.core.tensors.views import Shape
from tensorkeep.sharded.pieces.chunks import Chunk

Indices = list[range]  # along one axis, in the order in which the rank has them


class Cut(NamedTuple):
    """What one dimension of the mesh does to the tensor, as seen by one rank."""

    axis: int
    ranks: int
    coordinate: int
    split_factor: int = 1  # of a strided shard, which takes its share of each of so many parts


def indices_held(shape: Shape, cuts: Sequence[Cut]) -> list[Indices]:
    held = [[range(size)] for size in shape]
    for cut in cuts:
        parts = (_chunk(held[cut.axis], cut.split_factor, at) for at in range(cut.split_factor))
        held[cut.axis] = [run for part in parts for run in _chunk(part, cut.ranks, cut.coordinate)]
    return held


def in_order_made(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Plain cuts in place of strided ones, where those only say that a later cut was made first.

    That is how FSDP describes its cut of what tensor parallelism has cut already. The two readings
    differ only where sizes are uneven.
    """
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        factors = (other.ranks if other.axis == cut.axis else 1 for other in ordered)
        made_before = list(accumulate(factors, lambda a, b: a * b, initial=1))
        if cut.split_factor not in made_before:
            return None
        ordered.insert(made_before.index(cut.split_factor), cut._replace(split_factor=1))
    return ordered


def local_shape(held: list[Indices]) -> Shape:
    return tuple(sum(map(len, runs)) for runs in held)


def blocks(held: list[Indices]) -> Iterator[tuple[Chunk, Shape]]:
    """Each rectangle of the whole tensor, with its offsets in the rank's own."""
    placed = [list(zip(runs, accumulate(map(len, runs), initial=0), strict=False)) for runs in held]
    for sides in product(*placed):
        chunk = Chunk(tuple(run.start for run, _ in sides), tuple(len(run) for run, _ in sides))
        yield chunk, tuple(start for _, start in sides)


def _chunk(indices: Indices, count: int, number: int) -> Indices:
    """As `torch.chunk` cuts: into parts of one size, until nothing is left."""
    size = -(-sum(map(len, indices)) // count)
    start, stop, found = size * number, size * (number + 1), []
    for run in indices:
        found.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return list(filter(None, found))
