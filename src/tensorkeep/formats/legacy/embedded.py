"""Outside `torch.save`, a storage pickles itself as a whole legacy stream in a byte string."""

from __future__ import annotations

import re

from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tree.nodes import Global, Node
from tensorkeep.errors import CorruptError
from tensorkeep.files.sources import MemorySource
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.legacy.stream import START, USUAL_PREAMBLE, Stream
from tensorkeep.pickling.interpret import Maker
from tensorkeep.pickling.reader import Reading

# How Python 3 spells such a stream. A pickled data set has one per tensor, so it gets a shortcut.
_USUAL = re.compile(
    re.escape(USUAL_PREAMBLE)
    + rb"\x80\x02\(X\x07\0\0\0storageq\0ctorch\n(?P<kind>\w{1,20})Storage\nq\x01"
    rb"(?P<key>X.\0\0\0\d{1,20})q\x02X.\0\0\0(?P<location>cpu|cuda:\d{1,3})q\x03"
    rb"[KMJ](?P<declared>.{1,4})Ntq\x04Q\.\x80\x02\]q\0(?P=key)q\x01a\.(?P<count>.{8})",
    re.DOTALL,
)


def embedded_storages(reading: Reading) -> dict[Global, Maker]:
    def load_from_bytes(*args: Node) -> Node:
        data = args[0] if len(args) == 1 else None
        if not isinstance(data, str | bytes):
            return NotImplemented
        reading.budget.spend_bytes(len(data))
        if isinstance(data, str):  # Python 2's, which cannot have been UTF-8 and so is Latin-1
            data = data.encode("latin-1")
        return _usual_storage(data) or _any_storage(data, Reading(reading.budget))

    return {Global("torch.storage", "_load_from_bytes"): load_from_bytes}


def _usual_storage(data: bytes) -> MemoryStorage | None:
    found = _USUAL.match(data)
    if found is None or (dtype := BY_STORAGE_CLASS.get(found["kind"].decode())) is None:
        return None
    memory = memoryview(data)[found.end() :]
    counts = (int.from_bytes(found[field], "little") for field in ("declared", "count"))
    if any(count * dtype.itemsize != len(memory) for count in counts):
        return None
    return MemoryStorage(memory, found["location"].decode(), dtype)


def _any_storage(data: bytes, reading: Reading) -> Node:
    """Read without makers, so that nesting ends here. What is no storage stays a recorded call."""
    if not START.match(data):
        return NotImplemented
    inner = Stream(MemorySource(data), reading, {}, {})
    for cause in inner.lost.values():
        raise CorruptError(f"a storage inside the pickle is damaged: {cause}")
    if not isinstance(stored := inner.tree, StoredRange) or reading.side_effects:
        return NotImplemented
    return MemoryStorage(
        memoryview(data)[stored.start : stored.high], stored.location, stored.dtype
    )
