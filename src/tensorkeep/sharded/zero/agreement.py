"""Whether the files of a folder are those of all ranks, and of one save."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from tensorkeep.core.tensors.storage import Storage
from tensorkeep.sharded.pieces.piece_set import mismatch, missing_ranks
from tensorkeep.sharded.zero.files import ModelFile, OptimizerFile

_File = TypeVar("_File", ModelFile, OptimizerFile)
_SAMPLE = 4096  # bytes from each end of a partition
_MOST_SAMPLED = 4  # partitions of a rank
_TELLING = 64  # different bytes in a sample, which no constant initialization has


def by_rank(names: list[str], pattern: re.Pattern[str]) -> dict[int, str]:
    found: dict[int, str] = {}
    for match in filter(None, map(pattern.fullmatch, names)):
        if (other := found.setdefault(int(match[1] or 0), match[0])) != match[0]:
            raise mismatch(match[0], other, f"both are of rank {int(match[1] or 0)}")
    return dict(sorted(found.items()))


def require_ranks(names: dict[int, str], count: int, kind: str) -> None:
    if absent := [rank for rank in range(count) if rank not in names]:
        pattern = f"*rank_{absent[0]}_mp_rank_00_{kind}_states.pt"
        raise missing_ranks(absent, f"{count:,} saved it, and there is no {pattern!r}")
    for rank, name in names.items():
        if rank >= count:
            raise mismatch(name, names[0], f"it is of rank {rank}, and only {count:,} saved that")


def require_one_optimizer(ranks: Sequence[OptimizerFile]) -> None:
    _require_equal(ranks, "the number of ranks", lambda rank: rank.ranks)
    _require_equal(ranks, "the stage", lambda rank: 3 if rank.is_stage_3 else "1 or 2")
    _require_equal(ranks, "the number of groups", lambda rank: len(rank.flats))
    _require_equal([r for r in ranks if r.step is not None], "the step", lambda rank: rank.step)
    if ranks[0].is_stage_3:
        _require_equal(ranks, "the size", lambda rank: tuple(flat.shape[0] for flat in rank.flats))
        _require_distinct(ranks)
        return
    for group in range(len(ranks[0].flats)):  # only the last partitions are cut short
        sizes = [rank.flats[group].shape[0] for rank in ranks]
        for rank, size in zip(ranks, sizes, strict=True):
            if not sizes[0] - 2 * len(ranks) < size <= sizes[0]:
                raise mismatch(rank.name, ranks[0].name, f"it has {size:,} values of {sizes[0]:,}")


def require_one_model(models: Sequence[ModelFile]) -> None:
    _require_equal(models, "the step", lambda model: model.step)
    for model in models[1:]:
        if (model.groups, model.frozen_shapes) != (models[0].groups, models[0].frozen_shapes):
            raise mismatch(model.name, models[0].name, "their parameters differ")


def _require_equal(files: Sequence[_File], what: str, fact: Callable[[_File], Hashable]) -> None:
    """Blames a file that differs from most."""
    facts = [fact(file) for file in files]
    for usual, _ in Counter(facts).most_common(1):
        for file, own in zip(files, facts, strict=True):
            if own != usual:
                other = files[facts.index(usual)].name
                raise mismatch(file.name, other, f"{what} is {own!s:.80}, not {usual!s:.80}")


def _require_distinct(ranks: Sequence[OptimizerFile]) -> None:
    """Nothing in a file of stage 3 tells its rank, so only its values show that it is a copy."""
    first_with: dict[bytes, str] = {}
    for rank in ranks:
        sample = b"".join(map(_ends, (flat.row_major() for flat in rank.flats[:_MOST_SAMPLED])))
        if len(set(sample)) >= _TELLING and first_with.setdefault(sample, rank.name) != rank.name:
            raise mismatch(rank.name, first_with[sample], "one is a copy of the other")


def _ends(storage: Storage) -> bytes:
    head, tail = (bytearray(min(_SAMPLE, storage.nbytes)) for _ in range(2))
    storage.read_into(0, memoryview(head))
    storage.read_into(storage.nbytes - len(tail), memoryview(tail))
    return bytes(head + tail)
