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
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, nullcontext, suppress
from typing import NamedTuple

from tensorkeep.errors import UsageError
from tensorkeep.files import places, system
from tensorkeep.files.temporary import locked
from tensorkeep.files.versions import ABSENT, Version, superseded
from tensorkeep.tools.write.destination import Destination

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Shard(NamedTuple):
    sizes: dict[str, int]  # of its tensors
    write: Callable[[Destination, Sequence[str]], object]  # in the stead of these local files


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "5GB" (powers of 1000) or "500MiB" (of 1024)."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])
    if not count:
        raise UsageError(f"{size!r} is not a size", "Give one such as 5GB, 500MiB or 1000000")
    return count


def group(sizes: dict[str, int], most: int) -> list[list[str]]:
    """The names in order, in groups of at most `most` bytes. A larger tensor is a group alone."""
    groups: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if groups[-1] and used + size > most:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    return groups


class ShardSet:
    """The files that stand for `model.safetensors`: itself, or an index and numbered shards.

    Make it before the source is opened: what is there then is all that it will replace.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._single = folder, name
        self._index = f"{name}.index.json"
        self._stem, self._suffix = os.path.splitext(name)
        self._shard_name = re.compile(
            rf"{re.escape(self._stem)}-\d{{5,}}-of-\d{{5,}}(\.\d+)?{re.escape(self._suffix)}"
        )
        self._alone = Destination(self._at(name))
        self._seen = self._versions()

    def existing(self) -> list[str]:
        """Its files that are there now, in the order in which a loader looks for them."""
        folder = places.open_folder(self._folder)
        names = folder.names() if folder else []
        heads = [name for name in (self._single, self._index) if name in names]
        return heads + [name for name in names if self._shard_name.fullmatch(name)]

    def replace(self, shards: Sequence[Shard]) -> list[str]:
        """Write `shards` in place of whatever is there, and return the names of the new files."""
        is_local = not places.is_remote(self._folder)
        with locked(self._at(self._index)) if is_local else nullcontext():
            self._require_unchanged()
            old = self.existing()
            replaced = [self._at(name) for name in old if is_local]
            if len(shards) > 1:
                return self._replace_by_several(shards, old, replaced)
            self._replace_by_one(shards[0], old, replaced)
            return [self._single]

    def _replace_by_several(
        self, shards: Sequence[Shard], old: list[str], replaced: list[str]
    ) -> list[str]:
        plain = self._names(len(shards), "")
        tags = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        choices = (self._names(len(shards), tag) for tag in tags)
        names = next(choice for choice in choices if set(old).isdisjoint(choice))

        def write(number: int) -> None:
            shards[number].write(Destination(self._at(names[number])), replaced)
            if number == len(shards) - 1:
                self._require_unchanged()

        def link(number: int) -> None:
            system.link(self._at(names[number]), self._at(plain[number]))

        self._switch(shards, names, write, [name for name in old if name != self._index])
        if names != plain and not places.is_remote(self._folder):
            # The usual names are free now. Should this fail, the checkpoint is whole all the same.
            with suppress(OSError):
                self._switch(shards, plain, link, names)
            names = plain if self._stored_index() == _index(shards, plain) else names
        return [*names, self._index]

    def _replace_by_one(self, shard: Shard, old: list[str], replaced: list[str]) -> None:
        try:
            shard.write(self._alone, replaced)
        except BaseException as error:
            # Unless it is another writer's, the new file would hide the old shards.
            if self._single not in old and not isinstance(error, UsageError):
                self._discard([self._single])
            raise
        self._discard(name for name in old if name != self._single)

    def _switch(
        self,
        shards: Sequence[Shard],
        names: list[str],
        create: Callable[[int], None],
        stale: list[str],
    ) -> None:
        index, before = _index(shards, names), self._stored_index()
        may_have_switched = False
        try:
            for number in range(len(shards)):
                create(number)
            at = self._at(self._index)
            like = [] if places.is_remote(at) else [self._at(names[0])]
            with places.open_sink(at, durable=True, replaces=like) as sink:
                sink.write(memoryview(index))
                may_have_switched = True
            if self._single in stale:  # loaders prefer it to an index, so its removal is the switch
                places.remove(self._at(self._single))
        except BaseException:
            with suppress(OSError):  # if there is no telling which set is in use, both stay
                now = self._stored_index() if may_have_switched else before
                if may_have_switched and now == index:
                    is_hidden = self._single in stale and self._single in self.existing()
                    self._discard([self._index, *names] if is_hidden else stale)
                elif now == before:
                    self._discard(names)
            raise
        self._discard(stale)

    def _versions(self) -> dict[str, Version | None]:
        return {name: places.version_of(self._at(name)) for name in self.existing()}

    def _require_unchanged(self) -> None:
        """Another library's save takes no lock."""
        for name in {self._single, self._index, *self._seen}:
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
