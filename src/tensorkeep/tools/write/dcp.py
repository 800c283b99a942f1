"""A distributed checkpoint as a destination: a data file under a new name, and then its index."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tensorkeep.core.tree.nodes import Node
from tensorkeep.files import places
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.formats.catalog import DCP, Annex
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.sharded.dcp import index_names, read_flat
from tensorkeep.sharded.dcp_index import METADATA
from tensorkeep.sharded.dcp_writer import DataFile
from tensorkeep.tools.write.destination import Destination
from tensorkeep.tools.write.draft import Draft
from tensorkeep.tools.write.shards import Shard


class DcpDraft(Draft):
    """Of the data file, which is read back through an index that is not yet written."""

    file: DataFile

    def __init__(self, tree: Node, name: str) -> None:
        self.format, self._annex, self._same_sharing = DCP, Annex(), False
        self.file = DataFile(tree, name)
        self.expected = self.file.entries

    def _open(self, file: str | Source) -> Document:
        folder = _Unfinished(MemorySource(self.file.index), places.open_source(file))
        return read_flat(folder, [METADATA], ReadOptions())[0]


class _Unfinished(Folder):
    def __init__(self, index: Source, data: Source) -> None:
        super().__init__(data.name)
        self._index, self._data = index, data

    def _open(self, name: str) -> Source:
        return self._index if name == METADATA else self._data


class DcpSet:
    """As a `ShardSet`. An old checkpoint stays whole until its index is replaced."""

    name = METADATA

    def __init__(self, folder: str) -> None:
        self._folder, self._index = folder, Destination(places.child(folder, METADATA))
        names = listed.names() if (listed := places.open_folder(folder)) else []
        self._old = [*index_names(names), *(name for name in names if name.endswith(".distcp"))]
        self._data = f"__0_{secrets.token_hex(8) if self._old else 0}.distcp"

    def existing(self) -> Collection[str]:
        return self._old

    def planned(self, count: int) -> list[str]:
        return [self._data, METADATA]

    def draft(self, tree: Node) -> Draft:
        self._draft = DcpDraft(tree, self._data)
        return self._draft

    @contextmanager
    def replacing(self, shards: Sequence[Shard]) -> Iterator[None]:
        data = places.child(self._folder, self._data)
        old = [places.child(self._folder, name) for name in self._old if name != METADATA]
        with shards[0].writing(Destination(data), old):
            yield
        try:
            with self._index.sink([data]) as sink:
                sink.write(memoryview(self._draft.file.index))
        except Exception:
            if places.version_of(places.child(self._folder, METADATA)) == self._index.seen:
                places.remove(data)
            raise
        for place in old:
            places.remove(place)
