"""How Torch7 spells things: tags, class names, and numbers and storages in binary or ASCII.

In a tree, an object of a Torch class is a `Call` made with "new". Lua's own values that Python has
no match for are made with "call", so that no class in a file can pass for one of them.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from tensorkeep.core.tensors.dtypes import BY_STORAGE_CLASS, DTYPES, DType
from tensorkeep.core.tensors.storage import MappedStorage, MemoryStorage, Storage
from tensorkeep.core.tree.nodes import Global
from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.files.stored import StoredRange

_Number = TypeVar("_Number", int, float)
_INT, _DOUBLE = struct.Struct("<i"), struct.Struct("<d")
_INT64 = DTYPES["int64"]
_FIRST_READ = 512
_LARGEST_READ = 64 << 10
_LONGEST_WORD = 256
_WORD = re.compile(rb"\s*(\S+)(?:\r\n|\s)")
_STRUCT_CODES = {
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


class Tag:
    NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN = range(6)
    UNINDEXED_FUNCTION, LEGACY_FUNCTION, FUNCTION = range(6, 9)


TABLE = Global("lua", "table")  # one that a list or dict cannot stand for
FUNCTION = Global("lua", "function")  # its upvalues have names and values
LEGACY_FUNCTION = Global("lua", "legacy_function")  # its upvalues are bare values
VEC, HASH = Global("tds", "Vec"), Global("tds", "Hash")
VERSION = "__version"  # in a Call's kwargs, unless it is the usual one
EXACT = 1 << 53  # a Lua number holds every integer up to this


def usual_version(name: Global) -> int:
    return 0 if name in (VEC, HASH) else 1


class Elements(NamedTuple):
    """What a family of tensor and storage classes holds, and where."""

    dtype: DType
    location: str


_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")
_FLOAT = BY_STORAGE_CLASS["Float"]
# By what comes before "Tensor" or "Storage" in the name of the class.
FAMILIES = {
    "torch.": Elements(BY_STORAGE_CLASS["Double"], "cpu"),  # before there were other types
    **{f"torch.{name}": Elements(BY_STORAGE_CLASS[name], "cpu") for name in _TYPES},
    **{f"torch.Cuda{name}": Elements(BY_STORAGE_CLASS[name], "cuda:0") for name in _TYPES},
    "torch.Cuda": Elements(_FLOAT, "cuda:0"),
    "torch.Cl": Elements(_FLOAT, "opencl:0"),
}
# Of two names for the same elements, the later is the one that Torch7 itself writes.
FAMILY_NAMES = {elements: name for name, elements in FAMILIES.items()}


class Cursor:
    """Reads ahead ever further while structure goes on, and starts small again after a storage."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.position = 0
        self.element_bytes = 0  # of the file, taken by the elements of storages
        self._window = b""
        self._window_start = 0
        self._first_read = source.gap_bytes if source.slow else _FIRST_READ
        self._largest_read = source.request_bytes if source.slow else _LARGEST_READ
        self._next_read = self._first_read

    def integer(self) -> int:
        raise NotImplementedError

    def long(self) -> int:
        raise NotImplementedError

    def double(self) -> float:
        raise NotImplementedError

    def storage(self, count: int, elements: Elements) -> Storage:
        raise NotImplementedError

    def string(self) -> bytes:
        return self._raw(self.count(self.integer()))

    def count(self, claimed: int) -> int:
        """A number of things to come, each of which takes a byte at least."""
        if claimed < 0:
            raise self.damaged(f"a length is {claimed}")
        self._require(claimed)
        return claimed

    @property
    def left(self) -> int:
        return self.source.size - self.position

    def at_end(self) -> bool:
        """`torch.serialize` leaves a NUL after the last object, and editors leave a newline."""
        return self.left < _INT.size and not self._ahead(self.left).strip(b"\0\r\n ")

    def damaged(self, cause: str) -> CorruptError:
        return CorruptError(f"it is damaged near byte {self.position:,}: {cause}")

    def _require(self, size: int) -> None:
        if size > self.left:
            raise TruncatedError(
                f"the file is truncated: expected {size:,} bytes at offset {self.position:,}, "
                f"found {self.left:,}"
            )

    def _raw(self, size: int) -> bytes:
        self._require(size)
        data = self._ahead(size)
        self.position += size
        return data

    def _ahead(self, size: int) -> bytes:
        """The next `size` bytes, or as many as there are, without moving."""
        at = self.position - self._window_start
        if at + size > len(self._window) and at + self.left > len(self._window):
            if at > len(self._window):
                self._next_read = self._first_read
            kept = self._window[at:]
            wanted = max(size - len(kept), self._next_read)
            self._window = kept + self.source.peek(self.position + len(kept), wanted)
            self._window_start, at = self.position, 0
            self._next_read = min(2 * self._next_read, self._largest_read)
        return self._window[at : at + size]


class BinaryCursor(Cursor):
    """Nothing in a file says whether its longs have 8 bytes or 4, so the caller guesses."""

    def __init__(self, source: Source, long_bytes: int) -> None:
        super().__init__(source)
        self.long_bytes = long_bytes
        self.met_long = False

    def integer(self) -> int:
        return int.from_bytes(self._raw(_INT.size), "little", signed=True)

    def long(self) -> int:
        self.met_long = True
        return int.from_bytes(self._raw(self.long_bytes), "little", signed=True)

    def double(self) -> float:
        return float(_DOUBLE.unpack(self._raw(_DOUBLE.size))[0])

    def storage(self, count: int, elements: Elements) -> Storage:
        dtype, location = elements
        narrow = dtype is _INT64 and self.long_bytes == 4
        dtype = DTYPES["int32"] if narrow else dtype
        size = count * dtype.itemsize
        self._require(size)
        stored = StoredRange(self.source, self.position, size, location, dtype)
        self.position += size
        self.element_bytes += size
        return _widened(stored) if narrow else stored


class AsciiCursor(Cursor):
    """Where an element lies is known only by reading all before it, so storages go to memory."""

    def integer(self) -> int:
        return self._number(int)

    def long(self) -> int:
        return self._number(int)

    def double(self) -> float:
        return self._number(float)

    def storage(self, count: int, elements: Elements) -> Storage:
        dtype, location = elements
        start = self.position
        data: bytes | bytearray
        if dtype.itemsize == 1:
            data = self._raw(count)
        else:
            data, parse = bytearray(), float if dtype.kind == "float" else int
            for words in self._line(count) if count else ():
                try:
                    form = f"<{len(words)}{_STRUCT_CODES[dtype.name]}"
                    data += struct.pack(form, *map(parse, words))
                except (ValueError, OverflowError, struct.error):
                    raise self.damaged(f"a storage holds text that is no {dtype}") from None
            if (found := len(data) // dtype.itemsize) != count:
                raise self.damaged(f"expected {count:,} elements of a storage, found {found:,}")
        self.element_bytes += self.position - start
        return MemoryStorage(memoryview(data), location, dtype)

    def at_end(self) -> bool:
        return self.left < _LONGEST_WORD and not self._ahead(self.left).strip(b"\0\r\n ")

    def _raw(self, size: int) -> bytes:
        data = super()._raw(size)
        if size and (ending := self._ahead(2)).startswith((b"\n", b"\r\n")):
            self.position += ending.index(b"\n") + 1
        return data

    def _number(self, parse: Callable[[bytes], _Number]) -> _Number:
        """A number needs the space after it, or else a file cut within one would seem whole."""
        text = self._ahead(_LONGEST_WORD)
        if word := _WORD.match(text):
            try:
                number = parse(word[1])
            except ValueError:
                pass
            else:
                self.position += word.end()
                return number
        elif len(text) < _LONGEST_WORD:
            self._require(len(text) + 1)
        raise self.damaged(f"expected a number, found {text[:20]!r}")

    def _line(self, count: int) -> Iterator[list[bytes]]:
        """The words up to the next newline, some at a time."""
        size = min(count * _LONGEST_WORD, _LARGEST_READ)
        while True:
            text = self._ahead(size)
            end = text.find(b"\n") + 1 or text.rfind(b" ") + 1
            if not end:
                self._require(len(text) + 1)
                raise self.damaged(f"expected a number, found {text[:20]!r}")
            self.position += end
            yield text[:end].split()
            if text[end - 1 : end] == b"\n":
                return


def _widened(parent: Storage) -> Storage:
    """A LongStorage from a machine whose longs had 4 bytes."""
    return MappedStorage([(parent, 4)], 8, lambda raw: raw.view("<i4").astype("<i8"), _INT64)
