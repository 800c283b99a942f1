"""Makes the tree of a delta, in one pass over both checkpoints."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

from tensorkeep.core.compaction import compact
from tensorkeep.core.progress import Meter
from tensorkeep.core.tensors.dtypes import UINT8
from tensorkeep.core.tensors.storage import MemoryStorage, Storage
from tensorkeep.core.tensors.views import Tensor, dense_count
from tensorkeep.core.tree import prefixes
from tensorkeep.core.tree.copier import substitute
from tensorkeep.core.tree.nodes import Node, Table, expect_dict
from tensorkeep.deltas.digests import (
    MOST_THREADS,
    Digests,
    Sums,
    chunk_at,
    chunks_of,
    sums_of,
    views_by_name,
)
from tensorkeep.deltas.reading import VERSION, DeltaPart, old_bytes
from tensorkeep.files.pipeline import Pipeline
from tensorkeep.files.sources import StreamSource
from tensorkeep.files.stored import StoredRange
from tensorkeep.formats.document import DELTA_MARK
from tensorkeep.pickling.writer import write_pickle
from tensorkeep.values.coding.changes import encode_changes
from tensorkeep.values.coding.encoder import rounding_between
from tensorkeep.values.coding.transforms import compress
from tensorkeep.values.stream import permuted, same_values

_WORTH_A_SEARCH = 1 << 20  # bytes of a tensor, for which an equal one is looked for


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
    """It may have more or fewer rows, as an embedding does before it grows."""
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


class _DeltaCoder:
    """Its parts name their bases, and are complete once the pipeline is finished."""

    def __init__(
        self,
        olds: dict[str, Tensor],
        digests: Digests,
        pipeline: Pipeline,
        spool: IO[bytes],
        meter: Meter,
    ) -> None:
        self._olds, self._digests, self._pipeline = olds, digests, pipeline
        self._spool, self._meter = spool, meter
        self._by_start: dict[int, tuple[Tensor, DeltaPart]] = {}

    def add(self, new: _Range) -> DeltaPart:
        view, axes, name = new
        part = DeltaPart(view.nbytes, view.dtype.name, name, axes, [], [])
        values = permuted(view, axes).row_major()
        if part.size >= _WORTH_A_SEARCH:  # a tie that was copied, by `.cpu()` or a cast
            start = hash((view.strides, bytes(chunk_at(values, 0, 4096))))
            first, its_part = self._by_start.setdefault(start, (view, part))
            if first is not view and first.strides == view.strides and same_values(first, view):
                self._meter.advance(part.size)
                return its_part
        base = None if name is None else self._olds[name]
        old = old_bytes(base, axes, view.dtype) if base else None
        sums: list[tuple[Sums, Sums]] = []
        self._pipeline.after_those(lambda: part.ends.append(self._spool.tell()))
        for chunk in chunks_of(part.size):
            job = partial(_code, chunk_at(values, *chunk), chunk_at(old, *chunk), view)
            self._pipeline.submit(job, partial(self._store, part, sums, chunk[1]))
        self._pipeline.after_those(partial(self._finish, new, base, sums))
        return part

    def _store(
        self, part: DeltaPart, sums: list[Any], size: int, coded: tuple[bytes, Sums, Sums]
    ) -> None:
        part.ends.append(part.ends[-1] + self._spool.write(coded[0]))
        part.crcs.append(coded[1][0])
        sums.append(coded[1:])
        self._meter.advance(size)

    def _finish(self, new: _Range, base: Tensor | None, sums: list[tuple[Sums, Sums]]) -> None:
        """The sums make digests wherever the bytes were in row-major order."""
        view = new.view
        if view.box.dims:
            view.storage.verify()
            return
        self._digests.learn(view, [each for each, _ in sums])
        if base and (base.dtype, base.shape) == (view.dtype, view.shape):
            self._digests.learn(base, [each for _, each in sums])


def _code(new: memoryview, old: memoryview, view: Tensor) -> tuple[bytes, Sums, Sums]:
    coded, sums = encode_changes(new, old, view.dtype), sums_of(new)
    return coded, sums, sums_of(old) if coded else sums


def as_tensor(storage: Storage) -> Tensor:
    return Tensor.contiguous(storage, UINT8, (storage.nbytes,))


def _compressed(data: bytes) -> Tensor:
    return as_tensor(MemoryStorage(memoryview(compress(data))))
