"""Puts every byte of a checkpoint in exactly one entry."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal, TypeGuard

from tensorkeep.analysis.classify import USES, Use, Used
from tensorkeep.analysis.duplicates import identical_storages
from tensorkeep.core.compaction import compact
from tensorkeep.core.tensors.storage import MemoryStorage, MetaStorage, Storage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node, Table, is_tensor
from tensorkeep.core.tree.paths import Visit, walk
from tensorkeep.formats.document import Unused, UnusedKind
from tensorkeep.pickling.numpy_arrays import LEAST_BYTES
from tensorkeep.tools.describe import kind_text, numpy_text, tensor_text, value_text

CATEGORIES = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "scratch": "gradients and scratch",
    "unreached": "bytes that no tensor reaches",
    "duplicates": "identical copies",
    "other": "other pickled data",
    "container": "container",
}
EntryKind = (
    Use
    | Literal["unreached", "duplicate", "pickled", "structure", "extra", "trailing", "container"]
    | UnusedKind
)
_CATEGORY_OF: dict[EntryKind, str] = {
    "weight": "weights",
    "uncertain": "weights",
    "optimizer": "optimizer",
    "scratch": "scratch",
    "gradient": "scratch",
    "unreached": "unreached",
    "duplicate": "duplicates",
    "replica": "duplicates",
    "rounded": "weights",
    "description": "container",
    "container": "container",
}
_UNUSED_TEXTS: dict[UnusedKind, str] = {
    "optimizer": "one rank's optimizer state",
    "rounded": "the model's own copy of the weights",
    "replica": "a copy of what another rank saved",
    "other": "tensors beside the joined state",
    "description": "how the pieces fit together",
}
_LEAST_NOTABLE = 4 << 10  # of a pickled value, and also at least...
_NOTABLE_SHARE = 50  # ...this fraction of the pickle
_BYTES_PER_NODE = {float: 9, int: 3, bool: 1, type(None): 1}


@dataclass(slots=True)
class ByteEntry:
    kind: EntryKind
    path: str
    nbytes: int
    text: str = ""  # what it is, in a few words
    users: list[Used] = field(default_factory=list)  # each path to these bytes
    original: str = ""  # of a duplicate

    @property
    def category(self) -> str:
        return _CATEGORY_OF.get(self.kind, "other")


def tensor_entries(tree: Node, used: Sequence[Used], copies: bool = True) -> list[ByteEntry]:
    """Entries that add up to the bytes that the tree's storages take in their file."""
    users: dict[Storage, list[tuple[Used, Tensor | None]]] = {}
    plain_data = _plain_data(used)
    for user in used:
        value = user.visit.stored
        if value in plain_data:
            continue
        if isinstance(value, Storage):
            users.setdefault(_base(value), []).append((user, None))
        else:
            for view in value.views():
                users.setdefault(_base(view.storage), []).append((user, view))
    compacted = compact(tree, zero_gaps=False)
    kept: dict[Storage, int] = {}
    for storage in Table.of(compacted).by_storage():
        kept[_base(storage)] = max(storage.nbytes, kept.get(_base(storage), 0))
    originals = {
        _base(copy): users[_base(group[0])][0][0].visit.path
        for group in (identical_storages(compacted) if copies else ())
        for copy in group[1:]
    }
    entries: list[ByteEntry] = []
    for base, on_it in users.items():
        if type(base) is MetaStorage or not base.nbytes:
            continue
        whole = max(_storage_of(*user).nbytes for user in on_it)
        found = list(_storage_entries(on_it, whole, min(kept.get(base, whole), whole)))
        for entry in found if base in originals else ():
            if entry.kind == "weight":
                entry.kind, entry.original = "duplicate", originals[base]
        entries += rescaled(found, _size_in_file(on_it[0][1], base))
    return entries


def pickle_entries(tree: Node, used: Sequence[Used], nbytes: int) -> list[ByteEntry]:
    """Divide a pickle between its large values, by estimate, and the structure around them.

    The arrays that `tensor_entries` has counted are left out.
    """
    plain_data = _plain_data(used)
    counted = {each.visit.value for each in used if _is_pickled(each.visit.value)} - plain_data
    nbytes = max(nbytes - sum(_size_in_file(each, _base(each.storage)) for each in counted), 0)
    least = max(_LEAST_NOTABLE, nbytes // _NOTABLE_SHARE)
    entries = list(_large_values(tree, least, plain_data)) if nbytes > least else []
    rest = nbytes - sum(entry.nbytes for entry in entries)
    if rest < 0:
        return rescaled(entries, nbytes)
    return [*entries, ByteEntry("structure", "", rest, "names, shapes and small values")]


def unused_entries(unused: Iterable[Unused]) -> Iterator[ByteEntry]:
    for kind, path, _, storages in unused:
        yield ByteEntry(kind, path, sum(map(stored_bytes, storages)), _UNUSED_TEXTS[kind])


def stored_bytes(storage: Storage) -> int:
    return _base(storage).nbytes


def rescaled(entries: list[ByteEntry], total: int) -> list[ByteEntry]:
    """The entries in the same proportions, adding up to exactly `total`."""
    sizes = [entry.nbytes for entry in entries]
    if sum(sizes) == total:
        return entries
    shares = _shares(sizes, total)
    return [replace(entry, nbytes=share) for entry, share in zip(entries, shares, strict=True)]


def _shares(sizes: Sequence[int], total: int) -> list[int]:
    whole = sum(sizes) or 1
    marks = [size * total // whole for size in accumulate(sizes, initial=0)]
    return [high - low for low, high in pairwise(marks)]


def _base(storage: Storage) -> Storage:
    return storage.roots()[0]


def _is_pickled(value: Node) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.is_pickled_array


def _plain_data(used: Sequence[Used]) -> set[Tensor]:
    """The pickled arrays that have no use but as data. They are told like any pickled value."""
    arrays = [(visit.value, use) for visit, use, _ in used if _is_pickled(visit.value)]
    return {array for array, _ in arrays} - {array for array, use in arrays if use != "array"}


def wasted_as_text(used: Sequence[Used]) -> int:
    """The bytes that large arrays take in a pickle beyond their own size."""
    arrays = {each.visit.value for each in used if _is_pickled(each.visit.value)}
    large = (array for array in arrays if array.nbytes >= LEAST_BYTES)
    return sum(_size_in_file(each, _base(each.storage)) - each.nbytes for each in large)


def _size_in_file(view: Tensor | None, base: Storage) -> int:
    is_text = view and view.array and view.array.as_text
    return _size_as_text(base.memory) if is_text and type(base) is MemoryStorage else base.nbytes


def _storage_of(user: Used, view: Tensor | None) -> Storage:
    stored = view.storage if view else user.visit.value
    assert isinstance(stored, Storage)
    return stored


def _storage_entries(
    users: list[tuple[Used, Tensor | None]], whole: int, kept: int
) -> Iterator[ByteEntry]:
    """Bytes go to the first use that reaches them, and are shared out among its tensors."""
    distinct: dict[Hashable, tuple[Tensor | None, list[Used]]] = {}
    for user, view in sorted(users, key=lambda pair: USES.index(pair[0].use)):
        key = view and view.identity[1:]  # their storages have one base
        distinct.setdefault(key, (view, []))[1].append(user)
    by_use: dict[Use, list[tuple[Tensor | None, list[Used]]]] = {}
    for view, aliases in distinct.values():
        if view is None or view.nbytes:
            by_use.setdefault(aliases[0].use, []).append((view, aliases))
    done, so_far = 0, []
    for number, (use, members) in enumerate(by_use.items(), 1):
        so_far += [view for view, _ in members]
        reached = kept if number == len(by_use) else min(max(_reached(so_far, kept), done), kept)
        sizes = [min(view.nbytes, whole) if view else whole for view, _ in members]
        for (_, aliases), share in zip(members, _shares(sizes, reached - done), strict=True):
            visit = aliases[0].visit
            yield ByteEntry(use, visit.path, share, tensor_text(visit.stored), aliases)
        done = reached
    if done < whole:
        on_it = [user for user, _ in users]
        yield ByteEntry(
            "unreached", on_it[0].visit.path, whole - done, "rest of its storage", on_it
        )


def _reached(views: Iterable[Tensor | None], most: int) -> int:
    bare = [view and replace(view, attributes=None, quantizer=None) for view in views]
    return (
        most if None in bare else Table.of(compact(bare, zero_gaps=False)).views[0].storage.nbytes
    )


@dataclass(slots=True)
class _Tally:
    visit: Visit
    nbytes: int
    has_tensors: bool
    entries_before: int


def _large_values(tree: Node, least: int, plain_data: set[Tensor]) -> list[ByteEntry]:
    """The smallest branches without tensors that take at least `least` bytes."""
    entries: list[ByteEntry] = []
    counted: set[int] = set()
    tallies: list[_Tally] = []

    def close(depth: int) -> None:
        while len(tallies) > depth:
            done = tallies.pop()
            value, below = done.visit.value, entries[done.entries_before :]
            # An array is one thing, and so is a branch whose large parts are a minority.
            is_unit = numpy_text(value) or 2 * sum(e.nbytes for e in below) < done.nbytes
            if done.nbytes >= least and not done.has_tensors and is_unit:
                text = tensor_text(value) if is_tensor(value) else value_text(value)
                text = text or kind_text(value)
                entries[done.entries_before :] = [
                    ByteEntry("pickled", done.visit.path, done.nbytes, text)
                ]
            if tallies:
                tallies[-1].nbytes += done.nbytes
                tallies[-1].has_tensors |= done.has_tensors

    for visit in walk(tree):
        close(visit.depth)
        value, size = visit.value, _BYTES_PER_NODE.get(type(visit.value))
        if size is None and (id(value) in counted or not visit.entered):
            size, visit.pruned = 2, True  # a shared branch, which was counted already
        elif size is None:
            counted.add(id(value))
            size = _pickled_size(value, plain_data)
        has_tensors = is_tensor(value) and value not in plain_data
        tallies.append(_Tally(visit, size, has_tensors, len(entries)))
    close(0)
    return entries


def _pickled_size(value: Node, plain_data: set[Tensor]) -> int:
    if type(value) is Tensor and value in plain_data:
        return _size_in_file(value, _base(value.storage))
    if type(value) is bytes:
        return _size_as_text(memoryview(value))
    return len(value) + 5 if type(value) is str else 4


def _size_as_text(data: memoryview) -> int:
    """Protocol 2 spells a byte above 127 as two. A sample tells how many there are."""
    sample = data[:: len(data) // 4096 | 1].tobytes()
    return len(data) * len(sample.decode("latin1").encode()) // max(len(sample), 1)
