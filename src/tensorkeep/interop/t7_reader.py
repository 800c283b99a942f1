"""Reads Torch7 files, which have no magic number and do not say how they were written."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from functools import partial
from types import GeneratorType
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tensors.views import MOST_DIMS, Tensor
from tensorkeep.core.tree.nodes import ATOMS, Call, Global, Node, expect, expect_dict
from tensorkeep.errors import CorruptError, TruncatedError
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.interop import t7_layout as layout
from tensorkeep.interop.t7_layout import FAMILIES, AsciiCursor, BinaryCursor, Cursor, Elements, Tag
from tensorkeep.pickling.reader import Reading

_PLAIN_VALUES = 32  # at the start of a file, that are taken as proof enough
_LONGEST_NAME = 256
_MOST_GUESSES = 3  # at classes that write a second table
_Unsettled = Any  # a node, or a RawTable that stands in for one until `_settle`
# Steps yield to be sent the next object, and return the one that they have read.
_Steps = Generator[None, _Unsettled, _Unsettled]
_VERSION_TEXT = re.compile(rb"V (-?\d{1,9})(\.0)?")
_TENSORS = {f"{family}Tensor": elements for family, elements in FAMILIES.items()}
_STORAGES = {f"{family}Storage": elements for family, elements in FAMILIES.items()}
# Classes that write a table before the table of their fields, and the first version that does.
_WITH_EXTRA_TABLE = {"nn.GPU": 0, "nn.DataParallelTable": 2}


def matches(head: bytes, source: Source) -> bool:
    """Whether plain values lead up to the end, or to a first table, object or function."""
    cursor = AsciiCursor(source) if _is_ascii(head) else BinaryCursor(source, 8)
    try:
        for _ in range(_PLAIN_VALUES):
            if (verdict := _next_looks_right(cursor)) is not None:
                return verdict
    except CorruptError:
        return False
    return True


def read(source: Source, options: ReadOptions) -> Document:
    if _is_ascii(source.peek(0, 1)):
        cursors: list[Callable[[], Cursor]] = [partial(AsciiCursor, source)]
    else:
        cursors = [partial(BinaryCursor, source, long_bytes) for long_bytes in (8, 4)]
    failures: list[_Attempt] = []
    for new_cursor in cursors:
        attempt = _best_attempt(new_cursor, options)
        parser, cursor = attempt.parser, attempt.parser.cursor
        if not attempt.error:
            source.consumed(source.size)
            document = Document(catalog.T7, attempt.tree, [source], parser.reading)
            document.structure_bytes = source.size - cursor.element_bytes
            return document
        failures.append(attempt)
        if isinstance(cursor, BinaryCursor) and not cursor.met_long:
            break
    raise max(failures, key=_Attempt.credibility).explained()


def _is_ascii(head: bytes) -> bool:
    return head[:1].isdigit()


def _next_looks_right(cursor: Cursor) -> bool | None:
    """Whether the next object looks like Torch7's. None if it is too plain to tell."""
    is_first = cursor.position == 0
    tag = cursor.integer()
    if tag == Tag.TABLE:
        return cursor.integer() == 1 and cursor.integer() >= 0
    if tag == Tag.OBJECT:
        return cursor.integer() == 1 and 0 < cursor.integer() <= _LONGEST_NAME
    if tag in (Tag.UNINDEXED_FUNCTION, Tag.LEGACY_FUNCTION, Tag.FUNCTION):
        numbered = tag == Tag.UNINDEXED_FUNCTION or cursor.integer() == 1
        return numbered and cursor.string().startswith(b"\x1bL")
    if tag == Tag.NUMBER:
        cursor.double()
    elif tag == Tag.STRING:
        cursor.string()
    elif tag == Tag.BOOLEAN:
        if cursor.integer() not in (0, 1):
            return False
    elif tag != Tag.NIL or is_first:
        return False
    return cursor.at_end() or None


class _Attempt:
    """One way of reading the file, and what came of it."""

    def __init__(self, cursor: Cursor, options: ReadOptions, guessed: list[str]) -> None:
        self.parser = Parser(cursor, options.reading(cursor.source), guessed)
        self.tree: Node = None
        self.error: CorruptError | None = None
        try:
            self.tree = self.parser.parse()
        except CorruptError as error:
            self.error = error

    @property
    def found_one_object(self) -> bool:
        return self.error is None and type(self.tree) is not tuple

    def credibility(self) -> tuple[int, bool]:
        """The wrong size of long fails at the first array, so a later failure is the real one."""
        return self.parser.arrays_read, isinstance(self.error, TruncatedError)

    def explained(self) -> CorruptError:
        advice = "Fetch the file again"
        if self.parser.last_class and not isinstance(self.error, TruncatedError):
            advice += (
                f". If it is intact, a class such as {self.parser.last_class!r:.200} writes itself "
                "in a way of its own: save the tensors from Lua, in a plain table"
            )
        return type(self.error or CorruptError())(f"{self.error}. {advice}")


def _best_attempt(new_cursor: Callable[[], Cursor], options: ReadOptions) -> _Attempt:
    """An unknown class that writes two tables shifts all after it, and leaves objects over.

    A guess at which class does so is believed only if the file then holds exactly one object.
    """
    guessed: list[str] = []
    first = latest = _Attempt(new_cursor(), options, guessed)
    while not latest.found_one_object:
        suspect = latest.parser.suspect
        if suspect is None or suspect in guessed or len(guessed) == _MOST_GUESSES:
            return first
        guessed.append(suspect)
        latest = _Attempt(new_cursor(), options, guessed)
    return latest


class Parser:
    """Turns the objects of a file into a tree, without recursion: an nngraph is deep."""

    def __init__(self, cursor: Cursor, reading: Reading, guessed: Collection[str] = ()) -> None:
        """`guessed` are further classes that write an extra table, as `nn.GPU` does."""
        self.cursor = cursor
        self.reading = reading
        self.arrays_read = 0  # tensors and storages
        self.last_class: str | None = None  # the latest that is not a tensor's or a storage's
        self.suspect: str | None = None  # the first class that seemed to write a second table
        self._with_extra_table = {**dict.fromkeys(guessed, 0), **_WITH_EXTRA_TABLE}
        self._known: dict[int, tuple[int, _Unsettled]] = {}
        self._tables: list[RawTable] = []
        self._calls: list[Call] = []
        self._ended = (-1, "")  # where an object last ended, and the class of the innermost one

    def parse(self) -> Node:
        """The file's object, or a tuple if it has several."""
        roots = [self._whole_object()]
        while not self.cursor.at_end():
            roots.append(self._whole_object())
        _settle(self._tables, self._calls)
        return settled(roots[0]) if len(roots) == 1 else tuple(map(settled, roots))

    def _whole_object(self) -> _Unsettled:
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

    def _begin(self) -> _Unsettled | _Steps:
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

    def _again(self, tag: int, index: int) -> _Unsettled:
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
        state: dict[str, Node] = {"bytecode": self.cursor.string()}
        call = Call(name, state=state)
        self._calls.append(call)
        if index is not None:
            self._known[index] = (tag, call)
        state["upvalues"] = yield
        return call

    def _class(self) -> tuple[str, int]:
        spelled, version = self.cursor.string(), 0
        if versioned := _VERSION_TEXT.fullmatch(spelled):
            spelled, version = self.cursor.string(), int(versioned[1])
        name = _text(spelled)
        if type(name) is not str or not name.isprintable() or not all(name.split(".")):
            raise self.cursor.damaged(f"{spelled[:40]!r} is not the name of a class")
        return name, version

    def _instance(self, index: int, name: str, version: int) -> _Steps:
        call = Call(callee := Global.parse(name), "new")
        if version != layout.usual_version(callee):
            call.kwargs = {layout.VERSION: version}
        self._known[index] = (Tag.OBJECT, call)
        self._calls.append(call)
        self.reading.names.add(callee)
        self.last_class = name
        if call.callee == layout.VEC:
            for _ in range(self.cursor.count(self.cursor.long())):
                call.items.append((yield))
        elif call.callee == layout.HASH:
            for _ in range(self.cursor.count(self.cursor.long())):
                call.entries.append(((yield), (yield)))
        else:
            if version >= self._with_extra_table.get(name, math.inf):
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


@dataclass(eq=False, slots=True, repr=False)
class RawTable:
    """A table as it is read. Only the whole file tells whether it is a list, a dict or a key."""

    pairs: list[tuple[_Unsettled, _Unsettled]] = field(default_factory=list)
    is_key: bool = False
    settled: Node = None


def _settle(tables: list[RawTable], calls: list[Call]) -> None:
    """Fill in `settled` for each of `tables`, and put that in their place throughout `calls`."""
    for table in tables:
        table.settled = _empty_form(table)
    for table in tables:
        _fill(table)
    for call in calls:
        call.args = tuple(map(settled, call.args))
        call.items = [settled(item) for item in call.items]
        call.entries = [(settled(key), settled(value)) for key, value in call.entries]
        if call.how == "call":
            state = expect_dict(call.state)
            state["upvalues"] = settled(state["upvalues"])
        else:
            call.state = settled(call.state)


def settled(node: Node | RawTable) -> Node:
    return node.settled if isinstance(node, RawTable) else node


def _empty_form(table: RawTable) -> Node:
    if table.is_key:  # a Call is hashed by identity, as a Lua table is
        return Call(layout.TABLE)
    if _is_sequence(table):
        return []
    keys = [key for key, _ in table.pairs]
    # Arrays cannot be hashed, and Python takes the keys `true` and 1 for the same.
    hashable = all(type(key) in ATOMS or type(key) in (Call, RawTable) for key in keys)
    return {} if hashable and len(set(keys)) == len(keys) else Call(layout.TABLE)


def _is_sequence(table: RawTable) -> bool:
    count = len(table.pairs)
    in_range = all(type(key) is int and 1 <= key <= count for key, _ in table.pairs)
    return count > 0 and in_range and len({key for key, _ in table.pairs}) == count


def _fill(table: RawTable) -> None:
    form = table.settled
    pairs: list[tuple[Any, Node]] = [(settled(key), settled(value)) for key, value in table.pairs]
    if type(form) is dict:
        form.update(pairs)
    elif type(form) is Call and not _is_sequence(table):
        form.entries = pairs
    else:
        items = form.items if type(form) is Call else expect(form, list, "a table")
        items += [value for _, value in sorted(pairs, key=lambda pair: pair[0])]
    table.pairs = []
