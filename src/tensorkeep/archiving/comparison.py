"""Decodes archived files, and compares them with their originals."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from tensorkeep.archiving.copies import ChangedError, CopyingReader, same_bytes
from tensorkeep.archiving.decoding import Decoded, Decoder
from tensorkeep.archiving.originals import MappedOriginal, Original, Originals
from tensorkeep.archiving.tka.contents import Contents
from tensorkeep.archiving.tka.listing import Item
from tensorkeep.core.progress import Meter
from tensorkeep.errors import CorruptError


class Comparison(NamedTuple):
    equal: set[str]  # the original is the archived file, or begins with it
    damaged: dict[str, str]  # why the archived file cannot be decoded


def compare(
    contents: Contents, items: list[Item], originals: Originals, meter: Meter
) -> Comparison:
    """No item may be larger than its original."""
    found, decoder = Comparison(set(), {}), Decoder(contents, meter, by_position=False)
    with closing(decoder.files(items)) as files:
        for item, decoded in files:
            try:
                if _is_equal(originals.by_name[item.name], decoded, decoder.chunks):
                    found.equal.add(item.name)
            except CorruptError as error:
                found.damaged[item.name] = error.cause
    return found


def _is_equal(original: Original, decoded: Iterator[Decoded], chunks: CopyingReader) -> bool:
    """It goes on after a difference, so that damage shows too."""
    copy, differences = None, 0
    for file_map, chunk, data in decoded:
        copy = copy or MappedOriginal(original, file_map)
        with suppress(ChangedError):
            if same_bytes(copy.read_chunk(chunk), data):
                chunks.remember(file_map.ref(chunk), copy, chunk)
                continue
        differences += 1
    return not differences
