"""Builds Python's containers from a file's values, without letting the file choose the cost."""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

from tensorkeep.core import limits
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import ProgramError

_MOST_COLLISIONS = 256
_DEEPEST_KEY = 100  # hashing and comparing recurse in C, without any limit
_TEXT = frozenset({str, bytes})
_HOOKS = (
    *("__array", "__class", "__copy", "__cuda", "__deepcopy", "__dict", "__dlpack", "__fspath"),
    *("__get", "__reduce", "__set", "__slots", "__tensor", "__torch"),
)


class Containers:
    def __init__(self, budget: limits.Budget) -> None:
        self.budget = budget
        self._hashes: Counter[tuple[int, int]] = Counter()
        self._counted: dict[int, Node] = {}  # alive, so that their ids stay theirs

    def make(self, kind: type, values: Sequence[Node]) -> Node:
        """A container of `values`, which for a mapping are its entries."""
        self.budget.spend(1 + len(values) // 8)
        if kind is list or kind is tuple:
            return kind(values)
        made = self.empty(set if kind is frozenset else kind)
        if isinstance(made, dict):
            self.add_entries(made, values)
        else:
            self.add_items(made, values)
        return frozenset(made) if kind is frozenset else made

    def empty(self, kind: type) -> Node:
        self.budget.spend(8 if kind is set else 1)  # one byte of pickle, but 216 of memory
        return kind()

    def add_items(self, target: Node, items: Sequence[Node]) -> None:
        if type(target) is list:
            target += items
        elif type(target) is set:
            self.check_keys(target, items)
            target.update(items)
        else:
            raise TypeError(f"a {type(target).__name__} takes no items")

    def add_entries(self, target: Node, entries: Sequence[tuple[Node, Node]]) -> None:
        if not isinstance(target, dict):
            raise TypeError(f"a {type(target).__name__} takes no entries")
        if entries:
            self.check_keys(target, [key for key, _ in entries])
            target.update(entries)

    def set_attributes(self, target: OrderedDict[Any, Any], state: Node) -> None:
        """How a state dict gets its `_metadata`."""
        if not isinstance(state, dict):
            raise TypeError("the attributes of an OrderedDict are not a dict")
        self.budget.spend(len(state))
        if name := hidden_method(OrderedDict, state):
            raise ProgramError(f"the file tries to replace OrderedDict.{name:.80}")
        vars(target).update(state)

    def check_keys(self, target: Node, keys: Collection[Node]) -> None:
        """Pay for hashing `keys`, and refuse those chosen to collide."""
        # Text is hashed once, but compared each time.
        self.budget.spend_bytes(sum(len(key) for key in keys if type(key) in _TEXT))
        if _TEXT.issuperset(map(type, keys)):
            return
        for key in keys:
            if type(key) in _TEXT or (type(key) is int and key.bit_length() < 61):
                continue
            self._pay_for_hashing(key)
            self._counted[id(target)] = target
            bucket = (id(target), hash(key))
            self._hashes[bucket] += 1
            if self._hashes[bucket] > _MOST_COLLISIONS:
                raise limits.exceeded("objects", "the keys of one mapping were made to collide")

    def pay_for_copies(self, values: tuple[Any, ...]) -> None:
        """A constructor copies its arguments, and a file can pass the same ones many times."""
        self.budget.spend(len(values) // 8)
        for value in values:
            if type(value) in (bytes, bytearray, str):
                self.budget.spend_bytes(len(value))
            elif type(value) in (list, tuple, dict):
                self.budget.spend(len(value) // 2)

    def _pay_for_hashing(self, key: Node) -> None:
        level = [key]
        for _ in range(_DEEPEST_KEY):
            sizes = (sys.getsizeof(value) >> 10 for value in level)
            nested = [value for value in level if type(value) in (tuple, frozenset)]
            nested += [(cut.start, cut.stop, cut.step) for cut in level if type(cut) is slice]
            self.budget.spend(sum(sizes) + sum(map(len, nested)))
            if not nested:
                return
            level = [inner for value in nested for inner in value]
        raise limits.exceeded("nesting", f"a key is nested more than {_DEEPEST_KEY} deep")


def _is_hook(name: str) -> bool:
    """Whether Python, numpy or torch would ask an instance for this, and act on the answer."""
    return name.startswith(_HOOKS) and name.endswith("__")


def hidden_method(kind: type, names: Collection[Node]) -> str | None:
    """An attribute that hides a method would let a file choose what our callers call."""
    if any(type(name) is not str for name in names):
        raise TypeError("the name of an attribute is not text")
    return next((n for n in names if _is_hook(n) or callable(getattr(kind, n, None))), None)


def hides_tensor_method(kind: type, name: Node, value: object) -> bool:
    """A number may hide a method, as `x.mean = 0.5` does, but nothing that can be called."""
    return _is_hook(str(name)) or (callable(value) and callable(getattr(kind, str(name), None)))
