"""Finds where the tensors lie in a file, through the readers of each format."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from tensorkeep.core.limits import limits
from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tree.paths import paths_by_storage
from tensorkeep.errors import LimitError, TensorkeepError
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.compression import codec_of
from tensorkeep.formats.detect import open_content
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.zip import listing as zip_listing
from tensorkeep.sharded.dcp_index import METADATA, Extent, Sharded, read_index

WORTH_OPENING = 16 << 10  # bytes of a file
# Reading a file's structure takes memory, so a file with more than this is kept as bytes.
_MOST_STRUCTURE = 32 << 20
_LIMITS = {"header_bytes": 12_000_000, "records": 100_000, "path_bytes": 16 << 20}
_LEAST_COLUMNS = 16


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
    if not zip_listing.matches(source.peek(0, 512), source):
        return False
    records = zip_listing.list_zip(source, ReadOptions()).records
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
