"""A table that forgets its oldest entries, so that memory does not grow with a run's size."""

from __future__ import annotations

from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Holds at least the last `count` entries, and at most twice as many."""

    def __init__(self, count: int) -> None:
        self._count, self._used = count, 0
        self._newer: dict[int, Value] = {}
        self._older: dict[int, Value] = {}

    def get(self, key: int) -> Value | None:
        return self._newer.get(key) or self._older.get(key)

    def put(self, key: int, value: Value, weight: int = 1) -> None:
        """The entry counts as `weight` of them."""
        if weight and self._used >= self._count:
            self._older, self._newer, self._used = self._newer, {}, 0
        self._newer[key] = value
        self._used += weight
