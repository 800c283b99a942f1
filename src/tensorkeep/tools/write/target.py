"""What the destination of `convert` stands for: a format, and one file or a set of shards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tensorkeep.core.progress import Meter
from tensorkeep.errors import UsageError, listing
from tensorkeep.files import places, system
from tensorkeep.files.places import Place
from tensorkeep.formats.catalog import SAFETENSORS, ZIP, Format
from tensorkeep.tools.write import companions
from tensorkeep.tools.write.destination import Destination, Written
from tensorkeep.tools.write.draft import Draft
from tensorkeep.tools.write.shards import Shard, ShardSet

_FORMATS = {"pt": ZIP, "safetensors": SAFETENSORS}  # as `--to` spells them
_NAMES_IN_A_FOLDER = {SAFETENSORS: "model.safetensors", ZIP: "pytorch_model.bin"}


class Target:
    def __init__(self, dst: Place, to: str | None, sharded: bool) -> None:
        self._file = Destination(dst)
        path = places.path_of(dst)
        is_folder = path is not None and bool(
            path.endswith(("/", os.sep))
            or (sharded and not self._file.format)
            or places.open_folder(path)
        )
        self.format = self._chosen_format(to, is_folder)
        self._folder: str | None = None
        self._companions: dict[str, bytes] = {}
        if path is not None and is_folder:
            self._folder, self._name = path, _NAMES_IN_A_FOLDER[self.format]
        elif sharded and path is not None and not self._file.codec:
            self._folder, self._name = places.sibling(path, "") or ".", places.base_name(path)
        elif sharded:
            cause = "shards need a path or URL, and cannot be compressed"
            raise UsageError(cause, file=self._file.name)
        if self._folder is not None:
            self._shards = ShardSet(self._folder, self._name)

    @property
    def name(self) -> str:
        """Of the one file, or of that which its shards stand for."""
        if self._folder is None:
            return self._file.name
        return places.name_of(places.child(self._folder, self._name))

    def _chosen_format(self, to: str | None, is_folder: bool) -> Format:
        if to is not None and to not in _FORMATS:
            raise UsageError(f"the format to convert to is 'pt' or 'safetensors', not {to!r}")
        asked, named = _FORMATS.get(to or ""), self._file.format
        if is_folder:
            return asked or SAFETENSORS
        if asked and named and asked is not named:
            cause = f"loaders go by this name, and would not expect {to}"
            raise UsageError(cause, file=self._file.name)
        if chosen := asked or named:
            return chosen
        raise UsageError(
            "the name does not say which format to write",
            "End it in .pt or .safetensors, or in / for a folder, or give --to",
            file=self._file.name,
        )

    def require_free(self, src: Place, force: bool) -> None:
        if self._folder is None:
            place = self._file.place
            if places.path_of(place) is None and places.same_file(src, place):
                raise UsageError("a file object cannot be both the source and the destination")
            self._file.require_free(force)
        elif not force and (old := self._shards.existing()):
            raise UsageError(
                f"it already holds {listing(old, 3)}",
                "Choose another place, or let --force replace those weights",
                file=places.name_of(self._folder),
            )
        elif not force and (rival := self._rival()) and not self._is_in_folder(src):
            raise UsageError(
                f"it holds {rival!r}, which loaders would read in place of the new weights",
                "Choose another place. If those are the same weights, insist with --force",
                file=places.name_of(self._folder),
            )

    def _is_in_folder(self, src: Place) -> bool:
        """Whether the source is the folder or its safetensors, so that both hold one model."""
        assert self._folder is not None
        own = (self._folder, places.child(self._folder, self._rival() or ""))
        return any(places.same_file(src, each) for each in own)

    def _rival(self) -> str | None:
        """The safetensors in a folder that is to get a `.bin` file."""
        if self._folder is None or self._name != _NAMES_IN_A_FOLDER[ZIP]:
            return None
        shards = ShardSet(self._folder, _NAMES_IN_A_FOLDER[SAFETENSORS])
        return next(iter(shards.existing()), None)

    def carry_companions(self, src: Place, dtype: str | None, force: bool) -> list[str]:
        """If both are folders, have `write` copy what a model needs beside its weights."""
        source = places.open_folder(src)
        if source is None or self._folder is None:
            return []
        found = companions.read_companions(source, dtype)
        names = companions.changed_by(found, places.open_folder(self._folder), force)
        self._companions = {name: found[name] for name in names}
        return names

    def notes(self) -> Iterator[str]:
        if rival := self._rival():
            yield f"The folder also holds {rival!r}, which loaders will read instead"

    def write(
        self,
        drafts: Sequence[Draft],
        meter: Meter,
        last_use: Callable[[], None],
        sources: Sequence[str],
    ) -> Written:
        """Several drafts hold flat tensors."""
        if self._folder is None:
            return self._file.write(drafts, meter, last_use, sources)

        def write(draft: Draft, destination: Destination, replaces: Sequence[str]) -> None:
            done = last_use if draft is drafts[-1] else None
            destination.write([draft], meter, done, sources, replaces)

        shards = [Shard(_sizes(draft, len(drafts)), partial(write, draft)) for draft in drafts]
        with _made(self._folder):
            names = self._shards.replace(shards)
            for name, content in self._companions.items():
                companions.write_companion(self._folder, name, content)
        files = [places.name_of(places.child(self._folder, name)) for name in names]
        return Written(files, sum(draft.file.size for draft in drafts))


def _sizes(draft: Draft, count: int) -> dict[str, int]:
    return {name: tensor.nbytes for name, tensor in draft.expected.items()} if count > 1 else {}


@contextmanager
def _made(folder: str) -> Iterator[None]:
    """Make `folder`. After a failure, take away what was made and is still empty."""
    missing, path = [], os.path.abspath(folder)
    while not places.is_remote(folder) and not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    try:
        places.make_folder(folder)
        yield
    except BaseException:
        for path in missing:
            with suppress(OSError):
                system.remove_empty_folder(path)
        raise
