"""Finds the ranks that are missing from a set whose files we do not put together.

If none is missing, this finds nothing, and the commands take the files one by one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from tensorkeep.errors import CorruptError
from tensorkeep.files.folders import Folder
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.formats.single_piece import MODEL_RANK, model_ranks
from tensorkeep.sharded import ranks
from tensorkeep.sharded.assembly import GATHER

_MODEL_RANK = rf"zero_pp_rank_\d+_?mp_rank_\d+|{MODEL_RANK}|(?<=-)model_\d+(?=-model_states)"
_RANK = re.compile(
    rf"{_MODEL_RANK}|^rank[-_]?\d+$"
    r"|rank[-_]?\d+(?=[-_](?:of|world_?size)[-_]?\d)|(?<=\d[-_])rank[-_]?\d+"
)
_DEEPSPEED = "_states.pt"
_NUMBER = re.compile(r"\d+")
_MOST_READ = 32  # pickles of one folder

_NamesByRank = dict[tuple[int, ...], str]  # names, by the numbers in their ranks


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    for series, _ in _incomplete(folder, names):
        files = [*series.values()]
        is_deepspeed = files[0].endswith(_DEEPSPEED)
        return [[name for name in names if name.endswith(_DEEPSPEED)] if is_deepspeed else files]
    return []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    require_each_rank(folder)
    raise CorruptError("its files have changed while they were read", "Try again")


def require_each_rank(folder: Folder) -> None:
    for _, cause in _incomplete(folder, folder.names()):
        raise CorruptError(cause, GATHER) from None


def _incomplete(folder: Folder, names: list[str]) -> Iterator[tuple[_NamesByRank, str]]:
    by_pattern: dict[str, _NamesByRank] = {}
    for name in sorted(names):
        if (rank := _RANK.search(name)) and len(rank[0]) < 64:
            pattern = name[: rank.start()] + _NUMBER.sub("*", rank[0]) + name[rank.end() :]
            by_pattern.setdefault(pattern, {})[tuple(map(int, _NUMBER.findall(rank[0])))] = name
    widths: dict[bool, int] = {}  # DeepSpeed's files agree on it, and so do those of its layers
    for pattern, series in by_pattern.items():
        if pattern.endswith(_DEEPSPEED):
            kind = "mp_rank" in pattern
            widths[kind] = max(widths.get(kind, 0), *(rank[-1] + 1 for rank in series))
    for number, (pattern, series) in enumerate(by_pattern.items()):
        first = next(iter(series.values()))
        recorded = _ranks_recorded(folder.whole(), first) if number < _MOST_READ else 0
        needed = max(recorded, ranks.world_size_in(pattern) or 0)
        width = widths["mp_rank" in pattern] if pattern.endswith(_DEEPSPEED) else 0
        if len(series) < needed:
            yield series, f"ranks are missing: {pattern!r} has {len(series):,} of {needed:,}"
        # A gap counts only in a model's files, since just some ranks may write any others.
        elif (needed > 1 or re.search(_MODEL_RANK, first)) and (gap := _gap(series, width)):
            yield series, f"rank {'/'.join(map(str, gap))} of {pattern!r} is missing"


def _gap(series: _NamesByRank, width: int) -> tuple[int, ...] | None:
    """The first missing rank, in a grid from 0 whose last axis has at least `width`."""
    *counts, last = (max(numbers) + 1 for numbers in zip(*series, strict=False))
    axes = (range(min(count, len(series) + 1)) for count in (*counts, max(last, width)))
    return next((rank for rank in product(*axes) if rank not in series), None)


def _ranks_recorded(folder: Folder, name: str) -> int:
    """The number of ranks that the file records, or a file in the folder of that name."""
    with suppress(OSError), folder.child(name) as inner:
        return max((_ranks_in(inner, each) for each in inner.names()[:_MOST_READ]), default=0)
    return _ranks_in(folder, name)


def _ranks_in(folder: Folder, name: str) -> int:
    def count(piece: Document) -> int:
        return max(model_ranks(piece.tree), _partitions(piece), ranks.job_size(piece))

    return ranks.ask_of_file(folder, name, count) or 0


def _partitions(piece: Document) -> int:
    """The number of ZeRO's partitions, if this is a file of its optimizer."""
    state = piece.tree.get("optimizer_state_dict") if isinstance(piece.tree, dict) else None
    counts = state.get("partition_count") if isinstance(state, dict) else None
    listed = counts if type(counts) is list else [counts]
    return max((count for count in listed if type(count) is int and count < 1 << 20), default=0)
