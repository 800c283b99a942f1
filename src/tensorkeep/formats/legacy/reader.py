"""Reads a file that is a legacy stream, or that begins with one."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.formats.legacy.embedded import embedded_storages
from tensorkeep.formats.legacy.stream import START, Stream


def matches(head: bytes, source: Source) -> bool:
    return START.match(head) is not None


def read(source: Source, options: ReadOptions) -> Document:
    def parse(lost: Mapping[str, str]) -> Stream:
        reading = options.reading(source)
        return Stream(source, reading, embedded_storages(reading), lost, salvage=options.salvage)

    stream = parse({})
    if stream.lost:  # that shows only after the tree is built on them, so build it again
        stream = parse(stream.lost)
    document = Document(catalog.LEGACY, stream.tree, [source], stream.reading)
    document.structure_bytes = stream.structure_bytes
    document.trailing_bytes = source.size - stream.end
    source.consumed(stream.end)
    return document
