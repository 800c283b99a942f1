"""Replaces a checkpoint of several files so that a reader finds all of the old or all of the new.

No system renames several files at once, so the index is the one thing that is replaced. New shards
are written under names that are free, the index is switched to them, and the old ones are removed.
Nothing has to be undone after a failure, so it does not matter if the next operation fails as well.
Without rename, the index is copied over the old one, and a failure in that leaves both sets.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import NamedTuple

from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import UsageError
from tensorkeep.files import places, system
from tensorkeep.files.folders import Folder
from tensorkeep.files.sources import MemorySource, Source
from tensorkeep.files.temporary import locked
from tensorkeep.files.versions import ABSENT, Version, superseded
from tensorkeep.formats.catalog import DCP, Annex
from tensorkeep.formats.document import Document, ReadOptions
from tensorkeep.sharded.dcp import METADATA, index_names, read_flat
from tensorkeep.sharded.dcp_writer import DataFile
from tensorkeep.tools.write.destination import Destination, Draft
from tensorkeep.tools.write.model_folder import Part, index_name

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Shard(NamedTuple):
    sizes: dict[str, int]  # of its tensors
    # Writes it, and commits at the end of the block. It takes the mode of the old files given.
    writing: Callable[[Destination, Sequence[str]], AbstractContextManager[object]]


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" (powers of 1000) or "500MiB" (of 1024)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])
    if not count:
        raise UsageError(f"{size!r} is not a size", "Give one such as 5GB, 500MiB or 1000000")
    return count


def by_size(tensors: Mapping[str, Node], most: int) -> list[list[str]]:
    """The names in order, in groups of at most `most` bytes. A larger tensor is a group alone."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes_of(tensors).items():
        if groups[-1] and used + size > most:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    return groups


def as_before(tensors: Mapping[str, Node], part: Part) -> list[list[str]]:
    """In the groups of a sharded `part`. With new names, in groups no larger than those."""
    if not tensors.keys() <= part.homes.keys():
        return by_size(tensors, max(source.size for source in part.document.sources))
    groups: dict[str, list[str]] = {}
    for name in tensors:
        groups.setdefault(part.homes[name], []).append(name)
    return [groups[home] for home in sorted(groups)]


def sizes_of(tensors: Mapping[str, Node]) -> dict[str, int]:
    return {name: getattr(value, "nbytes", 0) for name, value in tensors.items()}


class ShardSet:
    """The files that stand for `model.safetensors`: itself, or an index and numbered shards.

    `seen` is what the folder held before the source was opened, and all that it will replace.
    """

    def __init__(self, folder: str, name: str, seen: Mapping[str, Version | None]) -> None:
        self._folder, self.name = folder, name
        self._index = index_name(name)
        self._stem, self._suffix = os.path.splitext(name)
        self._shard_name = re.compile(
            rf"{re.escape(self._stem)}-\d{{5,}}-of-\d{{5,}}(\.\d+)?{re.escape(self._suffix)}"
        )
        own = (name, self._index)
        self._seen = {n: seen[n] for n in seen if n in own or self._shard_name.fullmatch(n)}
        self._written: list[str] = []

    def existing(self) -> list[str]:
        """Its files that are there now, in the order in which a loader looks for them."""
        folder = places.open_folder(self._folder)
        names = folder.names() if folder else []
        heads = [name for name in (self.name, self._index) if name in names]
        return heads + [name for name in names if self._shard_name.fullmatch(name)]

    def planned(self, count: int) -> list[str]:
        """The names of its new files, with the index last."""
        shards = self._written or self._names(count, "")
        return [*shards, self._index] if count > 1 else [self.name]

    @contextmanager
    def replacing(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Write `shards`. At the end of the block they take the place of whatever is there."""
        is_local = not places.is_remote(self._folder)
        with locked(self._at(self._index)) if is_local else nullcontext():
            alone = Destination(self._at(self.name))
            self._require_unchanged()
            old = self.existing()
            replaced = [self._at(name) for name in old if is_local]
            if len(shards) > 1:
                yield from self._replace_by_several(shards, old, replaced)
            else:
                yield from self._replace_by_one(shards[0].writing(alone, replaced), old)

    def _replace_by_several(
        self, shards: Sequence[Shard], old: list[str], replaced: list[str]
    ) -> Iterator[None]:
        plain = self._names(len(shards), "")
        tags = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        choices = (self._names(len(shards), tag) for tag in tags)
        names = next(choice for choice in choices if set(old).isdisjoint(choice))

        def write(number: int) -> None:
            with shards[number].writing(Destination(self._at(names[number])), replaced):
                pass

        def link(number: int) -> None:
            system.link(self._at(names[number]), self._at(plain[number]))

        with self._switching(shards, names, write, [name for name in old if name != self._index]):
            yield
            self._require_unchanged()
        if names != plain and not places.is_remote(self._folder):
            # The usual names are free now. Should this fail, the checkpoint is whole all the same.
            with suppress(OSError), self._switching(shards, plain, link, names):
                pass
            names = plain if self._stored_index() == _index(shards, plain) else names
        self._written = names

    def _replace_by_one(
        self, writing: AbstractContextManager[object], old: list[str]
    ) -> Iterator[None]:
        try:
            with writing:
                yield
        except BaseException as error:
            # Unless it is another writer's, the new file would hide the old shards.
            if self.name not in old and not isinstance(error, UsageError):
                self._discard([self.name])
            raise
        if self._index in old:  # diffusers prefers it to the one file
            places.remove(self._at(self._index))
        self._discard(name for name in old if name not in (self.name, self._index))

    @contextmanager
    def _switching(
        self,
        shards: Sequence[Shard],
        names: list[str],
        create: Callable[[int], None],
        stale: list[str],
    ) -> Iterator[None]:
        index, before = _index(shards, names), self._stored_index()
        may_have_switched = False
        try:
            for number in range(len(shards)):
                create(number)
            yield
            at = self._at(self._index)
            like = [] if places.is_remote(at) else [self._at(names[0])]
            with places.open_sink(at, durable=True, replaces=like) as sink:
                sink.write(memoryview(index))
                may_have_switched = True
            if self.name in stale:  # loaders prefer it to an index, so its removal is the switch
                places.remove(self._at(self.name))
        except BaseException:
            with suppress(OSError):  # if there is no telling which set is in use, both stay
                now = self._stored_index() if may_have_switched else before
                if may_have_switched and now == index:
                    is_hidden = self.name in stale and self.name in self.existing()
                    self._discard([self._index, *names] if is_hidden else stale)
                elif now == before:
                    self._discard(names)
            raise
        self._discard(stale)

    def _require_unchanged(self) -> None:
        """Raise if the old files have changed. Other libraries save without our lock."""
        for name in {self.name, self._index, *self._seen}:
            now = places.version_of(self._at(name))
            if now not in (None, self._seen.get(name, ABSENT)):
                raise superseded(places.name_of(self._at(name)))

    def _stored_index(self) -> bytes | None:
        try:
            with closing(places.open_source(self._at(self._index))) as source:
                return source.read(0, source.size)
        except FileNotFoundError:
            return None

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):  # the next conversion to this place clears it away
                places.remove(self._at(name))

    def _names(self, count: int, tag: str) -> list[str]:
        return [
            f"{self._stem}-{number + 1:05}-of-{count:05}{tag}{self._suffix}"
            for number in range(count)
        ]

    def _at(self, name: str) -> str:
        return places.child(self._folder, name)


def _index(shards: Sequence[Shard], files: list[str]) -> bytes:
    homes = {name: file for shard, file in zip(shards, files, strict=True) for name in shard.sizes}
    total = sum(sum(shard.sizes.values()) for shard in shards)
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    return json.dumps(index, indent=2).encode() + b"\n"


class DcpDraft(Draft):
    """The data file of a distributed checkpoint. It is read back through an index in memory."""

    file: DataFile

    def __init__(self, tree: Node, name: str) -> None:
        self.format, self._annex, self._same_sharing = DCP, Annex(), False
        self.file = DataFile(tree, name)
        self.expected = self.file.entries

    def _open(self, file: str | Source) -> Document:
        folder = _Unfinished(MemorySource(self.file.index), places.open_source(file))
        return read_flat(folder, [METADATA], ReadOptions())[0]


class _Unfinished(Folder):
    def __init__(self, index: Source, data: Source) -> None:
        super().__init__(data.name)
        self._index, self._data = index, data

    def _open(self, name: str) -> Source:
        return self._index if name == METADATA else self._data


class DcpSet:
    """A distributed checkpoint: a data file under a new name, and then the index that names it."""

    name = METADATA

    def __init__(self, folder: str) -> None:
        self._folder, self._index = folder, Destination(places.child(folder, METADATA))
        names = listed.names() if (listed := places.open_folder(folder)) else []
        self._old = [*index_names(names), *(name for name in names if name.endswith(".distcp"))]
        self._data = f"__0_{secrets.token_hex(8) if self._old else 0}.distcp"

    def existing(self) -> Collection[str]:
        return self._old

    def planned(self, count: int) -> list[str]:
        return [self._data, METADATA]

    def draft(self, tree: Node) -> Draft:
        self._draft = DcpDraft(tree, self._data)
        return self._draft

    @contextmanager
    def replacing(self, shards: Sequence[Shard]) -> Iterator[None]:
        data = places.child(self._folder, self._data)
        old = [places.child(self._folder, name) for name in self._old if name != METADATA]
        with shards[0].writing(Destination(data), old):
            yield
        try:
            with self._index.sink([data]) as sink:
                sink.write(memoryview(self._draft.file.index))
        except Exception:
            if places.version_of(places.child(self._folder, METADATA)) == self._index.seen:
                places.remove(data)
            raise
        for place in old:
            places.remove(place)
