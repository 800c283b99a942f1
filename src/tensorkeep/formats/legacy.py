"""The stream that `torch.save` wrote from 2017 to 2020: five pickles, then the storages."""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS, UINT8, DType
from tensorkeep.core.tensors.storage import LostStorage, MemoryStorage, Storage, WindowStorage
from tensorkeep.core.tree.nodes import Global, Node, expect
from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.pickling.interpret import Maker
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import RECORD_CALL, storage_dtype, text

_VERSION = 1001
_USUAL_SYSTEM = {
    "protocol_version": _VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
_USUAL_PREAMBLE = b"".join(
    pickle.dumps(part, 2) for part in (catalog.LEGACY_MAGIC, _VERSION, _USUAL_SYSTEM)
)
_COUNT = struct.Struct("<q")
_BLOCK = 1024
_COST_OF_A_PICKLE = 48  # in objects: setting up a reader is dear beside a pickle of two bytes
# How Python 3 spells an embedded storage. A pickled data set has one for each tensor.
_USUAL = re.compile(
    re.escape(_USUAL_PREAMBLE)
    + rb"\x80\x02\(X\x07\0\0\0storageq\0ctorch\n(?P<kind>\w{1,20})Storage\nq\x01"
    rb"(?P<key>X.\0\0\0\d{1,20})q\x02X.\0\0\0(?P<location>cpu|cuda:\d{1,3})q\x03"
    rb"[KMJ](?P<declared>.{1,4})Ntq\x04Q\.\x80\x02\]q\0(?P=key)q\x01a\.(?P<count>.{8})",
    re.DOTALL,
)


def read(source: Source, options: ReadOptions) -> Document:
    def parse(lost: Mapping[str, str]) -> LegacyStream:
        reading = options.reading(source)
        return LegacyStream(
            source, reading, embedded_storages(reading), lost, salvage=options.salvage
        )

    stream = parse({})
    if stream.lost:  # that shows only after the tree is built on them, so build it again
        stream = parse(stream.lost)
    document = Document(catalog.LEGACY, stream.tree, [source], stream.reading)
    document.structure_bytes = stream.structure_bytes
    document.trailing_bytes = source.size - stream.end
    source.consumed(stream.end)
    return document


class LegacyStream:
    """One checkpoint at the start of a source. `lost` gives the cause for each missing key."""

    def __init__(
        self,
        source: Source,
        reading: Reading,
        makers: Mapping[Global, Maker],
        lost: Mapping[str, str],
        *,
        salvage: bool = False,
    ) -> None:
        self.reading = reading
        self.lost = dict(lost)
        self._source = source
        self._storages: dict[str, Storage] = {}
        self._windows: dict[tuple[Storage, int, int], Storage] = {}
        cursor = PickleCursor(source, reading)
        _skip_preamble(cursor)
        self.tree = cursor.pickle(self._persistent, makers)
        try:
            keys = self._keys(cursor.pickle())
        except TruncatedError:
            if not salvage:
                raise
            keys, cursor.position = [], source.size
        self.structure_bytes = cursor.position
        self.end = min(self._place(keys, cursor.position, salvage), source.size)

    def _persistent(self, identity: Any) -> Node:
        tag, *fields = expect(identity, tuple, "a persistent id")[:7]
        if text(tag) == "module":  # a class, with its source code as it was then
            saved_class: Node = fields[0]
            return saved_class
        if text(tag) != "storage":
            raise TypeError("a persistent id describes neither a storage nor a class")
        storage_class, key, location, count, view = fields if len(fields) > 4 else (*fields, None)
        dtype = storage_dtype(storage_class)
        size = (dtype or UINT8).itemsize
        storage = self._storage(
            _key(key),
            expect(count, int, "a storage's size") * size,
            expect(text(location), str, "a storage's device"),
            dtype,
        )
        if view is None:
            return storage
        _, offset, length = expect(view, tuple, "a storage view")
        start, nbytes = (expect(number, int, "a view's size") * size for number in (offset, length))
        window = (storage, start, nbytes)
        return self._windows.setdefault(window, WindowStorage(*window))

    def _storage(self, key: str, nbytes: int, location: str, dtype: DType | None) -> Storage:
        if nbytes < 0:
            raise ValueError("a storage has a negative size")
        known = self._storages.get(key)
        if known is None:
            known = self._storages[key] = (
                LostStorage(nbytes, location, dtype, self.lost[key])
                if key in self.lost
                else _Payload(self._source, 0, nbytes, location, dtype)
            )
        elif (known.dtype or UINT8) is not (dtype or UINT8):
            if known.nbytes or nbytes:
                raise ValueError(f"the storage {key!r:.80} is declared with two element types")
            return MemoryStorage(memoryview(b""), location, dtype)  # stock allows it when empty
        return known

    def _keys(self, listed: Node) -> list[str]:
        try:
            keys = [_key(key) for key in expect(listed, list, "it")]
        except (TypeError, ValueError) as error:
            raise CorruptError(f"the list of storages is damaged: {error}") from None
        if len(set(keys)) < len(keys) or not self._storages.keys() >= set(keys):
            raise CorruptError("the list of storages does not match the pickle before it")
        return keys

    def _place(self, keys: list[str], offset: int, salvage: bool) -> int:
        """Tell each storage where its bytes are, and return where the last one ends."""
        for key in self._storages.keys() - keys:
            self.lost[key] = "its bytes are not in the file"
        for key in keys:
            storage = self._storages[key]
            start, offset = offset, offset + _COUNT.size + storage.nbytes
            if offset > self._source.size:
                found = max(self._source.size - start - _COUNT.size, 0)
                self.lost[key] = (
                    f"the file is truncated, and has {found:,} of its {storage.nbytes:,} bytes"
                )
            elif type(storage) is _Payload:
                storage.low, storage.high = start, offset
                if salvage:
                    self._note_damage(key, storage)
        return offset

    def _note_damage(self, key: str, storage: Storage) -> None:
        try:
            storage.verify()
        except CorruptError as error:
            self.lost[key] = error.cause


class _Payload(StoredRange):
    """Elements behind their count, which is checked on reading so that opening need not seek."""

    __slots__ = ("_counted",)

    @property
    def start(self) -> int:
        self.verify()
        return self.low + _COUNT.size

    def find(self, window: memoryview, at: int) -> int:
        found, declared = _COUNT.unpack_from(window, at)[0], self.nbytes
        declared //= (self.dtype or UINT8).itemsize
        if found != declared:
            raise self.damaged(
                f"its storage has {found:,} elements where {declared:,} are declared"
            )
        self._counted = True
        return at + _COUNT.size

    def verify(self) -> None:
        if not hasattr(self, "_counted"):
            self.find(memoryview(self.source.read(self.low, _COUNT.size)), 0)


def _skip_preamble(cursor: PickleCursor) -> None:
    if cursor.skip_if(_USUAL_PREAMBLE):
        return
    cursor.pickle()
    if type(version := cursor.pickle()) is not int:
        raise CorruptError("the version of the stream is not a number")
    if version != _VERSION:
        raise FormatError(
            f"it is a torch stream, but not of version {_VERSION}, the only one known"
        )
    cursor.pickle()  # describes the writer's machine, but storages are little-endian on any


def _key(key: Node) -> str:
    return str(expect(key, int, "a key")) if type(key) is int else expect(text(key), str, "a key")


class PickleCursor:
    """Reads pickles and numbers that follow one another in a file."""

    def __init__(self, source: Source, reading: Reading, position: int = 0) -> None:
        self.source = source
        self.position = position
        self._reading = reading
        self._block, self._block_at = b"", 0

    def pickle(
        self,
        persistent: Callable[[Any], Node] | None = None,
        makers: Mapping[Global, Maker] | None = None,
    ) -> Node:
        start = self.position
        self._reading.budget.spend(_COST_OF_A_PICKLE)
        tree, size = read_pickle(
            self._ahead(64),
            self._reading,
            persistent,
            fetch=lambda offset, wanted: self.source.peek(start + offset, wanted),
            makers=makers,
        )
        self.position += size
        return tree

    def numbers(self, layout: str) -> tuple[int, ...]:
        size = struct.calcsize(layout)
        self.source.require(self.position, size)
        values = struct.unpack_from(layout, self._ahead(size))
        self.position += size
        return values

    def skip_if(self, expected: bytes) -> bool:
        found = self._ahead(len(expected)).startswith(expected)
        self.position += len(expected) * found
        return found

    def _ahead(self, size: int) -> bytes:
        """At least `size` bytes if the file has them. Neighbouring items share one read."""
        at = self.position - self._block_at
        if not 0 <= at <= len(self._block) - size:
            self._block_at, at = self.position, 0
            self._block = self.source.peek(min(self.position, self.source.size), max(size, _BLOCK))
        return self._block[at:]


def embedded_storages(reading: Reading) -> dict[Global, Maker]:
    return {Global("torch.storage", "_load_from_bytes"): partial(embedded_storage, reading)}


def embedded_storage(reading: Reading, *args: Node) -> Node:
    """Outside `torch.save`, a storage pickles itself as a whole legacy stream in a byte string."""
    data = args[0] if len(args) == 1 else None
    if not isinstance(data, str | bytes):
        return RECORD_CALL
    reading.budget.spend_bytes(len(data))
    if isinstance(data, str):  # Python 2's, which cannot have been UTF-8 and so is Latin-1
        data = data.encode("latin-1")
    return _usual_storage(data) or _any_storage(data, Reading(reading.budget))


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
    if not catalog.LEGACY.matches(data, source := MemorySource(data)):
        return RECORD_CALL
    inner = LegacyStream(source, reading, {}, {})
    for cause in inner.lost.values():
        raise CorruptError(f"a storage inside the pickle is damaged: {cause}")
    if not isinstance(stored := inner.tree, StoredRange) or reading.side_effects:
        return RECORD_CALL
    return MemoryStorage(
        memoryview(data)[stored.start : stored.high], stored.location, stored.dtype
    )
