"""Reads what each rank wrote through torch's `HuggingFaceStorageWriter`, as whole tensors.

A file records where its shards start. None records a whole shape, or the number of ranks, so only
the names of the files and a config beside them can show that the last ranks are missing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from operator import add
from typing import Any

from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.core.tensors.views import Shape, Tensor
from tensorkeep.core.tree.nodes import expect, expect_dict
from tensorkeep.errors import CorruptError, listing
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.formats.shards import lack_by_config, read_config
from tensorkeep.formats.single_piece import SHARDING
from tensorkeep.pickling.torch_reading import ints
from tensorkeep.sharded.assembly import (
    GATHER,
    Block,
    Chunk,
    PieceSet,
    interpreting,
    mismatch,
    missing_ranks,
)

_NAME = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
# The tensors that have as many rows as a setting of the config says.
_ROWS = {
    "vocab_size": r"(embed_tokens|wte|word_embeddings|tok_embeddings|lm_head)\.weight$",
    "hidden_size": r"(input_layernorm|ln_f|(^|model\.)norm|o_proj|down_proj)\.weight$",
    "intermediate_size": r"mlp\.(gate|up)_proj\.weight$",
}


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    found = list(filter(_NAME.fullmatch, names))
    return [found] if found else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    files = _RankFiles(folder.names())
    tensors: dict[str, dict[Chunk, Block]] = {}
    with PieceSet(folder, options, read_file) as pieces:
        for name in files.names:
            piece = pieces.read(name)
            with interpreting(name):
                for key, offsets in _saved_offsets(piece).items():
                    values = expect(expect_dict(piece.tree)[key], Tensor, "a shard")
                    chunk = Chunk(offsets, values.shape)
                    tensors.setdefault(key, {}).setdefault(chunk, Block(name, values))
            piece.metadata = {k: v for k, v in piece.metadata.items() if not k.startswith("DCP_")}
        tree = {key: _whole(pieces, files, key, parts) for key, parts in tensors.items()}
        config = read_config(folder)
        pieces.refuse(_absent_file(files, tensors))
        pieces.refuse(_too_few_rows(config, tree) or lack_by_config(config, tree))
        if not (
            any(map(_has_short_last_shard, tensors.values())) or any(_rows_by_config(config, tree))
        ):
            pieces.notes.append(
                "Neither these files nor a config.json record whole shapes. If more ranks than "
                f"{files.ranks} saved them, shards are missing and the tensors are cut short"
            )
        return pieces.document(catalog.SAFETENSORS, tree)


def _saved_offsets(piece: Document) -> dict[str, Shape]:
    try:
        described = json.loads(piece.metadata[SHARDING])
    except RecursionError:
        raise ValueError(f"its {SHARDING} is nested too deeply") from None
    tensors = expect_dict(piece.tree)
    offsets = {key: ints(described[key]["saved_offsets"]) for key in tensors}
    for key, tensor in tensors.items():
        if len(offsets[key]) != len(expect(tensor, Tensor, "a shard").shape):
            raise ValueError(f"{key!r:.200} has the offsets {list(offsets[key])}")
    return offsets


class _RankFiles:
    """Rank r writes the tensors of the model's file i into shard r + 1 of that file."""

    def __init__(self, names: list[str]) -> None:
        found = list(filter(None, map(_NAME.fullmatch, sorted(names))))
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


def _whole(pieces: PieceSet, files: _RankFiles, key: str, parts: dict[Chunk, Block]) -> Tensor:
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


def _absent_file(files: _RankFiles, tensors: dict[str, dict[Chunk, Block]]) -> CorruptError | None:
    """The error for a missing file. A rank may write none, as in another pipeline stage."""
    ranks_of: dict[int, set[int]] = {}  # by the index of the model's file
    for rank, index in files.places.values():
        ranks_of.setdefault(index, set()).add(rank)
    if absent := set(range(files.ranks)).difference(*ranks_of.values()):
        return missing_ranks(absent, f"there is no 'shard-{min(absent) + 1:05}-*.safetensors'")
    for index in range(1, files.count + 1):
        if index not in ranks_of:
            name = f"shard-*-model-{index:05}-of-{files.count:05}.safetensors"
            return CorruptError(f"a file of the model is missing: there is no {name!r}", GATHER)
    groups = {
        key: [files.places[b.file] for b in blocks.values()] for key, blocks in tensors.items()
    }
    peers = {frozenset(rank for rank, _ in places) for places in groups.values()}
    for key, places in groups.items():
        (rank, index), first = places[0], next(iter(tensors[key].values()))
        if len(places) == 1 and len(first.values.shape) < 2:
            continue  # such as a replicated buffer, which one rank writes for all
        if absent := {each for group in peers if rank in group for each in group} - ranks_of[index]:
            return missing_ranks(absent, f"there is no {files.name(min(absent), index)!r}")
    return None


def _rows_by_config(config: dict[str, Any], tree: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Each setting that fixes some tensors' rows, with the name of the longest of those."""
    for setting, pattern in _ROWS.items():
        names = [name for name in tree if re.search(pattern, name) and tree[name].shape]
        if names and type(config.get(setting)) is int:
            yield setting, max(names, key=lambda name: tree[name].shape[0])


def _too_few_rows(config: dict[str, Any], tree: dict[str, Tensor]) -> CorruptError | None:
    for setting, name in _rows_by_config(config, tree):
        if (rows := tree[name].shape[0]) < config[setting]:
            return CorruptError(
                f"the last ranks are missing: {name!r:.200} has {rows:,} rows, and its config.json "
                f"has a {setting} of {config[setting]:,}",
                GATHER,
            )
    return None


def _has_short_last_shard(parts: dict[Chunk, Block]) -> bool:
    """Whether the last shard is shorter than the first, which proves that it is the last."""
    return max(parts).sizes[:1] < min(parts).sizes[:1]
