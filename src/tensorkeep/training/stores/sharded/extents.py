"""Reads chosen extents of a sharded checkpoint, and opens only the files that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from tensorkeep.api.realize import realize
from tensorkeep.core.tree.nodes import Table
from tensorkeep.distributed.folder import existing_folder
from tensorkeep.errors import CorruptError, about
from tensorkeep.files.folders import Folder
from tensorkeep.files.places import StorageOptions
from tensorkeep.frameworks.gate import Trust
from tensorkeep.sharded.assembly import coverage_fault
from tensorkeep.sharded.dcp import DataFiles, check_apart, index_names, naming_damage, read_indexes
from tensorkeep.sharded.dcp_index import Extent, Index, Sharded
from tensorkeep.training.stores.base import equal_shares

Share = list[tuple[Extent, str]]  # each with the name of its entry


def read_values(path: str, options: StorageOptions, names: Iterable[str]) -> dict[str, Any]:
    """The plain values that it has of these."""
    with _folder(path, options) as folder:
        entries = _index(folder).entries
        wanted = {name: entry for name in names if isinstance(entry := entries.get(name), Extent)}
        values = {}
        with closing(DataFiles(folder, wanted.values(), 0)) as files:
            for name, extent in wanted.items():
                with naming_damage(name, extent):
                    values[name] = realize(files.tree_of(extent), Trust(None, ()))
        return values


def shares(path: str, options: StorageOptions, count: int) -> list[Share]:
    """Check the index, and divide all that it lists, so that no other rank needs to read it.

    Shares follow the files, so a rank gets about its own file where all wrote equally much. What
    one rank wrote for all, as under DDP, is spread over all.
    """
    with _folder(path, options) as folder:
        index = _index(folder)
        check_apart(index.extents())
        listed: Share = []
        for name, entry in index.entries.items():
            if not isinstance(entry, Sharded):
                listed.append((entry, name))
            elif fault := coverage_fault(entry.shape, entry.shards):
                raise CorruptError(fault, paths=[name])
            else:
                listed += [(extent, name) for extent in entry.shards.values()]
    # By length first, so that the file of rank 2 comes before that of rank 10.
    listed.sort(key=lambda item: (len(item[0].file), item[0].file, item[0].offset))
    return equal_shares({item: item[0].length for item in listed}, count)


def verify(path: str, options: StorageOptions, share: Share) -> None:
    extents = [extent for extent, _ in share]
    with _folder(path, options) as folder, closing(DataFiles(folder, extents, 0)) as files:
        for extent, name in share:
            with naming_damage(name, extent):
                if extent.crc is not None:
                    files.bytes_of(extent)
                else:
                    for storage in Table.of(files.tree_of(extent)).by_storage():
                        storage.verify()


@contextmanager
def _folder(path: str, options: StorageOptions) -> Iterator[Folder]:
    folder = existing_folder(path, options)
    with about(folder.name):
        yield folder


def _index(folder: Folder) -> Index:
    return read_indexes(folder, index_names(folder.names()))[0]
