"""The stream that `torch.save` wrote from 2017 to 2020: five pickles, then the storages."""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Mapping
from typing import Any

from tensorkeep.core.tensors.dtypes import UINT8, DType
from tensorkeep.core.tensors.storage import (
    LostStorage,
    MemoryStorage,
    Storage,
    WindowStorage,
)
from tensorkeep.core.tree.nodes import Global, Node
from tensorkeep.errors import CorruptError, FormatError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.legacy.cursor import Cursor
from tensorkeep.pickling.interpret import Maker
from tensorkeep.pickling.reader import Reading
from tensorkeep.pickling.torch_reading import expect, storage_dtype, text

_MAGIC = 0x1950A86A20F9469CFC6C
_VERSION = 1001
START = re.compile(
    rb"L%dL?\n|\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a%b"
    % (_MAGIC, re.escape(_MAGIC.to_bytes(10, "little"))),
    re.DOTALL,
)
_USUAL_SYSTEM = {
    "protocol_version": _VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}
USUAL_PREAMBLE = b"".join(pickle.dumps(part, 2) for part in (_MAGIC, _VERSION, _USUAL_SYSTEM))
_COUNT = struct.Struct("<q")


class Stream:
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
        cursor = Cursor(source, reading)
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
            return fields[0]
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


def _skip_preamble(cursor: Cursor) -> None:
    if cursor.skip_if(USUAL_PREAMBLE):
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
