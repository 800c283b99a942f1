"""Finds files with the same bytes. Those that differ are read only as far as their difference."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing
from functools import partial

from tensorkeep.core.progress import Meter, Progress
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import TensorkeepError
from tensorkeep.files.folders import Entry, Folder

_LEAST = 4 << 10  # a smaller file takes one block of a disk either way
_SAMPLE = 4 << 10
_SAMPLES = 8
_GROWTH = 8


def identical_files(top: Folder, files: Iterable[Entry], progress: Progress) -> list[list[Entry]]:
    """The groups among `files`, which are named by their paths from `top`."""
    distinct = {file.identity or file.name: file for file in files if file.size >= _LEAST}
    groups = _split(list(distinct.values()), lambda file: file.size)
    groups = [
        part
        for group in groups
        for part in _split(group, partial(_digest, top, _samples(group[0].size), None))
    ]
    meter = Meter(progress, sum(file.size for group in groups for file in group), "comparing")
    return [same for group in groups for same in _compared(top, group, meter)]


def _samples(size: int) -> list[tuple[int, int]]:
    """The end comes first: a zip has the checksums of its records there."""
    starts = (size - _SAMPLE) // _SAMPLES
    spread = [
        (n * starts, n * starts + _SAMPLE) for n in range(_SAMPLES if starts > _SAMPLE else 0)
    ]
    return [(size - _SAMPLE, size), *spread]


def _compared(top: Folder, group: list[Entry], meter: Meter) -> list[list[Entry]]:
    groups, size, start = [group], group[0].size, 0
    while groups and start < size:
        end = min(max(start * _GROWTH, 16 * _SAMPLE), size)
        before = sum(map(len, groups))
        digest = partial(_digest, top, [(start, end)], meter)
        groups = [part for each in groups for part in _split(each, digest)]
        meter.advance((before - sum(map(len, groups))) * (size - end))
        start = end
    return groups


def _split(files: list[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    parts: dict[Hashable, list[Entry]] = {}
    for file in files:
        parts.setdefault(key(file), []).append(file)
    return [part for part in parts.values() if len(part) > 1]


def _digest(
    top: Folder, ranges: list[tuple[int, int]], meter: Meter | None, file: Entry
) -> Hashable:
    digest = hashlib.sha256()
    try:
        with closing(top.open(file)) as source:
            for offset, size in _pieces(ranges):
                digest.update(source.read(offset, size))
                if meter:
                    meter.advance(size)
    except (OSError, TensorkeepError):  # it has gone or changed meanwhile, and so equals no other
        return file.name
    return digest.digest()


def _pieces(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for start, end in ranges:
        for offset in range(start, end, CHUNK):
            yield offset, min(CHUNK, end - offset)
