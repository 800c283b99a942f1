"""The checkpoints in a folder, and what is known of each. The files are the only record."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tensorkeep.errors import TensorkeepError, UsageError, printable
from tensorkeep.files import places, system, urls
from tensorkeep.files.places import Path, StorageOptions
from tensorkeep.training.stores.base import CheckpointStore, Header

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")
_CLOCK_STEP = 2.0  # seconds within which a second change may leave a file's times as they were


@dataclass(eq=False)
class SavedCheckpoint:
    """Something with the name of a checkpoint."""

    path: str
    step: int
    store: CheckpointStore
    stamp: object  # changes when its content does
    header: Header | None = None  # None if it is unreadable, or not ours
    damage: str | None = None
    _sound: bool = False

    @property
    def name(self) -> str:
        return places.name_of(self.path)

    @property
    def is_foreign(self) -> bool:
        return self.header is None and self.damage is None

    def is_sound(self, *, afresh: bool = False) -> bool:
        """Whether it is ours and verifies. It is read again only once it has changed."""
        if self.header is None or (self.damage and not afresh):
            return False
        if afresh or not self._sound:
            is_settled = not self.stamp or time.time() - os.stat(self.path).st_mtime > _CLOCK_STEP
            try:
                self.store.verify(self.path)
                self.damage, self._sound = None, is_settled
            except TensorkeepError as error:
                self.damage = str(error)
        return self.damage is None


class RunDirectory:
    def __init__(
        self,
        directory: Path,
        storage_options: StorageOptions,
        store_for: Callable[[str], CheckpointStore],
    ) -> None:
        path = places.path_of(directory)
        if path is None:
            raise UsageError(f"a Checkpointer takes a folder's path or URL, not {directory!r:.80}")
        self._is_local = not places.is_remote(path)
        if urls.is_web(path):  # where only the slash tells a folder from a file
            path = urls.join(path, "")
        self.directory = os.path.abspath(path) if self._is_local else path
        self.name = places.name_of(self.directory)
        self._options = storage_options
        self._store_for = store_for  # by suffix
        self._known: dict[str, SavedCheckpoint] = {}

    def path_for(self, step: int, suffix: str) -> str:
        return places.child(self.directory, f"step-{step:08d}{suffix}")

    def make(self) -> None:
        if self._is_local:
            _make_durable_folder(self.directory)
        else:
            places.make_folder(self.directory, self._options)

    def entries(self) -> list[SavedCheckpoint]:
        """By step."""
        known = {}
        for name in filter(None, map(_NAME.fullmatch, self._names())):
            with suppress(FileNotFoundError):  # someone has removed it meanwhile
                known[name[0]] = self._entry(name[0], int(name[1]), name[2] or "")
        self._known = known
        return sorted(known.values(), key=lambda entry: (entry.step, entry.path))

    def _names(self) -> list[str]:
        if not self._is_local:
            folder = places.open_folder(self.directory, self._options)
            return folder.names() if folder else []
        try:  # a folder that cannot be read must not pass for an empty one
            return os.listdir(self.directory)
        except FileNotFoundError:
            return []

    def _entry(self, name: str, step: int, suffix: str) -> SavedCheckpoint:
        path, known = places.child(self.directory, name), self._known.get(name)
        if self._is_local and os.path.islink(path) and not os.path.exists(path):
            damage = printable(f"{path}: it links to {os.readlink(path)}, which is not there")
            return SavedCheckpoint(path, step, self._store_for(suffix), None, damage=damage)
        stamp = _stamp(path) if self._is_local else None
        if known and stamp and known.stamp == stamp:
            return known
        entry = SavedCheckpoint(path, step, self._store_for(suffix), stamp)
        if self._is_local and os.path.isdir(path) == bool(suffix):
            return entry
        try:
            header = entry.store.header(path)
            entry.header = header if header and header.step == step else None  # or it was renamed
        except UsageError:
            raise
        except TensorkeepError as error:
            entry.damage = str(error)
        # A remote object has no stamp, but is only ever replaced whole, and so with its header.
        if known and not stamp and not known.damage and _serial(known) == _serial(entry) != 0:
            return known
        return entry


def _serial(entry: SavedCheckpoint) -> int:
    return entry.header.serial if entry.header else 0


def _make_durable_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_durable_folder(os.path.dirname(path))
        system.make_folders(path)
        system.sync_folder(os.path.dirname(path))


def _stamp(path: str) -> object:
    inside = sorted(os.listdir(path)) if os.path.isdir(path) else []
    stats = map(os.stat, [path, *(os.path.join(path, name) for name in inside)])
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
