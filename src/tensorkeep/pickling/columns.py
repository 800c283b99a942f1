"""Spells rows of plain data that are alike a column at a time, so that the loops run in C.

The result is the pieces that the writer would make one by one. Text that has no memo slot yet is
left to the writer, since slots are numbered in the order of the file.
"""

from __future__ import annotations

import marshal
import pickle
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from tensorkeep.core.tree.nodes import ATOMS

_WIDEST, _DEEPEST = 64, 3
_SIMPLE = ATOMS - {bytes}
_TUPLES = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}
_OPCODES: dict[type, tuple[bytes, bytes]] = {
    dict: (pickle.EMPTY_DICT, pickle.SETITEMS),
    list: (pickle.EMPTY_LIST, pickle.APPENDS),
}


class Columns:
    def __init__(
        self, written: Mapping[Any, int | bytes], spellers: Mapping[type, Callable[[Any], bytes]]
    ) -> None:
        self.pieces: list[Sequence[Any]] = []  # a column of opcodes for each piece of a row
        self.unspelled: list[int] = []  # the columns that still hold values
        self.made: dict[int, list[Any]] = {}  # the columns that make containers, with their keys
        self._written = written
        self._spellers = spellers  # of the values that get no memo slot
        self._keys: set[Any] = set()

    def add(self, values: Sequence[Any], depth: int = 0) -> bool:
        """Add the columns of one value from each row, or say that they are not alike and plain."""
        kinds, kind = set(map(type, values)), type(values[0])
        if len(kinds) == 1 and kind in self._spellers:
            self.pieces.append(list(map(self._spellers[kind], values)))
        elif kinds <= _SIMPLE:
            if len(kinds) > 1 or not self._add_gets(values):
                self.unspelled.append(len(self.pieces))
                self.pieces.append(values)
        elif (
            len(kinds) > 1
            or kind not in (dict, list, tuple)
            or depth == _DEEPEST
            or len(set(map(len, values))) > 1
            or not 0 < len(values[0]) <= _WIDEST
        ):
            return False
        else:
            return self._add_tuples(values) if kind is tuple else self._add_filled(values, depth)
        return True

    def _add_filled(self, values: Sequence[Any], depth: int) -> bool:
        empty, fill = _OPCODES[type(values[0])]
        if not self._add_maker(empty, list(map(id, values))):
            return False
        self.pieces.append([pickle.MARK] * len(values))
        inside: Any = zip(*values, strict=True)
        if type(values[0]) is dict:
            entries = zip(inside, zip(*map(dict.values, values), strict=True), strict=True)
            inside = chain.from_iterable(entries)
        if not all(self.add(column, depth + 1) for column in inside):
            return False
        self.pieces.append([fill] * len(values))
        return True

    def _add_tuples(self, values: Sequence[Any]) -> bool:
        opcode = _TUPLES.get(len(values[0]))
        if not opcode or not _SIMPLE.issuperset(map(type, chain.from_iterable(values))):
            return False
        keys = list(map(marshal.dumps, values, repeat(2)))
        if self._add_gets(keys):
            return True
        return all(map(self.add, zip(*values, strict=True))) and self._add_maker(opcode, keys)

    def _add_gets(self, keys: Sequence[Any]) -> bool:
        if type(self._written.get(keys[0])) is not bytes:
            return False
        gets = list(map(self._written.get, keys))
        if has_all := {bytes}.issuperset(map(type, gets)):
            self.pieces.append(gets)
        return has_all

    def _add_maker(self, opcode: bytes, keys: list[Any]) -> bool:
        """Add a column of new containers. False if one is shared, and so needs a memo slot."""
        expected = len(self._keys) + len(keys)
        self._keys.update(keys)
        self.made[len(self.pieces)] = keys
        self.pieces.append([opcode] * len(keys))
        return len(self._keys) == expected and self._written.keys().isdisjoint(keys)
