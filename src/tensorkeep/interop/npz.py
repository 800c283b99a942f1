"""Reads and writes a `.npz` file: a zip of `.npy` files, whose tree is a dict of their arrays."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from zlib_ng import zlib_ng

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import GatheredStorage, LostStorage, Storage
from tensorkeep.core.tree.nodes import Node, expect_dict
from tensorkeep.errors import CorruptError
from tensorkeep.files.output import Output
from tensorkeep.files.sinks import Sink
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import Annex
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.inflate import DeflatedRecord, first_bytes
from tensorkeep.formats.zip.directory import Record, ZipListing
from tensorkeep.formats.zip.records import Records
from tensorkeep.formats.zip.writer import ZipStream, stream_size
from tensorkeep.interop.npy import array_node, npy_content, read_header, tensor_dtype

SUFFIX = ".npy"
_OUR_RECORDS = "tensorkeep."  # such as the one in which `recover` says what it doubted


def read_listing(listed: ZipListing, options: ReadOptions) -> Document | None:
    if not all(name.endswith(SUFFIX) or name.startswith(_OUR_RECORDS) for name in listed.names):
        return None
    source, records = listed.source, Records(listed.source)
    arrays: dict[str, Node] = {}
    document = Document(catalog.NPZ, arrays, [source, records], options.reading(source), True)
    try:
        for name, record in zip(listed.names, listed.records, strict=True):
            stored = records.storage(record)
            document.checksummed &= stored.checksummed or type(stored) is LostStorage
            if not name.endswith(SUFFIX):
                document.extras[name] = stored
            elif (key := name.removesuffix(SUFFIX)) in arrays:
                raise CorruptError(f"the zip has two records named {name!r:.200}")
            else:
                arrays[key] = _array_or_loss(key, record, stored, document, options)
    except BaseException:
        records.close()
        raise
    document.trailing_bytes = source.size - listed.end
    source.consumed(listed.end)
    return document


def _array_or_loss(
    key: str, record: Record, stored: Storage, document: Document, options: ReadOptions
) -> Node:
    try:
        return _array(record, stored, document)
    except CorruptError as error:
        if options.salvage:
            return LostStorage(0, "cpu", None, error.cause)
        raise CorruptError(error.cause, "Fetch the file again", paths=[key]) from None


def _array(record: Record, stored: Storage, document: Document) -> Node:
    header, raw = read_header(partial(_first_bytes, stored))
    size = stored.nbytes - len(raw)
    if header.data_bytes not in (None, size):
        raise CorruptError(f"it has {size:,} bytes where {header.data_bytes:,} are declared")
    if not size:
        stored.verify()  # no later read would
    document.structure_bytes += len(raw) if tensor_dtype(header) else stored.nbytes
    return array_node(header, _after(raw, stored, record.crc), document.reading)


def _first_bytes(stored: Storage, size: int) -> bytes:
    if isinstance(stored, DeflatedRecord):
        return first_bytes(stored.pieces(size), size)
    start = bytearray(min(size, stored.nbytes))
    stored.read_into(0, memoryview(start))
    return bytes(start)


def _after(header: bytes, stored: Storage, crc: int) -> Storage:
    size = stored.nbytes - len(header)
    if not isinstance(stored, StoredRange):
        return GatheredStorage(stored, [Box(len(header), (), size)], [0])
    # CRC-32 is linear, so taking out the header's share leaves the checksum of the data alone.
    own = crc ^ zlib_ng.crc32_combine(zlib_ng.crc32(header), 0, size)
    start = stored.start + len(header)
    return StoredRange(stored.source, start, size, crc=own if stored.checksummed else None)


def lay_out(tree: Node, annex: Annex) -> NpzFile:
    return NpzFile(tree, annex.extras)


class NpzFile:
    """Its records are stored, and aligned so that they can be mapped."""

    def __init__(self, tree: Node, extras: Mapping[str, Storage]) -> None:
        arrays = expect_dict(tree, "the arrays")
        records = {f"{key}{SUFFIX}": npy_content(key, node) for key, node in arrays.items()}
        self._records = [(name.encode(), each) for name, each in {**records, **extras}.items()]
        self.size = stream_size(self._records)

    def write(self, sink: Sink) -> None:
        with Output(sink, self.size) as output:
            stream = ZipStream(output)
            for name, storage in self._records:
                stream.add(name, storage)
            stream.finish()
