"""Reads a delta as the checkpoint that it gives, whose storages are computed from the base's."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32_combine

from tensorkeep.core import limits
from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.core.tensors.storage import MappedStorage, MemoryStorage, Origin, Storage
from tensorkeep.core.tensors.views import ArrayForm, Tensor
from tensorkeep.core.tree import prefixes
from tensorkeep.core.tree.nodes import expect_dict
from tensorkeep.deltas.digests import CHUNK_BYTES, Digests, chunk_at, joined_crc
from tensorkeep.errors import CorruptError, FormatError, MismatchError, TensorkeepError, listing
from tensorkeep.files.sources import Source
from tensorkeep.formats import catalog
from tensorkeep.formats.document import DELTA_MARK, Document
from tensorkeep.pickling.reader import Reading, read_pickle
from tensorkeep.pickling.torch_reading import storage_dtype, storage_name
from tensorkeep.values.coding.changes import apply_changes
from tensorkeep.values.coding.encoder import rounding_between
from tensorkeep.values.coding.transforms import declared_size, decompress
from tensorkeep.values.stream import permuted

VERSION = 1
OTHER_BYTES = "it gives other bytes than it was made from. Perhaps the base changed meanwhile"
_MOST_IN_MEMORY = 64 << 20  # coded bytes, which are then fetched once and before any is used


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
    """`new` can be read once `bind` has found the base."""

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
        """What fails in here has the right checksums, and so was written wrong."""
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
    """Its checksum is that of the storage from which the delta was made."""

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
            recorded = crc32_combine(recorded, joined_crc(part.size, part.crcs), part.size)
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
