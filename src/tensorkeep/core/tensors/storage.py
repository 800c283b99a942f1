"""A storage is a lazy source of bytes: memory, a range of a file, another storage, or nothing."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.tensors.boxes import Box, gather_by_reading, gather_from_memory
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.errors import FETCH_OR_RECOVER, CorruptError, UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

CHUNK = 4 << 20
_BLOCK = 32 << 20
PIECE = 1 << 18  # elements: few enough that arithmetic on them stays in the cache
_MOST_RUNS = 16  # of that length in memory at once; more parents get shorter ones


@dataclass(eq=False, slots=True)
class Origin:
    """The checkpoint that bytes are read from, so that damage is blamed on it wherever it shows."""

    file: str
    paths_on: Callable[[Storage], Sequence[str]] = lambda _: ()


class Storage:
    """Little-endian bytes, compared by identity. In a tree, it stands for a bare storage."""

    __slots__ = ("dtype", "location", "nbytes")

    def __init__(self, nbytes: int, location: str = "cpu", dtype: DType | None = None) -> None:
        self.nbytes = nbytes
        self.location = location  # the device that it was saved from
        self.dtype = dtype  # its declared element type, if it has one

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes from `offset` on, unchecked. Safe from several threads."""
        raise NotImplementedError

    def gather_into(self, box: Box, out: memoryview) -> None:
        """Fill `out` with the bytes of `box`, unchecked."""
        if not box.dims:
            self.read_into(box.start, out)
            return
        gather_by_reading(self.read_into, box, out)

    @property
    def checksummed(self) -> bool:
        return False

    @property
    def confirmed_crc(self) -> int | None:
        """The CRC-32 of its bytes, if they have been read whole and were not found damaged."""
        return None

    def confirm(self, crc: int) -> None:
        """Raise if the storage is damaged, given the CRC-32 of all its bytes as just read."""

    def verify(self) -> None:
        """Raise if the storage is damaged, reading it if that is the only way to tell."""
        if self.checksummed:
            for _ in self.chunks():
                pass

    def for_partial_reads(self) -> Storage:
        """The same bytes, for reading a few. Each read is checked if that needs little more."""
        return UncheckedStorage(self, self.nbytes, self.dtype)

    def chunks(self, size: int = CHUNK, *, verify: bool = True) -> Iterator[memoryview]:
        """All bytes, in one buffer that each step overwrites. Damage is raised at the end."""
        buffer = memoryview(bytearray(min(size, self.nbytes)))
        verify = verify and self.checksummed
        crc = 0
        for offset in range(0, self.nbytes, size):
            chunk = buffer[: self.nbytes - offset]
            self.read_into(offset, chunk)
            if verify:
                crc = crc32(chunk, crc)
            yield chunk
        if verify:
            self.confirm(crc)

    def read(self) -> bytes:
        """All bytes at once, checked."""
        file = io.BytesIO(bytes(self.nbytes))  # whose getvalue() makes no copy
        if self.nbytes:
            self.read_into(0, file.getbuffer())
        data = file.getvalue()
        if self.checksummed:
            self.confirm(crc32(data))
        return data

    @property
    def parents(self) -> Sequence[Storage]:
        """The storages that its bytes are computed from."""
        return ()

    def roots(self) -> list[Storage]:
        """Its ancestors as a file has them, before any inflating, swapping or windowing."""
        return [root for parent in self.parents for root in parent.roots()] or [self]

    @property
    def origin(self) -> Origin | None:
        return self.parents[0].origin if self.parents else None

    @property
    def file(self) -> str | None:
        return origin.file if (origin := self.origin) else None

    def damaged(self, cause: str) -> CorruptError:
        paths = origin.paths_on(self) if (origin := self.origin) else ()
        return CorruptError(cause, FETCH_OR_RECOVER if paths else "", file=self.file, paths=paths)


class MemoryStorage(Storage):
    __slots__ = ("memory", "owner")

    def __init__(
        self,
        memory: memoryview,
        location: str = "cpu",
        dtype: DType | None = None,
        owner: object = None,
    ) -> None:
        self.nbytes = len(memory)
        self.location = location
        self.dtype = dtype
        self.memory = memory
        self.owner = owner  # keeps memory alive that the view does not

    def read_into(self, offset: int, out: memoryview) -> None:
        out[:] = self.memory[offset : offset + len(out)]

    def read(self) -> bytes:
        return self.memory.tobytes()

    def gather_into(self, box: Box, out: memoryview) -> None:
        if not box.dims:
            self.read_into(box.start, out)
            return
        gather_from_memory(self.memory, box, out)


class MetaStorage(Storage):
    """A size and an identity, without bytes."""

    __slots__ = ()

    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes, "meta")

    def read_into(self, offset: int, out: memoryview) -> None:
        raise UsageError("a meta tensor has a shape but no values to read")


class LostStorage(Storage):
    """Stands where a file declares bytes that it does not hold."""

    __slots__ = ("cause", "origin")
    origin: Origin | None

    def __init__(self, nbytes: int, location: str, dtype: DType | None, cause: str) -> None:
        super().__init__(nbytes, location, dtype)
        self.cause, self.origin = cause, None

    def read_into(self, offset: int, out: memoryview) -> None:
        raise self.damaged(self.cause)

    def verify(self) -> None:
        raise self.damaged(self.cause)


class DerivedStorage(Storage):
    """Bytes computed from `parent`, or from several `parents`, and damaged if any of those is."""

    __slots__ = ("parent", "parents")
    parents: Sequence[Storage]

    def __init__(self, parent: Storage, nbytes: int, dtype: DType | None = None) -> None:
        super().__init__(nbytes, parent.location, dtype)
        self.parent, self.parents = parent, (parent,)

    @property
    def checksummed(self) -> bool:
        return any(parent.checksummed for parent in self.parents)

    def confirm(self, crc: int) -> None:
        self.verify()

    def verify(self) -> None:
        for parent in self.parents:
            parent.verify()


class UncheckedStorage(DerivedStorage):
    """Another storage, read without the checksum that would need more of the file."""

    __slots__ = ()

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(offset, out)

    def gather_into(self, box: Box, out: memoryview) -> None:
        self.parent.gather_into(box, out)

    @property
    def checksummed(self) -> bool:
        return False

    def verify(self) -> None:
        pass


class WindowStorage(DerivedStorage):
    """A range of another storage that shares its memory, as files before 2018 could declare."""

    __slots__ = ("start",)

    def __init__(self, parent: Storage, start: int, nbytes: int) -> None:
        if start < 0 or nbytes < 0 or start + nbytes > parent.nbytes:
            raise CorruptError(
                f"a storage view covers bytes {start} to {start + nbytes} of {parent.nbytes}"
            )
        if isinstance(parent, WindowStorage):
            start += parent.start
            parent = parent.parent
        super().__init__(parent, nbytes, parent.dtype)
        self.start: int = start

    def read_into(self, offset: int, out: memoryview) -> None:
        self.parent.read_into(self.start + offset, out)


class SwappedStorage(DerivedStorage):
    """The little-endian reading of big-endian words."""

    __slots__ = ("word",)

    def __init__(self, parent: Storage) -> None:
        super().__init__(parent, parent.nbytes, parent.dtype)
        self.word = parent.dtype.word if parent.dtype else 1

    def read_into(self, offset: int, out: memoryview) -> None:
        import numpy as np

        skip = offset % self.word
        size = min(-(-(skip + len(out)) // self.word) * self.word, self.nbytes - offset + skip)
        raw = memoryview(bytearray(size))
        self.parent.read_into(offset - skip, raw)
        np.frombuffer(raw, f"u{self.word}", size // self.word).byteswap(inplace=True)
        out[:] = raw[skip : skip + len(out)]


class GatheredStorage(DerivedStorage):
    """Boxes of another storage laid one after another, with zeros in any gaps around them."""

    __slots__ = ("boxes", "positions")

    def __init__(
        self, parent: Storage, boxes: Sequence[Box], positions: Sequence[int], nbytes: int = 0
    ) -> None:
        """It ends with its last box, unless `nbytes` is given."""
        super().__init__(parent, nbytes or (positions[-1] + boxes[-1].nbytes if boxes else 0))
        self.boxes = boxes
        self.positions = positions

    def read_into(self, offset: int, out: memoryview) -> None:
        done, index = 0, max(bisect_right(self.positions, offset) - 1, 0)
        while done < len(out) and index < len(self.boxes):
            box, begin = self.boxes[index], offset + done - self.positions[index]
            if begin < 0:
                gap = min(-begin, len(out) - done)
                out[done : done + gap] = bytes(gap)
                done += gap
                continue
            for piece in box.between(begin, min(box.nbytes, begin + len(out) - done)):
                size = piece.nbytes
                self.parent.gather_into(piece, out[done : done + size])
                done += size
            index += 1
        out[done:] = bytes(len(out) - done)


class TransposedStorage(GatheredStorage):
    """One box whose dimensions are in another order than its parent stores them.

    Any piece of it touches every stored row, so pieces are gathered in large blocks however
    little is asked for. A block is freed as soon as its end has been read.
    """

    __slots__ = ("_block",)

    def __init__(self, parent: Storage, box: Box) -> None:
        super().__init__(parent, [box], [0])
        self._block = (0, memoryview(b""))

    def read_into(self, offset: int, out: memoryview) -> None:
        if len(out) >= min(_BLOCK, self.nbytes):
            super().read_into(offset, out)
            return
        start, block = self._block
        if not start <= offset <= offset + len(out) <= start + len(block):
            self._block = start, block = offset, memoryview(b"")  # never two blocks at once
            block = memoryview(bytearray(min(_BLOCK, self.nbytes - offset)))
            super().read_into(offset, block)
        out[:] = block[offset - start : offset - start + len(out)]
        is_spent = offset + len(out) == start + len(block)
        self._block = (0, memoryview(b"")) if is_spent else (start, block)


class MappedStorage(DerivedStorage):
    """Element i is `compute` of element i of each input: a cast, say, or an average.

    Args:
        inputs: Storages of equally many elements, each with the size of one.
        itemsize: Of an element of the result.
        compute: Takes a run of elements of each input as bytes, and returns an array.
    """

    __slots__ = ("_compute", "_itemsize", "_sizes")

    def __init__(
        self,
        inputs: Sequence[tuple[Storage, int]],
        itemsize: int,
        compute: Callable[..., NDArray[Any]],
        dtype: DType | None = None,
    ) -> None:
        parents, self._sizes = zip(*inputs, strict=True)
        super().__init__(parents[0], parents[0].nbytes // self._sizes[0] * itemsize, dtype)
        self.parents, self._itemsize, self._compute = parents, itemsize, compute

    def read_into(self, offset: int, out: memoryview) -> None:
        import numpy as np

        most = max(PIECE // -(-len(self.parents) // _MOST_RUNS), 1)
        while out:
            first, skip = divmod(offset, self._itemsize)
            size = min(len(out), most * self._itemsize - skip)
            count = -(-(skip + size) // self._itemsize)
            runs = [np.empty(count * itemsize, np.uint8) for itemsize in self._sizes]
            for parent, itemsize, run in zip(self.parents, self._sizes, runs, strict=True):
                parent.read_into(first * itemsize, run.data)
            with np.errstate(all="ignore"):
                made = self._compute(*runs).reshape(-1).view(np.uint8)
            out[:size] = made.data[skip : skip + size]
            offset, out = offset + size, out[size:]


def unpacked(packed: NDArray[Any], per_byte: int) -> NDArray[Any]:
    """A byte for each of the values that are packed several to a byte."""
    import numpy as np

    bits = 8 // per_byte
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.ravel((packed[:, None] >> shifts) & ((1 << bits) - 1))
