"""The weights in the archives of `torch.export` and `torch.package`. Their code is never run.

The tree of a `.pt2` file is its state dict, with any constants under `CONSTANTS`. Since torch 2.9 a
JSON record describes the tensors. Before that they were a file of `torch.save` inside the zip.
The tree of a package is its one pickle, or else a dict of them by their paths.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import Tensor, element_span
from tensorkeep.core.tree.nodes import (
    Call,
    Global,
    Node,
    expect,
    expect_dict,
    expect_sequence,
    is_tensor,
)
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.legacy import embedded_storages
from tensorkeep.formats.torchscript import with_constants
from tensorkeep.formats.zip import reader as zip_reader
from tensorkeep.formats.zip.directory import Record, ZipListing
from tensorkeep.formats.zip.records import TorchZip, has_header
from tensorkeep.interop.zip_and_tar import StorageSource
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import ints

_BOOKKEEPING = (
    *("version", "archive_format", "archive_version", ".data/version", ".data/serialization_id"),
    *(".data/extern_modules", ".data/python_version", ".format_version", ".storage_alignment"),
)
_FIRST_LAYOUT = "serialized_exported_program.json"  # until torch 2.7
_MARKS = {
    "archive_format": catalog.PT2,
    _FIRST_LAYOUT: catalog.PT2,
    ".data/extern_modules": catalog.PACKAGE,
}
_PROGRAM = re.compile(r"models/([^/]+)\.json")
_WEIGHTS = re.compile(r"data/weights/([^/]+)(?:_weights_config\.json|\.pt)")
# torch.export numbers them in its own way.
_DTYPES = {
    code: DTYPES[name]
    for first, names in {
        1: "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128",
        12: "bool bfloat16",
        28: "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu",
        34: "uint32 uint64",
    }.items()
    for code, name in enumerate(names.split(), first)
}
_PICKLE_ENDS = (b"\x80\x03.", b"\x80\x04.")  # the first two bytes and the last, of either protocol
_SCRIPTED = Global("torch.jit._script", "unpackage_script_module")


def read_listing(listed: ZipListing, options: ReadOptions) -> Document | None:
    for mark, format in _MARKS.items():
        wanted = mark.encode()
        for record in listed.records:  # at the top of the zip, or in a folder there
            if wanted in (record.path, record.path.partition(b"/")[2]):
                return _read_archive(listed, record.path.removesuffix(wanted), format, options)
    return None


def _read_archive(
    listed: ZipListing, root: bytes, format: Format, options: ReadOptions
) -> Document:
    source, archive = listed.source, TorchZip(listed, root)
    inside = (record for record in listed.records if record.path.startswith(root))
    records = {record.path[len(root) :].decode("utf-8", "replace"): record for record in inside}
    document = Document(format, None, [source, archive.records], options.reading(source), True)
    try:
        # No checksum covers names, and a damaged one could hide a whole model.
        for name, record in records.items():
            holds_values = name.endswith(".storage") or name[-1:].isdigit()
            if not (holds_values or options.salvage or has_header(source, record)):
                raise CorruptError("a name in the zip's directory is damaged", "Fetch it again")
        archive.big_endian = "byteorder" in archive and archive.read("byteorder") == b"big"
        if format is catalog.PT2:
            document.tree = _read_programs(records, _Payloads(archive, document, options))
        else:
            document.tree = _read_pickles(records, archive, document.reading)
    except BaseException as error:
        for opened in document.sources[1:]:
            opened.close()
        if isinstance(error, TypeError | ValueError | LookupError | AttributeError):
            cause = f"its description of the weights is damaged: {error!r:.200}"
            raise CorruptError(cause, "Fetch the file again") from None
        raise
    for name, stored in archive.rest().items():
        (document.bookkeeping if name in _BOOKKEEPING else document.extras)[name] = stored
    document.checksummed &= archive.checksummed
    document.structure_bytes += archive.structure_bytes
    document.trailing_bytes = source.size - listed.end
    source.consumed(listed.end)
    return document


def _read_programs(names: Collection[str], payloads: _Payloads) -> Node:
    if _FIRST_LAYOUT in names:
        suffix = ".json" if "serialized_state_dict.json" in names else ".pt"
        parts = (f"serialized_{part}{suffix}" for part in ("state_dict", "constants"))
        return _program(*map(payloads.saved, parts))
    found = (_PROGRAM.fullmatch(name) or _WEIGHTS.fullmatch(name) for name in names)
    programs = {
        model: _program(payloads.of(model, "weights"), payloads.of(model, "constants"))
        for model in dict.fromkeys(match[1] for match in found if match)
    }
    if not programs:
        raise FormatError(
            "it is a .pt2 file without an exported program, such as AOTInductor compiles, whose "
            "weights only its machine code describes",
            "Open the checkpoint that it was compiled from",
        )
    return programs if len(programs) > 1 else programs.popitem()[1]


def _program(weights: Node, constants: Node) -> dict[str, Node]:
    weights = expect_dict(weights, "the weights")
    detached = {  # as `state_dict()` gives them
        id(each): replace(each, parameter=False, requires_grad=False)
        for each in weights.values()
        if is_tensor(each)
    }
    state = {name: detached.get(id(each), each) for name, each in weights.items()}
    if constants and state.setdefault(catalog.CONSTANTS, constants) is not constants:
        raise FormatError(f"it has a weight named {catalog.CONSTANTS}", "Use torch.export.load")
    return state


class _Payloads:
    def __init__(self, archive: TorchZip, document: Document, options: ReadOptions) -> None:
        self._archive, self._document, self._options = archive, document, options
        self._storages: dict[str, Storage] = {}
        self._saved: dict[str, Node] = {}

    def of(self, model: str, kind: str) -> Node:
        """The weights or the constants of one program, by name."""
        folder = f"data/{kind}/"
        if (whole := f"{folder}{model}.pt") in self._archive:
            return self.saved(whole)
        data = self._archive.read(f"{folder}{model}_{kind}_config.json")
        config = read_json(MemorySource(data), 0, len(data), f"list of {kind}")["config"]
        self._document.reading.budget.spend(8 * len(config))
        found: dict[str, Node] = {}
        for name, payload in config.items():
            record = folder + expect(payload["path_name"], str, "a record's name")
            if not payload["use_pickle"]:
                found[name] = self._tensor(record, payload["tensor_meta"])
            elif payload["tensor_meta"]:  # or else it is no tensor, and stays an extra record
                found[name] = self.saved(record)
        return found

    def saved(self, record: str) -> Node:
        """The tree of a record that `torch.save` wrote. Its tensors stay where they are."""
        if record not in self._saved:
            if (size := self._archive.size_of(record)) is None:
                raise CorruptError(f"the zip lacks its record {record!r:.200}", "Fetch it again")
            stored = self._archive.storage(record, None, size, "cpu")
            self._saved[record] = self._read_inside(record, stored) if size else {}
        return self._saved[record]

    def _read_inside(self, record: str, stored: Storage) -> Node:
        outer = self._document.sources[0]
        source = StorageSource(outer.name, stored, outer)
        source.origin, source.stored_size = outer.origin, min(stored.nbytes, outer.stored_size)
        listed = zip_reader.list_members(source, self._options)
        if (part := zip_reader.read_listing(listed, self._options)) is None:
            raise CorruptError(f"the record {record!r:.200} is damaged", "Fetch the file again")
        spent = self._options.reading(source).budget.left - part.reading.budget.left
        part.sources.remove(source)  # its bytes are the outer file's, and count once
        self._document.absorb(part, record)
        self._document.reading.budget.spend(spent)
        return part.tree

    def _tensor(self, record: str, meta: dict[str, Any]) -> Tensor:
        if not (dtype := _DTYPES.get(meta["dtype"])):
            raise FormatError(f"it has a tensor of the unknown dtype {meta['dtype']!r:.20}")
        shape, strides = (ints([n["as_int"] for n in meta[key]]) for key in ("sizes", "strides"))
        offset = expect(meta["storage_offset"]["as_int"], int, "an offset")
        if self._archive.size_of(record) == 0 and 0 not in shape:  # exported without its values
            self._storage(record, dtype, meta)
            hollow = MetaStorage((offset + element_span(shape, strides)) * dtype.itemsize)
            return Tensor(hollow, dtype, shape, strides, offset)
        return Tensor(self._storage(record, dtype, meta), dtype, shape, strides, offset)

    def _storage(self, record: str, dtype: DType, meta: dict[str, Any]) -> Storage:
        if record not in self._storages:
            kind, index = expect(meta["device"]["type"], str, "a device"), meta["device"]["index"]
            device = kind if index is None else f"{kind}:{expect(index, int, 'a device')}"
            count = (self._archive.size_of(record) or 0) // dtype.itemsize
            self._storages[record] = self._archive.storage(record, dtype, count, device[:100])
        return self._storages[record]


def _read_pickles(records: dict[str, Record], archive: TorchZip, reading: Reading) -> Node:
    pickles = _Pickles(archive, reading)
    names = (name for name, record in records.items() if _is_pickle(name, record, archive))
    trees = {name: pickles.read(name) for name in names}
    if not trees:
        raise FormatError(
            "it is a torch.package archive without any pickled object, not a checkpoint",
            "Unzip it to get at its other resources",
        )
    return trees if len(trees) > 1 else trees.popitem()[1]


def _is_pickle(name: str, record: Record, archive: TorchZip) -> bool:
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
    def __init__(self, archive: TorchZip, reading: Reading) -> None:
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
        return with_constants(module, dict(enumerate(expect_sequence(constants, "the constants"))))
