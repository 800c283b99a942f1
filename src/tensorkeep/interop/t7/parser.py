"""Turns the objects of a Torch7 file into a tree, without recursion: an nngraph is deep."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Generator
from types import GeneratorType

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, Tensor
from tensorkeep.core.tree.nodes import Call, Global, Node
from tensorkeep.interop.t7 import layout
from tensorkeep.interop.t7.cursors import BinaryCursor, Cursor
from tensorkeep.interop.t7.layout import FAMILIES, Elements, Tag
from tensorkeep.interop.t7.tables import RawTable, settle, settled
from tensorkeep.pickling.reader import Reading

_Steps = Generator[None, Node, Node]  # yields to be sent the next object, and returns its own
_VERSION = re.compile(rb"V (-?\d{1,9})(\.0)?")
_TENSORS = {f"{family}Tensor": elements for family, elements in FAMILIES.items()}
_STORAGES = {f"{family}Storage": elements for family, elements in FAMILIES.items()}
# Classes that write a table before the table of their fields, and the first version that does.
_HEADED = {"nn.GPU": 0, "nn.DataParallelTable": 2}


class Parser:
    def __init__(self, cursor: Cursor, reading: Reading, headed: Collection[str] = ()) -> None:
        """`headed` names further classes to be read as `nn.GPU` is."""
        self.cursor = cursor
        self.reading = reading
        self.arrays_read = 0  # tensors and storages
        self.last_class: str | None = None  # the latest that is not a tensor's or a storage's
        self.suspect: str | None = None  # the first class that seemed to write a second table
        self._headed = {**dict.fromkeys(headed, 0), **_HEADED}
        self._known: dict[int, tuple[int, Node]] = {}
        self._tables: list[RawTable] = []
        self._calls: list[Call] = []
        self._ended = (-1, "")  # where an object last ended, and the class of the innermost one

    def parse(self) -> Node:
        """The file's object, or a tuple if it has several."""
        roots = [self._whole_object()]
        while not self.cursor.at_end():
            roots.append(self._whole_object())
        settle(self._tables, self._calls)
        return settled(roots[0]) if len(roots) == 1 else tuple(map(settled, roots))

    def _whole_object(self) -> Node:
        deepest = limits.current().nesting
        stack: list[_Steps] = []
        while True:
            value = self._begin()
            if type(value) is GeneratorType:
                stack.append(value)
                value = None
                if len(stack) > deepest:
                    raise limits.exceeded("nesting", "its objects are nested too deeply")
            while stack:
                try:
                    stack[-1].send(value)
                    break
                except StopIteration as finished:
                    stack.pop()
                    value = finished.value
            else:
                return value

    def _begin(self) -> Node:
        """The next object, or the steps that read it if it has others inside."""
        cursor = self.cursor
        self.reading.budget.spend(1)
        tag = cursor.integer()
        if tag == Tag.NUMBER:
            return _number(cursor.double())
        if tag == Tag.STRING:
            return _text(cursor.string())
        if tag == Tag.BOOLEAN:
            return cursor.integer() == 1
        if tag == Tag.NIL:
            return None
        if tag == Tag.UNINDEXED_FUNCTION:
            return self._function(tag, None)
        if tag not in (Tag.TABLE, Tag.OBJECT, Tag.LEGACY_FUNCTION, Tag.FUNCTION):
            raise cursor.damaged(f"no object has the tag {tag}")
        index = cursor.integer()
        if index in self._known:
            return self._again(tag, index)
        if tag == Tag.TABLE:
            return self._table(index)
        if tag != Tag.OBJECT:
            return self._function(tag, index)
        name, version = self._class()
        if name in _STORAGES:
            return self._storage(index, _STORAGES[name])
        if name in _TENSORS:
            return self._tensor(index, name)
        return self._instance(index, name, version)

    def _again(self, tag: int, index: int) -> Node:
        first_tag, node = self._known[index]
        if first_tag != tag:
            raise self.cursor.damaged(f"two different objects have the number {index}")
        return node

    def _table(self, index: int) -> _Steps:
        table = RawTable()
        self._known[index] = (Tag.TABLE, table)
        self._tables.append(table)
        for _ in range(self.cursor.count(self.cursor.integer())):
            start, ended, tables = self.cursor.position, self._ended, len(self._tables)
            key = yield
            if key is None or key != key:
                raise self.cursor.damaged("a table has a key that Lua does not allow")
            if type(key) is RawTable:
                key.is_key = True
                if ended[0] == start and len(self._tables) > tables:
                    self.suspect = self.suspect or ended[1]
            table.pairs.append((key, (yield)))
        return table

    def _function(self, tag: int, index: int | None) -> _Steps:
        name = layout.FUNCTION if tag == Tag.FUNCTION else layout.LEGACY_FUNCTION
        call = Call(name, state={"bytecode": self.cursor.string()})
        self._calls.append(call)
        if index is not None:
            self._known[index] = (tag, call)
        call.state["upvalues"] = yield
        return call

    def _class(self) -> tuple[str, int]:
        spelled, version = self.cursor.string(), 0
        if versioned := _VERSION.fullmatch(spelled):
            spelled, version = self.cursor.string(), int(versioned[1])
        name = _text(spelled)
        if type(name) is not str or not name.isprintable() or not all(name.split(".")):
            raise self.cursor.damaged(f"{spelled[:40]!r} is not the name of a class")
        return name, version

    def _instance(self, index: int, name: str, version: int) -> _Steps:
        call = Call(Global.parse(name), "new")
        if version != layout.usual_version(call.callee):
            call.kwargs = {layout.VERSION: version}
        self._known[index] = (Tag.OBJECT, call)
        self._calls.append(call)
        self.reading.names.add(call.callee)
        self.last_class = name
        if call.callee == layout.VEC:
            for _ in range(self.cursor.count(self.cursor.long())):
                call.items.append((yield))
        elif call.callee == layout.HASH:
            for _ in range(self.cursor.count(self.cursor.long())):
                call.entries.append(((yield), (yield)))
        else:
            if version >= self._headed.get(name, math.inf):
                call.args = ((yield),)
            call.state = yield
            if self._ended[0] != self.cursor.position:
                self._ended = (self.cursor.position, name)
        return call

    def _storage(self, index: int, elements: Elements) -> Storage:
        storage = self.cursor.storage(self.cursor.count(self.cursor.long()), elements)
        self._known[index] = (Tag.OBJECT, storage)
        self.arrays_read += 1
        return storage

    def _tensor(self, index: int, name: str) -> _Steps:
        cursor, (dtype, location) = self.cursor, _TENSORS[name]
        if not 0 <= (dims := cursor.integer()) <= MOST_DIMS:
            raise cursor.damaged(f"a {name} has {dims} dimensions")
        shape = tuple(cursor.long() for _ in range(dims))
        strides = tuple(cursor.long() for _ in range(dims))
        offset = cursor.long() - 1
        # Torch7 writes no size of 0, but the upper half of an 8-byte size looks like one.
        if 0 in shape and isinstance(cursor, BinaryCursor) and cursor.long_bytes == 4:
            raise cursor.damaged(f"a {name} has the shape {list(shape)}")
        if not dims:  # which means no elements, and not a scalar
            shape, strides, offset = (0,), (1,), max(offset, 0)
        nothing = MemoryStorage(memoryview(b""), location)
        tensor = Tensor(nothing, dtype, shape, strides, offset)
        self._known[index] = (Tag.OBJECT, tensor)
        if (storage := (yield)) is not None:
            if not isinstance(storage, Storage) or storage.dtype is not dtype:
                raise cursor.damaged(f"a {name} is not followed by a storage of its type")
            tensor.storage = storage
        self.arrays_read += 1
        return tensor


def _number(value: float) -> int | float:
    whole = value.is_integer() and abs(value) <= layout.EXACT
    return int(value) if whole and (value or math.copysign(1, value) > 0) else value


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
