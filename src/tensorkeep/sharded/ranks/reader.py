"""Finds the files of all ranks in a folder, and reads them as one checkpoint."""

from __future__ import annotations

from contextlib import closing, suppress
from itertools import groupby, islice

from tensorkeep.errors import TensorkeepError
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog, containers
from tensorkeep.formats.document import Document, FileReader, ReadFile, ReadOptions
from tensorkeep.formats.legacy import reader as legacy
from tensorkeep.sharded.pieces.piece_set import (
    NotAssembledError,
    PieceSet,
    interpreting,
    mismatch,
    missing_ranks,
    ranks_text,
)
from tensorkeep.sharded.ranks.merging import Merger
from tensorkeep.sharded.ranks.series import Series, series_among
from tensorkeep.sharded.ranks.sharded import LocalParts

_MOST_TRIED = 32  # series of one folder, each of which costs the reading of a pickle or two
_SAVED_BY_TORCH: list[FileReader] = [legacy, containers.ZIP]


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    """The series that are likeliest to be a model. Names alone never make a set."""
    likely = series_among(names)[:_MOST_TRIED]
    for _, alike in groupby(likely, lambda series: series.preference):
        if found := list(islice((each for each in alike if _is_set(folder, each)), 2)):
            return [list(series.names.values()) for series in found]
    return []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    series = max(series_among(folder.names()), key=lambda series: len(series.names))
    with PieceSet(folder, options, read_file) as pieces:
        for name in series.names.values():
            pieces.read(name)
        parts = LocalParts(pieces.budget)
        tree = Merger(pieces, _by_rank(pieces, series, parts), parts).merge()
        return pieces.document(catalog.RANKS, tree)


def _by_rank(pieces: PieceSet, series: Series, parts: LocalParts) -> dict[int, str]:
    """The content of a file tells its rank, and its name only where the content does not."""
    names: dict[int, str] = {}
    peers, job = set(range(series.world_size or 0)), set()
    for number, name in series.names.items():
        rank = number
        with interpreting(name):
            for local in parts.within(pieces.files[name].table):
                rank = rank if local.rank is None else local.rank
                peers |= local.peers
                job |= local.job
        if names.setdefault(rank, name) != name:
            raise mismatch(name, names[rank], f"both were saved by rank {rank}")
    if (absent := peers - names.keys()) and not pieces.salvage:
        example = next(iter(names.values()))
        raise missing_ranks(absent, f"{example!r} and its like were saved by {len(peers):,} ranks")
    if absent := (peers | job) - names.keys():
        pieces.notes.append(
            f"The job also had {ranks_text(absent)}. Whatever only they held, such as a pipeline "
            "stage, is missing"
        )
    return dict(sorted(names.items()))


def _is_set(folder: Folder, series: Series) -> bool:
    found = (_ranks_in(folder, name) for name in islice(series.names.values(), 2))
    if series.says_rank:  # one of the two may be damaged
        return any(found)
    # Other numbered files may be the steps that one rank saved.
    return bool(first := next(found)) and next(found) not in ([], first)


def _ranks_in(folder: Folder, name: str) -> list[int | str]:
    """The rank that saved the file, or else its name. Nothing unless it has sharded tensors."""
    with suppress(TensorkeepError, OSError), closing(folder.open(name)) as source:
        head = source.peek(0, 512)
        for reader in (each for each in _SAVED_BY_TORCH if each.matches(head, source)):
            with reader.read(source, ReadOptions()) as piece, interpreting(name):
                try:
                    parts = islice(LocalParts(piece.reading.budget).within(piece.table), 1)
                    return [name if local.rank is None else local.rank for local in parts]
                except NotAssembledError:
                    return [name]
    return []
