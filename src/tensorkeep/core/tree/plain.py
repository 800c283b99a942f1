"""Finds large containers of plain data, which a walk can pass over in one step.

Plain data is atoms, and lists, tuples and dicts of plain data. It is searched a level at a time,
so that the loops over its values run in C.
"""

from __future__ import annotations

import gc
from collections import Counter
from itertools import compress
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = frozenset({list, tuple, dict})
_PLAIN = ATOMS | _CONTAINERS
_WORTH_SEARCHING = 16
_DEEPEST = 8
_MOST_FAILURES = 3


class PlainData:
    """Serves one walk, and searches no container more than a few times, however it is shared."""

    def __init__(self) -> None:
        self._plain: set[int] = set()
        self._failures: Counter[int] = Counter()

    def containers_of(self, node: Any) -> dict[int, Any] | None:
        """If `node` is large and plain, itself and all containers in it, by id.

        Those that an earlier call has returned are left out.
        """
        if type(node) not in _CONTAINERS or len(node) < _WORTH_SEARCHING:
            return None
        found = {id(node): node}
        values = gc.get_referents(node) if type(node) is dict else node
        for _ in range(_DEEPEST):
            if ATOMS.issuperset(map(type, values)):
                self._plain.update(found)
                return found
            if not _PLAIN.issuperset(map(type, values)):
                break
            inner = list(compress(values, map(_CONTAINERS.__contains__, map(type, values))))
            level = dict(zip(map(id, inner), inner, strict=True))
            for key in (level.keys() & found.keys()) | (self._plain & level.keys()):
                del level[key]
            if self._has_failed_often(level):
                break
            found |= level
            # Of a dict it gives the values, and the keys too unless all are text.
            values = gc.get_referents(*level.values())
        self._failures.update(found.keys())
        return None

    def forget(self, containers: dict[int, Any]) -> None:
        """The walk will not pass over these after all."""
        self._plain.difference_update(containers)
        self._failures.update(containers.keys())

    def _has_failed_often(self, level: dict[int, Any]) -> bool:
        failed = self._failures.keys() & level.keys()
        return max(map(self._failures.__getitem__, failed), default=0) >= _MOST_FAILURES
