"""Reads a sharded checkpoint as one tree of whole tensors, without torch."""

from __future__ import annotations

from contextlib import ExitStack
from math import prod

from tensorkeep.core.limits import check_expansion
from tensorkeep.core.tensors.storage import LostStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.folders import Folder
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadFile, ReadOptions
from tensorkeep.pickling.reader import Reading
from tensorkeep.sharded.dcp.contents import DataFiles, check_apart, index_names, read_indexes
from tensorkeep.sharded.dcp.metadata import Extent, Index, Sharded
from tensorkeep.sharded.dcp.nesting import nested
from tensorkeep.sharded.dcp.tensors import assembled, read_shard
from tensorkeep.sharded.pieces.assembly import AssembledStorage, shard_failure
from tensorkeep.sharded.pieces.chunks import coverage_fault

_UNSHARDED_PARTS = ("common.pt", "meta.pt")  # where Megatron and Lightning keep the rest


def find_sets(folder: Folder, names: list[str]) -> list[list[str]]:
    found = [*index_names(names), *(name for name in names if name.endswith(".distcp"))]
    return [[*found, *(name for name in _UNSHARDED_PARTS if name in names)]] if found else []


def read_folder(folder: Folder, options: ReadOptions, read_file: ReadFile) -> Document:
    names = folder.names()
    document, index = read_flat(folder, names, options)
    with ExitStack() as on_failure:
        on_failure.enter_context(document)
        document.tree = nested(document.tree, index.planner_data, document.reading.budget)
        for name in _UNSHARDED_PARTS:
            if name in names:
                document.sources.append(source := folder.open(name))
                _add_part(document, name, read_file(source))
        on_failure.pop_all()
    return document


def read_flat(folder: Folder, names: list[str], options: ReadOptions) -> tuple[Document, Index]:
    """A document, unchecked, whose tree has each entry under its name in the index."""
    index, index_bytes, contents = _open(folder, index_names(names))
    reading = Reading(contents.budget, options.encoding)
    try:
        tree = {
            name: _tensor(entry, contents)
            if isinstance(entry, Sharded)
            else _value(name, entry, contents, reading, options)
            for name, entry in index.entries.items()
        }
        storages = (getattr(node, "storage", None) for node in tree.values())
        dense = sum(storage.nbytes for storage in storages if type(storage) is AssembledStorage)
        check_expansion(contents.size, dense, "its shards")
        if not index.is_sealed:
            tensors = (entry for entry in index.entries.values() if isinstance(entry, Sharded))
            contents.look_for_checksums(at for entry in tensors for at in entry.shards.values())
    except BaseException:
        contents.close()
        raise
    contents.version = index.save_id
    document = Document(catalog.DCP, tree, [contents], reading, checksummed=contents.checksummed)
    document.folder, document.structure_bytes = folder.name, index_bytes
    return document, index


def _open(folder: Folder, names: list[str]) -> tuple[Index, int, DataFiles]:
    """The index and its files, which a save over the folder may replace between the two."""
    index, size = read_indexes(folder, names)
    while True:
        extents = index.extents()
        check_apart(extents)
        contents = DataFiles(folder, extents, size)
        if not contents.lacks_files:
            return index, size, contents
        with ExitStack() as stale:
            stale.callback(contents.close)
            now, size_now = read_indexes(folder, names)
            if now.save_id == index.save_id:
                stale.pop_all()
                return index, size, contents
        index, size = now, size_now


def _tensor(entry: Sharded, contents: DataFiles) -> Node:
    faults = filter(None, map(contents.fault, entry.shards.values()))
    fault = coverage_fault(entry.shape, entry.shards) or next(faults, None)
    # Their bytes are not all that there is to these, and only the shard tells the rest.
    special = entry.layout != "strided" or entry.dtype.kind in ("quantized", "complex")
    if not fault and special and len(entry.shards) == 1:
        ((chunk, extent),) = entry.shards.items()
        try:
            return read_shard(entry, chunk, contents)
        except CorruptError as error:
            fault = shard_failure(chunk, extent.file, error)
    if fault:
        lost = LostStorage(prod(entry.shape) * entry.dtype.itemsize, "cpu", entry.dtype, fault)
        return Tensor.contiguous(lost, entry.dtype, entry.shape)
    return assembled(entry, contents)


def _value(
    name: str, extent: Extent, contents: DataFiles, reading: Reading, options: ReadOptions
) -> Node:
    try:
        if contents.is_zip(extent):
            return contents.tree_of(extent, reading)
        contents.budget.spend_bytes(extent.length)
        return contents.bytes_of(extent)
    except CorruptError as error:
        if options.salvage:
            return LostStorage(extent.length, "cpu", None, error.cause)
        raise CorruptError(
            f"the value {name!r:.200} is damaged: {error.cause}",
            f"Fetch {extent.file!r:.200} again, or get the rest with `tensorkeep recover`",
        ) from None


def _add_part(document: Document, name: str, part: Document) -> None:
    """Its entries go beside the sharded ones, or under its own name if any would clash."""
    document.absorb(part, name)
    if isinstance(part.tree, dict) and document.tree.keys().isdisjoint(part.tree):
        document.tree.update(part.tree)
    else:
        while name in document.tree:
            name += "_"
        document.tree[name] = part.tree
