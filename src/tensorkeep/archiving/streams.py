"""Divides a file into streams, and those into chunks.

A stream is a large tensor, or small tensors of one kind laid end to end, or all that is left.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorkeep.archiving.tensors import StoredTensor
from tensorkeep.archiving.tka.chunks import ChunkRef
from tensorkeep.archiving.tka.encoder import Layout
from tensorkeep.archiving.tka.file_map import CHUNK_ROW, MOST_OPEN, PIECE_ROW, FileMap
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.files.sources import Source

# Counted in values, so that the chunks of a tensor and of its narrower copy correspond.
CHUNK_VALUES = 256 << 10
_SMALL_VALUES = 8192  # below which a tensor shares its chunk
_TINY_VALUES = 16  # below which it stays among the bytes around it
_CHUNK_BYTES = 1 << 20  # of what is no tensor
_NAMED_GROUPS = 16  # of small tensors, after which only their dtypes tell them apart
_MOST_GROUPS = MOST_OPEN - 2  # beside a large tensor and what is no tensor
_PROBE_VALUES = 64

_Ranges = list[tuple[int, int]]  # the position and the size of each


@dataclass(eq=False, slots=True)
class Stream:
    name: str
    dtype: DType | None  # None for what is no tensor
    columns: int
    size: int
    chunks: range  # their numbers in the map
    map: FileMap
    probe: bytes = b""  # a few of its values, by which to find a stream that resembles it

    def layout(self, index: int) -> Layout:
        phase = index * CHUNK_VALUES % self.columns if self.columns else 0
        return Layout(self.dtype, self.columns, phase)

    def written(self, index: int) -> ChunkRef | None:
        """Its chunk at `index`, once that is in the archive."""
        if index >= len(self.chunks):
            return None
        ref = self.map.ref(self.chunks[index])
        return ref if ref.length else None


def divide(file: Source, tensors: list[StoredTensor]) -> tuple[FileMap, list[Stream]]:
    """A map that still lacks where each chunk will be, and the streams with the widest first."""
    groups = sorted(_grouped(tensors), key=lambda group: -group[0].dtype.word)
    planned: list[tuple[str, DType | None, int, _Ranges]] = [
        (first.name, first.dtype, first.columns, ranges) for first, ranges in groups
    ]
    if rest := _between([each for _, ranges in groups for each in ranges], file.size):
        planned.append(("", None, 0, rest))
    cutter = _Cutter()
    numbers = [
        cutter.cut(ranges, CHUNK_VALUES * dtype.word if dtype else _CHUNK_BYTES)
        for _, dtype, _, ranges in planned
    ]
    file_map, streams = cutter.file_map(), []
    for (name, dtype, columns, ranges), chunks in zip(planned, numbers, strict=True):
        size = sum(size for _, size in ranges)
        probe = _probe(file, ranges, dtype.word) if dtype else b""
        streams.append(Stream(name, dtype, columns, size, chunks, file_map, probe))
    return file_map, streams


def _grouped(tensors: list[StoredTensor]) -> Iterator[tuple[StoredTensor, _Ranges]]:
    """Small tensors go together if their paths begin and end alike, as all first moments do."""
    groups: dict[tuple[str, DType], tuple[StoredTensor, _Ranges]] = {}
    for tensor in tensors:
        count = tensor.size // tensor.dtype.word
        if count >= _SMALL_VALUES:
            yield tensor, [(tensor.start, tensor.size)]
        elif count >= _TINY_VALUES:
            steps = re.sub(r"[0-9]+", "", tensor.name).split(".")
            name = f"{steps[0]}.*.{steps[-1]}" if len(steps) > 1 else "*"
            if len(groups) >= _NAMED_GROUPS and (name, tensor.dtype) not in groups:
                name = "*"
            if len(groups) >= _MOST_GROUPS and (name, tensor.dtype) not in groups:
                continue
            group = groups.setdefault(
                (name, tensor.dtype), (tensor._replace(name=name, columns=0), [])
            )
            group[1].append((tensor.start, tensor.size))
    yield from groups.values()


def _between(ranges: _Ranges, file_size: int) -> _Ranges:
    gaps, position = [], 0
    for start, size in [*sorted(ranges), (file_size, 0)]:
        if position < start:
            gaps.append((position, start - position))
        position = start + size
    return gaps


def _probe(file: Source, ranges: _Ranges, width: int) -> bytes:
    """From the middle, since the first row of an embedding is often zeros."""
    start, size = ranges[len(ranges) // 2]
    count = size // width
    return file.read(start + count // 2 * width, min(count - count // 2, _PROBE_VALUES) * width)


class _Cutter:
    """Cuts ranges of a file into chunks of a given size."""

    def __init__(self) -> None:
        self._pieces = array("q")  # the position, the chunk and the size of each
        self._sizes = array("q")  # of the chunks

    def cut(self, ranges: _Ranges, chunk_size: int) -> range:
        first, room = len(self._sizes), 0
        for position, left in ranges:
            while left:
                if not room:
                    self._sizes.append(0)
                    room = chunk_size
                size = min(left, room)
                self._pieces.extend((position, len(self._sizes) - 1, size))
                self._sizes[-1] += size
                position, left, room = position + size, left - size, room - size
        return range(first, len(self._sizes))

    def file_map(self) -> FileMap:
        table = np.frombuffer(self._pieces, np.int64).reshape(-1, 3)
        table = table[np.argsort(table[:, 0])]
        chunks, pieces = np.zeros(len(self._sizes), CHUNK_ROW), np.zeros(len(table), PIECE_ROW)
        chunks["size"], pieces["chunk"], pieces["size"] = self._sizes, table[:, 1], table[:, 2]
        return FileMap(chunks, pieces)
