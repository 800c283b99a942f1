"""Takes coded bytes apart, and says what is wrong with them."""

from __future__ import annotations

import struct
from typing import Any

from tensorkeep.errors import CorruptError, FormatError


class Fields:
    """Takes coded bytes apart from front to back."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise malformed("it ends before its content does")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))


def malformed(fault: str) -> CorruptError:
    """The error for bytes whose checksum is right, and which were thus written wrong."""
    return CorruptError(f"its coded data is malformed: {fault}")


def needs_upgrade(unknown: str) -> FormatError:
    """For what has the right checksum and an unknown number, and so is from a later release."""
    cause = f"it uses {unknown}, which this tensorkeep does not know"
    return FormatError(cause, "Upgrade tensorkeep")
