"""One checkpoint as its difference from another. docs/delta-format.md defines the file.

A delta knows its base by digests of the tensors, whatever their format, layout or device. It is
made in one pass over both checkpoints, and read as storages that are computed from the base's.
"""

from __future__ import annotations

import hashlib
import json
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import IO, Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import adler32, crc32, crc32_combine

from tensorkeep.core import limits
from tensorkeep.core.compaction import compact
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.dtypes import DTYPES, UINT8, DType
from tensorkeep.core.tensors.storage import MappedStorage, MemoryStorage, Origin, Storage
from tensorkeep.core.tensors.views import ArrayForm, Tensor, dense_count
from tensorkeep.core.tree import prefixes
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, expect_dict
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.errors import CorruptError, FormatError, MismatchError, TensorkeepError, listing
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.sources import Source, StreamSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats import catalog
from tensorkeep.formats.document import DELTA_MARK, Document
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import storage_dtype, storage_name
from tensorkeep.pickling.writer import write_pickle
from tensorkeep.values.coding.changes import apply_changes, encode_changes
from tensorkeep.values.coding.encoder import rounding_between
from tensorkeep.values.coding.transforms import compress, declared_size, decompress
from tensorkeep.values.stream import permuted, same_values

CHUNK_BYTES = 2 << 20
MOST_THREADS = 4  # each needs up to 30 MiB, and more would mostly wait for the interpreter
Sums = tuple[int, int]  # of one chunk
VERSION = 1
OTHER_BYTES = "it gives other bytes than it was made from. Perhaps the base changed meanwhile"
_MOST_IN_MEMORY = 64 << 20  # coded bytes, which are then fetched once and before any is used
_WORTH_A_SEARCH = 1 << 20  # bytes of a tensor, for which an equal one is looked for


def chunks_of(size: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each chunk of `size` bytes."""
    return ((at, min(CHUNK_BYTES, size - at)) for at in range(0, size, CHUNK_BYTES))


def chunk_at(storage: Storage | None, offset: int, size: int, *, copy: bool = False) -> memoryview:
    """These bytes, with zeros beyond the storage's end. Memory is not copied unless asked for."""
    stored = min(max(storage.nbytes - offset, 0), size) if storage else 0
    if type(storage) is MemoryStorage and stored == size and not copy:
        return storage.memory[offset : offset + size]
    data = np.empty(size, np.uint8)
    data[stored:] = 0
    if storage and stored:
        storage.read_into(offset, data.data[:stored])
    return data.data


def sums_of(chunk: memoryview) -> Sums:
    """The two sums are ten times faster than SHA-256, and CRC-32 misses no change of 4 bytes."""
    return crc32(chunk), adler32(chunk)


def _joined_crc(size: int, crcs: Iterable[int]) -> int:
    """The CRC-32 of `size` bytes, from those of their chunks."""
    joined = 0
    for (_, length), crc in zip(chunks_of(size), crcs, strict=True):
        joined = crc32_combine(joined, crc, length)
    return joined


def views_by_name(tree: Node) -> dict[str, Tensor]:
    """The further parts of a sparse or quantized tensor are numbered."""
    return {
        f"{path}/{number}" if number else path: view
        for path, tensor in tensors_by_path(tree).items()
        for number, view in enumerate(tensor.views())
    }


class Digests:
    """Reads each tensor at most once, and raises if its file's checksum shows damage."""

    def __init__(self) -> None:
        self._known: dict[Hashable, str] = {}

    def learn(self, view: Tensor, sums: list[Sums]) -> None:
        """Record its digest, given the sums of its chunks in row-major order."""
        if not view.is_meta and view.box == (0, (), view.storage.nbytes):
            view.storage.confirm(_joined_crc(view.storage.nbytes, (crc for crc, _ in sums)))
        elif not view.is_meta:
            view.storage.verify()
        digest = hashlib.sha256(b"".join(struct.pack("<II", *each) for each in sums)).hexdigest()
        shape = ",".join(map(str, view.shape))
        self._known[view.identity] = f"{view.dtype.name}[{shape}] {digest[:16]}"

    def of(self, views: Mapping[str, Tensor]) -> dict[str, str]:
        unknown = {view.identity: view for view in views.values()}
        with Pipeline(most=MOST_THREADS) as pipeline:
            for view in (view for key, view in unknown.items() if key not in self._known):
                sums: list[Sums] = []
                values = Storage(0) if view.is_meta else view.row_major()
                for chunk in chunks_of(values.nbytes):
                    pipeline.submit(partial(sums_of, chunk_at(values, *chunk)), sums.append)
                pipeline.after_those(partial(self.learn, view, sums))
        return {name: self._known[view.identity] for name, view in views.items()}


class DeltaPart(NamedTuple):
    """A range of a storage: usually all of it, and one tensor."""

    size: int
    dtype: str
    base: str | None  # the digest of the tensor that it is coded against
    axes: list[int]  # of that tensor, outermost first
    ends: list[int]  # where its first coded chunk begins, and where each ends
    crcs: list[int]  # of each chunk, decoded


def old_bytes(base: Tensor, axes: list[int], dtype: DType) -> Storage:
    """What a part is coded against."""
    values = permuted(base, axes).row_major()
    if not (rounding := rounding_between(base.dtype, dtype)):
        return values
    wide = base.dtype.itemsize
    return MappedStorage(
        [(values, wide)],
        dtype.itemsize,
        lambda run: rounding.prediction(run.view(f"<u{wide}"), dtype.itemsize),
    )


class Delta:
    """An open delta. `new` is the checkpoint that it gives, which can be read after `bind`."""

    def __init__(self, tree: Any, name: str) -> None:
        self.name = name
        self.unknown: list[str] = []  # what the base has here, and had not when it was made
        self._base_views: dict[str, Tensor] = {}
        with self.blamed():
            if (version := tree[DELTA_MARK]) != VERSION:
                raise FormatError(f"it is a delta of version {version!r:.20}", "Upgrade tensorkeep")
            coded = tree["chunks"].row_major()
            if coded.nbytes <= _MOST_IN_MEMORY:
                coded = MemoryStorage(memoryview(coded.read()))
            coded.verify()
            self._coded: Storage = coded
            index = json.loads(_decompressed(tree["index"]))
            self._sides = [
                {str(name): str(digest) for name, digest in index[side].items()}
                for side in ("base", "new")
            ]
            storages = [
                AppliedStorage(self, [*map(self._checked, entry["parts"])], entry.get("array"))
                for entry in index["storages"]
            ]
            pickle = _decompressed(tree["pickle"])
            reading = Reading(limits.Budget(len(pickle) + coded.nbytes))
            self.content: Any = read_pickle(pickle, reading, partial(_declared, storages))[0]
            self.nbytes = len(pickle) + coded.nbytes
            whole = Document(catalog.ZIP, self.content, [Source(name, self.nbytes)], reading, True)
            whole.check()
            for view in whole.table.views:
                view.array = view.array or getattr(view.storage, "array", None)
            self.new = replace(whole, tree=expect_dict(self.content)["tree"])

    def bind(self, views: Mapping[str, Tensor], who: str, *, whole: bool) -> dict[str, str]:
        """Raise unless `views` have the base, or if not `whole`, agree with it. Gives digests."""
        found = Digests().of(views)
        (base, self.unknown), (new, beyond_new) = (
            _compared(found, side, whole) for side in self._sides
        )
        if not new and (base or len(beyond_new) < len(self.unknown)):
            cause = f"it is already applied: {who} has the weights that it gives"
            raise MismatchError(cause, file=self.name)
        for name, fault in base.items():
            others = f", and {len(base) - 1:,} more differ" if len(base) > 1 else ""
            raise MismatchError(
                f"{who} is not its base: {listing([name])} {fault}{others}",
                "Apply the deltas before this one first, or start again from a whole checkpoint",
                file=self.name,
                paths=base,
            )
        self._base_views = {found[name]: view for name, view in views.items()}
        return found

    def old_bytes(self, part: DeltaPart) -> Storage | None:
        if part.base is None:
            return None
        if part.base not in self._base_views:
            names = [name for name, digest in self._sides[0].items() if digest == part.base]
            raise MismatchError(f"the base lacks {listing(names)}", file=self.name, paths=names)
        with self.blamed():
            return old_bytes(self._base_views[part.base], part.axes, DTYPES[part.dtype])

    def apply_chunk(self, part: DeltaPart, number: int, data: memoryview) -> None:
        """`data` has the base's bytes, and gets the new ones."""
        start, end = part.ends[number : number + 2]
        with self.blamed():
            apply_changes(chunk_at(self._coded, start, end - start), data)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a failure in the block as a delta that was written wrong: its sums were right."""
        try:
            yield
        except TensorkeepError as error:
            error.file = error.file or self.name
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            cause = f"the delta is malformed ({error!r:.100})"
            raise CorruptError(cause, "Make it again", file=self.name) from None

    def _checked(self, fields: list[Any]) -> DeltaPart:
        part = DeltaPart(*fields)
        if not (
            all(type(n) is int and n >= 0 for n in (part.size, *part.axes, *part.ends, *part.crcs))
            and len(part.ends) - 1 == len(part.crcs) == -(-part.size // CHUNK_BYTES) > 0
            and sorted(part.ends) == part.ends
            and part.ends[-1] <= self._coded.nbytes
            and (part.base is None or type(part.base) is str)
        ):
            raise ValueError("a part's chunks do not fit it")
        return part


class AppliedStorage(Storage):
    """The base's bytes with a delta's parts applied, checked against the sums of the original."""

    __slots__ = ("_delta", "_last", "array", "confirmed_crc", "origin", "parts", "starts")
    origin: Origin
    confirmed_crc: int | None

    def __init__(self, delta: Delta, parts: list[DeltaPart], array: list[Any] | None) -> None:
        self.starts = [0, *accumulate(part.size for part in parts)]
        super().__init__(self.starts.pop())
        self._delta, self.parts, self.origin = delta, parts, Origin(delta.name)
        self.array = ArrayForm(*array) if array else None
        self.confirmed_crc = None
        self._last: tuple[int, int, memoryview, Storage | None] | None = None

    def read_into(self, offset: int, out: memoryview) -> None:
        while out:
            at = bisect_right(self.starts, offset) - 1
            part, last = self.parts[at], self._last
            number, skip = divmod(offset - self.starts[at], CHUNK_BYTES)
            if not last or last[:2] != (at, number):
                old = last[3] if last and last[0] == at else self._delta.old_bytes(part)
                start = number * CHUNK_BYTES
                data = chunk_at(old, start, min(CHUNK_BYTES, part.size - start), copy=True)
                self._delta.apply_chunk(part, number, data)
                last = at, number, data, old
            piece = last[2][skip : skip + len(out)]
            out[: len(piece)] = piece
            offset, out = offset + len(piece), out[len(piece) :]
            self._last = last if offset < self.starts[at] + part.size else None

    @property
    def checksummed(self) -> bool:
        return True

    def confirm(self, crc: int) -> None:
        recorded = 0
        for part in self.parts:
            recorded = crc32_combine(recorded, _joined_crc(part.size, part.crcs), part.size)
        if crc != recorded:
            raise self.damaged(OTHER_BYTES)
        self.confirmed_crc = crc

    def verify(self) -> None:
        if self.confirmed_crc is None:
            super().verify()


def _declared(storages: list[AppliedStorage], persistent_id: Any) -> Storage:
    _, storage_class, key, location, _ = persistent_id
    storage = storages[int(key)]
    storage.location, storage.dtype = storage_name(location), storage_dtype(storage_class)
    return storage


def _compared(
    found: dict[str, str], recorded: dict[str, str], whole: bool
) -> tuple[dict[str, str], list[str]]:
    """The faults by name, and the further names. Either side may leave out a tied tensor."""
    found = {new: found[old] for old, new in prefixes.align(found, recorded).renames(found).items()}
    ours, theirs, faults = set(found.values()), set(recorded.values()), {}
    for name, digest in recorded.items():
        if found.get(name, digest) != digest:
            has, needs = (side[name].partition(" ")[0] for side in (found, recorded))
            faults[name] = "has other values" if has == needs else f"is {has}, and not {needs}"
        elif whole and digest not in ours:
            faults[name] = "is missing"
    return faults, [name for name in found if name not in recorded and found[name] not in theirs]


def _decompressed(tensor: Tensor) -> bytes:
    data = memoryview(tensor.row_major().read())
    limits.check_expansion(len(data), size := declared_size(data), "its description")
    return decompress(data, size)


class _Range(NamedTuple):
    """What becomes one part."""

    view: Tensor  # without gaps or overlaps
    axes: list[int]
    base: str | None  # by name


class Made(NamedTuple):
    tree: Node
    base: dict[str, str]  # digests by name, spelled as in the new checkpoint
    new: dict[str, str]


def make_delta(
    base: Node, new: Node, beside: dict[str, Any], protocol: int, spool: IO[bytes]
) -> Made:
    """`beside` is pickled with `new`. The coded chunks stay in `spool` until they are written."""
    content = compact({"tree": new, **beside})
    # As tensors, arrays are coded and not pickled.
    arrays = [view for view in Table.of(content).views if view.array and not view.array.in_record]
    forms = {view.storage: view.array for view in arrays if view.array}
    content = substitute(content, {id(view): replace(view, array=None) for view in arrays})
    pickled = write_pickle(content, protocol=max(protocol, 2))

    olds, news = views_by_name(base), views_by_name(expect_dict(content)["tree"])
    in_base = prefixes.align(news, olds).renames(news)
    on_storage = defaultdict(list)
    for name, view in news.items():
        axes = sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis])
        fits = in_base[name] in olds and _can_be_base(olds[in_base[name]], view, axes)
        on_storage[view.storage].append(_Range(view, axes, in_base[name] if fits else None))
    ranges = [list(_ranges(storage, on_storage[storage])) for storage in pickled.storages]

    digests = Digests()
    meter = Meter(sum(storage.nbytes for storage in pickled.storages), "coding")
    with Pipeline(most=MOST_THREADS) as pipeline:
        coder = _DeltaCoder(olds, digests, pipeline, spool, meter)
        flat = sorted((each for found in ranges for each in found), key=lambda r: r.base is None)
        parts = {each.view: coder.add(each) for each in flat}
    before, after, storages = digests.of(olds), digests.of(news), []
    for storage, found in zip(pickled.storages, ranges, strict=True):
        named = (parts[each.view] for each in found)
        entry = {"parts": [p if p.base is None else p._replace(base=before[p.base]) for p in named]}
        storages.append(entry | ({"array": forms[storage][:3]} if storage in forms else {}))
    index = {"base": before, "new": after, "storages": storages}

    size = spool.tell()
    spool.seek(0)
    tree: Node = {
        DELTA_MARK: VERSION,
        "index": _compressed(json.dumps(index, separators=(",", ":")).encode()),
        "pickle": _compressed(pickled.data),
        "chunks": as_tensor(StoredRange(StreamSource(spool, "<coded chunks>"), 0, size)),
    }
    in_new = {old: name for name, old in in_base.items()}
    return Made(tree, {in_new.get(name, name): digest for name, digest in before.items()}, after)


def _can_be_base(old: Tensor, new: Tensor, axes: list[int]) -> bool:
    """The base may have more or fewer rows, as an embedding does before it grows."""
    return (
        not old.is_meta
        and len(old.shape) == len(new.shape)
        and all(old.shape[axis] == new.shape[axis] for axis in axes[1:])
        and (old.dtype is new.dtype or bool(rounding_between(old.dtype, new.dtype)))
    )


def _ranges(storage: Storage, candidates: list[_Range]) -> Iterator[_Range]:
    """The whole storage: its views that fill a range, and as plain bytes whatever lies between."""

    def between(start: int, end: int) -> Iterator[_Range]:
        if start < end:
            yield _Range(Tensor(storage, UINT8, (end - start,), (1,), start), [0], None)

    done = 0
    dense = [r for r in candidates if dense_count(r.view.shape, r.view.strides)]
    for each in sorted(dense, key=lambda r: (r.view.box.start, -r.view.nbytes, r.base is None)):
        if (start := each.view.box.start) >= done and each.view.dtype.per_byte == 1:
            yield from between(done, start)
            yield each
            done = each.view.end
    yield from between(done, storage.nbytes)


@dataclass
class _DeltaCoder:
    """Codes ranges into parts, which are complete once the pipeline is finished.

    Their `base` is still a name, since the digests are known only at the end.
    """

    olds: dict[str, Tensor]
    digests: Digests
    pipeline: Pipeline
    spool: IO[bytes]
    meter: Meter
    by_start: dict[int, tuple[Tensor, DeltaPart]] = field(default_factory=dict)  # to find copies

    def add(self, new: _Range) -> DeltaPart:
        view, axes, name = new
        part = DeltaPart(view.nbytes, view.dtype.name, name, axes, [], [])
        values = permuted(view, axes).row_major()
        if part.size >= _WORTH_A_SEARCH:  # a tie that was copied, by `.cpu()` or a cast
            start = hash((view.strides, bytes(chunk_at(values, 0, 4096))))
            first, its_part = self.by_start.setdefault(start, (view, part))
            if first is not view and first.strides == view.strides and same_values(first, view):
                self.meter.advance(part.size)
                return its_part
        base = None if name is None else self.olds[name]
        old = old_bytes(base, axes, view.dtype) if base else None
        sums: list[tuple[Sums, Sums]] = []
        self.pipeline.after_those(lambda: part.ends.append(self.spool.tell()))
        for chunk in chunks_of(part.size):
            job = partial(_code, chunk_at(values, *chunk), chunk_at(old, *chunk), view)
            self.pipeline.submit(job, partial(self._store, part, sums, chunk[1]))
        self.pipeline.after_those(partial(self._finish, new, base, sums))
        return part

    def _store(
        self, part: DeltaPart, sums: list[Any], size: int, coded: tuple[bytes, Sums, Sums]
    ) -> None:
        part.ends.append(part.ends[-1] + self.spool.write(coded[0]))
        part.crcs.append(coded[1][0])
        sums.append(coded[1:])
        self.meter.advance(size)

    def _finish(self, new: _Range, base: Tensor | None, sums: list[tuple[Sums, Sums]]) -> None:
        """Reuse the sums as digests if the bytes were in row-major order, to spare a read."""
        view = new.view
        if view.box.dims:
            view.storage.verify()
            return
        self.digests.learn(view, [each for each, _ in sums])
        if base and (base.dtype, base.shape) == (view.dtype, view.shape):
            self.digests.learn(base, [each for _, each in sums])


def _code(new: memoryview, old: memoryview, view: Tensor) -> tuple[bytes, Sums, Sums]:
    coded, sums = encode_changes(new, old, view.dtype), sums_of(new)
    return coded, sums, sums_of(old) if coded else sums


def as_tensor(storage: Storage) -> Tensor:
    return Tensor.contiguous(storage, UINT8, (storage.nbytes,))


def _compressed(data: bytes) -> Tensor:
    return as_tensor(MemoryStorage(memoryview(compress(data))))
