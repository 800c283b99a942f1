"""Reads the pickles of a `torch.package` archive. The source code beside them is never imported.

The tree is its one pickle, or else a dict of them by their paths, such as "model/model.pkl".
"""

from __future__ import annotations

from functools import partial
from typing import Any

from tensorkeep.core.tree.nodes import Call, Global, Node
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy.embedded import embedded_storages
from tensorkeep.formats.torchscript.modules import with_constants
from tensorkeep.formats.zip.archive import Archive
from tensorkeep.formats.zip.directory import Record
from tensorkeep.formats.zip.listing import ZipListing
from tensorkeep.interop.exported.records import read_archive, records_below, root_with
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import expect

_MARK = ".data/extern_modules"
_PICKLE_ENDS = (b"\x80\x03.", b"\x80\x04.")  # the first two bytes and the last, of either protocol
_SCRIPTED = Global("torch.jit._script", "unpackage_script_module")


def matches_listing(listed: ZipListing) -> bool:
    return root_with(listed, _MARK) is not None


def read_listing(listed: ZipListing, options: ReadOptions) -> Document:
    root = root_with(listed, _MARK) or b""
    return read_archive(
        listed, root, catalog.PACKAGE, options, partial(_read_pickles, listed, root)
    )


def _read_pickles(listed: ZipListing, root: bytes, archive: Archive, document: Document) -> Node:
    pickles, resources = _Pickles(archive, document.reading), records_below(listed, root).items()
    trees = {
        name: pickles.read(name) for name, each in resources if _is_pickle(name, each, archive)
    }
    if not trees:
        raise FormatError(
            "it is a torch.package archive without any pickled object, not a checkpoint",
            "Unzip it to get at its other resources",
        )
    return trees if len(trees) > 1 else trees.popitem()[1]


def _is_pickle(name: str, record: Record, archive: Archive) -> bool:
    """A resource may have any name, and nothing but its content says that it is a pickle."""
    if name.startswith(".data/") or record.size < 3:
        return False
    stored, ends = archive.records.storage(record), memoryview(bytearray(3))
    stored.read_into(0, ends[:2])
    stored.read_into(stored.nbytes - 1, ends[2:])
    if ends.tobytes() in _PICKLE_ENDS:
        return True
    if ends[0] == 0x80 or ends[2] == ord("."):
        stored.verify()  # it may be a damaged one
    return False


class _Pickles:
    def __init__(self, archive: Archive, reading: Reading) -> None:
        self._archive, self._reading = archive, reading
        self._load_storage = archive.persistent_loader(".data/")
        self._objects: dict[int, Node] = {}

    def read(self, name: str) -> Node:
        makers = embedded_storages(self._reading)
        return read_pickle(self._archive.read(name), self._reading, self._load, makers=makers)[0]

    def _load(self, identity: Any) -> Node:
        match identity:
            case ("storage", storage_class, int() | str() as key, location, count):
                name = f"{key!s:.100}".removesuffix(".storage") + ".storage"
                return self._load_storage(("storage", storage_class, name, location, count))
            case ("reduce_package", int(number), Global() as function, tuple(args)):
                if number not in self._objects:
                    self._objects[number] = self._object(function, args)
                return self._objects[number]
            case ("reduce_package", Global() as function, tuple(args)):  # until torch 1.9
                return self._object(function, args)
        raise CorruptError("a persistent id describes neither a storage nor an object")

    def _object(self, function: Global, args: tuple[Node, ...]) -> Node:
        """An object that packages itself in a way of its own."""
        if function != _SCRIPTED or self._reading.torchscript:
            return Call(function, args=args)
        folder = f".data/ts_code/{expect(args[0], str, 'the number of a module')}/"
        self._reading.torchscript = True
        try:
            module, constants = (self.read(f"{folder}{part}.pkl") for part in ("data", "constants"))
        finally:
            self._reading.torchscript = False
        return with_constants(module, dict(enumerate(constants)))
