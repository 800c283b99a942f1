"""Reads the weights and constants of a `.pt2` file. Its graph is never parsed.

The tree is the program's state dict, with any constants under `CONSTANTS`. Since torch 2.9 a JSON
record describes the tensors. Before that they were a file of `torch.save` inside the zip.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MetaStorage, Storage
from tensorkeep.core.tensors.views import Tensor, element_span
from tensorkeep.core.tree.nodes import Node, is_tensor
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.sources import MemorySource
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.json_header import read_json
from tensorkeep.formats.zip import reader as zip_reader
from tensorkeep.formats.zip.archive import Archive
from tensorkeep.formats.zip.listing import ZipListing, list_zip
from tensorkeep.interop.archives.zip import StorageSource
from tensorkeep.interop.exported.records import read_archive, records_below, root_with
from tensorkeep.pickling.torch_reading import expect, ints

_FIRST_LAYOUT = "serialized_exported_program.json"  # until torch 2.7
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


def matches_listing(listed: ZipListing) -> bool:
    return _root(listed) is not None


def read_listing(listed: ZipListing, options: ReadOptions) -> Document:
    root = _root(listed) or b""
    read_tree = partial(_read_programs, list(records_below(listed, root)), options)
    return read_archive(listed, root, catalog.PT2, options, read_tree)


def _root(listed: ZipListing) -> bytes | None:
    root = root_with(listed, "archive_format")
    return root_with(listed, _FIRST_LAYOUT) if root is None else root


def _read_programs(
    names: list[str], options: ReadOptions, archive: Archive, document: Document
) -> Node:
    payloads = _Payloads(archive, document, options)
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
    plain = {"parameter": False, "requires_grad": False}  # as `state_dict()` gives them
    detached = {id(each): replace(each, **plain) for each in weights.values() if is_tensor(each)}
    state = {name: detached.get(id(each), each) for name, each in weights.items()}
    if constants and state.setdefault(catalog.CONSTANTS, constants) is not constants:
        raise FormatError(f"it has a weight named {catalog.CONSTANTS}", "Use torch.export.load")
    return state


class _Payloads:
    def __init__(self, archive: Archive, document: Document, options: ReadOptions) -> None:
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
        found = {}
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
        listed = list_zip(source, self._options)
        if not zip_reader.matches_listing(listed):
            raise CorruptError(f"the record {record!r:.200} is damaged", "Fetch the file again")
        part = zip_reader.read_listing(listed, self._options)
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
