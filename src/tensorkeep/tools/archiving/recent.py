"""A table that forgets its oldest entries, so that memory does not grow with a run's size."""

from __future__ import annotations

from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Holds at least the last `count` entries, and at most twice as many."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._newer: dict[int, Value] = {}
        self._older: dict[int, Value] = {}

    def get(self, key: int) -> Value | None:
        return self._newer.get(key) or self._older.get(key)

    def put(self, key: int, value: Value) -> None:
        if len(self._newer) >= self._count:
            self._older, self._newer = self._newer, {}
        self._newer[key] = value
