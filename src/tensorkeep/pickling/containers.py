"""Builds Python's containers from a file's values, without letting the file choose the cost."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import LimitError, ProgramError

_DEEPEST_KEY = 1000  # hashing recurses in C, without any limit
_FREE_COLLISIONS = 8
_SHORT_TEXT = 256
_SMALL_INT = 1 << 60  # is its own hash
_TEXT = frozenset({str, bytes})
_NESTING = frozenset({tuple, frozenset, slice})
_HOOKS = (
    *("__array", "__class", "__copy", "__cuda", "__deepcopy", "__dict", "__dlpack", "__fspath"),
    *("__get", "__reduce", "__set", "__slots", "__tensor", "__torch"),
)


class Containers:
    def __init__(self, budget: limits.Budget) -> None:
        self.budget = budget
        self._hashes: dict[tuple[int, int], int] = {}  # how many keys of a container have a hash
        self._counted: dict[int, Node] = {}  # alive, so that their ids stay theirs

    def make(self, kind: type, values: Sequence[Any]) -> Node:
        """A container of `values`, which for a mapping are its entries."""
        self.budget.spend(1 + len(values) // 8)
        if kind is list or kind is tuple:
            return kind(values)
        made: Any = self.empty(set if kind is frozenset else kind)
        if isinstance(made, dict):
            self.add_entries(made, values)
        else:
            self.add_items(made, values)
        container: Node = frozenset(made) if kind is frozenset else made
        return container

    def empty(self, kind: Callable[[], Node]) -> Node:
        self.budget.spend(8 if kind is set else 1)  # one byte of pickle, but 216 of memory
        return kind()

    def add_items(self, target: Node, items: Sequence[Node]) -> None:
        if type(target) is list:
            target += items
        elif type(target) is set:
            self.check_keys(target, items)
            target.update(items)
        elif items:
            raise TypeError(f"a {type(target).__name__} takes no items")

    def add_entries(self, target: Node, entries: Sequence[tuple[Node, Node]]) -> None:
        if isinstance(target, dict):
            self.check_keys(target, [key for key, _ in entries])
            target.update(entries)
        elif type(target) is list:  # no pickler writes this, but every unpickler takes it
            for index, value in entries:
                if not isinstance(index, int):
                    raise TypeError("the index of a list is not an integer")
                target[index] = value
        elif entries:
            raise TypeError(f"a {type(target).__name__} takes no entries")

    def set_attributes(self, target: OrderedDict[Any, Any], state: Node) -> None:
        """How a state dict gets its `_metadata`."""
        if not isinstance(state, dict):
            raise TypeError("the attributes of an OrderedDict are not a dict")
        self.budget.spend(len(state))
        if name := hidden_method(OrderedDict, state):
            raise ProgramError(f"the file tries to replace OrderedDict.{name:.80}")
        vars(target).update(state)

    def check_keys(self, target: Node, keys: Collection[Node]) -> None:
        """Pay for hashing and comparing `keys`, before they are put into `target`."""
        if are_cheap_keys(keys):
            return
        self._pay_for_long_text(target, keys)
        costly = [
            key
            for key in keys
            if type(key) not in _TEXT and not (type(key) is int and abs(key) < _SMALL_INT)
        ]
        self._pay_for_hashing(costly)
        self._counted[id(target)] = target
        for key in costly:
            bucket = (id(target), hash(key))
            earlier = self._hashes[bucket] = self._hashes.get(bucket, 0) + 1
            if earlier > _FREE_COLLISIONS:  # it is compared with each of them
                self.budget.spend(earlier * self._pay_for_hashing([key]) // 8)

    def pay_for_copies(self, values: tuple[Any, ...]) -> None:
        """A constructor copies its arguments, and a file can pass the same ones many times."""
        self.budget.spend(len(values) // 8)
        for value in values:
            if type(value) in (bytes, bytearray, str):
                self.budget.spend_bytes(len(value))
            elif type(value) in (list, tuple, dict):
                self.budget.spend(len(value) // 2)

    def _pay_for_long_text(self, target: Node, keys: Collection[Node]) -> None:
        """Text is hashed only once, but it is compared whenever it is a key already."""
        present, added = target if isinstance(target, dict | set) else (), set()
        for key in keys:
            if isinstance(key, (str, bytes)) and len(key) > _SHORT_TEXT:
                if key in added or key in present:
                    self.budget.spend_bytes(len(key))
                added.add(key)

    def _pay_for_hashing(self, keys: list[Any]) -> int:
        """A level at a time, since a few shared tuples can stand for billions. Returns the cost."""
        level, before = keys, self.budget.left
        for _ in range(_DEEPEST_KEY):
            nested = [
                (value.start, value.stop, value.step) if type(value) is slice else value
                for value in level
                if type(value) in _NESTING
            ]
            size = sum(map(sys.getsizeof, level)) >> 10
            self.budget.spend(1 + size + sum(map(len, nested)) // 2)
            if not nested:
                return before - self.budget.left
            level = list(chain.from_iterable(nested))
        raise LimitError(f"a key is nested {_DEEPEST_KEY} or more deep, too deep to hash safely")


def are_cheap_keys(keys: Collection[Any]) -> bool:
    """Whether all are short text or all small integers, which no file can make collide."""
    kinds = set(map(type, keys))
    if kinds <= _TEXT:
        return max(map(len, keys), default=0) <= _SHORT_TEXT
    return kinds == {int} and max(map(abs, keys)) < _SMALL_INT


def _is_hook(name: str) -> bool:
    """Whether Python, numpy or torch would ask an instance for this, and act on the answer."""
    return name.startswith(_HOOKS) and name.endswith("__")


def hidden_method(kind: type, names: Collection[Node]) -> str | None:
    """An attribute that hides a method would let a file choose what our callers call."""
    texts = [name for name in names if type(name) is str]
    if len(texts) < len(names):
        raise TypeError("the name of an attribute is not text")
    return next((n for n in texts if _is_hook(n) or callable(getattr(kind, n, None))), None)


def hides_tensor_method(kind: type, name: Node, value: object) -> bool:
    """A number may hide a method, as `x.mean = 0.5` does, but nothing that can be called."""
    return _is_hook(str(name)) or (callable(value) and callable(getattr(kind, str(name), None)))
