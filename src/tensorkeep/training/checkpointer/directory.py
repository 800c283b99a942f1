"""The checkpoints in a folder, what is known of each, and their order.

The files are the only record. They go by step, apart from those that a rollback has abandoned.
"""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from tensorkeep.errors import TensorkeepError, UsageError, listing, printable
from tensorkeep.files import places, system, urls
from tensorkeep.files.places import Path
from tensorkeep.files.versions import Version, local_version
from tensorkeep.formats.opening import open_source, writable
from tensorkeep.interop import paths
from tensorkeep.runs.header import (
    RECORD_NAME,
    STEP_NAME,
    Header,
    Rollbacks,
    all_rollbacks,
    read_record,
)
from tensorkeep.training.checkpointer.store import CheckpointStore, FileStore
from tensorkeep.training.ranks import Ranks

_MOST_LISTINGS = 100


def store_for(suffix: str, ranks: Ranks) -> CheckpointStore:
    """A `.pt` file, or without a suffix a sharded folder, whose code is slow to import."""
    if suffix:
        return FileStore(ranks)
    from tensorkeep.training.checkpointer.sharded import ShardedStore

    return ShardedStore(ranks)


class SavedCheckpoint:
    """A file or folder that has the name of a checkpoint, and may be damaged or not ours."""

    def __init__(self, path: str, step: int, store: CheckpointStore, *, is_local: bool) -> None:
        self.path, self.step, self.store = path, step, store
        self.header: Header | None = None  # None if it is unreadable, or not ours
        self.damage: str | None = None
        self._is_local = is_local
        self._version: Version | None = None  # None unless it is local
        self._is_verified = False
        self.refresh()

    @property
    def name(self) -> str:
        return places.name_of(self.path)

    @property
    def id(self) -> str | None:
        return self.header.id if self.header else None

    @property
    def is_foreign(self) -> bool:
        return self.header is None and self.damage is None

    def refresh(self) -> None:
        """Read its header again, unless it is known not to have changed."""
        if self._is_local and os.path.islink(self.path) and not os.path.exists(self.path):
            cause = f"{self.path}: it links to {os.readlink(self.path)}, which is not there"
            self.header, self.damage, self._version = None, printable(cause), None
            return
        version = _version_at(self.path) if self._is_local else None
        if version and version == self._version:
            return
        before, (self.header, damage) = self.id, self._read_header()
        # A remote object is only ever replaced whole, so its id tells whether it has changed.
        self._is_verified &= version is None and self.id == before
        self._version, self.damage = version, damage

    def is_unchanged(self) -> bool:
        """Whether it is still there, and still the same checkpoint."""
        before = self.id
        try:
            self.refresh()
        except FileNotFoundError:
            return False
        return self.id == before

    def is_sound(self, *, afresh: bool = False) -> bool:
        """Whether it is ours and verifies. It is read again only once it has changed."""
        if not self.is_unchanged() or self.header is None or (self.damage and not afresh):
            return False
        if afresh or not self._is_verified:
            # Until the file system's clock has ticked, another change might not show.
            is_settled = not (self._version and self._version.seconds_to_settle)
            try:
                self.store.verify(self.path)
                self.damage, self._is_verified = None, is_settled
            except (TensorkeepError, FileNotFoundError) as error:
                self.damage = str(error)
        return self.damage is None

    def _read_header(self) -> tuple[Header | None, str | None]:
        if self._is_local and os.path.isdir(self.path) == bool(self.store.suffix):
            return None, None
        try:
            header, damage = self.store.header(self.path), None
        except UsageError:
            raise
        except TensorkeepError as error:
            header, damage = self.store.salvaged_header(self.path), str(error)
        was_renamed = header is not None and header.step != self.step
        return None if was_renamed else header, damage


class RunDirectory:
    """A run's folder: its checkpoints, and a small record of each rollback that outlives them."""

    def __init__(self, directory: Path, ranks: Ranks) -> None:
        path = places.path_of(directory)
        if path is None:
            raise UsageError(f"a Checkpointer takes a folder's path or URL, not {directory!r:.80}")
        self._is_remote = places.is_remote(path)
        if urls.is_web(path):  # where only the slash tells a folder from a file
            path = urls.join(path, "")
        self.directory = places.absolute(path)
        self.name = places.name_of(self.directory)
        self._ranks = ranks
        self._known: dict[str, SavedCheckpoint] = {}
        self._records: dict[str, Rollbacks | None] = {}  # None for one that is damaged

    def path_for(self, step: int, suffix: str) -> str:
        return places.child(self.directory, f"step-{step:08d}{suffix}")

    def make(self) -> None:
        if self._is_remote:
            places.make_folder(writable(self.directory))
        elif paths.leads_into_archive(self.directory):
            raise UsageError(
                f"{self.name} is a file or inside of one, so it can only be restored from",
                "Save with another Checkpointer, in a folder",
            )
        else:
            system.make_durable_folders(self.directory)

    def entries(self, *, afresh: bool = False) -> list[SavedCheckpoint]:
        """By step. Unless `afresh`, this costs one listing, and only new names are looked at."""
        for _ in range(_MOST_LISTINGS):
            # Where one has gone since the listing, a newer one may have come.
            with suppress(FileNotFoundError):
                return self._scan(afresh)
        return self._scan(afresh)

    def has_changed(self) -> bool:
        """Whether a checkpoint has come, gone or been replaced since the last look."""
        before = {entry.path: entry.id for entry in self._known.values()}
        return before != {entry.path: entry.id for entry in self.entries(afresh=True)}

    def forget(self, path: str) -> None:
        """Note that the checkpoint at `path` has been replaced."""
        self._known.pop(places.base_name(path), None)

    @property
    def records(self) -> list[Rollbacks]:
        """As of the last call of `entries`."""
        return [record for record in self._records.values() if record]

    @property
    def has_damaged_record(self) -> bool:
        return None in self._records.values()

    def record(self, rollbacks: Rollbacks) -> None:
        """Write down what no record says yet. The name is new, so copying folders loses none."""
        news = dict(rollbacks)
        for record in self.records:
            news = {name: count for name, count in news.items() if count > record.get(name, 0)}
        if news:
            path = places.child(self.directory, f"rollback-{secrets.token_hex(8)}.json")
            with places.open_sink(path, durable=True) as sink:
                sink.write(memoryview(json.dumps(news).encode()))

    def _scan(self, afresh: bool) -> list[SavedCheckpoint]:
        names, is_local = self._listing()
        known, records = {}, {}
        for name in names:
            if entry := self._known.get(name):
                known[name] = entry
                if afresh:
                    entry.refresh()
            elif found := STEP_NAME.fullmatch(name):
                path = places.child(self.directory, name)
                store = store_for(found[2] or "", self._ranks)
                known[name] = SavedCheckpoint(path, int(found[1]), store, is_local=is_local)
            elif RECORD_NAME.fullmatch(name):
                records[name] = self._records.get(name) or read_record(
                    open_source(places.child(self.directory, name))
                )
        self._known, self._records = known, records
        return sorted(known.values(), key=lambda entry: (entry.step, entry.path))

    def _listing(self) -> tuple[list[str], bool]:
        """The names in it, and whether it is a folder of the local file system."""
        if self._is_remote or paths.leads_into_archive(self.directory):
            if (folder := paths.open_folder(self.directory)) is not None:
                with folder:
                    return folder.names(), False
            if self._is_remote:
                return [], False
            raise UsageError(f"{self.name} is not a folder, or an archive of one")
        try:  # a folder that cannot be read must not pass for an empty one
            return os.listdir(self.directory), True
        except FileNotFoundError:
            return [], True


def _version_at(path: str) -> Version:
    """Unlike `local_version`, it follows the links in a folder, and raises if nothing is there."""
    if not os.path.isdir(path):
        return Version.of(os.stat(path))
    names = sorted(os.listdir(path))
    return Version(inside=tuple((name, local_version(os.path.join(path, name))) for name in names))


class Resumption(NamedTuple):
    """The ids that a restore resumed and abandoned. It takes effect with the next save."""

    resumed: str
    abandoned: frozenset[str] = frozenset()


class History:
    """A folder as it is now, or as it will be after the `resumption`."""

    def __init__(
        self, directory: RunDirectory, resumption: Resumption | None = None, *, afresh: bool = False
    ) -> None:
        self.entries = directory.entries(afresh=afresh)
        self.headers = {entry: entry.header for entry in self.entries if entry.header}
        headers = self.headers.values()
        self.rollbacks = all_rollbacks(headers, directory.records)
        old = [header for header in headers if header.rollbacks is None]
        noted = all_rollbacks([h for h in headers if h.rollbacks], directory.records)
        by_serial = self.rollbacks.keys() - noted.keys()
        # A serial that occurs twice shows that two folders were merged, and may mean either one's.
        is_merged = len({header.serial for header in old}) < len(old)
        self._in_doubt = by_serial if is_merged and not resumption else set()
        if resumption:
            self._mark([resumption.resumed], abandoned=False)
            self._mark(resumption.abandoned, abandoned=True)

        by_step = sorted(self.headers, key=lambda entry: (entry.step, self.headers[entry].serial))
        self.live = [entry for entry in reversed(by_step) if not self.is_abandoned(entry)]
        self.abandoned = [entry for entry in reversed(by_step) if self.is_abandoned(entry)]
        self.abandoned.sort(key=lambda entry: -self.headers[entry].serial)

    def is_abandoned(self, entry: SavedCheckpoint) -> bool:
        return self.rollbacks.get(self.headers[entry].id, 0) % 2 == 1

    def newest_first(self) -> list[SavedCheckpoint]:
        """With the abandoned ones after all others."""
        return self.live + self.abandoned

    def oldest_first(self) -> list[SavedCheckpoint]:
        """With each abandoned one before the first checkpoint that was saved in its place."""
        waiting, ordered = self.abandoned[::-1], []
        for entry in reversed(self.live):
            replaced = [each for each in waiting if self._came_after(entry, each)]
            waiting = [each for each in waiting if each not in replaced]
            ordered += [*replaced, entry]
        return waiting + ordered

    def going_back_to(self, chosen: SavedCheckpoint) -> Resumption:
        later = (
            header.id
            for entry, header in self.headers.items()
            if entry is not chosen
            and (entry.step >= chosen.step or self._came_after(entry, chosen))
        )
        own = self.headers[chosen].id
        return Resumption(own, frozenset(later) - {own})

    def check_unambiguous(self) -> None:
        """Raise if the checkpoint with the highest step may or may not have been abandoned."""
        newest = self.live[0].step if self.live else -1
        unsure = [e for e in self.abandoned if e.id in self._in_doubt and e.step > newest]
        if unsure:
            raise UsageError(
                "checkpoints that tensorkeep 0.1.0 saved in different folders are mixed here, so "
                f"it cannot be told whether a rollback abandoned {listing(e.name for e in unsure)}",
                "Say where to go on, with restore(step=...)",
            )

    def _came_after(self, entry: SavedCheckpoint, other: SavedCheckpoint) -> bool:
        """Whether `entry` was saved while `other` was abandoned."""
        header, theirs = self.headers[entry], self.headers[other]
        if header.rollbacks is not None:
            return header.rollbacks.get(theirs.id, 0) % 2 == 1
        return theirs.rollbacks is None and theirs.serial in header.abandoned

    def _mark(self, ids: Iterable[str], *, abandoned: bool) -> None:
        for name in ids:
            if (count := self.rollbacks.get(name, 0)) % 2 != abandoned:
                self.rollbacks[name] = count + 1
