"""Where each parameter lies in the flat partitions of the ranks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.errors import CorruptError
from tensorkeep.sharded.pieces.chunks import Chunk
from tensorkeep.sharded.pieces.piece_set import Part, PieceSet, interpreting, mismatch
from tensorkeep.sharded.zero.files import ModelFile, OptimizerFile, flat_tensor


class _Joined:
    """Flat tensors, end to end."""

    def __init__(self, flats: Iterable[Part]) -> None:
        self._flats = list(flats)
        self._starts = list(accumulate((flat.values.shape[0] for flat in self._flats), initial=0))
        self.size = self._starts[-1]

    def between(self, start: int, stop: int) -> Iterator[Part]:
        index = bisect_right(self._starts, start) - 1
        while start < min(stop, self.size):
            (file, flat), end = self._flats[index], min(stop, self._starts[index + 1])
            offset = flat.offset + (start - self._starts[index]) * flat.strides[0]
            if end > start:
                yield Part(file, replace(flat, shape=(end - start,), offset=offset))
            start, index = end, index + 1


def by_groups(
    pieces: PieceSet, model: ModelFile, ranks: Sequence[OptimizerFile]
) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank one stretch."""
    paddings = ranks[0].paddings or [[0] * len(shapes) for shapes in model.groups]
    counts = [len(shapes) for shapes in model.groups]
    if len(counts) != len(ranks[0].flats) or counts != list(map(len, paddings)):
        raise mismatch(model.name, ranks[0].name, "their parameter groups differ")
    for group, shapes in enumerate(model.groups):
        joined = _Joined(Part(rank.name, rank.flats[group]) for rank in ranks)
        start, found = 0, {}
        for (name, shape), padding in zip(shapes.items(), paddings[group], strict=True):
            found[name] = list(joined.between(start, start + prod(shape)))
            start += prod(shape) + max(padding, 0)
        # The whole group is padded to a multiple of twice the number of ranks.
        if -start // (2 * len(ranks)) != -joined.size // (2 * len(ranks)):
            raise _wrong_size(model, ranks[0], start, joined.size)
        _require_in_place(ranks, group, found)
        for name, parts in found.items():
            yield name, _parameter(pieces, shapes[name], parts, ranks[0].flats[group])


def by_parameters(
    pieces: PieceSet, model: ModelFile, ranks: Sequence[OptimizerFile]
) -> Iterator[tuple[str, Tensor]]:
    """Stage 3 cuts each parameter evenly, and a rank lays its padded shares end to end."""
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    shares = {name: -(-prod(shape) // len(ranks)) for name, shape in shapes.items()}
    joined = [_Joined(Part(rank.name, flat) for flat in rank.flats) for rank in ranks]
    if joined[0].size != sum(shares.values()) or not ranks[0].flats:
        raise _wrong_size(model, ranks[0], sum(shares.values()), joined[0].size)
    start = 0
    for name, share in shares.items():
        pieces.budget.spend(len(ranks))
        padded = _Joined(part for rank in joined for part in rank.between(start, start + share))
        parts = list(padded.between(0, prod(shapes[name])))
        yield name, _parameter(pieces, shapes[name], parts, ranks[0].flats[0])
        start += share


def frozen_shares(pieces: PieceSet, models: Sequence[ModelFile]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3 keeps the shares of frozen parameters in the model files."""
    for name, shape in models[0].frozen_shapes.items():
        shares = []
        for model in models:
            with interpreting(model.name):
                shares.append(Part(model.name, flat_tensor(model.frozen[name])))
        parts = list(_Joined(shares).between(0, prod(shape)))
        yield name, _parameter(pieces, shape, parts, shares[0].values)


def _parameter(pieces: PieceSet, shape: Shape, parts: list[Part], like: Tensor) -> Tensor:
    """Its elements are those of `parts` in turn. One without any gets the dtype of `like`."""
    dtype = parts[0].values.dtype if parts else like.dtype
    chunks, start = {}, 0
    for part in parts:
        if part.values.dtype is not dtype:
            raise mismatch(part.file, parts[0].file, f"it has {part.values.dtype}, not {dtype}")
        chunks[Chunk((start,), part.values.shape)] = part
        start += part.values.shape[0]
    return Tensor.contiguous(pieces.assemble(dtype, (prod(shape),), chunks).storage, dtype, shape)


def _require_in_place(
    ranks: Sequence[OptimizerFile], group: int, found: dict[str, list[Part]]
) -> None:
    """A file does not record its rank, but it names the parameters in its partition."""
    expected = {(part.file, name) for name, parts in found.items() for part in parts}
    for rank in ranks:
        for name in rank.holds[group] if rank.holds and group < len(rank.holds) else ():
            if found.get(name) and (rank.name, name) not in expected:
                raise CorruptError(
                    f"{rank.name!r} holds part of {name!r:.200}, so it is another rank's file",
                    "Fetch the files again, each under its own name",
                )


def _wrong_size(model: ModelFile, rank: OptimizerFile, needed: int, held: int) -> CorruptError:
    difference = f"its parameters need {needed:,} values where the partitions have {held:,}"
    return mismatch(model.name, rank.name, difference)
