"""Takes a chunk from a plain file that is known to hold it, to spare decoding its whole chain."""

from __future__ import annotations

from contextlib import suppress
from typing import Protocol

import numpy as np
from zlib_ng.zlib_ng import crc32

from tensorkeep.archiving.recent import Recent
from tensorkeep.archiving.tka.chunks import DEEPEST, ChunkReader, ChunkRef
from tensorkeep.core.tensors.storage import CHUNK
from tensorkeep.errors import TensorkeepError
from tensorkeep.files.sources import Source


class ChangedError(TensorkeepError):
    """An original is no longer what it was. This never reaches a caller."""


class Copy(Protocol):
    """An original, or an extracted file."""

    def read_chunk(self, chunk: int) -> memoryview:
        """By its number in the file's map."""


class CopyingReader(ChunkReader):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._copies: Recent[tuple[Copy, int]] = Recent(150_000)

    def remember(self, ref: ChunkRef, copy: Copy, chunk: int) -> None:
        self._copies.put(ref.offset, (copy, chunk))

    def read(self, ref: ChunkRef, deepest: int = DEEPEST) -> memoryview:
        if found := self._copies.get(ref.offset):
            copy, chunk = found
            with suppress(OSError, TensorkeepError):  # it may have been changed or removed since
                data = copy.read_chunk(chunk)
                if (len(data), crc32(data)) == (ref.size, ref.crc):
                    return data
        return self.decode(ref, deepest)


def begin_alike(a: Source, b: Source, size: int) -> bool:
    """Whether both have the same first `size` bytes."""
    ours, theirs = (np.empty(CHUNK, np.uint8).data for _ in range(2))
    for offset in range(0, size, CHUNK):
        ours, theirs = ours[: size - offset], theirs[: size - offset]
        a.read_into(offset, ours)
        b.read_into(offset, theirs)
        if not same_bytes(ours, theirs):
            return False
    return True


def same_bytes(a: memoryview, b: memoryview) -> bool:
    """Comparing the views themselves takes thirty times as long, and stops other threads."""
    return bool(np.array_equal(np.frombuffer(a, np.uint8), np.frombuffer(b, np.uint8)))
