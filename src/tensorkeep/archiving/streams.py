"""Divides a file into streams and chunks, by where its tensors lie.

A stream is a large tensor, or small tensors of one kind laid end to end, or all that is left.
"""

from __future__ import annotations

import posixpath
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkeep.archiving.tka.chunks import CHUNK_ROW, MOST_OPEN, PIECE_ROW, ChunkRef, FileMap
from tensorkeep.core.limits import limits
from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import LimitError, TensorkeepError, TruncatedError
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.opening import open_content
from tensorkeep.interop.compression import codec_of
from tensorkeep.sharded.dcp import METADATA, Extent, Sharded, read_index
from tensorkeep.values.coding.encoder import ChunkLayout

WORTH_OPENING = 16 << 10  # bytes of a file
# Reading a file's structure takes memory, so a file with more than this is kept as bytes.
_MOST_STRUCTURE = 32 << 20
_LIMITS = {"header_bytes": 12_000_000, "records": 100_000, "path_bytes": 16 << 20}
_LEAST_COLUMNS = 16
# Counted in values, so that the chunks of a tensor and of its narrower copy correspond.
CHUNK_VALUES = 256 << 10
_SMALL_VALUES = 8192  # below which a tensor shares its chunk
_TINY_VALUES = 16  # below which it stays among the bytes around it
_CHUNK_BYTES = 1 << 20  # of what is no tensor
_NAMED_GROUPS = 16  # of small tensors, after which only their dtypes tell them apart
_MOST_GROUPS = MOST_OPEN - 2  # beside a large tensor and what is no tensor
_PROBE_VALUES = 64
_Ranges = list[tuple[int, int]]  # the position and the size of each


class StoredTensor(NamedTuple):
    start: int  # in the file
    size: int
    name: str
    dtype: DType
    columns: int  # if it is a matrix, and otherwise 0


class TensorFinder:
    """For the files of one folder and all below it, which `open_file` opens by name."""

    def __init__(self, open_file: Callable[[str], AbstractContextManager[Source]]) -> None:
        self._open_file = open_file
        self._index_name = ""
        self._shards: dict[str, list[tuple[str, Extent]]] = {}  # in that index, by file

    def find(self, name: str, file: Source) -> list[StoredTensor]:
        """By position, and apart from each other. A damaged file or any other has none."""
        if file.size < WORTH_OPENING or codec_of(file.peek(0, 16)):
            return []
        found: list[StoredTensor] = []
        with suppress(TensorkeepError), limits(**_LIMITS):
            for prefix, extent in self._shards_in(name) or [("", Extent(name, 0, file.size))]:
                found += list(_tensors_in(_Structure(file, extent.offset, extent.length), prefix))
        apart: list[StoredTensor] = []
        for tensor in sorted(found, key=lambda tensor: tensor.start):
            if not apart or apart[-1].start + apart[-1].size <= tensor.start:
                apart.append(tensor)
        return apart

    def _shards_in(self, name: str) -> list[tuple[str, Extent]]:
        """A distributed checkpoint's file is a row of small ones, which only its index names."""
        folder, file = posixpath.split(name)
        if not file.endswith(".distcp"):
            return []
        of_its_rank = "_".join(file.split("_")[:3]) + METADATA
        for index in (METADATA, of_its_rank):
            with suppress(FileNotFoundError):
                self._read_index(posixpath.join(folder, index))
                return self._shards.get(file, [])
        return []

    def _read_index(self, name: str) -> None:
        if name == self._index_name:
            return
        with self._open_file(name) as source:
            self._index_name, self._shards = name, {}
            entries = read_index(_Structure(source, 0, source.size)).entries
        for key, entry in entries.items():
            for chunk, extent in entry.shards.items() if isinstance(entry, Sharded) else ():
                label = f"{'x'.join(map(str, chunk.offsets))}:{key}"
                self._shards.setdefault(extent.file, []).append((label, extent))


def is_cut_short(file: Source) -> bool:
    """Whether a checkpoint is empty, or ends too early."""
    if file.size and not codec_of(file.peek(0, 16)):
        try:
            with limits(**_LIMITS):
                list(_tensors_in(_Structure(file, 0, file.size), ""))
        except TensorkeepError as error:
            return isinstance(error, TruncatedError)
    return not file.size


def _tensors_in(source: _Structure, prefix: str) -> Iterator[StoredTensor]:
    if _has_large_pickle(source):
        return
    with open_content(source, ReadOptions()) as document:
        if not isinstance(document, Document):  # it is an archive itself
            return
        paths = paths_by_storage(document.tree)
        for number, (storage, views) in enumerate(document.table.by_storage().items()):
            if not isinstance(storage, StoredRange) or storage.source is not source:
                continue
            dtype = views[0].dtype if views else storage.dtype or UINT8
            start, size = storage.start, storage.nbytes - storage.nbytes % dtype.word
            source.require(start, size)
            strides = views[0].strides if len(views) == 1 else ()
            columns = min((stride for stride in strides if stride >= _LEAST_COLUMNS), default=0)
            name = prefix + paths.get(storage, [f"#{number}"])[0]
            yield StoredTensor(source.offset + start, size, name, dtype, columns)


def _has_large_pickle(source: Source) -> bool:
    """The zip reader sets memory aside for a whole pickle before it reads any."""
    if not catalog.ZIP.matches(source.peek(0, 512), source):
        return False
    records = catalog.ZIP.lister.list_members(source, ReadOptions()).records
    return any(each.size > _MOST_STRUCTURE and each.path.endswith(b".pkl") for each in records)


class _Structure(SliceSource):
    """Lets a reader take only so much, since a pickle may be gigabytes that it would hold."""

    def __init__(self, file: Source, offset: int, size: int) -> None:
        super().__init__(file, offset, size)
        self.offset = offset
        self.stored_size = min(size, 200_000)  # which bounds the objects that it may create
        self._left = _MOST_STRUCTURE

    def read(self, offset: int, size: int) -> bytes:
        self._left -= size
        if self._left < 0:
            raise LimitError("its structure is too large to look into")
        return super().read(offset, size)


@dataclass(eq=False, slots=True)
class ValueStream:
    name: str
    dtype: DType | None  # None for what is no tensor
    columns: int
    size: int
    chunks: range  # their numbers in the map
    map: FileMap
    probe: bytes = b""  # a few of its values, by which to find a stream that resembles it

    def layout(self, index: int) -> ChunkLayout:
        phase = index * CHUNK_VALUES % self.columns if self.columns else 0
        return ChunkLayout(self.dtype, self.columns, phase)

    def written(self, index: int) -> ChunkRef | None:
        """Its chunk at `index`, once that is in the archive."""
        if index >= len(self.chunks):
            return None
        ref = self.map.ref(self.chunks[index])
        return ref if ref.length else None


def divide(file: Source, tensors: list[StoredTensor]) -> tuple[FileMap, list[ValueStream]]:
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
        streams.append(ValueStream(name, dtype, columns, size, chunks, file_map, probe))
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
