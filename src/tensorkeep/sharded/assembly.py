"""Puts a checkpoint in pieces together: each tensor from its shards, and one document of all files.

A whole tensor is one storage, which is assembled as it is read. Any range of its bytes meets each
shard in one range of the shard's own. So reading the tensor from front to back reads each shard
from front to back, and its checksum costs no second pass.
"""

from __future__ import annotations

import secrets
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate
from math import prod
from operator import add, mul
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tensorkeep.core.limits import Budget, check_expansion
from tensorkeep.core.tensors.boxes import Box
from tensorkeep.core.tensors.dtypes import DType
from tensorkeep.core.tensors.storage import CHUNK, LostStorage, MetaStorage, Origin, Storage
from tensorkeep.core.tensors.views import Shape, Tensor, row_major_strides
from tensorkeep.core.tree.nodes import Node, Table
from tensorkeep.errors import CorruptError, FormatError
from tensorkeep.files.filling import InParts
from tensorkeep.files.folders import Folder
from tensorkeep.formats.catalog import Format
from tensorkeep.formats.document import Document, ReadFile, ReadOptions, Unused, UnusedKind
from tensorkeep.pickling.reader import Reading

GATHER = "Gather the files of all ranks into this folder; each node may have kept its own"
_MOST_NAMED = 8


class Chunk(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: Shape
    sizes: Shape


def whole_chunk(shape: Shape) -> Chunk:
    return Chunk((0,) * len(shape), shape)


def overlap(first: Chunk, second: Chunk) -> Chunk | None:
    starts = tuple(map(max, first.offsets, second.offsets))
    ends = map(min, map(add, *first), map(add, *second))
    sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
    return Chunk(starts, sizes) if all(size > 0 for size in sizes) else None


def coverage_fault(shape: Shape, chunks: Collection[Chunk]) -> str | None:
    """What is wrong, unless each element is in exactly one chunk. It takes linear time."""
    if len(chunks) == 1 and whole_chunk(shape) in chunks:
        return None
    for offsets, sizes in chunks:
        if not len(offsets) == len(sizes) == len(shape) or not all(
            0 <= start < start + size <= count
            for start, size, count in zip(offsets, sizes, shape, strict=True)
        ):
            return (
                f"its shard of shape {list(sizes)} at {list(offsets)} does not lie within its "
                f"shape {list(shape)}"
            )
    held, needed = sum(prod(chunk.sizes) for chunk in chunks), prod(shape)
    if held < needed:
        return f"its shards cover only {held:,} of its {needed:,} elements"
    if held > needed or (needed and not _volumes_agree(shape, chunks)):
        return "its shards overlap, so they do not cover each element once"
    return None


def _volumes_agree(shape: Shape, chunks: Collection[Chunk]) -> bool:
    """Compare volumes after moving each cut along each axis to a random place.

    An exact cover still adds up to the whole. Any other makes the difference a polynomial in those
    places that is not zero, and the chance of hitting a root of it is below 2**-120.
    """
    moved: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(127))

    def volume(chunk: Chunk) -> int:
        sides = enumerate(zip(chunk.offsets, chunk.sizes, strict=True))
        return prod(moved[axis, at + size] - moved[axis, at] for axis, (at, size) in sides)

    return sum(map(volume, chunks)) == volume(whole_chunk(shape))


class SavedShard(NamedTuple):
    chunk: Chunk
    file: str  # for messages
    load: Callable[[], Tensor]  # gives the elements of the chunk, and is called at first use


class AssembledStorage(Storage):
    """The elements of a tensor in row-major order. Its shards must cover it exactly."""

    __slots__ = ("_origin", "_reaches", "_shards", "_starts", "shape")

    def __init__(
        self, dtype: DType, shape: Shape, shards: Iterable[SavedShard], origin: Origin
    ) -> None:
        super().__init__(prod(shape) * dtype.itemsize, "cpu", dtype)
        self.shape, self._origin = shape, origin
        placed = (_PlacedShard(shard, dtype, shape) for shard in shards)
        self._shards = sorted(placed, key=lambda shard: shard.place.start)
        self._starts = [shard.place.start for shard in self._shards]
        self._reaches = list(accumulate((shard.place.end for shard in self._shards), max))

    @property
    def origin(self) -> Origin:
        return self._origin

    def read_into(self, offset: int, out: memoryview) -> None:
        for done in range(0, len(out), CHUNK):
            begin, window = offset + done, out[done : done + CHUNK]
            first = bisect_right(self._reaches, begin)
            for shard in self._shards[first : bisect_left(self._starts, begin + len(window))]:
                with self._blaming(shard):
                    shard.fill(begin, window)

    @property
    def checksummed(self) -> bool:
        return True

    def confirm(self, crc: int) -> None:
        self.verify()

    def verify(self) -> None:
        for shard in self._shards:
            with self._blaming(shard):
                shard.verify()

    def find_location(self) -> None:
        """Take the device that it was saved from, which only its shards record."""
        for shard in self._shards[:1]:
            with self._blaming(shard):
                self.location = shard.tensor().device

    def shards_within(self, region: Chunk) -> list[tuple[Chunk, Tensor]]:
        """The shards that overlap `region`, each as a tensor on a storage of its own."""
        found = []
        for shard in self._shards:
            if overlap(shard.chunk, region):
                with self._blaming(shard):
                    found.append((shard.chunk, shard.tensor()))
        return found

    @contextmanager
    def _blaming(self, shard: _PlacedShard) -> Iterator[None]:
        try:
            yield
        except CorruptError as error:
            raise self.damaged(shard_failure(shard.chunk, shard.file, error)) from None


def shard_failure(chunk: Chunk, file: str, error: CorruptError) -> str:
    return f"in its shard at {list(chunk.offsets)} in {file!r:.200}, {error.cause}"


class _PlacedShard:
    def __init__(self, shard: SavedShard, dtype: DType, shape: Shape) -> None:
        chunk, size = shard.chunk, dtype.itemsize
        self.chunk, self.file, self._load, self._dtype = chunk, shard.file, shard.load, dtype
        strides = [stride * size for stride in row_major_strides(shape)]
        start = sum(map(mul, chunk.offsets, strides))
        self.place = Box.of(start, zip(chunk.sizes, strides, strict=True), size)

    def fill(self, offset: int, window: memoryview) -> None:
        """Put its bytes in the `window` that shows the whole tensor from `offset` on."""
        begin, end = (_bytes_before(self.place, at) for at in (offset, offset + len(window)))
        for piece in self.place.between(begin, end):
            start = piece.start - offset
            if piece.dims:
                dense = memoryview(bytearray(piece.nbytes))
                self._read(begin, dense)
                _scatter(dense, piece._replace(start=start), window)
            else:
                self._read(begin, window[start : start + piece.run])
            begin += piece.nbytes

    def tensor(self) -> Tensor:
        return Tensor.contiguous(self._reading.storage, self._dtype, self.chunk.sizes)

    def verify(self) -> None:
        self._reading.confirm()

    @cached_property
    def _reading(self) -> InParts:
        return InParts(self._load().row_major())

    def _read(self, offset: int, out: memoryview) -> None:
        self._reading.storage.read_into(offset, out)
        self._reading.add(offset, len(out), crc32(out))


def _bytes_before(box: Box, position: int) -> int:
    """How many bytes of a box, whose rows do not interleave, lie below `position`."""
    rest, size, found = max(position - box.start, 0), box.nbytes, 0
    for count, stride in box.dims:
        rows, rest = divmod(rest, stride)
        if rows >= count:
            return found + size
        size //= count
        found += rows * size
    return found + min(rest, box.run)


def _scatter(dense: memoryview, box: Box, out: memoryview) -> None:
    import numpy as np

    counts, strides = zip(*box.dims, strict=True)
    run = f"V{box.run}"
    np.copyto(np.ndarray(counts, run, out, box.start, strides), np.ndarray(counts, run, dense))


class Block(NamedTuple):
    """Some elements of a tensor, as one file has them."""

    file: str
    values: Tensor

    def load(self) -> Tensor:
        return self.values


class PieceSet:
    """The open files of one checkpoint. They close on leaving, unless `document` has taken them."""

    def __init__(self, folder: Folder, options: ReadOptions, read_file: ReadFile) -> None:
        self._on_failure = ExitStack()
        self.salvage = options.salvage
        self.files: dict[str, Document] = {}
        self.notes: list[str] = []
        self._folder, self._read_file = folder, read_file
        self._assembled: dict[Hashable, Tensor] = {}
        self._lacks: list[str] = []
        self._used: set[Storage] = set()
        self._aside: list[tuple[UnusedKind, str, Node]] = []

    def __enter__(self) -> PieceSet:
        return self

    def __exit__(self, *_: object) -> None:
        self._on_failure.close()

    def read(self, name: str) -> Document:
        try:
            self.files[name] = piece = self._read_file(self._folder.open(name))
            self._on_failure.callback(piece.close)
            if not self.salvage:
                piece.check()
        except (CorruptError, FormatError) as error:
            raise _unreadable(name, error.cause) from None
        return piece

    def refuse(self, lack: CorruptError | None) -> None:
        """Raise what shows that the set is incomplete. A salvaged set remembers it instead."""
        if lack and not self.salvage:
            raise lack
        if lack:
            self._lacks.append(lack.cause)

    @cached_property
    def budget(self) -> Budget:
        """For the work of joining, once all files are read."""
        return Budget(sum(piece.stored_bytes for piece in self.files.values()))

    def assemble(self, dtype: DType, shape: Shape, parts: Mapping[Chunk, Block]) -> Tensor:
        """The whole tensor, which is lost unless `parts` cover it. Equal parts give one tensor."""
        self.budget.spend(len(parts) * (1 + len(shape)))
        views = [part.values for part in parts.values()]
        identity = (dtype, shape, *parts, *(view.identity for view in views))
        if identity in self._assembled:
            return self._assembled[identity]
        self._used.update(view.storage for view in views)
        storage: Storage
        faults = filter(None, (view.fault() for view in views))
        if fault := coverage_fault(shape, parts) or next(faults, None):
            storage = LostStorage(prod(shape) * dtype.itemsize, "cpu", dtype, fault)
        elif whole_chunk(shape) in parts and views[0].box == (0, (), views[0].storage.nbytes):
            storage = views[0].storage
        else:
            shards = (SavedShard(chunk, part.file, part.load) for chunk, part in parts.items())
            origin = next(iter(self.files.values())).sources[0].origin
            storage = AssembledStorage(dtype, shape, shards, origin)
        tensor = self._assembled[identity] = Tensor.contiguous(storage, dtype, shape)
        return tensor

    def set_aside(self, kind: UnusedKind, path: str, value: Node) -> None:
        """Record what the files hold and the tree will not. A storage keeps its first `kind`."""
        self._aside.append((kind, path, value))

    def document(self, format: Format, tree: Node) -> Document:
        joined = Document(format, tree, [], Reading(self.budget), checksummed=True)
        for name, piece in self.files.items():
            joined.absorb(piece, name)
            self.set_aside("description", name, piece.tree)
        sizes = (tensor.storage.nbytes for tensor in self._assembled.values())
        dense = sum(size for size in sizes if not self.salvage)
        check_expansion(joined.file_bytes, dense, "its pieces")
        joined.notes, joined.unused = self.notes, list(self._unused(joined))
        joined.lacks = self._lacks
        for each in joined.unused:
            joined.bookkeeping |= {f"{each.path}/{at}": s for at, s in enumerate(each.storages)}
        self._on_failure.pop_all()
        return joined

    def _unused(self, joined: Document) -> Iterator[Unused]:
        counted = {root for s in (*self._used, *joined.table.by_storage()) for root in s.roots()}
        for kind, path, value in self._aside:
            stored = (s for s in Table.of(value).by_storage() if type(s) is not MetaStorage)
            if storages := [each for each in stored if counted.isdisjoint(each.roots())]:
                counted.update(root for storage in storages for root in storage.roots())
                yield Unused(kind, path, value, storages)


@contextmanager
def interpreting(name: str) -> Iterator[None]:
    """Blame the file `name` where its tree is not what such a piece holds."""
    try:
        yield
    except KeyError as error:
        raise _unreadable(name, f"it lacks {error!s:.200}") from None
    except (TypeError, ValueError, IndexError) as error:
        raise _unreadable(name, str(error)) from None


def mismatch(name: str, other: str, difference: str) -> CorruptError:
    return CorruptError(
        f"{name!r} does not belong with {other!r}: {difference}",
        "They may be of different saves, so fetch all files of one",
    )


def missing_ranks(ranks: Collection[int], detail: str) -> CorruptError:
    verb = "is" if len(ranks) == 1 else "are"
    return CorruptError(f"{_ranks_text(ranks)} {verb} missing: {detail}", GATHER)


def _ranks_text(ranks: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(ranks)[:_MOST_NAMED]))
    more = f" and {len(ranks) - _MOST_NAMED:,} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}{more}"


def _unreadable(name: str, cause: str) -> CorruptError:
    return CorruptError(f"its piece {name!r} is damaged: {cause}", "Fetch that file again")
