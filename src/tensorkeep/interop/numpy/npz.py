"""Reads a `.npz` file: a zip of `.npy` files, whose tree is a dict of their arrays."""

from __future__ import annotations

from functools import partial

from zlib_ng import zlib_ng

from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.storage import GatheredStorage, LostStorage, Storage
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.zip.directory import Record
from tensorkeep.formats.zip.listing import ZipListing
from tensorkeep.formats.zip.records import Records
from tensorkeep.interop.numpy.header import read_header
from tensorkeep.interop.numpy.members import array_node, tensor_dtype

SUFFIX = ".npy"
_OUR_RECORDS = "tensorkeep."  # such as the one in which `recover` says what it doubted
_DEFLATE_TABLES = 1024  # bytes at most, before the first that a block stands for


def matches_listing(listed: ZipListing) -> bool:
    if listed.is_from_torch_save:
        return False
    names = [name for name in listed.names if not name.startswith(_OUR_RECORDS)]
    return bool(names) and all(name.endswith(SUFFIX) for name in names)


def read_listing(listed: ZipListing, options: ReadOptions) -> Document:
    source, records = listed.source, Records(listed.source)
    document = Document(catalog.NPZ, {}, [source, records], options.reading(source), True)
    try:
        for name, record in zip(listed.names, listed.records, strict=True):
            stored = records.storage(record)
            document.checksummed &= stored.checksummed or type(stored) is LostStorage
            if not name.endswith(SUFFIX):
                document.extras[name] = stored
            elif (key := name.removesuffix(SUFFIX)) in document.tree:
                raise CorruptError(f"the zip has two records named {name!r:.200}")
            else:
                document.tree[key] = _array_or_loss(key, record, stored, document, options)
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
    """Of a deflated record, without inflating the rest."""
    if not stored.parents:
        return _start_of(stored, size)
    try:
        deflated = _start_of(stored.parents[0], 2 * size + _DEFLATE_TABLES)
        return zlib_ng.decompressobj(-15).decompress(deflated, min(size, stored.nbytes) or 1)
    except zlib_ng.error as error:  # type: ignore[misc]
        raise CorruptError(f"its record cannot be inflated ({error})") from None


def _start_of(storage: Storage, size: int) -> bytes:
    start = bytearray(min(size, storage.nbytes))
    storage.read_into(0, memoryview(start))
    return bytes(start)


def _after(header: bytes, stored: Storage, crc: int) -> Storage:
    size = stored.nbytes - len(header)
    if not isinstance(stored, StoredRange):
        return GatheredStorage(stored, [Box(len(header), (), size)], [0])
    # CRC-32 is linear, so taking out the header's share leaves the checksum of the data alone.
    own = crc ^ zlib_ng.crc32_combine(zlib_ng.crc32(header), 0, size)
    start = stored.start + len(header)
    return StoredRange(stored.source, start, size, crc=own if stored.checksummed else None)
