"""Reads pickles only for their transcript, without the tensors that they refer to."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from tensorkeep.core.tensors.storage import MetaStorage
from tensorkeep.core.tree.nodes import Node
from tensorkeep.files.sources import SliceSource, Source
from tensorkeep.formats import catalog
from tensorkeep.formats.catalog import HEAD
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.legacy import LegacyStream, PickleCursor
from tensorkeep.pickling.reader import Reading
from tensorkeep.sharded.dcp_index import sealed
from tensorkeep.tools.verify.safety.names import LOAD_FROM_BYTES

Embedded = dict[bytes | str, None]  # in order, each once

_LONGEST_PADDING = 1 << 16
_SEAL = sealed(b"")[:-4]


def read_all(source: Source, reading: Reading, embedded: Embedded) -> None:
    """One after another, to the end of the file. `embedded` gets what torch would load in turn."""
    makers = {LOAD_FROM_BYTES: partial(_load_from_bytes, embedded)}
    at = 0
    while not (at and _is_padding(source, at)):
        rest = SliceSource(source, at, source.size - at)
        if catalog.LEGACY.matches(rest.peek(0, HEAD), rest):
            at += LegacyStream(rest, reading, makers, {}).end
        else:
            cursor = PickleCursor(rest, reading)
            cursor.pickle(lambda _: MetaStorage(0), makers)
            at += cursor.position


def read_tar_checkpoint(source: Source, reading: Reading) -> None:
    """Its members mix pickles with numbers, so only its own reader can follow them."""
    catalog.TAR.read(source, _Transcribed(shared=reading)).close()


@dataclass(frozen=True)
class _Transcribed(ReadOptions):
    shared: Reading = field(kw_only=True)

    def reading(self, source: Source) -> Reading:
        return self.shared


def _load_from_bytes(embedded: Embedded, *args: Node) -> Node:
    """torch hands the argument of this function to `torch.load`, with full trust."""
    if len(args) != 1 or type(args[0]) not in (bytes, str):
        return NotImplemented
    embedded[args[0]] = None
    return MetaStorage(0)


def _is_padding(source: Source, at: int) -> bool:
    if source.size - at > _LONGEST_PADDING:
        return False
    rest = source.read(at, source.size - at)
    return not rest.strip(b"\0\r\n ") or rest[:-4] == _SEAL
