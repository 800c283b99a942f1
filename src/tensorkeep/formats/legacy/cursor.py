"""Reads pickles and numbers that follow one another in a file."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from typing import Any

from tensorkeep.core.tree.nodes import Global, Node
from tensorkeep.files.sources import Source
from tensorkeep.pickling.interpret import Maker
from tensorkeep.pickling.reader import Reading, read_pickle

_BLOCK = 1024
_COST_OF_A_PICKLE = 48  # in objects: setting up a reader is dear beside a pickle of two bytes


class Cursor:
    def __init__(self, source: Source, reading: Reading, position: int = 0) -> None:
        self.source = source
        self.position = position
        self._reading = reading
        self._block, self._block_at = b"", 0

    def pickle(
        self,
        persistent: Callable[[Any], Node] | None = None,
        makers: Mapping[Global, Maker] | None = None,
    ) -> Node:
        start = self.position
        self._reading.budget.spend(_COST_OF_A_PICKLE)
        tree, size = read_pickle(
            self._ahead(64),
            self._reading,
            persistent,
            fetch=lambda offset, wanted: self.source.peek(start + offset, wanted),
            makers=makers,
        )
        self.position += size
        return tree

    def numbers(self, layout: str) -> tuple[int, ...]:
        size = struct.calcsize(layout)
        self.source.require(self.position, size)
        values = struct.unpack_from(layout, self._ahead(size))
        self.position += size
        return values

    def skip_if(self, expected: bytes) -> bool:
        found = self._ahead(len(expected)).startswith(expected)
        self.position += len(expected) * found
        return found

    def _ahead(self, size: int) -> bytes:
        """At least `size` bytes if the file has them. Neighbouring items share one read."""
        at = self.position - self._block_at
        if not 0 <= at <= len(self._block) - size:
            self._block_at, at = self.position, 0
            self._block = self.source.peek(min(self.position, self.source.size), max(size, _BLOCK))
        return self._block[at:]
