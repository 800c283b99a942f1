"""Finds large containers of plain data, which a walk can pass over in one step.

Plain data is atoms, and lists, tuples and dicts of plain data. It is searched a level at a time,
so that the loops over its values run in C.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Mapping
from itertools import compress
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({list, tuple, dict})
_PLAIN = ATOMS | _CONTAINERS
_WORTH_SEARCHING = 16
_DEEPEST = 8
_MOST_FAILURES = 3
_NONE: Mapping[int, Any] = {}


class PlainData:
    """Serves the walks of one tree, and searches no container more than a few times."""

    def __init__(self) -> None:
        self.containers: dict[int, Any] = {}  # all that were found, by id
        self._failures: Counter[int] = Counter()

    def includes(self, node: Any, copied: Mapping[int, Any] = _NONE) -> bool:
        """Whether `node` is large and plain, or lies in such a container that was found before.

        It is not if it holds one of `copied`, whose copy must stand for it everywhere.
        """
        if id(node) in self.containers:
            return True
        if type(node) not in _CONTAINERS or len(node) < _WORTH_SEARCHING:
            return False
        found = {id(node): node}
        values = gc.get_referents(node) if type(node) is dict else node
        for _ in range(_DEEPEST):
            if ATOMS.issuperset(map(type, values)):
                self.containers |= found
                return True
            if not _PLAIN.issuperset(map(type, values)):
                break
            inner = list(compress(values, map(_CONTAINERS.__contains__, map(type, values))))
            level = dict(zip(map(id, inner), inner, strict=True))
            for key in (level.keys() & found.keys()) | (level.keys() & self.containers.keys()):
                del level[key]
            if not level.keys().isdisjoint(copied.keys()) or self._has_failed_often(level):
                break
            found |= level
            # Of a dict it gives the values, and the keys too unless all are text.
            values = gc.get_referents(*level.values())
        self._failures.update(found.keys())
        return False

    def _has_failed_often(self, level: dict[int, Any]) -> bool:
        failed = self._failures.keys() & level.keys()
        return max(map(self._failures.__getitem__, failed), default=0) >= _MOST_FAILURES
