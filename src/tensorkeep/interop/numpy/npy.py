"""Reads a `.npy` file, whose tree is its one array."""

from __future__ import annotations

from functools import partial

from tensorkeep.core.tensors.storage import LostStorage, Storage
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy.cursor import Cursor
from tensorkeep.formats.legacy.embedded import embedded_storages
from tensorkeep.interop.numpy.header import MARK, read_header
from tensorkeep.interop.numpy.members import array_node, tensor_dtype


def matches(head: bytes, source: Source) -> bool:
    return head.startswith(MARK)


def read(source: Source, options: ReadOptions) -> Document:
    header, raw = read_header(partial(source.peek, 0))
    reading, start, size = options.reading(source), len(raw), header.data_bytes
    if size is None:
        cursor = Cursor(source, reading, start)
        tree, end = cursor.pickle(makers=embedded_storages(reading)), cursor.position
    else:
        end = start + size
        data: Storage = StoredRange(source, start, size)
        if options.salvage and end > source.size:
            data, end = LostStorage(size, "cpu", None, "the file ends before it does"), source.size
        source.require(start, end - start)
        tree = array_node(header, data, reading)
    source.consumed(end)  # numpy.save may be called again on one open file
    return Document(
        catalog.NPY,
        tree,
        [source],
        reading,
        structure_bytes=start if tensor_dtype(header) else end,
        trailing_bytes=source.size - end,
    )
