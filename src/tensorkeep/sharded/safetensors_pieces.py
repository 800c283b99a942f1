"""Reads what each rank wrote through torch's `HuggingFaceStorageWriter`, as whole tensors.

A file records where its shards start. None records a whole shape, or the number of ranks.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from operator import add

from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.formats.single_piece import SAFETENSORS_PIECE, SHARDING
from tensorkeep.pickling.torch_reading import expect, ints
from tensorkeep.sharded.assembly import Chunk
from tensorkeep.sharded.piece_set import Block, PieceSet, interpreting, mismatch, missing_ranks


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    found = list(filter(SAFETENSORS_PIECE.fullmatch, names))
    return [found] if found else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    files = _Files(folder.names())
    tensors: dict[str, dict[Chunk, Block]] = {}
    with PieceSet(folder, options, read_file) as pieces:
        for name in files.names:
            piece = pieces.read(name)
            with interpreting(name):
                for key, offsets in _saved_offsets(piece).items():
                    values = expect(piece.tree[key], Tensor, "a shard")
                    chunk = Chunk(offsets, values.shape)
                    tensors.setdefault(key, {}).setdefault(chunk, Block(name, values))
            piece.metadata = {k: v for k, v in piece.metadata.items() if not k.startswith("DCP_")}
        tree = {key: _whole(pieces, files, key, parts) for key, parts in tensors.items()}
        pieces.notes += _doubts(files, tensors)
        return pieces.document(catalog.SAFETENSORS, tree)


def _saved_offsets(piece: Document) -> dict[str, Shape]:
    try:
        described = json.loads(piece.metadata[SHARDING])
    except RecursionError:
        raise ValueError(f"its {SHARDING} is nested too deeply") from None
    offsets = {key: ints(described[key]["saved_offsets"]) for key in piece.tree}
    for key, tensor in piece.tree.items():
        if len(offsets[key]) != len(tensor.shape):
            raise ValueError(f"{key!r:.200} has the offsets {list(offsets[key])}")
    return offsets


class _Files:
    """Rank r writes the tensors of the model's file i into shard r + 1 of that file."""

    def __init__(self, names: list[str]) -> None:
        found = list(filter(None, map(SAFETENSORS_PIECE.fullmatch, sorted(names))))
        self.names = [match[0] for match in found]
        self.places = {match[0]: (int(match[1]) - 1, int(match[2])) for match in found}
        self.ranks, self.count = max(int(match[1]) for match in found), int(found[0][3])
        for match in found:
            if int(match[3]) != self.count:
                raise mismatch(match[0], found[0][0], "they count the model's files differently")

    def ranks_without(self, index: int) -> list[int]:
        present = {rank for rank, each in self.places.values() if each == index}
        return [rank for rank in range(self.ranks) if rank not in present]

    def name(self, rank: int, index: int) -> str:
        return f"shard-{rank + 1:05}-model-{index:05}-of-{self.count:05}.safetensors"


def _whole(pieces: PieceSet, files: _Files, key: str, parts: dict[Chunk, Block]) -> Tensor:
    filled = {chunk: part for chunk, part in parts.items() if 0 not in chunk.sizes}
    first = next(iter(parts.values()))
    for file, values in parts.values():
        if values.dtype is not first.values.dtype or len(values.shape) != len(first.values.shape):
            difference = f"its {key!r:.200} is a {values!r}, and the other's a {first.values!r}"
            raise mismatch(file, first.file, difference)
    # A rank that got no rows records where the tensor ends.
    ends = [tuple(map(add, *chunk)) for chunk in parts]
    whole = pieces.assemble(first.values.dtype, tuple(map(max, zip(*ends, strict=True))), filled)
    if type(whole.storage) is LostStorage and not pieces.salvage:
        index = files.places[first.file][1]
        if absent := files.ranks_without(index):
            name = files.name(absent[0], index)
            raise missing_ranks(absent, f"there is no {name!r}, and {key!r:.200} has a hole")
        raise CorruptError(
            f"{whole.storage.cause}, in {listing(part.file for part in parts.values())}",
            "The files may be of different saves, so fetch all files of one",
            paths=[key],
        )
    return whole


def _doubts(files: _Files, tensors: dict[str, dict[Chunk, Block]]) -> Iterator[str]:
    """A rank writes no file for which it has nothing, so the lack of one proves nothing."""
    lacking = (
        files.name(rank, index)
        for index in sorted({index for _, index in files.places.values()} | {files.count, 1})
        for rank in files.ranks_without(index)[:4]
    )
    if names := list(lacking):
        yield f"Tensors are missing or cut short if a rank wrote {listing(names, 3)}"
    if not any(map(_shows_its_end, tensors.values())):
        yield (
            f"These files do not record whole shapes. If more ranks than {files.ranks} saved them, "
            "shards are missing and the tensors are cut short"
        )


def _shows_its_end(parts: dict[Chunk, Block]) -> bool:
    """Only the last ranks get fewer rows than the first."""
    return max(parts).sizes[:1] < min(parts).sizes[:1]
